"""The runner's copy of each request, which lasts from step to step, and its part in a pass."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specpool.core.history import History
from specpool.models.description import Block
from specpool.runner.sampling import Sampler
from specpool.v1.common_pb2 import SamplingParams

Features = NDArray[np.uint16]  # [tokens, size], with the bits of bfloat16

DRAWN = -1  # stands for the token that the row drew in its last pass, which the host has yet to see


class Row:
    """It belongs to one model, which may mirror it on its device. Its tokens only ever grow."""

    __slots__ = (
        "__weakref__",
        "adapter",
        "blocks",
        "carried",
        "drawn",
        "features",
        "mirrored_blocks",
        "sampler",
        "tokens",
    )

    def __init__(
        self, blocks: Iterable[int] = (), tokens: Iterable[int] = (), sampler: Sampler | None = None, adapter: int = 0
    ) -> None:
        self.adapter = adapter  # among the model's, from 1
        self.blocks = array("i", blocks)
        self.tokens = list(tokens)  # committed
        self.sampler = sampler or Sampler(SamplingParams(), 0, 0)
        self.mirrored_blocks = 0  # the leading blocks that are as the model last saw them. The model raises this
        self.drawn = 0  # for a model that keeps DRAWN on the host
        # For a head: the feature before each of its latest tokens, and its own state after its last pass.
        self.features: Features | None = None
        self.carried: NDArray[np.float32] | None = None

    def set_blocks(self, first: int, blocks: Sequence[int]) -> None:
        self.blocks[first:] = array("i", blocks)
        self.mirrored_blocks = min(self.mirrored_blocks, first)


class Segment(NamedTuple):
    """One row's part of a packed pass."""

    tokens: Sequence[int]  # DRAWN comes only alone
    start: int  # the position of tokens[0]; the row's blocks have KV for all earlier positions
    row: Row
    logit_rows: int  # how many of the last tokens need logits
    draft: Sequence[int] = ()  # the tokens up to this segment's end that come after the row's own
    # A leaf of a token tree is one token in this block, which stands in for the row's at that position. It takes its
    # earlier positions from the row's block, which a segment before it in the same pass may be writing.
    fork: int | None = None

    def position(self, index: int) -> int:
        """The position of the token that the segment's logits at `index` are for."""
        return self.start + len(self.tokens) - self.logit_rows + index + 1

    def history(self, index: int) -> History:
        """All the tokens before that position."""
        return History(self.row.tokens, self.draft, self.position(index))

    def block_after(self, block: Block, logit_rows: int) -> "Segment":
        """A head's block. It repeats this segment's last token, whose own position has the feature before it."""
        tokens = [self.tokens[-1], *[block.mask_token] * (block.size - 1)]
        return Segment(tokens, self.start + len(self.tokens), self.row, logit_rows)


def features_of(segments: Sequence[Segment], size: int) -> Features:
    """The feature for each token of a head's pass. One that has none, as in timing or Propose, gets zeros."""
    found, at = np.zeros((sum([len(each.tokens) for each in segments]), size), np.uint16), 0
    for tokens, start, row, *_ in segments:
        if row.features is not None:
            first = len(row.tokens) - len(row.features)
            low, high = max(start, first), min(start + len(tokens), len(row.tokens))
            if low < high:
                found[at + low - start : at + high - start] = row.features[low - first : high - first]
        at += len(tokens)
    return found
