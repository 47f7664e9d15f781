"""What a gateway knows of its targets' loads, and where it sends a request on that basis."""

import heapq
import random
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from specpool.core.adapters import AdapterDirectory
from specpool.core.generation import Generation
from specpool.core.placement import Load, Offer, Pooled, after_taking, is_worth_leaving, start_of
from specpool.core.scheduler import Room
from specpool.v1.pool_pb2 import Digest, KvSource

_SAMPLED = 3  # targets with room, beside those that have some of the request's KV
_MOST_HEIRS = _MOST_RELIEVED = 4  # in one beat


@dataclass(slots=True)
class _Target:
    load: Load  # as it will be once the unheard have arrived
    sent: int = 0  # assignments
    unheard: deque[tuple[int, int]] = field(default_factory=deque)  # the last of those: lengths, and tokens to compute


class Placer:
    def __init__(self, gateway_id: str, chosen: Collection[str], adapters: AdapterDirectory) -> None:
        """Only the `chosen` targets get new requests. The caller keeps that up to date."""
        self._chosen = chosen
        self._adapters = adapters
        self._chance = random.Random(gateway_id)
        self._policy = Pooled()
        self._targets: dict[str, _Target] = {}
        self._roomy: dict[str, None] = {}
        self._longest = self._requests = 0  # the longest context among the targets, and all that they hold

    def heard(self, load: Load, assignments: int) -> None:
        """The target had had so many assignments from this gateway when it wrote the load."""
        known = self._targets.setdefault(load.id, _Target(load))
        while len(known.unheard) > max(known.sent - assignments, 0):
            known.unheard.popleft()
        for length, computed in known.unheard:
            load = after_taking(load, length, computed)
        self._note(load)
        self._longest = max(self._longest, load.max_length * (not load.draining))

    def lost(self, target: str) -> None:
        self._roomy.pop(target, None)
        if self._targets.pop(target, None):
            self.review()

    def review(self) -> None:
        """Once a beat."""
        loads = [each.load for each in self._targets.values()]
        self._longest = max(
            (each.max_length for each in loads if each.id in self._chosen and not each.draining), default=0
        )
        self._requests = sum(load.requests for load in loads)
        self._roomy = {load.id: None for load in loads if load.id in self._chosen and load.room.fits(1)}

    def digest(self, target: str, *, has_backlog: bool) -> Digest:
        own = self._targets[target].load.requests if target in self._targets else 0
        mean = max(self._requests - own, 0) / max(len(self._targets) - 1, 1)
        return Digest(has_backlog=has_backlog and target in self._chosen, longest=self._longest, peer_requests=mean)

    def has_room(self, target: str) -> bool:
        return target in self._roomy

    def rooms(self, generation: Generation) -> list[Room]:
        """Of the targets that could serve it, with what they keep for the queues."""
        loads = (self._targets[name].load for name in self._serving(self._chosen, generation) if name in self._targets)
        return [load.queue_room or load.room for load in loads if not load.draining]

    def some(self, count: int) -> list[str]:
        """Targets at random: so many with room, and so many more of any kind."""
        return [*self._sample(self._roomy, count), *self._sample(self._targets, count)]

    def choose(self, generation: Generation) -> str | None:
        offer = offer_of(generation)
        names = dict.fromkeys([*offer.cached, *self._sample(self._serving(self._roomy, generation), _SAMPLED)])
        loads = [self._targets[name].load for name in names if name in self._targets]
        able = [load for load in loads if self.has_room(load.id) and self.suits(load.id, generation)]
        chosen = self._policy.best([load for load in able if load.room.fits(offer.length)], offer, loads)
        return chosen.id if chosen else None

    def suits(self, target: str, generation: Generation) -> bool:
        """Whether it can finish the request, or no other could."""
        if not self._adapters.serves(target, generation):
            return False
        needed = min(generation.spec.prompt_length + generation.spec.sampling.max_tokens, self._longest)
        return target in self._targets and self._targets[target].load.max_length >= needed

    def after(self, holder: str) -> str:
        """The next target in a round of them all."""
        staying = [name for name, each in self._targets.items() if name in self._chosen and not each.load.draining]
        return min(staying, key=lambda name: (name <= holder, name), default=holder)

    def assign(self, target: str, generation: Generation) -> KvSource | None:
        """Counts the request there. Returns where the target should get KV for it."""
        offer, far = offer_of(generation), generation.far_copy
        if not (known := self._targets.get(target)):
            return None
        copies = [self._targets[name].load for name in offer.cached if name in self._targets]
        start = start_of(known.load, offer, copies)
        known.sent += 1
        known.unheard.append((offer.length, start.computed_tokens))
        self._note(after_taking(known.load, offer.length, start.computed_tokens))
        if far and offer.cached[far.id] > max((offer.cached[load.id] for load in copies), default=0):
            return far
        # Its last holder has the latest blocks, even where the lengths round to the same number of them.
        holders = (name for name in (*generation.copies, generation.holder) if name in self._targets and name != target)
        last, source = max(holders, key=offer.cached.__getitem__, default=None), start.source
        if last and offer.cached[last] >= offer.cached.get(target, 0):
            source = self._targets[last].load
        return KvSource(id=source.id, address=source.address, kv_id=source.kv_id) if source else None

    def moves(self, generations: Iterable[Generation]) -> Iterator[tuple[Generation, str]]:
        """This gateway's part of the requests of any target that is draining, or much busier than another.

        The caller assigns each to its heir before it takes the next.
        """
        loads = [each.load for each in self._targets.values()]
        roomy = (self._targets[name].load for name in self._roomy)
        if not (heirs := heapq.nsmallest(_MOST_HEIRS, roomy, key=lambda load: _round_s(load, 1))):
            return
        busiest = heapq.nlargest(_MOST_RELIEVED, loads, key=_round_s)
        busy = (load for load in busiest if any(is_worth_leaving(load, heir) for heir in heirs))
        if not (held := {load.id: list[Generation]() for load in [*(each for each in loads if each.draining), *busy]}):
            return
        for generation in generations:
            if generation.holder in held:
                held[generation.holder].append(generation)
        for name, own in held.items():
            holder, free = self._targets[name].load, {each.key: each for each in own if not each.standby}
            if holder.draining or len(free) == len(own):
                others = [heir.id for heir in heirs if heir.id != name]
                offers: dict[tuple[str, ...], list[Offer]] = {}  # by the heirs that have their adapters
                for each in free.values():
                    offers.setdefault(tuple(self._serving(others, each)), []).append(offer_of(each))
                for able, alike in offers.items():
                    for key, heir in self._policy.shed(holder, [self._targets[peer].load for peer in able], alike):
                        yield free[key], heir.id

    def _serving(self, targets: Collection[str], generation: Generation) -> Collection[str]:
        if not generation.spec.adapter:
            return targets
        return [target for target in targets if self._adapters.serves(target, generation)]

    def _note(self, load: Load) -> None:
        self._targets[load.id].load = load
        if load.id in self._chosen and load.room.fits(1):
            self._roomy[load.id] = None
        else:
            self._roomy.pop(load.id, None)

    def _sample(self, names: Collection[str], count: int) -> list[str]:
        return self._chance.sample(list(names), min(count, len(names)))


def offer_of(generation: Generation) -> Offer:
    length, holder = len(generation.tokens), generation.holder
    generated, cached = length - generation.spec.prompt_length, generation.cached | generation.copies
    left = generation.spec.sampling.max_tokens - generated
    return Offer(generation.key, length, generated, left, cached | {holder: length} if holder else cached, holder)


def _round_s(load: Load, more: int = 0) -> tuple[float, int]:
    return load.round_time_s(load.requests + more, load), load.requests
