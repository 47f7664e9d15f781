"""Whether the pool can serve, and what its targets can take."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping

from specpool.errors import AbandonedError, UnavailableError
from specpool.gateway.admission import ModelLimits
from specpool.gateway.dispatch import Dispatcher
from specpool.v1.common_pb2 import WorkerStatus

_CHECK_S = 0.1


class Readiness:
    def __init__(self, dispatcher: Dispatcher, awaited: Mapping[str, int]) -> None:
        """`awaited` counts, by role, the workers that must have joined before the gateway is first ready.

        If it names a role, a target is awaited too. If it is empty, requests are taken from the start.
        """
        self._dispatcher = dispatcher
        self._awaited = awaited
        self._has_opened = not awaited
        self._last_targets: list[WorkerStatus] = []  # empty until the gateway has first had one in reach
        self._line = asyncio.Lock()  # requests that wait for the first target keep their order, and only one polls

    def obstacle(self) -> str | None:
        """Why a request cannot be served now, if it cannot."""
        if obstacle := self._dispatcher.roster.mismatch or self._dispatcher.obstacle():
            return obstacle
        self._last_targets = self._targets() or self._last_targets  # on /readyz's thread, they may just have gone
        # Kubernetes ends an old gateway when a new one is ready, and that may be holding requests for the next target.
        counts = {"target": self._dispatcher.roster.staying_targets, "draft": self._dispatcher.count("draft")}
        if not (self._has_opened or (counts["target"] and all(counts[role] >= n for role, n in self._awaited.items()))):
            return "workers are still starting"
        self._has_opened = True
        return None

    def refusal(self, *, is_relayed: bool = False) -> str | None:
        """Why a request is not even taken. Those that come during an outage wait for its end, as older ones do.
        So do those from another pool's gateway, which come before this one is ready."""
        obstacle = self.obstacle()
        if obstacle and (self._has_opened or is_relayed) and not self._dispatcher.roster.mismatch:
            return self._dispatcher.outage
        return obstacle

    def check(self, *, is_relayed: bool = False) -> None:
        if refusal := self.refusal(is_relayed=is_relayed):
            is_final = refusal == self._dispatcher.outage and self._has_opened
            raise AbandonedError(refusal) if is_final else UnavailableError(refusal)

    @contextlib.asynccontextmanager
    async def patience(self) -> AsyncIterator[None]:
        """For one request's wait for a target."""
        try:
            async with asyncio.timeout(outage_s := self._dispatcher.outage_s):
                yield
        except TimeoutError:
            raise AbandonedError(f"gave up after {outage_s:g} s: {self.obstacle() or 'no target stays'}") from None

    async def bounds(self, *, is_relayed: bool = False) -> ModelLimits:
        """Only a target can tell them, so this waits for the first."""
        self.check(is_relayed=is_relayed)
        if not self._last_targets:
            async with self.patience(), self._line:
                self.check(is_relayed=is_relayed)  # whatever refused the one before it refuses it too, without a pause
                while not self._last_targets:
                    await asyncio.sleep(_CHECK_S)
                    self.check(is_relayed=is_relayed)
        targets = self._last_targets
        sizes = min(each.max_model_len for each in targets), min(each.vocab_size for each in targets)
        return ModelLimits(*sizes, self.adapters() or ())

    def adapters(self) -> tuple[str, ...] | None:
        """The names that any target has, or had before an outage. None until there has been a target."""
        if not (targets := self._targets() or self._last_targets):
            return None
        return tuple(sorted({each.name for target in targets for each in target.adapters}))

    def max_model_len(self) -> int | None:
        return min((target.max_model_len for target in self._targets()), default=None)

    def emulated_slowdown(self) -> float:
        return max((target.emulated_slowdown for target in self._targets()), default=0)

    def _targets(self) -> list[WorkerStatus]:
        return [worker for worker in self._dispatcher.workers if worker.role == "target"]
