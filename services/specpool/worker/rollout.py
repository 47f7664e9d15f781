"""A worker's part in replacing one pool by another: when it turns ready, and how the last target leaves."""

import asyncio
import contextlib
import logging

from specpool.cluster.cards import holdup
from specpool.cluster.request_pool import RequestPool
from specpool.core.node import RENEW_S
from specpool.errors import UnavailableError

logger = logging.getLogger(__name__)


class Rollout:
    def __init__(self, pool: RequestPool) -> None:
        self.holdup: str | None = "it has not looked for other pools yet"  # any thread may read this
        self._pool = pool

    async def await_turn(self) -> None:
        """The worker serves meanwhile. Once it has been ready, it stays so."""
        while self.holdup:
            with contextlib.suppress(UnavailableError):
                before, self.holdup = self.holdup, holdup(self._pool.member.role, *await self._pool.cards())
                if self.holdup not in (None, before):
                    logger.info("not ready yet: %s", self.holdup)
            await asyncio.sleep(RENEW_S)

    async def await_last_requests(self) -> None:
        """For a target that has said that it is leaving. Requests that are in the pool can go to no other pool, so if
        no peer stays, it serves until every gateway has seen that and has none left."""
        while not any(each.status.role == "target" and each.is_staying for each in await self._pool.workers()):
            if all(each.draining and not each.active_requests for each in await self._pool.gateways()):
                return
            await asyncio.sleep(RENEW_S)
