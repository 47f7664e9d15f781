"""Progress on standard error: one live line on a terminal, and a line now and then anywhere else."""

import math
import shutil
import sys
import time
from collections.abc import Callable
from typing import Self, TextIO

Tell = Callable[[float, str], None]  # the share of a step that is done, and how it is going

_LIVE_S, _SPARSE_S = 0.1, 10.0


def tell_nobody(share: float, detail: str) -> None:
    pass


class Progress:
    def __init__(self, stream: TextIO | None = None, now_s: Callable[[], float] = time.monotonic) -> None:
        self._stream = stream or sys.stderr
        self._live = self._stream.isatty()
        self._now_s = now_s
        self._shown_s = -math.inf

    def step(self, name: str, *, minor: bool = False) -> Tell:
        """A log gets a line for each step, but for minor ones, which come in numbers."""

        def tell(share: float, detail: str) -> None:
            if self._now_s() - self._shown_s >= (_LIVE_S if self._live else _SPARSE_S):
                self._show(f"{name}: {min(share, 1):.0%}" + f", {detail}" * bool(detail))

        if self._live or not minor:
            self._show(name)
        return tell

    def note(self, line: str) -> None:
        """A line that stays."""
        self.clear()
        print(line, file=self._stream, flush=True)

    def clear(self) -> None:
        """Before anything else is printed."""
        if self._live:
            print("\r\x1b[K", end="", file=self._stream, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def _show(self, line: str) -> None:
        self._shown_s = self._now_s()
        if self._live:  # a line that wraps could not be erased
            line = f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K"
        print(line, end="" if self._live else "\n", file=self._stream, flush=True)
