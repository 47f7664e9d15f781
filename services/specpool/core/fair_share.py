"""How tenants share a target's running places and KV.

A tenant's share is the larger of its parts of the two, as in dominant resource fairness (Ghodsi and others, 2011).
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from collections.abc import Sequence as Series
from typing import TypeVar

from specpool.core.kv_cache import blocks_for
from specpool.core.placement import Offer
from specpool.core.scheduler import Room
from specpool.core.sequence import Sequence

Resident = TypeVar("Resident", bound=Sequence)

# What a request is likely to cost, in generated tokens. max_tokens is often far too high.
_PROMPT_DISCOUNT, _LIKELY_ANSWER_TOKENS = 4, 512


class FairShare:
    def __init__(self, places: int, blocks: int) -> None:
        self._places = places
        self._blocks = blocks
        self._served: dict[str, int] = {}  # the costs of what each waiting tenant has had admitted

    def in_order(self, offers: Iterable[Offer], held: Iterable[tuple[str, int]]) -> list[Offer]:
        """By priority; then the tenant with the smallest share, or served least; then by age.

        `held` has the tenant and the length of each request that is here already.
        """
        queues = defaultdict[str, list[Offer]](list)
        for offer in offers:
            queues[offer.tenant].append(offer)
        least = min((cost for tenant, cost in self._served.items() if tenant in queues), default=0)
        self._served = {tenant: self._served.get(tenant, least) for tenant in queues}
        for queue in queues.values():
            queue.sort(key=lambda offer: (offer.priority, -offer.age_s))
            queue.reverse()  # so the first in line can be popped
        if len(queues) < 2:
            return [offer for queue in queues.values() for offer in reversed(queue)]
        usage, served = _usage(held), dict(self._served)

        def rank(tenant: str) -> tuple[int, float, int, float, str]:
            first = queues[tenant][-1]
            return first.priority, self._share(*usage[tenant]), served[tenant], -first.age_s, tenant

        ordered, heap = [], sorted(map(rank, queues))
        while heap:
            tenant = heapq.heappop(heap)[-1]
            ordered.append(offer := queues[tenant].pop())
            usage[tenant] = usage[tenant][0] + 1, usage[tenant][1] + blocks_for(offer.length)
            served[tenant] += _cost(offer)
            if queues[tenant]:
                heapq.heappush(heap, rank(tenant))
        return ordered

    def admitted(self, offer: Offer) -> None:
        self._served[offer.tenant] = self._served.get(offer.tenant, 0) + _cost(offer)

    def victims(self, offer: Offer, residents: Series[Resident], room: Room) -> list[Resident] | None:
        """Whom to preempt so that the offer fits, or None if that would be unfair.

        A tenant gives way only while it keeps as large a share as the newcomer's will be, so two never take turns
        at evicting each other. No request gives way to a less urgent one.
        """
        usage, needed = _usage((each.tenant, len(each.tokens)) for each in residents), blocks_for(offer.length)
        bar = self._share(usage[offer.tenant][0] + 1, usage[offer.tenant][1] + needed)
        youngest_last = defaultdict[str, list[Resident]](list)
        for each in sorted(residents, key=lambda each: (each.priority, each.arrived_ms)):
            if each.tenant != offer.tenant and each.priority >= offer.priority:
                youngest_last[each.tenant].append(each)
        victims, places, blocks = [], room.requests, room.kv_blocks
        while places < 1 or blocks < needed:
            tenants = (tenant for tenant, own in youngest_last.items() if own)
            if (tenant := max(tenants, key=lambda tenant: self._share(*usage[tenant]), default=None)) is None:
                return None
            victims.append(victim := youngest_last[tenant].pop())
            freed = blocks_for(len(victim.tokens))
            usage[tenant] = usage[tenant][0] - 1, usage[tenant][1] - freed
            if self._share(*usage[tenant]) < bar:
                return None
            places, blocks = places + 1, blocks + freed + 1  # with its spare block
        return victims

    def _share(self, places: int, blocks: int) -> float:
        return max(places / self._places, blocks / self._blocks)


def _usage(held: Iterable[tuple[str, int]]) -> defaultdict[str, tuple[int, int]]:
    usage = defaultdict[str, tuple[int, int]](lambda: (0, 0))
    for tenant, length in held:
        places, blocks = usage[tenant]
        usage[tenant] = places + 1, blocks + blocks_for(length)
    return usage


def _cost(offer: Offer) -> int:
    return offer.length // _PROMPT_DISCOUNT + min(offer.tokens_left, _LIKELY_ANSWER_TOKENS)
