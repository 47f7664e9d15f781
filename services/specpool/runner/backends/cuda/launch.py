"""A pass that the device has been given, and that the host has yet to wait for."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Generic, TypeVar

from specpool.runner.backends.cuda.streams import Event

Outcome = TypeVar("Outcome")

_POLL_S = 0.00025


@dataclass(slots=True)
class Launch(Generic[Outcome]):
    """The device reaches `start` only when the pass before has ended, so time in its queue is not counted."""

    start: Event
    end: Event
    join_ranks: Callable[[], object]
    read: Callable[[], Outcome]  # from pinned memory that is this launch's alone
    guarded: Callable[[], AbstractContextManager[None]]
    busy_s: float = 0.0

    def poll_s(self) -> float:
        try:
            return 0.0 if self.end.is_reached() else _POLL_S
        except RuntimeError:
            return 0.0

    def wait(self) -> None:
        # A fault stays with its CUDA context, and a rank's error with its future, so `result` meets it again.
        with contextlib.suppress(Exception):
            self.end.wait()
            self.join_ranks()

    def result(self) -> Outcome:
        with self.guarded():
            self.end.wait()
            self.join_ranks()
            self.busy_s = self.end.seconds_since(self.start)
        return self.read()
