"""The right to use a worker's one transfer thread."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from specpool.runner.kv import copy_on_one_core

Result = TypeVar("Result")


class TransferTurn:
    """Turns are given in the order that they are asked for. It belongs to the event loop."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._wanted_by = 0
        self._thread = ThreadPoolExecutor(1, "transfer", initializer=copy_on_one_core)

    @property
    def free(self) -> bool:
        """Whether `take` would not wait."""
        return self._wanted_by == 0

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        self._wanted_by += 1
        try:
            async with self._lock:
                yield
        finally:
            self._wanted_by -= 1

    async def run(self, work: Callable[[], Result]) -> Result:
        """Outlasts cancellation, because the caller's blocks must stay pinned for as long as the thread uses them."""
        running = asyncio.wrap_future(self._thread.submit(work))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            await asyncio.gather(running, return_exceptions=True)
            raise
