"""A worker's part in replacing one pool by another: when it turns ready, and how the last target leaves."""

import asyncio
import contextlib
import logging

from specpool.cluster.cards import LOOKS_TO_BE_SURE, holdup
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
        doubts = 0
        while self.holdup:
            with contextlib.suppress(UnavailableError):
                pool, cards = await self._pool.cards()
                if cause := holdup(self._pool.member.role, pool, cards):
                    if cause != self.holdup:
                        logger.info("not ready yet: %s", cause)
                    self.holdup, doubts = cause, LOOKS_TO_BE_SURE
                elif doubts and not any(card.targets for card in cards if card.pool != pool):
                    doubts -= 1
                else:
                    self.holdup = None
            await asyncio.sleep(RENEW_S)

    async def await_last_requests(self) -> None:
        """For a target that has said that it is leaving. Requests that are in the pool can go to no other pool, so if
        no peer stays, it serves until every gateway has seen that and has none left.

        Raises if Redis is away at the start, since peers can take its requests without that.
        """
        is_last, doubts = not await self._has_heir(), LOOKS_TO_BE_SURE
        while is_last and doubts:
            with contextlib.suppress(UnavailableError):
                gateways = await self._pool.gateways()
                if gateways and all(each.draining and not each.active_requests for each in gateways):
                    return
                is_last, doubts = not await self._has_heir(), LOOKS_TO_BE_SURE if gateways else doubts - 1
            await asyncio.sleep(RENEW_S)

    async def _has_heir(self) -> bool:
        return any(each.status.role == "target" and each.is_staying for each in await self._pool.workers())
