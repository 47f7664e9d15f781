"""The rules of placement: which of a few workers gets a request, and when one moves. They serve both roles."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import msgpack

from specpool.core.kv_cache import BLOCK_TOKENS
from specpool.core.scheduler import Room
from specpool.limits import MAX_SPECULATION
from specpool.perf.cost import CostModel, round_s
from specpool.spec_decode.proposer import MODEL

_TIE, _START_TIE = 1.05, 1.25
_MOVE_MARGIN = 1.15  # or noise in the cost models would send requests back and forth
_LEAST_EXPECTED_TOKENS, _LEAST_PLACED_TOKENS = 128, 64  # of an answer: to draft for it, and to place it
# Targets that share a draft worker wait for each other's batches and messages. Each doubling of their number adds about
# this share of a round.
_SHARING = 0.15
# A target that uses two pays for the messages of both, so it keeps to one. This is what that is worth, in such
# doublings. At 1, two targets would share one draft worker while another stood idle.
_SCATTERING = 0.75
_MOST_MOVES = 32  # at a time, unless the holder is draining


def expected_tokens(generated: int, tokens_left: int, least: int = _LEAST_EXPECTED_TOKENS) -> int:
    """max_tokens is often far too high, so an answer is expected to go on for about as long as it has."""
    return min(tokens_left, max(generated, least))


@dataclass(frozen=True)
class Load:
    """What a worker tells those that dial it."""

    id: str
    role: str
    address: str
    kv_id: str  # equal where KV blocks are interchangeable
    max_length: int
    batch_size: int
    cost: CostModel
    pull_block_s: float
    room: Room
    requests: int  # counting those on their way here
    prefill_tokens: int  # still to compute
    k: int  # in its last batch
    context: int  # the mean, in its last batch
    score: tuple[float, float] = (0.0, 0.0)  # a draft's recent hits and trials
    draining: bool = False  # it is about to leave or has stalled, and has no room
    device: str = ""  # the name of one that it shares
    partner: str = ""  # the only target that a draft worker serves, if any
    callers: int = 0  # the members that have dialed it
    own: int = 0  # of a draft worker's requests, those of the target that reads this
    is_pinned: bool = False  # its requests move only if it is draining
    queue_room: Room | None = None  # what a target keeps for the queues, while it tells of no `room`
    # A draft worker's, as in its status.
    model_id: str = ""
    method: str = MODEL
    reads_features: bool = False
    block_tokens: int = 0
    most_k: int = MAX_SPECULATION

    def pack(self) -> bytes:
        return bytes(msgpack.packb(vars(self)))

    @classmethod
    def unpack(cls, packed: bytes) -> "Load":
        """Releases meet during an upgrade: unknown fields are ignored, and missing ones take their defaults."""
        fields: dict[str, Any] = msgpack.unpackb(packed, use_list=False)
        fields |= {"cost": CostModel(*fields["cost"]), "room": Room(*fields["room"])}
        fields["queue_room"] = Room(*kept) if (kept := fields.get("queue_room")) else None
        return cls(**{name: value for name, value in fields.items() if name in cls.__dataclass_fields__})

    def round_time_s(self, requests: int, like: "Load") -> float:
        """How long this worker would take to give one round each to so many requests, shaped like `like`'s."""
        batch = min(requests, self.batch_size)
        return round_s(self.cost, self.role, batch, like.k, like.context) * requests / batch if batch else 0.0


class Offer(NamedTuple):
    """A request that a worker could take."""

    key: str
    length: int
    generated: int
    tokens_left: int
    cached: Mapping[str, int]  # by worker: how many of its tokens probably have KV there
    last_holder: str = ""
    tenant: str = ""
    priority: int = 0
    age_s: float = 0.0  # since it reached its gateway
    adapter: str = ""  # as in its ticket

    def rounds_left(self, k: int) -> float:
        return expected_tokens(self.generated, self.tokens_left, _LEAST_PLACED_TOKENS) / (1 + k / 2)


class Policy(Protocol):
    keeps: bool  # whether a worker goes on holding a request after its round
    partner: str  # the only target that a draft worker serves, if any
    is_pinned: bool  # whether its requests move only if it is draining

    def place(self, loads: Sequence[Load], offer: Offer) -> Load | None:
        """The worker to give a request to, if any can take it."""

    def pulls(
        self, cost: CostModel, block_s: float, start: int, blocks: int, queued_blocks: int, requests: int
    ) -> bool:
        """Whether to pull a request's missing blocks from a peer, rather than compute them."""

    def shed(self, holder: Load, peers: Sequence[Load], offers: Sequence[Offer]) -> list[tuple[str, Load]]:
        """Which of the holder's requests should move, and where. `offers` may be one caller's part of them."""


