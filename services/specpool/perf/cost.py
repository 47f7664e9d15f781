"""What a pass costs on a device, and what a block costs on a link."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

# A timing mostly moves the whole model: a device that drifts must not make the sizes in use look better or worse than
# the others. It moves the terms that it exercised a little further.
_SHARED_RATE, _OWN_RATE = 0.15, 0.08
_MOST_SURPRISE = 2.0  # one stall must not rewrite the model
_FORGIVING = 0.01  # of the way back to the profile, at each pass
_LINK_MEMORY = 0.8  # what is left of earlier transfers' weight after each new one
_LINK_HOPE = 0.98  # what is left of a link's cost each time that it is passed over


class Work(NamedTuple):
    """One forward pass."""

    tokens: int
    logit_rows: int
    context_tokens: int = 0  # KV that is read, summed over the sequences
    attention_pairs: int = 0  # each token times the tokens before it


def work_of(segments: Iterable[tuple[int, int, int]]) -> Work:
    """Each segment is a count of tokens, the position of the first, and a count of logit rows."""
    tokens = rows = context = pairs = 0
    for count, start, own_rows in segments:
        tokens, rows, context = tokens + count, rows + own_rows, context + start
        pairs += count * (start + count // 2)
    return Work(tokens, rows, context, pairs)


class UnitPrices(NamedTuple):
    """Seconds for each of Work's counts but the tokens."""

    logit_row_s: float
    context_token_s: float
    attention_pair_s: float


class CostModel(NamedTuple):
    """A curve over the tokens in a pass, plus a price for each of Work's other counts."""

    tokens: tuple[int, ...]  # rising
    seconds: tuple[float, ...]
    logit_row_s: float = 0.0
    context_token_s: float = 0.0
    attention_pair_s: float = 0.0

    def pass_s(self, work: Work) -> float:
        low, high, low_weight, high_weight = self._weights(work.tokens)
        rows_s, context_s, pairs_s = self._extras_s(work)
        return low_weight * self.seconds[low] + high_weight * self.seconds[high] + (rows_s + context_s + pairs_s)

    def prefill_s(self, start: int, end: int) -> float:
        """Device time for the positions from `start` to `end`, in passes large enough to be efficient."""
        count = max(end - start, 0)
        return count * (self.seconds[-1] / self.tokens[-1] + self.attention_pair_s * (start + end) / 2)

    def without_dips(self) -> "CostModel":
        """No pass costs more than a larger one, whatever noisy timings say."""
        return self._replace(seconds=tuple(accumulate(reversed(self.seconds), min))[::-1])

    def floored(self, least: UnitPrices) -> "CostModel":
        """A price is corrected in proportion to its part in a pass, so one near zero would stay there for ever."""
        return CostModel(self.tokens, self.seconds, *map(max, self[2:], least))

    def corrected(self, work: Work, measured_s: float) -> "CostModel":
        predicted_s = self.pass_s(work)
        surprise = min(max(measured_s / predicted_s, 1 / _MOST_SURPRISE), _MOST_SURPRISE)
        # No stall makes a pass quick, so one far below its prediction shows a profile that was disturbed.
        disturbance = min(measured_s / predicted_s / surprise, 1)

        shared, own_rate = disturbance * surprise**_SHARED_RATE, _OWN_RATE / predicted_s
        low, high, low_weight, high_weight = self._weights(work.tokens)
        seconds = [value * shared for value in self.seconds]
        seconds[low] *= surprise ** (own_rate * low_weight * self.seconds[low])
        seconds[high] *= surprise ** (own_rate * high_weight * self.seconds[high])
        parts = zip(self[2:], self._extras_s(work), strict=True)
        prices = [price * shared * surprise ** (own_rate * part_s) for price, part_s in parts]
        return CostModel(self.tokens, tuple(seconds), *prices)

    def forgiven(self, work: Work, profiled: "CostModel") -> "CostModel":
        """Moves sizes that look dearer than in the profile, beside this one, a little back.

        A size that was in use during a bad spell would otherwise never be chosen, and so never be timed, again.
        """
        scale = self.pass_s(Work(work.tokens, 0)) / profiled.pass_s(Work(work.tokens, 0))
        pairs = zip(self.seconds, profiled.seconds, strict=True)
        seconds = [now - _FORGIVING * (now - scale * then) if now > scale * then else now for now, then in pairs]
        return CostModel(self.tokens, tuple(seconds), *self[2:])

    def _extras_s(self, work: Work) -> tuple[float, float, float]:
        return (
            self.logit_row_s * work.logit_rows,
            self.context_token_s * work.context_tokens,
            self.attention_pair_s * work.attention_pairs,
        )

    def _weights(self, tokens: int) -> tuple[int, int, float, float]:
        """The curve is flat before its first point, and in proportion to the tokens after its last."""
        high = bisect_left(self.tokens, tokens)
        if high == 0:
            return 0, 0, 0.0, 1.0
        if high == len(self.tokens):
            return high - 1, high - 1, 0.0, tokens / self.tokens[-1]
        share = (tokens - self.tokens[high - 1]) / (self.tokens[high] - self.tokens[high - 1])
        return high - 1, high, 1 - share, share


def round_s(cost: CostModel, role: str, requests: int, k: int, context: int) -> float:
    """One batch of running requests: a draft takes k narrow passes, and a target one wide pass."""
    passes, width = (max(k, 1), 1) if role == "draft" else (1, k + 1)
    tokens = requests * width
    return passes * cost.pass_s(Work(tokens, tokens, requests * context, tokens * context))


def merge_saving_s(cost: CostModel, role: str, ready: int, away: int, k: int, context: int) -> float:
    """How much sooner one batch ends than two. Waiting less than this for the requests that are away pays."""
    apart_s = round_s(cost, role, ready, k, context) + round_s(cost, role, away, k, context)
    return apart_s - round_s(cost, role, ready + away, k, context)


@dataclass
class LinkCost:
    """Seconds for each block that a worker pulls, over its recent transfers. Free until one has been timed."""

    _seconds: float = 0.0
    _blocks: float = 0.0

    @property
    def block_s(self) -> float:
        return self._seconds / self._blocks if self._blocks else 0.0

    def record(self, blocks: int, seconds: float) -> None:
        self._seconds = self._seconds * _LINK_MEMORY + seconds
        self._blocks = self._blocks * _LINK_MEMORY + blocks

    def passed_over(self) -> None:
        """A link that is never used is never timed again, so each refusal makes it look a little better."""
        self._seconds *= _LINK_HOPE
