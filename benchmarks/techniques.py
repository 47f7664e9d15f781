"""What each technique adds to one client's speed: `auto` with it, over `auto` without it."""

import argparse
import itertools
import json
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from peers import DRAFT, TARGET
from spec_bench import LONG_TASKS, SHORT_TASKS, deal_prompts
from specpool.cli.parser import TECHNIQUES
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
    without: Sequence[str]  # techniques, or "speculation" for plain decoding
    pairs: int
    tasks: tuple[str, ...] = ()  # of Spec-Bench


CASES = {
    "short": Case(TARGET, DRAFT, ("confidence", "lookup", "trees", "speculation"), 8, SHORT_TASKS),
    "long-no-draft": Case(TARGET, None, ("lookup",), 3, LONG_TASKS),
    "emulated": Case(GPU, GPU, ("trees", "draft_ahead"), 16),
}


def measure(case: Case, requests: list[workloads.Request], switches: Path) -> dict[str, object]:
    """One pool serves every setting, so it must not remember answers. Its prefix cache spares only prefill."""
    emulated = is_emulated(case.target)
    usual = dict.fromkeys(TECHNIQUES, True) | {"lookup": not emulated}
    switches.write_text(json.dumps(usual))
    launcher = [str(Path(__file__).with_name("switchable.py")), str(switches)]
    with pool(case.target, case.draft, launcher, lookup_history=0) as rig:
        send(rig, workloads.chat(seed=0), Schedule(clients=1, requests=1), max_tokens=32)

        def turn(name: str, index: int) -> float:
            switches.write_text(json.dumps({technique: on and technique != name for technique, on in usual.items()}))
            options = {"speculation": "off"} if name == "speculation" else {}
            return decode_speed(send(rig, iter([requests[index]]), Schedule(clients=1), **options)[0])

        speeds = take_turns(["nothing", *case.without], turn, len(requests))
    return {
        "basis": "emulated" if emulated else "measured",
        "pairs": len(requests),
        "tokens_per_s_without": {name: round(statistics.geometric_mean(own), 2) for name, own in speeds.items()},
        "gain": {name: ratio(speeds["nothing"], speeds[name]) for name in case.without},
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
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps({"case": name} | measure(case, requests, Path(folder, "switches"))), flush=True)


if __name__ == "__main__":
    main()
