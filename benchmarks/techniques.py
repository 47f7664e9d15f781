"""What each technique adds to one client's speed: `auto` with it, over `auto` without it."""

import argparse
import contextlib
import itertools
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from peers import DRAFT, TARGET
from spec_bench import LONG_TASKS, SHORT_TASKS, deal_prompts
from specpool.models.emulated import is_emulated
from specpool_loadgen import workloads
from specpool_loadgen.arrivals import Schedule
from trials import decode_speed, pool, ratio, send, take_turns

# 0.44 is how often the reference draft's second choice is right when its first is wrong.
GPU = "emulated:rtx4090-qwen3-assumed-3ms-draft,runner_up=0.44"


@dataclass(frozen=True)
class Case:
    target: str
    draft: str | None
    techniques: Sequence[str]
    pairs: int
    tasks: tuple[str, ...] = ()  # of Spec-Bench
    temperature: float = 0
    flags: dict[str, object] = field(default_factory=dict)


CASES = {
    "greedy": Case(TARGET, DRAFT, ("speculation",), 8, SHORT_TASKS),
    "sampled": Case(TARGET, DRAFT, ("speculation",), 8, SHORT_TASKS, temperature=0.8),
    "short": Case(TARGET, DRAFT, ("confidence", "lookup", "trees"), 12, SHORT_TASKS),
    "long-no-draft": Case(TARGET, None, ("lookup",), 4, LONG_TASKS),
    "emulated": Case(GPU, GPU, ("trees", "draft_ahead"), 16, flags={"lookup": "off"}),
}


def measure(case: Case, requests: list[workloads.Request]) -> dict[str, object]:
    with contextlib.ExitStack() as stack:
        flags = {"all": case.flags} | {name: case.flags | {name: "off"} for name in case.techniques}
        rigs = {name: stack.enter_context(pool(case.target, case.draft, **own)) for name, own in flags.items()}
        for rig in rigs.values():
            send(rig, workloads.chat(seed=0), Schedule(clients=1, requests=1), max_tokens=32)

        def turn(name: str, index: int) -> float:
            options = {"temperature": case.temperature, "seed": index}
            return decode_speed(send(rigs[name], iter([requests[index]]), Schedule(clients=1), **options)[0])

        speeds = take_turns(list(rigs), turn, len(requests))
    return {
        "basis": "emulated" if is_emulated(case.target) else "measured",
        "pairs": len(requests),
        "tokens_per_s": {name: round(statistics.geometric_mean(own), 2) for name, own in speeds.items()},
        "gain": {name: ratio(speeds["all"], speeds[name]) for name in case.techniques},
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


if __name__ == "__main__":
    main()
