"""Buckets, and packing segments into the words that a pass reads. All on the host."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specpool.core.kv_cache import BLOCK_TOKENS, blocks_for
from specpool.core.kv_groups import NO_BLOCK
from specpool.models.description import Block
from specpool.perf.batch_limits import BatchLimits
from specpool.runner.backends.cuda.layout import CHAIN_STEPS, FIELDS, LEAST_PART, TOKEN_FIELDS, Tiling
from specpool.runner.backends.cuda.slots import Slots
from specpool.runner.input_batch import DRAWN, Row, Segment
from specpool.runner.kv_layout import KvSpace

CONTEXT = -1  # in place of a number of steps: the pass in which a head makes KV from features alone

_HEAD_ROWS = 256  # at a time, which bounds the memory for logits
_LEAST_STRIDE = 32
_TOKENS, _POSITIONS, _TABLES, _FORKS, _PARTS, _PARTIALS, _ADAPTERS, _SPANS = range(TOKEN_FIELDS)  # as in layout.Batch


@dataclass(frozen=True)
class Shapes:
    limits: BatchLimits
    max_length: int
    drafts: bool
    block: Block | None = None  # of a head

    @property
    def requests(self) -> int:
        """How many can have logits in one pass. Prefills come on top of the batch, and each is longer than a block."""
        most = max(self.limits.max_tokens // self.block.size, 1) if self.block else self.limits.max_tokens
        return min(self.limits.batch_size + self.limits.max_tokens // BLOCK_TOKENS + 1, most)

    @property
    def chain_width(self) -> int:
        """Tokens for each request in a chain's first pass. After a full acceptance, a draft model lacks two."""
        return self.block.size if self.block else 2

    @property
    def chain_steps(self) -> int:
        return self.block.most_tokens if self.block else CHAIN_STEPS * self.drafts

    @cached_property
    def buckets(self) -> tuple[int, ...]:
        """Token counts. They double while a pass is bound by memory, and then grow by at most a quarter.

        A draft's always double: each has a graph for every length of chain.
        """
        sizes = [1]
        while (size := sizes[-1]) < self.limits.max_tokens:
            stride = max(1 << size.bit_length() - 1 >> 2, _LEAST_STRIDE)
            sizes.append(size + (size if self.drafts else min(size, stride)))
        return tuple(sizes)

    @property
    def capacity(self) -> int:
        """The most tokens that any graph takes."""
        return max(self.buckets[-1], self.chain_width * self.bucket(self.requests) * self.drafts, 4)

    @cached_property
    def head_buckets(self) -> tuple[int, ...]:
        """The buckets of the output head, in rows of logits."""
        return tuple(size for size in self.buckets if size <= _HEAD_ROWS)

    @property
    def slots(self) -> int:
        """How many block tables the device holds, and as many priors. That is enough for any two passes in a row."""
        return max(self.limits.max_requests, 2 * replace(self, block=None).requests)

    @property
    def table_blocks(self) -> int:
        return blocks_for(self.max_length)

    def bucket(self, count: int) -> int:
        if count > self.buckets[-1]:
            raise ValueError(f"a pass of {count} tokens is over --max-batch-tokens")
        return self.buckets[bisect_left(self.buckets, count)]

    def graphs(self) -> Iterator[tuple[int, int]]:
        """The bucket and the steps of each graph to capture. A plain pass has 0 steps."""
        lengths = [self.chain_steps] if self.block else range(1, 1 + self.chain_steps)
        for size in self.buckets:
            yield size, 0
            if self.block:
                yield size, CONTEXT
            yield from ((size, steps) for steps in lengths if size <= self.bucket(self.requests))


class Placed(NamedTuple):
    """Where the segments lie in a pass. Each array has an entry for each segment."""

    ends: NDArray[np.int64]  # among the pass's tokens
    lengths: NDArray[np.int32]  # of its history
    logit_rows: NDArray[np.int32]
    slots: NDArray[np.int32]  # its row's, or 0 for a leaf

    def rows_after(self) -> NDArray[np.int64]:
        """For each row of logits, how many more its segment has."""
        ends: NDArray[np.int64] = self.logit_rows.cumsum().repeat(self.logit_rows)
        return ends - np.arange(1, len(ends) + 1)


class Packed(NamedTuple):
    """All that a rank needs for the layers."""

    words: NDArray[np.int32]  # [FIELDS, tiles]
    changes: NDArray[np.int64] | None  # [2, blocks]: places in the block tables, and what they have now
    leaves: NDArray[np.int64] | None  # [3, tokens]: a leaf's block, its row's, and a place to copy from that to it


