"""Milliseconds for one pass of the reference target, by tokens in the pass: libraries, a JIT and the native kernels.

The native figure is a whole forward pass. The others are only its matrix products, which flatters them.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from harness.models import TARGET
from specpool.host.resources import usable_cores
from specpool.models.checkpoint import Checkpoint, fetch_weights, open_checkpoint
from specpool.runner.backends.cpu.build import runnable_kernels
from specpool.runner.input_batch import Row, Segment
from specpool.runner.loading import choose_kernels, load_model

TOKENS = (1, 5, 16, 64)
VERIFIED, CONTEXT, TURNS = (1, 2, 3, 4, 6, 8, 12, 14, 16), 100, 7
TIMED_LAYERS = 4  # 540 MB, far more than any cache; the time is scaled up to the whole model


def milliseconds(work: Callable[[], object]) -> float:
    work()
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def products(multiply: Callable[..., Any], weights: list[torch.Tensor], tokens: int) -> None:
    for weight in weights:
        multiply(torch.ones(tokens, weight.shape[1], dtype=weight.dtype), weight)


def native_milliseconds(checkpoint: Checkpoint, kernels: str) -> list[int]:
    """The sizes take turns, so that the machine's drift falls on all alike."""
    path, row = choose_kernels(checkpoint, kernels), Row(range(16))
    model = load_model(checkpoint, path, dtype="bfloat16", quantization="none", threads=usable_cores())
    model.allocate_kv(len(row.blocks))
    model.forward([Segment(range(CONTEXT), 0, row, 1)])
    times: dict[int, list[float]] = {count: [] for count in VERIFIED}
    for count in VERIFIED * TURNS:
        started = time.perf_counter()
        model.forward([Segment(range(count), CONTEXT, row, count)])
        times[count].append(time.perf_counter() - started)
    return [round(1000 * statistics.median(own)) for own in times.values()]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    checkpoint = open_checkpoint(TARGET)
    fetch_weights(TARGET, checkpoint)
    hidden, inner = checkpoint.config.hidden_size, checkpoint.config.intermediate_size
    shapes = [(3 * hidden, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)] * TIMED_LAYERS
    weights = [torch.full(shape, 0.01, dtype=torch.bfloat16) for shape in shapes]
    scale = checkpoint.weight_bytes("bfloat16", "none") / sum(weight.nbytes for weight in weights)
    linear = torch.nn.functional.linear
    fused = torch.compile(lambda x, w: (x.float()[:, None] * w.float()).sum(-1), dynamic=True)
    methods: dict[str, tuple[Callable[..., Any], list[torch.Tensor]]] = {
        "F.linear, float32": (linear, [weight.float() for weight in weights]),
        "F.linear, bfloat16": (linear, weights),
        "torch.compile, bfloat16 widened in the loop": (fused, weights),
    }
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        packed = [torch.ops.mkldnn._reorder_linear_weight(weight, max(TOKENS)) for weight in weights]
        methods["oneDNN, prepacked bfloat16"] = (
            lambda x, w: torch.ops.mkldnn._linear_pointwise(x, w, None, "none", [], ""),
            packed,
        )
    print("method", *TOKENS, sep=" | ")
    for name, (multiply, own) in methods.items():
        print(name, *(round(scale * milliseconds(partial(products, multiply, own, n))) for n in TOKENS), sep=" | ")
    print("\nnative, bfloat16", *VERIFIED, sep=" | ")
    for kernels in runnable_kernels():
        print(kernels, *native_milliseconds(checkpoint, kernels), sep=" | ")
