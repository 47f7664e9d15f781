"""Measuring a model's cost, and correcting it from every pass."""

import math
import random
from collections.abc import Sequence
from itertools import pairwise

from specpool.core.kv_cache import BLOCK_TOKENS, blocks_for
from specpool.limits import MAX_SPECULATION
from specpool.perf.cost import CostModel, UnitPrices, Work, work_of
from specpool.runner.input_batch import Row, Segment
from specpool.runner.model import Model
from specpool.runner.sampling import Sampler
from specpool.v1.common_pb2 import SamplingParams

_QUICK_S = 0.5
_SATURATED = 1.7  # twice the tokens take at least this much longer
_MOST_ROWS = 256
_PROBE_TOKENS = 16
_PROBE_CONTEXT = 1024
_GRAPH_PROBE = 32, 64  # requests, and tokens in each: a GPU reads one context in a hundredth of a pass
_MOST_REPEATS, _REPEATING_S = 9, 0.04
# What chat models ask for. The default parameters would spare a device the search for top-k and top-p.
_USUAL_SAMPLING = SamplingParams(temperature=0.6, top_k=20, top_p=0.95)


class TimedModel:
    """A model with its cost, which every pass corrects."""

    def __init__(
        self, model: Model, cost: CostModel, least: UnitPrices, feature_size: int = 0, block_size: int = 0
    ) -> None:
        """Only a head has a `feature_size` or a `block_size`."""
        self.feature_size, self.block_size = feature_size, block_size
        self.cost = cost  # replaced, never changed, so other threads may read it
        self.vocab_size, self.chain_steps, self.kv_space = model.vocab_size, model.chain_steps, model.kv_space
        self.forward, self.sample, self.chain = model.forward, model.sample, model.chain
        self._profiled = cost
        self._least = least

    def passed(self, segments: Sequence[Segment], pass_s: float) -> None:
        self._correct(work_in(segments), pass_s)

    def chained(self, segments: Sequence[Segment], steps: int, chain_s: float) -> None:
        work = work_in(segments)
        if size := self.block_size:
            rows, is_brief = size * work.logit_rows, work.tokens <= size * work.logit_rows
            if is_brief:
                self._correct(Work(rows, rows, work.context_tokens, size * work.context_tokens), chain_s)
        elif work.tokens <= (MAX_SPECULATION if self.feature_size else 2) * work.logit_rows:  # or a prompt took a part
            self._correct(Work(work.logit_rows, work.logit_rows, *[work.context_tokens] * 2), chain_s / steps)

    def _correct(self, work: Work, pass_s: float) -> None:
        self.cost = self.cost.corrected(work, pass_s).forgiven(work, self._profiled).floored(self._least)


def work_in(segments: Sequence[Segment]) -> Work:
    return work_of([(len(own), start, logit_rows) for own, start, _, logit_rows, _, _ in segments])


def varied_tokens(count: int, vocab_size: int) -> list[int]:
    """For timing a pass. Equal tokens would wake the same few experts, and make a long draft look cheap."""
    return random.Random(0).choices(range(vocab_size), k=count)


