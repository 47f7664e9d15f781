"""NebulaSD's experiment on four emulated RTX 4090s. docs/performance.md gives the method."""

import argparse
import asyncio
import json
from dataclasses import asdict, dataclass, replace
from functools import cache

from harness.forked_rig import ForkedRig
from harness.rig import Rig
from harness.trials import steady_from_the_start
from specpool.core.kv_cache import BLOCK_TOKENS
from specpool.models.emulated import Emulation
from specpool.perf.cost import Work
from specpool_loadgen.arrivals import Schedule
from specpool_loadgen.drivers import GrpcDriver
from specpool_loadgen.report import MOST_HOST_CPU, Objectives, Result, summarize
from specpool_loadgen.runner import run

DEVICES, CLIENTS, PROMPT_TOKENS, OUTPUT_TOKENS = 4, 512, 120, 128
MOST_DRIFT = 0.03
DRAFT_WEIGHT_BYTES = 1.2e9


@dataclass(frozen=True)
class System:
    placement: str  # pooled, restless, paired or co-located
    drafts: int
    targets: int
    k: int = 4
    target_batch: int = 32
    draft_batch: int = 256
    clients: int = CLIENTS  # fewer leave room to write out the blocks of requests that have just left
    slowdown: float = 2.5
    warmup_s: float = 5
    duration_s: float = 10


# Windows are about one request's lifetime. A row that drifts too much needs a higher slowdown.
SYSTEMS = {
    "pooled 2+2": System("pooled", 2, 2),
    "pooled 1+3": System("pooled", 1, 3, slowdown=6, warmup_s=4, duration_s=9),
    "pooled 2+2, forced to move": System("restless", 2, 2, clients=192, slowdown=4.5, duration_s=7),
    "paired": System("paired", 2, 2, draft_batch=32, slowdown=2),
    "co-located": System("co-located", 4, 4, draft_batch=32, slowdown=4, warmup_s=3, duration_s=9),
    "pooled 1+3, tuned": System("pooled", 1, 3, k=2, target_batch=64, slowdown=4, warmup_s=4, duration_s=8),
    "paired, tuned": System("paired", 2, 2, k=1, target_batch=96, draft_batch=96, slowdown=3, warmup_s=4, duration_s=7),
    "co-located, tuned": System("co-located", 4, 4, k=1, target_batch=128, slowdown=10, warmup_s=2, duration_s=4.5),
    "plain": System("pooled", 0, 4, k=0, target_batch=256, slowdown=8, warmup_s=4.5, duration_s=4),
}
BOUNDED = ("pooled 2+2", "pooled 1+3", "pooled 2+2, forced to move")  # by their targets, in full batches


def start_workers(rig: Rig, system: System, emulation: Emulation) -> None:
    coupled, shared = system.placement in ("paired", "co-located"), system.placement == "co-located"
    target, draft = emulation.stage("target"), emulation.stage("draft")
    # A shared device has room for as many tokens of each model's KV as fit beside both models' weights.
    tokens = int((target.kv_cache_bytes - DRAFT_WEIGHT_BYTES) / (target.kv_bytes_per_token + draft.kv_bytes_per_token))
    common = {"max_batch_tokens": 1 << 15}  # so that the first prompts all start together; later passes are far smaller
    for device in (f"gpu{number}" for number in range(system.targets)):
        rig.add(
            "target",
            "pinned" if coupled else system.placement,
            speculation=system.k,
            max_active_requests=CLIENTS,
            max_batch_size=system.target_batch,
            kv_cache_size=tokens * target.kv_bytes_per_token if shared else None,
            draft_wait=5,
            instance=device,
            shared_device=device if shared else None,
            **common,
        )
    common |= {"max_batch_size": system.draft_batch, "max_active_requests": CLIENTS}
    if coupled:
        for partner in rig.workers("target"):
            room = {"kv_cache_size": tokens * draft.kv_bytes_per_token, "shared_device": partner.instance}
            rig.add("draft", f"partnered:{partner.id}", **(room if shared else {}), **common)
    else:
        for _ in range(system.drafts):
            rig.add("draft", system.placement, **common)


