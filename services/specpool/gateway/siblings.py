"""The other pools of a gateway's service, and which pool gets each new request."""

import asyncio
import contextlib
import logging
import random
from collections.abc import Sequence

from specpool.cluster.cards import LOOKS_TO_BE_SURE, Card, by_pool, predecessor
from specpool.cluster.request_pool import RequestPool
from specpool.core.node import RENEW_S
from specpool.errors import UnavailableError
from specpool.gateway.dispatch import Dispatcher
from specpool.gateway.outline import Outline
from specpool.gateway.readiness import Readiness
from specpool.gateway.relay import Relay

logger = logging.getLogger(__name__)

HERE = Card()


class Siblings:
    def __init__(
        self,
        pool: RequestPool,
        dispatcher: Dispatcher,
        readiness: Readiness,
        relay: Relay,
        address: str,
        names: Sequence[str],
    ) -> None:
        self.relay = relay
        self.is_draining = False
        self.holdup: str | None = "it has not looked for other pools yet"  # any thread may read this
        self._pool = pool
        self._dispatcher = dispatcher
        self._readiness = readiness
        self._address = address
        self._names = names
        self._cards: list[Card] = []  # of other pools
        self._is_open = False
        self._doubts = LOOKS_TO_BE_SURE
        self._news = asyncio.Event()

    @property
    def names(self) -> set[str]:
        return {name for card in self._cards for name in card.names}

    async def run(self) -> None:
        while True:
            with contextlib.suppress(UnavailableError):
                pool, cards = await self._pool.cards(self._own_card())
                self._cards = [card for card in cards if card.pool != pool]
                if not self._is_open:
                    self._await_turn(predecessor(pool, cards))
            await self.relay.connect(self._cards)
            self._news.set()
            self._news = asyncio.Event()
            await asyncio.sleep(RENEW_S)

    def choose(self, outline: Outline, *, is_relayed: bool) -> Card | None:
        """The gateway that gets a request, which may be this one: HERE. None while it has to wait for a pool with a
        target, since a request that has been tokenized belongs to its pool for good."""
        if self._dispatcher.roster.staying_targets and (is_relayed or not self._cards):
            return HERE
        if is_relayed and (self.is_draining or any(card.targets for card in self._cards)):
            raise UnavailableError("its pool has no target")  # so its sender chooses again
        if not is_relayed and (card := self._draw(outline)):
            return card
        if self.is_draining and any(card.is_open and not self.relay.reaches(card) for card in self._cards):
            raise UnavailableError("this gateway's pool has been replaced, and it cannot reach the new gateways")
        self._readiness.check(is_relayed=is_relayed)
        return None

    async def next_look(self) -> None:
        await self._news.wait()

    def forget(self, card: Card) -> None:
        """Until the next look."""
        self._cards = [each for each in self._cards if each.address != card.address]

    def _draw(self, outline: Outline) -> Card | None:
        own, reached = self._own_card(), [c for c in self._cards if not c.is_draining and self.relay.reaches(c)]
        named = [card for card in (own, *reached) if outline.model in ("", *card.names)] or [own]
        able = [card for card in named if card.model_id == outline.model_id] or named
        if pools := [card for card in by_pool(able).values() if card.targets]:
            (best,) = random.choices(pools, [card.weight for card in pools])
            return HERE if best is own else random.choice([c for c in able if c.pool == best.pool and c.targets])
        # They outlast this one, and have the targets to come.
        return random.choice(reached) if self.is_draining and reached else None

    def _await_turn(self, earlier: str | None) -> None:
        """Turning ready lets Kubernetes end the earlier pool's gateways, without which its targets are of no use."""
        self._doubts = LOOKS_TO_BE_SURE if earlier else max(self._doubts - 1, 0)
        if earlier and self.holdup != (holdup := f"it is to replace the pool {earlier!r}, which still has targets"):
            logger.info("not ready yet: %s. It takes the requests that are passed to it", holdup)
            self.holdup = holdup
        if not self._doubts:
            self.holdup, self._is_open = None, not self._readiness.refusal()

    def _own_card(self) -> Card:
        dispatcher, roster = self._dispatcher, self._dispatcher.roster
        return Card(
            address=self._address,
            names=[*self._names, *(self._readiness.adapters() or ())],
            model_id=next((each.model_id for each in dispatcher.workers if each.role == "target"), ""),
            targets=roster.staying_targets if dispatcher.core.peers else 0,
            drafts=roster.remote_drafts,
            requests=dispatcher.entered_requests * roster.counts["gateway"],
            is_open=self._is_open,
            is_draining=self.is_draining,
        )
