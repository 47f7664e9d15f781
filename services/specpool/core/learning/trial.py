"""Shares requests out among versions, and decides from their acceptance which to keep."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from specpool.core.learning.lineup import Lineup

_CANDIDATE_SHARE, _PREVIOUS_SHARE = 0.45, 0.1
_LEAST_REQUESTS = 8  # on each side
_WINDOW_REQUESTS = 600  # on both sides together. A candidate that has not won by then is rejected
_LEAST_GAIN = 0.005
# In standard errors. It is wide because the evidence is looked at again and again.
_MARGIN = 3.0


class Evidence(NamedTuple):
    """How one request's draft tokens have fared."""

    version: str
    right: int
    tested: int


class _Comparison:
    """Both sides' requests come from one stretch of time, so a change in the traffic falls on them alike."""

    def __init__(self, rival: str, promoted: str) -> None:
        self.pair = rival, promoted
        self._window = deque[Evidence](maxlen=_WINDOW_REQUESTS)

    @property
    def is_full(self) -> bool:
        return len(self._window) == _WINDOW_REQUESTS

    def add(self, evidence: Evidence) -> None:
        if evidence.version in self.pair:
            self._window.append(evidence)

    def lead(self) -> tuple[float, float]:
        """The least and the most by which the rival's acceptance may be above the promoted version's."""
        sides = [[each for each in self._window if each.version == version] for version in self.pair]
        if (fewest := min(map(len, sides))) < _LEAST_REQUESTS:
            return -1.0, 1.0
        (rival, rival_variance), (promoted, promoted_variance) = map(_acceptance, sides)
        margin = _MARGIN + (_MARGIN**3 + _MARGIN) / (4 * (fewest - 1))  # Student's t, to the first order
        error = margin * math.sqrt(rival_variance + promoted_variance)
        return rival - promoted - error, rival - promoted + error


def _acceptance(requests: Sequence[Evidence]) -> tuple[float, float]:
    """With its variance. A request's tokens are right or wrong together, so each request is one observation."""
    right, tested = sum(each.right for each in requests), sum(each.tested for each in requests)
    share, count = right / tested, len(requests)
    between = sum((each.right - share * each.tested) ** 2 for each in requests) / tested**2 * count / (count - 1)
    smoothed = (right + 1) / (tested + 2)  # a few requests may agree by luck, and are then no surer than their tokens
    return share, max(between, smoothed * (1 - smoothed) / tested)


class Trial:
    """The candidate and the previous version are each compared with the promoted one."""

    def __init__(self) -> None:
        self.lineup = Lineup()
        self._candidate = self._previous = _Comparison("", "")

    def follow(self, lineup: Lineup) -> None:
        self.lineup = lineup
        if self._candidate.pair != (pair := (lineup.candidate, lineup.promoted)):
            self._candidate = _Comparison(*pair)
        if self._previous.pair != (pair := (lineup.previous, lineup.promoted)):
            self._previous = _Comparison(*pair)

    def part_for(self, lot: float) -> str:
        """`lot` is uniform from 0 to 1."""
        if self.lineup.candidate and lot < _CANDIDATE_SHARE:
            return "candidate"
        return "previous" if self.lineup.promoted and lot >= 1 - _PREVIOUS_SHARE else "promoted"

    def add(self, evidence: Evidence) -> None:
        for comparison in {self._candidate, self._previous} if evidence.tested else ():
            comparison.add(evidence)

    def verdict(self) -> Lineup:
        """What the lineup should be."""
        lineup = self.lineup
        if lineup.promoted and self._previous.lead()[0] > 0:
            return lineup.without(lineup.promoted)
        if lineup.candidate:
            least, most = self._candidate.lead()
            if least > 0:
                return lineup.promoting()
            if most < _LEAST_GAIN or self._candidate.is_full:
                return lineup.without(lineup.candidate)
        return lineup
