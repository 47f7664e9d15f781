"""Measuring a model's cost, and correcting it from every pass."""

import statistics
import time
from collections.abc import Sequence

from specpool.engine.model import Logits, Model, Segment
from specpool.scheduling.blocks import BLOCK_TOKENS, blocks_for
from specpool.scheduling.cost import CostModel, Work

_QUICK_S = 0.5
_PROBE_TOKENS = 16
_PROBE_CONTEXT = 1024
_LEAST_S = 1e-12  # corrections multiply, so a price must not start at zero


class TimedModel:
    def __init__(self, model: Model, cost: CostModel) -> None:
        self.cost = cost  # replaced, never changed, so other threads may read it
        self.vocab_size = model.vocab_size
        self._model = model

    def forward(self, segments: Sequence[Segment]) -> Logits:
        started_s = time.perf_counter()
        logits = self._model.forward(segments)
        self.cost = self.cost.corrected(work_of(segments), time.perf_counter() - started_s)
        return logits


def work_of(segments: Sequence[Segment]) -> Work:
    tokens = rows = context = pairs = 0
    for own, start, _, logit_rows, _ in segments:
        tokens, rows, context = tokens + len(own), rows + logit_rows, context + start
        pairs += len(own) * (start + len(own) // 2)
    return Work(tokens, rows, context, pairs)


def measure(model: Model, max_tokens: int, max_length: int, *, thorough: bool = False) -> CostModel:
    """Overwrites the model's first KV blocks, which must hold `max_length` tokens.

    The quick form times each size once, and stops when passes have become slow and grow in step with their tokens.
    """

    def seconds(tokens: int, rows: int = 1, start: int = 0) -> float:
        # A pass may have more tokens than one sequence may. Its parts then share blocks, which does no harm here.
        longest = min(max_length, 32 * BLOCK_TOKENS)
        counts = [min(tokens - first, longest) for first in range(0, tokens, longest)]
        segments = [Segment([0] * count, start, range(blocks_for(start + count)), 0) for count in counts]
        segments[0] = segments[0]._replace(logit_rows=rows)
        times_s = []
        for _ in range(3 if thorough else 1):
            started_s = time.perf_counter()
            model.forward(segments)
            times_s.append(time.perf_counter() - started_s)
        return statistics.median(times_s)

    seconds(1)  # the first pass pays for page faults and lazy set-up
    step = 2 if thorough else 4
    sizes = [*(step**power for power in range(max_tokens.bit_length()) if step**power < max_tokens), max_tokens]
    curve: list[float] = []
    for index, size in enumerate(sizes):
        saturated = not thorough and index > 1 and sum(curve) > _QUICK_S and curve[-1] > 2 * curve[-2]
        curve.append(curve[-1] * size / sizes[index - 1] if saturated else seconds(size))

    wide = min(_PROBE_TOKENS if thorough else 4, max_length // 2)
    context = min(_PROBE_CONTEXT, max_length - wide)
    if thorough:  # memory that was never written reads faster than real KV would
        model.forward([Segment([0] * context, 0, range(blocks_for(context)), 0)])
    wide_s, more = seconds(wide), max(wide - 1, 1)
    row_s = min(max((seconds(wide, rows=wide) - wide_s) / more, _LEAST_S), min(curve) / 2)
    one_far_s, wide_far_s = seconds(1, start=context) - curve[0], seconds(wide, start=context) - wide_s
    pair_s = max((wide_far_s - one_far_s) / more / context, _LEAST_S)
    context_s = max(one_far_s / context - pair_s, _LEAST_S)

    # The curve is what remains of each timing without the other terms.
    others = CostModel((1,), (0.0,), row_s, context_s, pair_s)
    works = [Work(size, 1, 0, size * min(size, 32 * BLOCK_TOKENS) // 2) for size in sizes]
    rest = (max(total_s - others.pass_s(work), total_s / 2) for total_s, work in zip(curve, works, strict=True))
    return others._replace(tokens=tuple(sizes), seconds=tuple(rest))
