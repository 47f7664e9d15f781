"""A gateway's requests for which none of its targets had room."""

import bisect

from specpool.core.generation import Generation


class Backlog:
    """In the order that the request pool has them."""

    def __init__(self) -> None:
        self._queues: dict[str, list[tuple[int, int]]] = {}  # by tenant: priorities and request ids

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, generation: Generation) -> None:
        bisect.insort(self._queues.setdefault(generation.spec.tenant, []), (generation.spec.priority, generation.id))

    def discard(self, generation: Generation) -> None:
        if self._queues and (queue := self._queues.get(tenant := generation.spec.tenant)):
            index = bisect.bisect_left(queue, place := (generation.spec.priority, generation.id))
            if queue[index : index + 1] == [place]:
                del queue[index]
            if not queue:
                del self._queues[tenant]

    def first(self, tenant: str) -> int | None:
        return queue[0][1] if (queue := self._queues.get(tenant)) else None
