"""One client: specpool with and without speculation, beside llama.cpp. docs/performance.md gives the method.

Both servers stay loaded and take turns prompt by prompt, so that a drift in the machine's speed hits all alike.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import openai

import specpool
from specpool.host.ports import free_port
from specpool.host.resources import usable_cores
from specpool.models.checkpoint import open_checkpoint

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG_TASKS = ("summarization", "rag")
SHORT_TASKS = ("chat", "translation", "qa", "math_reasoning")
KV_BYTES = 384 << 20  # small enough for the run to fill it, so that peak memory includes all of it


@dataclass(frozen=True)
class Timing:
    text: str
    tokens: int
    first_token_s: float
    total_s: float


def deal_prompts(path: Path, tasks: tuple[str, ...], count: int) -> list[str]:
    """Takes from each task in turn, evenly spaced within it. Spec-Bench's MT-Bench categories count as chat."""
    groups: dict[str, list[str]] = {}
    for row in map(json.loads, path.read_text().splitlines()):
        task = row["category"] if row["category"] in (*LONG_TASKS, *SHORT_TASKS) else "chat"
        groups.setdefault(task, []).append(row["turns"][0])
    dealt = [groups[tasks[index % len(tasks)]] for index in range(count)]
    return [group[index * len(group) // count] for index, group in enumerate(dealt)]


@contextlib.contextmanager
def server(command: list[str], port: int, environment: dict[str, str]) -> Iterator[openai.OpenAI]:
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL, env=os.environ | environment)
    try:
        while process.poll() is None:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
                break
            time.sleep(0.5)
        else:
            sys.exit(f"this did not start: {' '.join(command)}")
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    finally:
        process.terminate()
        process.wait()


def ask(client: openai.OpenAI, prompt: str, max_tokens: int, extra: dict[str, str]) -> Timing:
    started, first, text, tokens = time.perf_counter(), 0.0, "", 0
    for chunk in client.chat.completions.create(
        model=TARGET,
        messages=[{"role": "user", "content": prompt}],
        max_tokens=max_tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body=extra,
    ):
        if chunk.choices and chunk.choices[0].delta.content:
            first = first or time.perf_counter()
            text += chunk.choices[0].delta.content
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
    ended = time.perf_counter()
    return Timing(text, tokens, (first or ended) - started, ended - started)


def decode_speed(timings: list[Timing]) -> float:
    return sum(t.tokens - 1 for t in timings) / sum(t.total_s - t.first_token_s for t in timings)


def memory_beyond_budget_mb(worker: specpool.WorkerStatus) -> float:
    lines = Path(f"/proc/{worker.pid}/status").read_text().splitlines()
    peak = next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))
    return (peak - open_checkpoint(worker.model).weight_bytes(worker.dtype, worker.quantization) - KV_BYTES) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--llama-server", required=True, help="a native build of llama.cpp's server")
    parser.add_argument("--gguf", required=True, help="the target, converted to bf16")
    parser.add_argument("--short", type=int, default=8, help="prompts for decode speed")
    parser.add_argument("--long", type=int, default=4, help="prompts for time to first token")
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()
    short, long = deal_prompts(args.prompts, SHORT_TASKS, args.short), deal_prompts(args.prompts, LONG_TASKS, args.long)

    peer_port, http_port, grpc_port = free_port(), free_port(), free_port()
    # Reading the weights into huge pages, rather than mapping the file, is llama.cpp's fastest setting here.
    peer = [args.llama_server, "-m", args.gguf, "-t", str(usable_cores()), "-np", "1", "-c", "4096"]
    peer += ["--load-mode", "none", "--port", str(peer_port)]
    ours = [sys.executable, "-m", "specpool", "serve", "--target", TARGET, "--draft", DRAFT]
    ours += [f"--kv-cache-size={KV_BYTES}", f"--http-port={http_port}", f"--grpc-port={grpc_port}"]
    with (
        server(peer, peer_port, {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}) as llama,
        server(ours, http_port, {}) as pool,
        specpool.Client(f"127.0.0.1:{grpc_port}") as sdk,
    ):
        runners = {
            "llama.cpp": (llama, {}),
            "plain": (pool, {"speculation": "off"}),
            "speculative": (pool, {"speculation": "auto"}),
        }
        decodes: dict[str, list[Timing]] = {name: [] for name in runners}
        for client, extra in runners.values():
            ask(client, "Say hello.", 8, extra)
        for prompt in short:
            for name, (client, extra) in runners.items():
                decodes[name].append(ask(client, prompt, args.max_tokens, extra))
        # Speculation has no row here: the prefix cache would hand it these prompts for free.
        first_token_s: dict[str, list[float]] = {"llama.cpp": [], "plain": []}
        for prompt in long:
            for name, times_s in first_token_s.items():
                times_s.append(round(ask(runners[name][0], prompt, 1, runners[name][1]).first_token_s, 2))
        result = {
            "decode_tokens_per_s": {name: round(decode_speed(timings), 2) for name, timings in decodes.items()},
            "same_text": [t.text for t in decodes["plain"]] == [t.text for t in decodes["speculative"]],
            "first_token_s": first_token_s,
            "median_first_token_s": {name: statistics.median(times) for name, times in first_token_s.items()},
        }
        for prompt in long:  # fills the draft's KV too
            ask(pool, prompt, 4, {})
        workers = sdk.status().workers
        result["memory_beyond_weights_and_kv_mb"] = {w.role: round(memory_beyond_budget_mb(w)) for w in workers}
        result["kernels"] = workers[0].kernels
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
