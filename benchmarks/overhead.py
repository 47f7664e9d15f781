"""What Redis, gRPC and scheduling add to a round, with one client. docs/performance.md gives the method."""

import itertools
import json
import sys
import time

import specpool
from race import DRAFT, TARGET, free_port, server
from specpool_loadgen import workloads

PROMPTS, MAX_TOKENS = 8, 64


def overhead_ms(client: specpool.Client, requests: list[workloads.Request]) -> float:
    """Wall time outside forward passes and sampling, admission included, for each round."""
    busy_s = sum(worker.busy_s for worker in client.status().workers)
    started = time.perf_counter()
    answers = [client.chat(request.messages or [], max_tokens=MAX_TOKENS, temperature=0) for request in requests]
    wall_s = time.perf_counter() - started
    busy_s = sum(worker.busy_s for worker in client.status().workers) - busy_s
    return 1000 * (wall_s - busy_s) / sum(answer.speculation.rounds for answer in answers)


def main() -> None:
    http_port, grpc_port = free_port(), free_port()
    command = [sys.executable, "-m", "specpool", "serve", "--target", TARGET, "--draft", DRAFT]
    command += [f"--http-port={http_port}", f"--grpc-port={grpc_port}"]
    warm_up, *requests = itertools.islice(workloads.chat(seed=0), 1 + PROMPTS)
    with server(command, http_port, {}), specpool.Client(f"127.0.0.1:{grpc_port}") as client:
        overhead_ms(client, [warm_up])
        print(json.dumps({"basis": "measured", "overhead_ms_per_round": round(overhead_ms(client, requests), 2)}))


if __name__ == "__main__":
    main()
