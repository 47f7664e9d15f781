"""Where a pool's load is heading. Pods take a while to arrive, so a plan is for the load that they will meet."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from statistics import correlation, linear_regression

from specpool.perf.capacity import Demand

_LEAST_WINDOWS, _MOST_WINDOWS = 3, 6  # that a line is fitted to
_LEAST_CORRELATION = 0.55
_MOST_GROWTH = 1.5
_JUMP, _JUMP_DEVIATIONS = 0.5, 4  # within a window: of the requests, and of their chance variation


class Trend:
    def __init__(self) -> None:
        self._seen: deque[tuple[float, Demand]] = deque()
        self._calm_from_s = -math.inf

    def ahead(self, now_s: float, demand: Demand, window_s: float, lead_s: float) -> Demand:
        """The demand after `lead_s`, if it has been rising steadily, and otherwise as it is."""
        seen = self._seen
        seen.append((now_s, demand))
        while seen[0][0] < now_s - _MOST_WINDOWS * window_s:
            seen.popleft()
        # A jump says nothing of what follows it, and neither does a queue that has begun to pile up.
        before = next(each.requests for then_s, each in seen if then_s >= now_s - window_s)
        if abs(demand.requests - before) > max(_JUMP * before, _JUMP_DEVIATIONS * math.sqrt(before)):
            self._calm_from_s = now_s + window_s
        calm = [(then_s - now_s, each) for then_s, each in seen if then_s >= self._calm_from_s]
        if not calm or (span_s := -calm[0][0]) < _LEAST_WINDOWS * window_s:
            return demand
        # Clients that wait for their answers take more tokens from a pool that has grown, but are no more in number.
        times_s, lead_s = [then_s for then_s, _ in calm], min(lead_s, span_s)
        series = [each.requests for _, each in calm], [each.tokens_per_s for _, each in calm]
        if (growth := min(_growth(times_s, values, lead_s) for values in series)) <= 1:
            return demand
        return replace(demand, requests=demand.requests * growth, tokens_per_s=demand.tokens_per_s * growth)


def _growth(times_s: Sequence[float], values: Sequence[float], lead_s: float) -> float:
    if not values[-1] or math.isclose(min(values), max(values)) or correlation(times_s, values) < _LEAST_CORRELATION:
        return 1
    slope, present = linear_regression(times_s, values)
    return min((present + slope * lead_s) / values[-1], _MOST_GROWTH)
