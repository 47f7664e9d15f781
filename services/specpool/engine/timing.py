"""Measuring a model's cost, and correcting it from every pass."""

import math
import statistics
import time
from collections.abc import Sequence

from specpool.engine.model import Logits, Model, Segment
from specpool.scheduling.blocks import BLOCK_TOKENS, blocks_for
from specpool.scheduling.cost import CostModel, Work

_QUICK_S = 0.5
_SATURATED = 1.7  # twice the tokens take at least this much longer
_MOST_ROWS = 256
_PROBE_TOKENS = 16
_PROBE_CONTEXT = 1024
_LEAST_S = 1e-12  # corrections multiply, so a price must not start at zero


class TimedModel:
    def __init__(self, model: Model, cost: CostModel) -> None:
        self.cost = cost  # replaced, never changed, so other threads may read it
        self.vocab_size = model.vocab_size
        self.busy_s = self.cpu_s = 0.0  # in passes: by the clock, and on the calling thread's core
        self._model = model
        self._profiled = cost

    def forward(self, segments: Sequence[Segment]) -> Logits:
        started_s, started_cpu_s = time.perf_counter(), time.thread_time()
        logits = self._model.forward(segments)
        self.cpu_s += time.thread_time() - started_cpu_s
        pass_s, work = time.perf_counter() - started_s, work_of(segments)
        self.cost = self.cost.corrected(work, pass_s).forgiven(work, self._profiled)
        self.busy_s += pass_s
        return logits


def work_of(segments: Sequence[Segment]) -> Work:
    tokens = rows = context = pairs = 0
    for own, start, _, logit_rows, _ in segments:
        tokens, rows, context = tokens + len(own), rows + logit_rows, context + start
        pairs += len(own) * (start + len(own) // 2)
    return Work(tokens, rows, context, pairs)


def measure(model: Model, max_tokens: int, max_length: int, *, thorough: bool = False) -> CostModel:
    """Overwrites the model's first KV blocks, which must hold `max_length` tokens.

    The quick form stops when passes have become slow and grow in step with their tokens.
    """

    def work(tokens: int, rows: int, start: int = 0) -> list[Segment]:
        # A pass may have more tokens than one sequence may. Its parts then share blocks, which does no harm here.
        longest = min(max_length, 32 * BLOCK_TOKENS)
        counts = [min(tokens - first, longest) for first in range(0, tokens, longest)]
        segments = [Segment([0] * count, start, range(blocks_for(start + count)), 0) for count in counts]
        return [segments[0]._replace(logit_rows=min(rows, counts[0], _MOST_ROWS)), *segments[1:]]

    def seconds(segments: list[Segment]) -> float:
        times_s = []
        for _ in range(3 if thorough else 2 if work_of(segments).tokens <= _PROBE_TOKENS else 1):
            started_s = time.perf_counter()
            model.forward(segments)
            times_s.append(time.perf_counter() - started_s)
        return statistics.median_low(times_s)

    model.forward(work(1, 1))  # the first pass pays for page faults and lazy set-up
    # The best k sits where the curve bends, so its points have to be close.
    steps = (step << power for power in range(max_tokens.bit_length()) for step in (2, 3))
    sizes = sorted({1, max_tokens, *(size for size in steps if size < max_tokens)})
    timed: dict[int, float] = {}
    for size in sizes:
        timed[size] = seconds(work(size, size))
        saturated = size >= _PROBE_TOKENS and timed[size] > _SATURATED * timed.get(size // 2, math.inf)
        if saturated and not thorough and sum(timed.values()) > _QUICK_S:
            break

    largest = max(size for size in timed if size <= _MOST_ROWS)
    more_rows = max(work_of(work(largest, largest)).logit_rows - 1, 1)
    row_s = min(max((timed[largest] - seconds(work(largest, 1))) / more_rows, _LEAST_S), min(timed.values()) / 2)

    wide = max(size for size in timed if size <= min(_PROBE_TOKENS if thorough else 4, max(max_length // 2, 1)))
    context = min(_PROBE_CONTEXT, max_length - wide)
    if thorough:  # memory that was never written reads faster than real KV would
        model.forward([Segment([0] * context, 0, range(blocks_for(context)), 0)])
    one_far_s, wide_far_s = (seconds(work(size, size, context)) - timed[size] for size in (1, wide))
    pair_s = max((wide_far_s - one_far_s) / max(wide - 1, 1) / context, _LEAST_S)
    context_s = max(one_far_s / context - pair_s, _LEAST_S)

    # The curve is what remains of each timing without the other terms. No pass costs more than a larger one.
    others = CostModel((1,), (0.0,), row_s, context_s, pair_s)
    rest = [max(total_s - others.pass_s(work_of(work(n, n))), total_s / 2) for n, total_s in timed.items()]
    return others._replace(tokens=tuple(timed), seconds=tuple(min(rest[index:]) for index in range(len(rest))))