def measure(
    model: Model, max_tokens: int, max_length: int, blocks: int, least: UnitPrices, *, thorough: bool = False
) -> CostModel:
    """Overwrites some of the model's KV, which has `blocks` in each group, and must hold `max_length` tokens.

    The quick form stops when passes have become slow and grow in step with their tokens.
    """
    stopwatch = _Stopwatch(model, careful=thorough or bool(model.buckets))

    def work(tokens: int, rows: int) -> list[Segment]:
        # A pass may have more tokens than one sequence may. Its parts then share blocks, which does no harm here.
        longest = min(max_length, 32 * BLOCK_TOKENS)
        counts = [min(tokens - first, longest) for first in range(0, tokens, longest)]
        segments = [
            Segment(varied_tokens(count, model.vocab_size), 0, stopwatch.row(range(blocks_for(count))), 0)
            for count in counts
        ]
        return [segments[0]._replace(logit_rows=min(rows, counts[0], _MOST_ROWS)), *segments[1:]]

    stopwatch.run(work(1, 1))  # the first pass pays for page faults and lazy set-up
    # The best k sits where the curve bends, so its points have to be close.
    steps = (step << power for power in range(max_tokens.bit_length()) for step in (2, 3))
    sizes = model.buckets or sorted({1, max_tokens, *(size for size in steps if size < max_tokens)})
    timed: dict[int, float] = {}
    for size in sizes:
        (timed[size],) = stopwatch.seconds(work(size, size))
        saturated = size >= _PROBE_TOKENS and timed[size] > _SATURATED * timed.get(size // 2, math.inf)
        if saturated and not thorough and sum(timed.values()) > _QUICK_S:
            break

    largest = max(size for size in timed if size <= _MOST_ROWS)
    more_rows = max(work_in(work(largest, largest)).logit_rows - 1, 1)
    row_s = min((timed[largest] - stopwatch.seconds(work(largest, 1))[0]) / more_rows, min(timed.values()) / 2)
    requests, width = _GRAPH_PROBE if model.buckets else (1, _PROBE_TOKENS if thorough else 4)
    width = min(width, max_tokens, max(max_length // 2, 1))
    context = min(_PROBE_CONTEXT, max_length - width)
    requests = min(requests, max_tokens // width, blocks // blocks_for(context + width))
    if thorough and not model.buckets:  # host memory that was never written reads faster than real KV would
        row = stopwatch.row(range(blocks_for(context)))
        for start in range(0, context, max_tokens):
            stopwatch.run([Segment([0] * min(max_tokens, context - start), start, row, 0)])
    one_s, wide_s = (_context_token_s(stopwatch, requests, tokens, context) for tokens in (1, width))
    pair_s = max((wide_s - one_s) / max(width - 1, 1), least.attention_pair_s)

    # The curve is what remains of each timing without the other terms.
    others = CostModel((1,), (0.0,), row_s, one_s - pair_s, pair_s).floored(least)
    rest = [max(total_s - others.pass_s(work_in(work(n, n))), total_s / 2) for n, total_s in timed.items()]
    curve = dict(zip(timed, CostModel(tuple(timed), tuple(rest)).without_dips().seconds, strict=True))
    if model.buckets:  # one token more than a bucket costs as much as the next
        curve |= {size + 1: curve[larger] for size, larger in pairwise(timed)}
    return others._replace(tokens=tuple(sorted(curve)), seconds=tuple(curve[size] for size in sorted(curve)))


class _Stopwatch:
    def __init__(self, model: Model, *, careful: bool) -> None:
        self._model = model
        self._careful = careful
        # Only a model that runs graphs samples within its pass.
        self._sampler = Sampler(_USUAL_SAMPLING, 0, model.vocab_size) if model.buckets else None

    def row(self, blocks: range) -> Row:
        return Row(self._model.kv_space.table(blocks), sampler=self._sampler)

    def run(self, segments: list[Segment]) -> float:
        launched = self._model.sample(segments)
        launched.result()
        return launched.busy_s

    def seconds(self, *passes: list[Segment]) -> list[float]:
        """Each pass's best time, since noise and a cold start only ever add. They take turns, so drift hits all alike.

        Quick passes are repeated most. Only a long prefill on a CPU, which takes seconds, may run just once.
        """
        least = 3 if self._careful else 2 if work_in(passes[0]).tokens <= _PROBE_TOKENS else 1
        rounds: list[list[float]] = []
        while len(rounds) < least or (len(rounds) < _MOST_REPEATS and sum(map(sum, rounds)) < _REPEATING_S):
            rounds.append([self.run(segments) for segments in passes])
        return [min(times_s) for times_s in zip(*rounds, strict=True)]


def _context_token_s(stopwatch: _Stopwatch, requests: int, width: int, context: int) -> float:
    """What each token of context adds to a pass. Each request has its own blocks, or they would be read from cache."""
    size = blocks_for(context + width)
    rows = [stopwatch.row(range(index * size, (index + 1) * size)) for index in range(requests)]
    near_s, far_s = stopwatch.seconds(*([Segment([0] * width, at, row, 1) for row in rows] for at in (0, context)))
    return (far_s - near_s) / (requests * context)
