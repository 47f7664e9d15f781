"""Finite bursts on emulated RTX 4090s, pooled beside pinned. docs/performance.md gives the method.

Emulated devices mostly sleep, so the four pools of one slowdown run at the same time.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import signal
import time
from typing import NamedTuple

from harness.forked_rig import ForkedRig
from harness.rig import Rig
from specpool.core.node import LEASE_S
from specpool_loadgen import workloads
from specpool_loadgen.arrivals import Schedule
from specpool_loadgen.drivers import GrpcDriver
from specpool_loadgen.report import Objectives, summarize
from specpool_loadgen.runner import run

REQUESTS = 128
JOINS_AFTER_S = 3.0
HALF_SPEED, JOINS = CASES = ("half-speed target", "a target joins")


class Contender(NamedTuple):
    case: str
    policy: str
    rig: Rig


def start_workers(contender: Contender, model: str) -> None:
    case, policy, rig = contender
    flags = {"max_batch_tokens": 512, "speculation": 4, "draft_wait": 2}
    rig.add("draft", policy)
    rig.add("target", policy, **flags)
    rig.add("target", policy, model=f"{model},speed=0.5" if case == HALF_SPEED else model, instance="second", **flags)


async def burst(contender: Contender, second_pid: int, slowdown: float, seed: int) -> dict[str, object]:
    case, policy, rig = contender
    if case == JOINS:
        asyncio.get_running_loop().call_later(JOINS_AFTER_S * slowdown, os.kill, second_pid, signal.SIGCONT)
    requests = workloads.with_options(workloads.uneven(seed), seed, None, True, {"temperature": 0})
    schedule = Schedule(clients=REQUESTS, requests=REQUESTS)
    result = summarize(await run(GrpcDriver(rig.address), requests, schedule, rig.address), Objectives())
    return {
        "case": case,
        "policy": policy,
        "basis": "emulated",
        "slowdown": slowdown,
        "finish_s": round(result["window_s"], 2),
        **{f"{name}_s": round(value / 1000, 2) for name, value in result["latency_ms"].items()},
        "moves": result["pools"]["target"]["requests_moved_in"],
        "kv_mb": round(result["pools"]["target"]["kv_bytes_received"] / 1e6),
        "host_cpu": round(result["host_cpu"], 2),
        "errors": result["errors"],
    }


async def race(second_pids: dict[Contender, int], slowdown: float, seed: int) -> list[dict[str, object]]:
    return await asyncio.gather(*(burst(contender, pid, slowdown, seed) for contender, pid in second_pids.items()))


def measure(profile: str, slowdown: float, seed: int) -> list[dict[str, object]]:
    model = f"emulated:{profile},slowdown={slowdown}"
    with contextlib.ExitStack() as stack:
        settings = itertools.product(CASES, ("pooled", "pinned"))
        contenders = [Contender(*each, stack.enter_context(ForkedRig(model))) for each in settings]
        for contender in contenders:
            start_workers(contender, model)
        second_pids = {
            contender: next(each.pid for each in contender.rig.workers("target") if each.instance == "second")
            for contender in contenders
        }
        # A target that is stopped until its lease has run out joins afresh when woken, with no loading time to vary.
        for contender, pid in second_pids.items():
            if contender.case == JOINS:
                os.kill(pid, signal.SIGSTOP)
        time.sleep(LEASE_S + 1)
        return asyncio.run(race(second_pids, slowdown, seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="rtx4090-qwen3")
    parser.add_argument("--slowdowns", type=float, nargs="+", default=[1.5, 3])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for slowdown in args.slowdowns:
        for row in measure(args.profile, slowdown, args.seed):
            print(json.dumps(row), flush=True)
