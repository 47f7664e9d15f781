"""`auto` beside plain decoding and every fixed k, on emulated GPUs. docs/performance.md gives the method.

Emulated devices mostly sleep, so all contenders run at the same time, and each window of time is one pair.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator

from harness.rig import Rig
from harness.trials import floors_row, starting_pool, steady_from_the_start, tokens_made
from specpool_loadgen.arrivals import Schedule
from specpool_loadgen.drivers import GrpcDriver
from specpool_loadgen.report import Objectives, summarize
from specpool_loadgen.runner import Record, run

KV_HOLDS = 175  # running requests, on one card
LONGEST_ROUND_S = 0.4


def window_speeds(record: Record, window_s: float, windows: int) -> list[float]:
    edges_s = [record.first.time_s + index * window_s * (record.slowdown or 1) for index in range(windows + 1)]
    return [tokens / window_s for tokens in tokens_made(record, edges_s)]


async def run_together(rigs: dict[str, Rig], clients: int, seconds: float) -> dict[str, Record]:
    running = min(clients, KV_HOLDS)
    schedule = Schedule(clients=clients, warmup_s=1 + running / 50, duration_s=seconds + LONGEST_ROUND_S, drain=False)
    runs = (
        run(GrpcDriver(rig.address), steady_from_the_start(running, clients), schedule, rig.address)
        for rig in rigs.values()
    )
    return dict(zip(rigs, await asyncio.gather(*runs), strict=True))


def slowdown_for(clients: int) -> float:
    """Enough for two cores to keep up with eight pools."""
    return 3 if clients == 1 else 5 if clients <= 32 else 8


def measure(args: argparse.Namespace, slowdown: float, loads: Iterable[int]) -> Iterator[dict[str, object]]:
    model = f"emulated:{args.profile},slowdown={slowdown}"
    # Emulated text is random letters, of which the n-gram proposer would get one in 26 by luck.
    contenders: dict[str, tuple[str | None, dict[str, object]]] = {
        "plain": (None, {"speculation": "off"}),
        "good auto": (model, {"lookup": "off"}),
        "useless auto": (f"{model},acceptance=0", {"lookup": "off"}),
        **{f"good k={k}": (model, {"speculation": k}) for k in args.ks},
    }
    with contextlib.ExitStack() as stack:
        rigs = {
            name: stack.enter_context(starting_pool(model, draft, **flags))
            for name, (draft, flags) in contenders.items()
        }
        for rig in rigs.values():
            rig.workers("target")
        for clients in loads:
            window_s = 2.0 if clients == 1 else 1.0
            records = asyncio.run(run_together(rigs, clients, args.pairs * window_s))
            speeds = {name: window_speeds(record, window_s, args.pairs) for name, record in records.items()}
            common = {"basis": "emulated", "device": args.profile, "slowdown": slowdown, "clients": clients}
            common["host_cpu"] = round(summarize(records["plain"], Objectives())["host_cpu"], 2)
            common["fixed_over_plain"] = {
                k: round(sum(speeds[f"good k={k}"]) / sum(speeds["plain"]), 3) for k in args.ks
            }
            for draft in ("good", "useless"):
                yield common | floors_row(draft, speeds, rigs[f"{draft} auto"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="rtx4090-qwen3")
    parser.add_argument("--slowdown", type=float, help="default: from 3 to 8, by the load")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 32, 128, 512])
    parser.add_argument("--ks", type=int, nargs="+", default=[1, 2, 3, 4, 5], help="the fixed ones")
    parser.add_argument("--pairs", type=int, default=10)
    args = parser.parse_args()
    for slowdown, loads in itertools.groupby(args.clients, lambda clients: args.slowdown or slowdown_for(clients)):
        for row in measure(args, slowdown, loads):
            print(json.dumps(row), flush=True)
