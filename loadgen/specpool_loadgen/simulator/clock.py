"""Simulated time."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any

Action = Callable[..., object]


class Clock:
    """Events that fall at the same time run in the order in which they were set."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Action, tuple[Any, ...]]] = []
        self._numbers = itertools.count()

    def read(self) -> float:
        return self.now_s

    def at(self, time_s: float, action: Action, *args: object) -> None:
        heapq.heappush(self._events, (max(time_s, self.now_s), next(self._numbers), action, args))

    def after(self, delay_s: float, action: Action, *args: object) -> None:
        self.at(self.now_s + delay_s, action, *args)

    def step(self) -> None:
        self.now_s, _, action, args = heapq.heappop(self._events)
        action(*args)

    def run(self, seconds: float, until: Callable[[], object] = lambda: False) -> None:
        """Runs for so long, or until the condition holds."""
        end_s = self.now_s + seconds
        while not until():
            if not self._events or self._events[0][0] > end_s:
                self.now_s = end_s
                return
            self.step()