class Packer:
    def __init__(self, shapes: Shapes, tiling: Tiling, vocab_size: int, space: KvSpace, adapters: int = 0) -> None:
        """The block after the last is a spare one, for padding."""
        self._shapes = shapes
        self._tiling = tiling
        self._vocab_size = vocab_size
        self._space = space
        self._adapters = adapters
        self._table_blocks = shapes.table_blocks * space.groups.count
        self._slots = Slots[Row](shapes.slots)
        self._pass = 0

    def pack(self, segments: Sequence[Segment], size: int, beyond: Sequence[int] = ()) -> tuple[Packed, Placed]:
        """Pads to `size` tokens. `beyond` is how many more positions each segment is going to write.

        The rows count as mirrored from now on, so the caller must run what this returns, or else `forget`.
        """
        try:
            return self._pack(segments, size, beyond)
        except Exception:
            self.forget()
            raise

    def forget(self) -> None:
        for row in self._slots.held:
            row.mirrored_blocks = 0

    def _pack(self, segments: Sequence[Segment], size: int, beyond: Sequence[int]) -> tuple[Packed, Placed]:
        this_pass = self._pass = self._pass + 1
        tokens: list[int] = []
        facts: list[int] = []
        places, changed, held, width = array("i"), array("i"), self._slots.held.get, self._table_blocks
        space, has_gaps = self._space, self._space.has_gaps
        for own, start, row, logit_rows, _, fork in segments:
            if slot := held(row):
                slot.used = this_pass
            else:
                slot, row.mirrored_blocks = self._slots.take(row, this_pass), 0
            if row.mirrored_blocks < (blocks := len(row.blocks)):
                fresh, first = row.blocks[row.mirrored_blocks : width], slot.index * width + row.mirrored_blocks
                places.extend(range(first, first + len(fresh)))
                changed += fresh
                row.mirrored_blocks = blocks
            tokens += own
            facts += (len(own), start, slot.index, -1 if fork is None else fork, logit_rows, blocks, row.adapter)
            if has_gaps:
                space.check(row.blocks, start, start + len(own))

        sizes, starts, slots, forks, rows, tables, adapters = (
            np.frombuffer(array("i", facts), np.int32).reshape(-1, 7).T
        )
        ends, lengths, count = sizes.cumsum(), starts + sizes, len(tokens)
        words = np.zeros((FIELDS, self._tiling.tiles(size)), np.int32)
        words[_FORKS], words[_PARTS], words[_ADAPTERS] = space.blocks, 1, -1
        changes = np.array([places, changed], np.int64) if changed else None
        if count:
            # The kernels do not check their indices, and a stray one would cost the whole CUDA context.
            if min(tokens) < DRAWN or max(tokens) >= self._vocab_size:
                raise IndexError("a segment has a token outside the vocabulary")
            reach = lengths + beyond if beyond else lengths
            if (reach > np.minimum(tables // space.groups.count * BLOCK_TOKENS, self._shapes.max_length)).any():
                raise IndexError("a segment has too few blocks, or runs past the longest context")
            least = NO_BLOCK if has_gaps else 0
            if forks.max() >= space.blocks or (changed and not least <= min(changed) <= max(changed) < space.end):
                raise IndexError("a segment has a block that does not exist")
            if adapters.max() > self._adapters or (space.groups.count > 1 and forks.max() >= 0):
                raise IndexError("a segment has an adapter that does not exist, or is a leaf among several KV groups")
            by_segment = np.array([lengths - ends, slots * width, forks, ends - sizes, adapters - 1])
            by_token, indices = by_segment.repeat(sizes, axis=1), np.arange(count)
            words[_TOKENS, :count], words[_POSITIONS, :count] = tokens, indices + by_token[0]
            words[_TABLES : _FORKS + 1, :count] = by_token[1:3]
            words[_ADAPTERS, :count], words[_SPANS, ends - sizes] = by_token[4], sizes
            self._tile(words, indices - by_token[3])
        is_leaf = forks >= 0
        leaves = _leaf_copies([each for each in segments if each.fork is not None]) if is_leaf.any() else None
        return Packed(words, changes, leaves), Placed(ends, lengths, rows, slots * ~is_leaf)

    def _tile(self, words: NDArray[np.int32], depths: NDArray[np.int64]) -> None:
        """`depths` is each token's place in its segment."""
        (tile_tokens, most_parts, shares), count = self._tiling, len(depths)
        (starts,) = (depths % tile_tokens == 0).nonzero()
        sizes = np.concatenate([starts[1:], [count]]) - starts
        keys = words[_POSITIONS, starts] + sizes
        parts = np.maximum(np.minimum(np.minimum(keys * shares // keys.sum(), keys // LEAST_PART), most_parts), 1)
        entries = np.array([starts, sizes, parts - parts.cumsum()]).repeat(parts, axis=1)
        entries[2] += np.arange(entries.shape[1])
        words[TOKEN_FIELDS:, : entries.shape[1]] = entries
        if entries.shape[1] > len(starts):
            words[_PARTS, :count] = parts.repeat(sizes)
            partials = (parts * (parts > 1)).repeat(sizes)
            words[_PARTIALS, :count] = partials.cumsum() - partials


def _leaf_copies(leaves: Sequence[Segment]) -> NDArray[np.int64] | None:
    facts = np.array(
        [(s.fork, s.row.blocks[s.start // BLOCK_TOKENS], s.start % BLOCK_TOKENS) for s in leaves], np.int64
    )
    leaf, place = (np.arange(BLOCK_TOKENS) < facts[:, 2:]).nonzero()
    return np.array([facts[leaf, 0], facts[leaf, 1], place]) if len(leaf) else None