def measure(system: System, profile: str) -> Result:
    model = f"emulated:{profile},slowdown={system.slowdown}"
    with ForkedRig(model) as rig:
        start_workers(rig, system, Emulation(model))
        blocks = sum(worker.kv_blocks for worker in rig.workers("target"))
        running = int(blocks / ((PROMPT_TOKENS + OUTPUT_TOKENS / 2) / BLOCK_TOKENS + 1.5))
        running = min(running, system.clients)
        schedule = Schedule(system.clients, warmup_s=system.warmup_s, duration_s=system.duration_s, drain=False)
        record = asyncio.run(run(GrpcDriver(rig.address), steady_from_the_start(running), schedule, rig.address))
    result = summarize(record, Objectives())
    first_tokens_s = (sample.chunks[0][0] for sample in record.samples if sample.chunks)
    prefills = sum(record.first.time_s <= time_s <= record.last.time_s for time_s in first_tokens_s)
    # 1 in a steady state. Below that, the window has had its tokens without paying for their prompts.
    result["prefills_per_answer"] = prefills * OUTPUT_TOKENS / (result["tokens_per_s"] * result["window_s"])
    return result


def allowed_rounds_per_s(system: System, profile: str) -> float:
    """What the targets can verify in full batches, once each request's prompt is paid for at the best rate."""
    emulation = Emulation(f"emulated:{profile}")
    cost, a = emulation.stage("target").cost, emulation.acceptance

    @cache
    def rounds(left: int) -> float:
        k = min(system.k, left - 1)
        return 1 + sum(a**n * (1 - a if n < k else 1) * rounds(left - n - 1) for n in range(k + 1)) if left else 0

    tokens = system.target_batch * (system.k + 1)
    verify_s = cost.pass_s(Work(tokens, tokens)) / system.target_batch
    return system.targets / (verify_s + cost.prefill_s(0, PROMPT_TOKENS) / rounds(OUTPUT_TOKENS - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("systems", nargs="*", default=list(SYSTEMS), help=f"default: all of {list(SYSTEMS)}")
    parser.add_argument("--profile", default="rtx4090-qwen3")
    parser.add_argument("--set", type=json.loads, default={}, help='for tuning, such as {"k": 3}')
    parser.add_argument("--once", action="store_true", help="skip the second run, at twice the slowdown")
    args = parser.parse_args()
    if unknown := set(args.systems) - SYSTEMS.keys():
        parser.error(f"there is no system called {min(unknown)!r}; there are {list(SYSTEMS)}")
    for name in args.systems:
        system = replace(SYSTEMS[name], **args.set)
        first = measure(system, args.profile)
        last = first if args.once else measure(replace(system, slowdown=2 * system.slowdown), args.profile)
        drift = None if args.once else last["tokens_per_s"] / first["tokens_per_s"] - 1
        row = {
            "system": name,
            "basis": "emulated",
            **asdict(system),
            "rounds_per_s": round(first["request_rounds_per_s"]),
            "allowed_rounds_per_s": round(allowed_rounds_per_s(system, args.profile)) if name in BOUNDED else None,
            "tokens_per_s": round(first["tokens_per_s"]),
            "kv_gb_per_s": sum(pool["kv_bytes_received"] for pool in first["pools"].values()) / first["window_s"] / 1e9,
            "devices_busy": sum(pool["busy"] * pool["workers"] for pool in first["pools"].values()) / DEVICES,
            **{key: first[key] for key in ("prefills_per_answer", "host_cpu", "errors", "pools")},
            "drift": drift,
            "counts": drift is not None and abs(drift) < MOST_DRIFT and first["host_cpu"] < MOST_HOST_CPU,
        }
        print(json.dumps(row), flush=True)
