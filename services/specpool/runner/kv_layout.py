"""Where each layer keeps its KV: core/kv_groups.py has the scheme."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from specpool.core.kv_cache import BLOCK_TOKENS
from specpool.core.kv_groups import KvGroups
from specpool.models.description import FEATURE_BYTES, Attention, DeltaHeads, Description

_ONE_FULL_GROUP = KvGroups()
_MOST_WASTE = 0.05  # of the attention layers, as padding that fills up their groups


class KvPlace(NamedTuple):
    group: int
    layer: int  # within the group's blocks


class KvLayout(NamedTuple):
    groups: KvGroups
    places: list[KvPlace]  # by layer
    block_layers: int
    block_bytes: int  # with any features, which only the first group's blocks use
    feature_bytes: int
    state_floats: int  # of one recurrent layer: each position's inputs, then each value head's matrix

    @classmethod
    def of(
        cls, description: Description, kv_values: int, value_bytes: int, delta: DeltaHeads | None, feature_size: int = 0
    ) -> "KvLayout":
        """For one rank, which has `kv_values` of a token's keys in each layer, and those `delta` heads."""
        kinds = [each.mixer.window if isinstance(each.mixer, Attention) else None for each in description.layers]
        counts = Counter(kind for kind in kinds if kind is not None)
        size = next(
            size
            for size in range(min(counts.values()), 0, -1)
            if sum(-count % size for count in counts.values()) <= _MOST_WASTE * counts.total()
        )
        windows = [window for window in sorted(counts) for _ in range(-(-counts[window] // size))]
        places, seen = [], Counter[int | None]()
        for kind in kinds:
            index, seen[kind] = seen[kind], seen[kind] + 1
            own = (len(windows), index) if kind is None else (windows.index(kind) + index // size, index % size)
            places.append(KvPlace(*own))
        feature_bytes = BLOCK_TOKENS * feature_size * FEATURE_BYTES
        block_bytes, floats = size * 2 * kv_values * BLOCK_TOKENS * value_bytes + feature_bytes, 0
        if delta:
            floats = (
                BLOCK_TOKENS * (delta.channels + 2 * delta.values) + delta.values * delta.key_size * delta.value_size
            )
        groups = KvGroups(tuple(windows), -(-seen[None] * floats * 4 // block_bytes))
        return cls(groups, places, size, block_bytes, feature_bytes, floats)


class KvSpace(NamedTuple):
    """What a model has allocated."""

    blocks: int = 0
    states: int = 0
    groups: KvGroups = KvGroups()

    @property
    def has_gaps(self) -> bool:
        """Whether a table may lack blocks."""
        return self.groups != _ONE_FULL_GROUP

    @property
    def end(self) -> int:
        """One more than the highest number that a block or a state has."""
        return self.blocks + self.states * self.groups.state_size

    @property
    def runs(self) -> int:
        """How many runs of 16 positions fit, with a block in every attention group."""
        return self.blocks // len(self.groups.windows)

    def check(self, table: Sequence[int], start: int, end: int) -> None:
        """Raises if a pass over these positions lacks a block at an edge of what it reads. Kernels do not check."""
        windows, count = self.groups.windows, self.groups.count
        edges = [(max(start - each + 1, 0) * bool(each), end - 1) for each in windows]
        edges += [(start - BLOCK_TOKENS, start - 1)] * bool(self.groups.state_size)
        for group, positions in enumerate(edges):
            blocks = [table[each // BLOCK_TOKENS * count + group] for each in positions if each >= 0]
            if not all(0 <= block < (self.blocks if group < len(windows) else self.end) for block in blocks):
                raise IndexError("a segment lacks a block that it reads")

    def table(self, runs: Iterable[int]) -> list[int]:
        """A block table, for a caller that has all the KV to itself. Runs that are `states` apart share a state."""
        count, size, table = len(self.groups.windows), self.groups.state_size, list[int]()
        for run in runs:
            table += range(run * count, (run + 1) * count)
            table += [self.blocks + run % self.states * size] if size else []
        return table
