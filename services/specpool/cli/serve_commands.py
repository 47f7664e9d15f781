"""From the flags of `specpool serve` to the commands of its gateway and its workers."""

import secrets
from argparse import Namespace
from collections.abc import Iterator
from typing import NamedTuple

from specpool.cli.learning_flags import sample_tokens
from specpool.cli.parser import TECHNIQUES
from specpool.cli.preflight import Launch
from specpool.host.resources import usable_cores
from specpool.models.checkpoint import Checkpoint
from specpool.models.drafts import MTP
from specpool.models.drafts.heads import Head
from specpool.models.emulated import is_emulated
from specpool.perf.device_layout import WorkerDevice
from specpool.spec_decode.proposer import SELF

Flags = dict[str, object]  # by argparse's names for them

# serve's own flags, by the children that it hands them on to.
_FOR_ALL = ("pool", "log_format", "log_level", "stall_timeout")
_FOR_GATEWAY = (
    *_FOR_ALL,
    *("host", "model_alias", "prefix_caching", "sse_keep_alive_interval"),
    *("max_requests", "outage_timeout", "reader_timeout", "urgent_tenant", "opt_out_tenant"),
    *("api_key_dir", "allow_anonymous", "allowed_origins", "allowed_hosts", "tls_cert", "tls_key"),
    *("chat_template", "tool_format", "reasoning", "generation_defaults", "sampling_defaults", "seed"),
)
_FOR_WORKERS = (*_FOR_ALL, "max_model_len", "gpu_memory_utilization", "host_cache_size", "threads", "transfer_timeout")
_FOR_TARGETS = (
    *_FOR_WORKERS,
    *("dtype", "quantization", "kernels", "tensor_parallel", "deterministic"),
    *("max_batch_size", "max_batch_tokens", "max_active_requests"),
    *("speculation", "max_speculation", "draft_wait", "lookup_history", *TECHNIQUES),
)
# A draft worker takes these without their prefix. A target that runs its own drafts takes them as they are.
_FOR_DRAFTS = ("draft_quantization", "draft_max_batch_size", "draft_max_batch_tokens", "draft_vocabulary", "learn")


class Command(NamedTuple):
    name: str
    flags: Flags

    def words(self, **further: object) -> list[str]:
        """True is a switch, a list repeats its flag, and None and False leave the flag out."""
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, given in (self.flags | further).items()
            for value in (given if isinstance(given, list) else [given])
            if value is not None and value is not False
        ]
        return [self.name, *flags]


def gateway_command(args: Namespace, launch: Launch) -> Command:
    own = {
        "http_port": launch.http_port,
        "grpc_port": launch.grpc_port,
        "wait_for_targets": args.targets,
        "wait_for_drafts": len(launch.assignments) - args.targets,
    }
    return Command("gateway", _given(args, _FOR_GATEWAY) | _model(args.target, launch.target) | own)


def worker_commands(args: Namespace, launch: Launch) -> Iterator[Command]:
    shared_devices = _shared_devices(args, launch.assignments)
    if launch.drafts and args.drafts is None and args.targets == args.tensor_parallel == 1:
        target, *drafts = sorted(launch.assignments, key=lambda assignment: assignment.role != "target")
        if target.shared in shared_devices and all(each.device == target.device for each in drafts):
            yield Command("target", _target_flags(args, launch) | _local_draft_flags(args, launch, target, drafts))
            return
    head = next((_source(source, each) for source, each in launch.drafts.items() if isinstance(each, Head)), None)
    draft_models = (_model(*each) for each in launch.drafts.items() for _ in range(args.drafts or 1))
    for assignment in launch.assignments:
        if assignment.role == "target":
            flags = _target_flags(args, launch) | {"head": head}
        else:
            flags = _draft_flags(args, launch) | next(draft_models)
        shared_device = shared_devices.get(assignment.shared or "")
        flags |= {"device": assignment.device, "kv_cache_size": assignment.kv_bytes, "shared_device": shared_device}
        yield Command(assignment.role, flags)


def _shared_devices(args: Namespace, assignments: list[WorkerDevice]) -> dict[str, str]:
    """For each device that workers take turns on, a name that no other `serve` on this machine uses."""
    # Memory bandwidth is per core, so workers that would share cores are faster taking turns on all of them.
    cores, run = usable_cores(), secrets.token_hex(4)
    is_crowded = sum(each.device == "cpu" for each in assignments) * (args.threads or cores) > cores
    return {
        each.shared: f"{each.shared}-{run}"
        for each in assignments
        if each.shared and (is_crowded or each.device != "cpu")
    }


def _target_flags(args: Namespace, launch: Launch) -> Flags:
    own = {"lora_modules": list(launch.lora_modules), "learn_sample": sample_tokens(args) or None}
    return _given(args, _FOR_TARGETS) | _model(args.target, launch.target) | own


def _draft_flags(args: Namespace, launch: Launch) -> Flags:
    own = {name.removeprefix("draft_"): value for name, value in _given(args, _FOR_DRAFTS).items()}
    own |= {"kernels": "auto" if args.draft_device else args.kernels, "target": _source(args.target, launch.target)}
    return _given(args, _FOR_WORKERS) | own


def _local_draft_flags(args: Namespace, launch: Launch, target: WorkerDevice, drafts: list[WorkerDevice]) -> Flags:
    return _given(args, _FOR_DRAFTS) | {
        "device": target.device,
        "kv_cache_size": target.kv_bytes,
        "draft": [_source(*each) for each in launch.drafts.items()],
        "draft_name": [each.name for each in launch.drafts.values()],
        "draft_kv_cache_size": min(filter(None, (each.kv_bytes for each in drafts)), default=None),
    }


def _given(args: Namespace, names: tuple[str, ...]) -> Flags:
    return {name: getattr(args, name) for name in names}


def _model(model: str, checkpoint: Checkpoint) -> Flags:
    return {"model": _source(model, checkpoint), "served_model_name": checkpoint.name}


def _source(model: str, checkpoint: Checkpoint) -> str:
    """The folder rather than a remote name, so that every process loads the same version."""
    return model if is_emulated(model) or model in (SELF, MTP) else str(checkpoint.folder)
