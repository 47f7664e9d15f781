"""What each technique adds to one client's speed: `auto` with it, over `auto` without it.

Each setting has its own pool. Two processes that load the same model can differ in speed by a tenth for life, which
would drown a technique's gain. So pools are compared by their speed-up over their own plain decoding.
"""

import argparse
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.models import DRAFT, TARGET
from harness.spec_bench import LONG_TASKS, SHORT_TASKS, deal_prompts
from harness.trials import decode_speed, pool, ratio, send, take_turns
from specpool.models.emulated import is_emulated
from specpool_loadgen import workloads
from specpool_loadgen.arrivals import Schedule

# 0.44 is how often the reference draft's second choice is right when its first is wrong.
GPU = "emulated:rtx4090-qwen3-assumed-3ms-draft,runner_up=0.44"
PLAIN_TOKENS = 24  # plain passes all take about the same time, so a part of an answer gives its speed


@dataclass(frozen=True)
class Case:
    target: str
    draft: str | None
    without: Sequence[str]  # the flags that turn techniques off
    pairs: int
    tasks: tuple[str, ...] = ()  # of Spec-Bench


CASES = {
    "short": Case(TARGET, DRAFT, ("confidence", "lookup", "trees"), 8, SHORT_TASKS),
    "long-no-draft": Case(TARGET, None, ("lookup",), 3, LONG_TASKS),
    "emulated": Case(GPU, GPU, ("trees", "draft_ahead"), 16),
}


def speedups(case: Case, requests: list[workloads.Request], without: str | None) -> list[float]:
    """For each request, its speed under `auto` over its plain speed, on a pool that has one technique off."""
    flags = {"lookup": "off"} if is_emulated(case.target) else {}  # on random letters, n-grams are right by luck
    flags |= {without: "off"} if without else {}
    # Each request runs twice, so the pool must not remember answers. Its prefix cache spares only prefill.
    with pool(case.target, case.draft, lookup_history=0, **flags) as rig:
        send(rig, workloads.chat(seed=0), Schedule(clients=1, requests=1), max_tokens=32)

        def turn(speculation: str, index: int) -> float:
            options = {"speculation": "off", "max_tokens": PLAIN_TOKENS} if speculation == "off" else {}
            return decode_speed(send(rig, iter([requests[index]]), Schedule(clients=1), **options)[0])

        speeds = take_turns(["auto", "off"], turn, len(requests))
    return [auto / plain for auto, plain in zip(speeds["auto"], speeds["off"], strict=True)]


def measure(case: Case, requests: list[workloads.Request]) -> dict[str, object]:
    whole = speedups(case, requests, None)
    return {
        "basis": "emulated" if is_emulated(case.target) else "measured",
        "pairs": len(requests),
        "auto_over_plain": ratio(whole, [1.0] * len(whole)),
        "gain": {name: ratio(whole, speedups(case, requests, name)) for name in case.without},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()
    for name in args.cases:
        case = CASES[name]
        if case.tasks:
            chats = ([{"role": "user", "content": text}] for text in deal_prompts(args.prompts, case.tasks, case.pairs))
            requests = [workloads.Request(messages=chat, options={"max_tokens": args.max_tokens}) for chat in chats]
        else:
            requests = list(itertools.islice(workloads.paper(seed=0), case.pairs))
        print(json.dumps({"case": name} | measure(case, requests)), flush=True)
