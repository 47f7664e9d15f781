"""KV blocks of one size: which are free, which are in use, and which can be found by name."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import islice

_FLEETING_SHARE = 8  # one block in so many may be a fleeting one, at the cost of other cached blocks


class BlockPool:
    """A block is free, in use, or cached: unused but still named, until its space is needed.

    A *fleeting* block is unlikely to be wanted again, so it is evicted ahead of the others unless it is used again.
    """

    def __init__(self, count: int, first: int = 0, size: int = 1) -> None:
        """Each block takes up `size` numbers, and is known by the lowest."""
        self.count = count
        self.size = size
        self.numbers = range(first, first + count * size, size)
        self._pins: Counter[int] = Counter()
        self._watched: set[int] = set()
        self._fleeting: set[int] = set()
        self._free = list(reversed(self.numbers))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._cached_fleeting: OrderedDict[int, None] = OrderedDict()
        self._users: dict[int, int] = {}
        self._block_named: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return self.count - len(self._users)

    def allocate(self) -> int:
        """One must be available."""
        if not self._free:
            is_crowded = len(self._cached_fleeting) > self.count // _FLEETING_SHARE
            self._evict(next(iter(self._cached_fleeting if is_crowded or not self._cached else self._cached)))
        block = self._free.pop()
        self._users[block] = 1
        return block

    def use(self, block: int) -> None:
        """Adds a user to a block that is named or in use."""
        self._take_from_cache(block)
        self._users[block] = self._users.get(block, 0) + 1

    def unuse(self, block: int) -> None:
        self._users[block] -= 1
        if self._users[block] == 0:
            del self._users[block]
            if block in self._name_of:
                (self._cached_fleeting if block in self._fleeting else self._cached)[block] = None
            else:
                self._free.append(block)

    def name(self, block: int, name: bytes, *, is_fleeting: bool = False) -> None:
        """Enters a block that is in use, and complete, in the cache, unless another there has that name."""
        if self._block_named.setdefault(name, block) == block:
            self._name_of[block] = name
            if is_fleeting:
                self._fleeting.add(block)

    def supersede(self, block: int, name: bytes, *, is_fleeting: bool = False) -> None:
        """As `name`, but an unused block of that name gives way, since evicting it later would lose the name."""
        if (other := self._block_named.get(name)) is not None and other not in self._users:
            is_fleeting &= other in self._fleeting
            self._evict(other)
        self.name(block, name, is_fleeting=is_fleeting)

    def keep(self, block: int) -> None:
        """A block in use is not fleeting after all."""
        self._fleeting.discard(block)

    def find(self, name: bytes) -> int | None:
        return self._block_named.get(name)

    def pin(self, block: int) -> None:
        """Keeps a block from being reused while a transfer reads or writes it, whatever becomes of its sequence."""
        self._pins[block] += 1
        self.use(block)

    def unpin(self, block: int) -> None:
        self._pins[block] -= 1
        if not self._pins[block]:
            del self._pins[block]
        self.unuse(block)

    def next_to_evict(self, allocations: int) -> list[tuple[int, bytes]]:
        """The cached blocks, and their names, that so many more allocations could evict. None is fleeting."""
        coldest = islice(self._cached, max(allocations - len(self._free), 0))
        return [(block, self._name_of[block]) for block in coldest]

    def watch(self, block: int) -> None:
        """For copying a cached block without a pin, which could make a batch wait for it."""
        self._watched.add(block)

    def survived(self, block: int) -> bool:
        """Ends the watch. False if the block was evicted meanwhile, so that a copy of it may be torn."""
        intact = block in self._watched
        self._watched.discard(block)
        return intact

    def audit(self, held: Iterable[int], writable: Iterable[int]) -> None:
        """Asserts that blocks are conserved, that only named ones are shared, and that those will not be written."""
        users = Counter(filter(self.numbers.__contains__, held))
        assert users + self._pins == self._users
        assert sorted([*self._free, *self._cached, *self._cached_fleeting, *self._users]) == list(self.numbers)
        assert all(block in self._name_of for block, count in users.items() if count > 1)
        assert self._name_of.keys().isdisjoint(writable)
        assert {name: block for block, name in self._name_of.items()} == self._block_named

    def _take_from_cache(self, block: int) -> None:
        self._cached.pop(block, None)
        if block in self._fleeting:
            self._fleeting.remove(block)
            self._cached_fleeting.pop(block, None)

    def _evict(self, block: int) -> None:
        self._take_from_cache(block)
        del self._block_named[self._name_of.pop(block)]
        self._watched.discard(block)
        self._free.append(block)
