"""Simulated time."""

import heapq
import itertools
import math
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")


class Bell:
    """What a process blocks on, until it is rung or `until_s`."""

    def __init__(self) -> None:
        self.until_s = math.inf
        self.wake: Callable[[], None] | None = None


Process = Generator[float | Bell, None, Result]  # yields the time at which to go on, or a bell


class Clock:
    """Events that fall at the same time run in the order in which they were set."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()

    def at(self, time_s: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (max(time_s, self.now_s), next(self._numbers), action))

    def start(self, process: Process[None]) -> None:
        def resume() -> None:
            awaited = next(process, None)
            if isinstance(awaited, Bell):
                self._block(awaited, resume)
            elif awaited is not None:
                self.at(awaited, resume)

        self.at(self.now_s, resume)

    def step(self) -> None:
        self.now_s, _, action = heapq.heappop(self._events)
        action()

    def _block(self, bell: Bell, resume: Callable[[], None]) -> None:
        def wake() -> None:
            if bell.wake is wake:  # or the time of an earlier wait has run out
                bell.wake = None
                self.at(self.now_s, resume)

        bell.wake = wake
        self.at(bell.until_s, wake)
