"""What the streams, the gateway and scheduling add to a round of one client. docs/performance.md gives the method."""

import argparse
import itertools
import json
import time

import specpool
from harness.servers import serving
from specpool_loadgen import workloads

PROMPTS, SHORT_TOKENS, LONG_TOKENS = 6, 8, 96


def overhead(client: specpool.Client, requests: list[workloads.Request], max_tokens: int) -> tuple[float, int]:
    """Milliseconds of wall time outside forward passes and sampling, and the rounds."""
    busy_s = sum(worker.busy_s for worker in client.status().workers)
    started = time.perf_counter()
    answers = [client.chat(request.messages or [], max_tokens=max_tokens, temperature=0) for request in requests]
    wall_s = time.perf_counter() - started
    busy_s = sum(worker.busy_s for worker in client.status().workers) - busy_s
    return 1000 * (wall_s - busy_s), sum(answer.speculation.rounds for answer in answers)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    warm_up, *requests = itertools.islice(workloads.chat(seed=0), 1 + 2 * PROMPTS)
    with serving("--speculation=4") as address, specpool.Client(address) as client:
        overhead(client, [warm_up], SHORT_TOKENS)
        short_ms, short_rounds = overhead(client, requests[:PROMPTS], SHORT_TOKENS)
        long_ms, long_rounds = overhead(client, requests[PROMPTS:], LONG_TOKENS)
    # Short and long answers pay the same to be admitted, so their difference is the rounds' own.
    round_ms = (long_ms - short_ms) / (long_rounds - short_rounds)
    figures = {
        "ms_per_round": round_ms,
        "ms_per_request": (short_ms - round_ms * short_rounds) / PROMPTS,
        "ms_per_round_with_admission": long_ms / long_rounds,
    }
    print(json.dumps({"basis": "measured"} | {name: round(value, 2) for name, value in figures.items()}))