class Pooled:
    """Each request goes where it is predicted to finish soonest."""

    keeps = True
    partner = ""
    is_pinned = False

    def place(self, loads: Sequence[Load], offer: Offer) -> Load | None:
        return self.best([load for load in loads if can_hold(load, offer)], offer, loads)

    def best(self, able: Sequence[Load], offer: Offer, sources: Sequence[Load]) -> Load | None:
        if len(able) < 2:
            return next(iter(able), None)
        like = max(able, key=lambda load: load.requests)
        starts_s = [start_of(load, offer, sources).seconds for load in able]
        finishes_s = [_finish_s(load, offer, like) + start_s for load, start_s in zip(able, starts_s, strict=True)]
        if own := sum(load.own for load in able):
            main = max(able, key=lambda load: load.own)
            callers = (
                math.log2(1 + (load.requests - load.own) / own) + _SCATTERING * (load is not main) for load in able
            )
            each_s = offer.rounds_left(like.k) * _SHARING * main.round_time_s(main.requests, like)
            finishes_s = [finish_s + each_s * count for finish_s, count in zip(finishes_s, callers, strict=True)]
        # Cost models are noisy and a prompt's cost is not, so a near tie goes to whoever can start much sooner,
        # and then to the target with fewer requests.
        near = [index for index, finish_s in enumerate(finishes_s) if finish_s <= min(finishes_s) * _TIE]
        soonest_s = min(starts_s[index] for index in near) * _START_TIE
        crowds = [load.requests if load.role == "target" else 0 for load in able]
        return able[min(near, key=lambda index: (starts_s[index] > soonest_s, crowds[index], finishes_s[index]))]

    def pulls(
        self, cost: CostModel, block_s: float, start: int, blocks: int, queued_blocks: int, requests: int
    ) -> bool:
        """A pull keeps one request waiting, behind those queued. Recomputing holds up all the worker's `requests`."""
        return (blocks + queued_blocks) * block_s < requests * cost.prefill_s(start, start + blocks * BLOCK_TOKENS)

    def shed(self, holder: Load, peers: Sequence[Load], offers: Sequence[Offer]) -> list[tuple[str, Load]]:
        heirs = {peer.id: peer for peer in peers if peer.room.fits(1)}
        if not (heirs and offers) or ((self.is_pinned or holder.is_pinned) and not holder.draining):
            return []

        def round_there_s(heir: Load) -> tuple[float, int]:
            return heir.round_time_s(heir.requests + 1, holder), heir.requests

        best = min(heirs.values(), key=round_there_s)
        if not (holder.draining or _round_saving_s(best, holder)):
            return []
        # Others act on the same loads meanwhile: the holder's other callers, and peers that are as busy.
        leaving = 1 if holder.draining else max(round(holder.requests / len(offers)), 1)
        arriving = leaving * (1 + sum(bool(_round_saving_s(best, peer)) for peer in peers if not holder.draining))
        moves = list[tuple[str, Load]]()
        for offer in sorted(offers, key=lambda offer: (-offer.rounds_left(holder.k), offer.length)):
            # One that is still prefilling has little KV to move, and would start again.
            able = [heir for heir in heirs.values() if offer.generated and can_hold(heir, offer)]
            if not (heir := min(able, key=round_there_s, default=None)):
                continue
            start = start_of(heir, offer, [holder])
            if not holder.draining:
                if len(moves) == _MOST_MOVES or not (saving_s := _round_saving_s(heir, holder)):
                    break
                if saving_s * offer.rounds_left(holder.k) <= start.seconds:
                    continue
            moves.append((offer.key, heir))
            heirs[heir.id] = after_taking(heir, offer.length, start.computed_tokens, arriving)
            holder = replace(holder, requests=max(holder.requests - leaving, 0))
        return moves


def can_hold(load: Load, offer: Offer) -> bool:
    return _final_length(offer, load) <= load.max_length and load.room.holds(offer.length)


class Start(NamedTuple):
    seconds: float  # to get the request's KV
    computed_tokens: int
    source: Load | None


def start_of(load: Load, offer: Offer, sources: Iterable[Load]) -> Start:
    def cached(worker: Load) -> int:
        return min(offer.cached.get(worker.id, 0), offer.length - 1) // BLOCK_TOKENS * BLOCK_TOKENS

    own = cached(load)
    alike = (other for other in sources if other.id != load.id and other.kv_id == load.kv_id)
    source = max((other for other in alike if cached(other) > own), key=cached, default=None)
    recompute = Start(load.cost.prefill_s(own, offer.length), offer.length - own, source)
    if source is None:
        return recompute
    pull_s = (cached(source) - own) // BLOCK_TOKENS * load.pull_block_s
    pull_s = pull_s or load.cost.prefill_s(own, cached(source)) / 2  # assumed, until a pull has been timed
    pull = Start(pull_s + load.cost.prefill_s(cached(source), offer.length), offer.length - cached(source), source)
    return pull if pull.seconds < recompute.seconds else recompute


def _final_length(offer: Offer, load: Load) -> int:
    """The context that a worker needs. A draft may give up on the way, so it needs only room for one token."""
    return offer.length + (offer.tokens_left if load.role == "target" else 1)


def _finish_s(load: Load, offer: Offer, like: Load) -> float:
    rounds_s = offer.rounds_left(like.k) * load.round_time_s(load.requests + 1, like)
    return load.cost.prefill_s(0, load.prefill_tokens) + rounds_s


def is_worth_leaving(holder: Load, heir: Load) -> bool:
    return not holder.is_pinned and _round_saving_s(heir, holder) > 0


def _round_saving_s(heir: Load, holder: Load) -> float:
    """How much sooner each round of one of the holder's requests would come on the heir; 0 if too little to act on."""
    before_s, after_s = holder.round_time_s(holder.requests, holder), heir.round_time_s(heir.requests + 1, holder)
    return before_s - after_s if before_s > after_s * _MOVE_MARGIN else 0.0


def after_taking(load: Load, length: int, computed_tokens: int, requests: int = 1) -> Load:
    prefill = computed_tokens if computed_tokens > BLOCK_TOKENS else 0
    room = load.room.after(length, prefill)
    return replace(load, room=room, requests=load.requests + requests, prefill_tokens=load.prefill_tokens + prefill)
