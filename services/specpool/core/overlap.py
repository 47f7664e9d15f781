"""Whether and when to plan a step while the one before is still running."""

_GAP_RATE, _MOST_SURPRISE = 0.2, 2.0
_LEAST_WAKING_S, _MOST_WAKING_S = 0.0003, 0.002  # two threads wake each other between steps
TIMER_S = 0.001  # about what a timer can keep to
# Of a step. An answer's end shows a step late, and a new request may just miss a step that was planned early.
_WASTE = 0.02


class Overlap:
    """Planning early spares the device the *gap* in which the host takes in one step and plans the next.

    The price is paid by any request that needs its last token for a draft or a grammar: it misses that step.
    """

    def __init__(self) -> None:
        self.free_s = 0.0  # when the device should have ended all that it has been given
        self._gap_s = self._waking_s = _LEAST_WAKING_S

    @property
    def due_s(self) -> float:
        """As late as is safe, so that the step takes in all that becomes ready."""
        return self.free_s - 2 * self._gap_s - TIMER_S

    def launched(self, now_s: float, expected_s: float) -> None:
        self.free_s = max(self.free_s, now_s) + expected_s

    def woke(self, waking_s: float) -> None:
        """Takes the time that a step on an idle device has spent neither there nor on a core."""
        self._waking_s += _GAP_RATE * (min(max(waking_s, _LEAST_WAKING_S), _MOST_WAKING_S) - self._waking_s)

    def finished(self, now_s: float, gap_s: float, running_s: float) -> None:
        """`running_s` is how long any step that is still running should take."""
        self.free_s = now_s + running_s
        self._gap_s += _GAP_RATE * (min(gap_s + self._waking_s, _MOST_SURPRISE * self._gap_s) - self._gap_s)

    def gain(self, step_s: float) -> float:
        """For each request in a step that is planned early, in steps. Below 0 if that never pays."""
        return min(self._gap_s, step_s) / max(self._gap_s, step_s) - _WASTE
