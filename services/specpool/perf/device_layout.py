"""Which device each of `specpool serve`'s workers gets, and how much memory for KV."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specpool.errors import StartupError
from specpool.perf.memory import (
    ACTIVATION_BYTES,
    GPU_PROCESS_BYTES,
    GPU_RESERVE_BYTES,
    PROCESS_BYTES,
    gpu_kv_budget,
    kv_budgets,
)


@dataclass(frozen=True)
class WorkerGroup:
    """A role's workers."""

    role: str
    model: str
    count: int
    device: str  # as --device has it
    weight_bytes: int
    kv_token_bytes: int  # on each rank
    ranks: int = 1

    @property
    def kv_weight(self) -> float:
        """Every request has KV in both roles. Memory divided by this gives the roles room for the same tokens."""
        return self.kv_token_bytes / self.count


class WorkerDevice(NamedTuple):
    role: str
    device: str  # the first, if it has several ranks
    shared: str | None  # what it takes turns on with others, if they do not fit side by side
    kv_bytes: int | None  # None leaves it to the worker, which has the device to itself


def assign_devices(
    groups: Sequence[WorkerGroup],
    host_bytes: int,
    gpu_bytes: Sequence[int],
    kv_bytes: int | None,
    host_tier_bytes: int = 0,
) -> list[WorkerDevice]:
    """Targets come first, and each worker takes the emptiest GPUs. Memory that is shared is divided here, as workers
    that start together would each count the same free memory as their own.
    """
    on_cpu, on_gpus, occupants = list[WorkerGroup](), list[tuple[WorkerGroup, range]](), Counter[int]()
    for group in (each for each in groups for _ in range(each.count)):
        if group.device == "cpu" or (group.device == "auto" and not gpu_bytes):
            on_cpu.append(group)
        else:
            gpus = min(_choices(group, len(gpu_bytes)), key=lambda gpus: sum(occupants[gpu] for gpu in gpus))
            occupants.update(gpus)
            on_gpus.append((group, gpus))

    left, weights = list(gpu_bytes), [0.0] * len(gpu_bytes)
    for group, gpus in on_gpus:
        for gpu in gpus:
            left[gpu] -= group.weight_bytes // group.ranks + GPU_PROCESS_BYTES + GPU_RESERVE_BYTES
            weights[gpu] += group.kv_weight
    assignments, width = [], max(group.ranks for group in groups)
    for group, gpus in on_gpus:
        device, shared = f"cuda:{gpus[0]}", f"cuda-{gpus[0] // width}"
        if all(occupants[gpu] == 1 for gpu in gpus):
            assignments.append(WorkerDevice(group.role, device, None, kv_bytes))
        else:
            parts = {gpu: 1 / occupants[gpu] if kv_bytes else group.kv_weight / weights[gpu] for gpu in gpus}
            share = int(min(left[gpu] * part for gpu, part in parts.items()))
            budget = gpu_kv_budget(max(share + GPU_RESERVE_BYTES, 0), kv_bytes)
            assignments.append(WorkerDevice(group.role, device, shared, budget))

    if processes := sum(group.ranks for group in on_cpu):
        fixed = defaultdict(int, {"the processes themselves": processes * (PROCESS_BYTES + ACTIVATION_BYTES)})
        for group in on_cpu:
            fixed[f"the weights of {group.model}"] += group.weight_bytes
        if host_tier_bytes:
            fixed["--host-cache-size"] = host_tier_bytes * sum(group.count for group in groups)
        ranks = [group for group in on_cpu for _ in range(group.ranks)]
        sizes = kv_budgets(host_bytes, fixed, [each.kv_weight for each in ranks], kv_bytes)
        budgets = dict(zip(ranks, sizes, strict=True))
        assignments += (
            WorkerDevice(group.role, "cpu", "cpu" if len(on_cpu) > 1 else None, budgets[group]) for group in on_cpu
        )
    return assignments


def _choices(group: WorkerGroup, visible: int) -> list[range]:
    pinned = group.device.partition(":")[2]
    firsts = [int(pinned)] if pinned else range(0, visible, group.ranks)
    if choices := [range(first, first + group.ranks) for first in firsts if first + group.ranks <= visible]:
        return choices
    raise StartupError(
        f"a {group.role} on {group.device} needs {group.ranks} GPU{'s' * (group.ranks > 1)}, and torch sees {visible}"
    )
