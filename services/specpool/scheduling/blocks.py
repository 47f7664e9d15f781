"""Who owns which KV block, and the prefix cache."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable

from specpool.scheduling.sequence import Sequence

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockManager:
    """A block is free, in use, or cached: unused but still named, until its space is needed.

    A full block of committed tokens is named by a hash of every token up to its end, and is never written again,
    so any number of sequences may share it.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._free = list(reversed(range(count)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._users: dict[int, int] = {}
        self._block_named: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return self.count - self.in_use

    def reuse_prefix(self, sequence: Sequence) -> int:
        """Moves the sequence past the cached blocks that continue it, and returns how many tokens that saves."""
        before = sequence.computed
        while sequence.pending > BLOCK_TOKENS and sequence.computed == len(sequence.names) * BLOCK_TOKENS:
            name = _next_name(sequence)
            block = self._block_named.get(name)
            if block is None:
                break
            index = len(sequence.names)
            self._use(block)
            for replaced in sequence.blocks[index : index + 1]:
                self._unuse(replaced)
            sequence.blocks[index : index + 1] = [block]
            sequence.names.append(name)
            sequence.computed += BLOCK_TOKENS
        return sequence.computed - before

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Gives the sequence room for `length` tokens, or changes nothing and returns False."""
        missing = blocks_for(length) - len(sequence.blocks)
        if missing > self.available:
            return False
        for _ in range(missing):
            block = self._free.pop() if self._free else self._evict()
            self._use(block)
            sequence.blocks.append(block)
        return True

    def seal(self, sequence: Sequence) -> None:
        """Names the blocks that have filled up. The last token's block stays open, as it may be computed again."""
        while (len(sequence.names) + 1) * BLOCK_TOKENS <= min(sequence.computed, len(sequence.tokens) - 1):
            name, block = _next_name(sequence), sequence.blocks[len(sequence.names)]
            sequence.names.append(name)
            if self._block_named.setdefault(name, block) == block:
                self._name_of[block] = name

    def release(self, sequence: Sequence) -> None:
        # Last block first, so that eviction eats a cached prefix from its end and the rest stays reachable.
        for block in reversed(sequence.blocks):
            self._unuse(block)
        sequence.blocks, sequence.names, sequence.guesses, sequence.computed = [], [], [], 0

    def audit(self, sequences: Iterable[Sequence]) -> None:
        """Asserts that blocks are conserved, and that only named blocks are shared."""
        users = Counter(block for sequence in sequences for block in sequence.blocks)
        assert users == self._users
        assert sorted([*self._free, *self._cached, *users]) == list(range(self.count))
        assert all(block in self._name_of for block, count in users.items() if count > 1)
        assert {name: block for block, name in self._name_of.items()} == self._block_named

    def _use(self, block: int) -> None:
        self._cached.pop(block, None)
        self._users[block] = self._users.get(block, 0) + 1

    def _unuse(self, block: int) -> None:
        self._users[block] -= 1
        if self._users[block] == 0:
            del self._users[block]
            if block in self._name_of:
                self._cached[block] = None
            else:
                self._free.append(block)

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        del self._block_named[self._name_of.pop(block)]
        return block


def _next_name(sequence: Sequence) -> bytes:
    start = len(sequence.names) * BLOCK_TOKENS
    parent = sequence.names[-1] if sequence.names else b""
    return hashlib.sha256(parent + array("i", sequence.tokens[start : start + BLOCK_TOKENS]).tobytes()).digest()
