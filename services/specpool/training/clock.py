"""A run's time, over all the processes that have worked on it, and the request to stop."""

import math
import time
from collections.abc import Callable

Tell = Callable[[float, str], None]  # the share of a stage that is done, and how it is going

_RECORD_EVERY_S = 10.0


class Stopped(BaseException):
    """The run was asked to stop, and can resume."""


class Clock:
    def __init__(
        self,
        max_minutes: float | None,
        spent_s: float,
        record: Callable[[float], None],
        should_stop: Callable[[], bool],
        now_s: Callable[[], float] = time.monotonic,
    ) -> None:
        self.limit_s = 60 * max_minutes if max_minutes else math.inf
        self._record, self._should_stop, self._now_s = record, should_stop, now_s
        self._began_s, self._recorded_s = now_s() - spent_s, spent_s

    @property
    def spent_s(self) -> float:
        return self._now_s() - self._began_s

    @property
    def share(self) -> float:
        """The share of the time limit that is spent."""
        return self.spent_s / self.limit_s

    def tick(self) -> None:
        """Called wherever the work can be left."""
        stops, spent_s = self._should_stop(), self.spent_s
        if stops or spent_s - self._recorded_s >= _RECORD_EVERY_S:
            self._record(spent_s)
            self._recorded_s = spent_s
        if stops:
            raise Stopped
