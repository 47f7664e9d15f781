"""What the pools of one service tell each other, so that one can replace another under load.

Their protocols may differ, so a card's fields can only be added to. It has no I/O.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Self

from specpool.core.node import LEASE_S, RENEW_S

VERSION = 1  # in the keys
LOOKS_TO_BE_SURE = round(LEASE_S / RENEW_S)  # that nobody is there: a Redis that restarts forgets everyone for a moment
_SLACK = 4  # requests for each target, below which the load hardly bears on a pool's share


@dataclass(frozen=True)
class Card:
    """One gateway, and its pool as it sees that."""

    pool: str = ""  # with its protocol
    address: str = ""  # for relayed requests
    names: Sequence[str] = ()  # that a request may give as its model
    model_id: str = ""
    targets: int = 0  # that are not about to leave
    drafts: int = 0
    requests: int = 0  # its own, times the pool's gateways
    is_open: bool = False  # it has been ready, so clients may be calling it
    is_draining: bool = False

    @property
    def weight(self) -> float:
        """The pool's part of new requests goes by its targets, and falls if they cannot keep up."""
        return self.targets / (_SLACK + self.requests / max(self.targets, 1))

    def pack(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        given = json.loads(packed)
        return cls(**{each.name: given[each.name] for each in fields(cls) if each.name in given})


def by_pool(cards: Sequence[Card]) -> dict[str, Card]:
    """For each pool, the gateway that sees the most targets."""
    return {card.pool: card for card in sorted(cards, key=lambda card: card.targets)}


def predecessor(pool: str, cards: Sequence[Card]) -> str | None:
    """Another pool that clients call and that still has targets. Its gateways must outlast those."""
    return next((card.pool for card in cards if card.pool != pool and card.is_open and card.targets), None)


def holdup(role: str, pool: str, cards: Sequence[Card]) -> str | None:
    """Why a new worker should not count as ready yet, if that would cost the service one of another pool."""
    others = by_pool(cards)
    own = others.pop(pool, Card())
    if not (targets := sum(card.targets for card in others.values())):
        return None
    if not own.targets:
        return "it is to replace another pool, and no gateway of its own has a target yet"
    # Drafts load sooner than targets, and would otherwise leave the old targets with none.
    if role == "draft" and max(own.drafts, 1) * targets > sum(card.drafts for card in others.values()) * own.targets:
        return "its pool has its share of the drafts, until more targets have changed over"
    return None
