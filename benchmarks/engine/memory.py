"""Each worker's peak memory beyond its weights and its KV budget. docs/performance.md gives the method."""

import argparse
import json
from pathlib import Path

import specpool
from harness.servers import serving
from harness.spec_bench import LONG_TASKS, deal_prompts
from specpool.models.checkpoint import open_checkpoint

KV_BYTES = 384 << 20  # small enough for the prompts to fill it, so that peak memory includes all of it
PROMPTS, MAX_TOKENS = 4, 16


def beyond_budget_mb(worker: specpool.WorkerStatus) -> float:
    lines = Path(f"/proc/{worker.pid}/status").read_text().splitlines()
    peak = next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))
    return (peak - open_checkpoint(worker.model).weight_bytes(worker.dtype, worker.quantization) - KV_BYTES) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench's question.jsonl")
    prompts = deal_prompts(parser.parse_args().prompts, LONG_TASKS, PROMPTS)
    # A fixed k makes the draft read every prompt. It has a process of its own, or it would share the target's peak.
    flags = ("--speculation=4", "--drafts=1", f"--kv-cache-size={KV_BYTES}")
    with serving(*flags) as address, specpool.Client(address) as client:
        for prompt in prompts:
            client.chat([{"role": "user", "content": prompt}], max_tokens=MAX_TOKENS, temperature=0)
        workers = client.status().workers
        beyond_mb = {worker.role: round(beyond_budget_mb(worker)) for worker in workers}
    print(json.dumps({"memory_beyond_weights_and_kv_mb": beyond_mb, "kernels": workers[0].kernels}))
