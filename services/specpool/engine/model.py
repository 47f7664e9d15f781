"""What a worker asks of a model, whichever kernels run it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from specpool.engine.kv import KvStore

Logits = NDArray[np.float32]


class Segment(NamedTuple):
    """One sequence's part of a packed pass."""

    tokens: Sequence[int]
    start: int  # the position of tokens[0]; KV for all earlier positions is in `blocks` already
    blocks: Sequence[int]
    logit_rows: int  # how many of the last tokens need logits
    # For a leaf of a token tree, which is one token in a block of its own. That block takes its earlier positions from
    # this one, which a segment before it in the same pass may be writing.
    forks: int | None = None


class Model(Protocol):
    kernels: str
    dtype: str
    quantization: str
    vocab_size: int
    block_bytes: int

    def allocate_kv(self, blocks: int, host_blocks: int = 0) -> KvStore: ...

    def forward(self, segments: Sequence[Segment]) -> Logits:
        """Writes the tokens' KV, and returns logits as [rows, vocab_size], valid until the next call."""
        ...
