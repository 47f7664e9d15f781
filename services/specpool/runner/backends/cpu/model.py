"""Described decoders on the native kernels: one call from Python for a whole pass."""

import ctypes
import weakref
from array import array
from collections.abc import Sequence

import numpy as np
import torch

from specpool.core.kv_cache import BLOCK_TOKENS
from specpool.models.checkpoint import Checkpoint
from specpool.models.description import UNPROPOSED
from specpool.runner.backends.cpu import abi
from specpool.runner.backends.cpu.decoder import DecoderBuilder
from specpool.runner.backends.cpu.packing import WeightPacker
from specpool.runner.input_batch import Segment
from specpool.runner.kv import KvStore
from specpool.runner.kv_layout import KvLayout, KvSpace
from specpool.runner.model import HostModel
from specpool.runner.sampling import Logits
from specpool.runner.weights.files import WeightFiles
from specpool.runner.weights.lora import AdapterWeights


def obstacle(checkpoint: Checkpoint) -> str | None:
    """Why the native kernels cannot run this model, if they cannot."""
    if reason := checkpoint.obstacle():
        return reason
    description = checkpoint.describe()
    sizes = [description.hidden_size, description.heads.size, *(mlp.down.depth for mlp in description.mlps())]
    sizes += [delta.key_size, delta.value_size] if (delta := description.delta_heads) else []
    sizes += [description.block.markov[1].depth] if description.block and description.block.markov else []
    if any(size % abi.DEPTH_MULTIPLE for size in sizes):
        return f"they need hidden, MLP and head sizes that are multiples of {abi.DEPTH_MULTIPLE}"
    return None


class NativeModel(HostModel):
    def __init__(
        self,
        checkpoint: Checkpoint,
        library: ctypes.CDLL,
        *,
        kernels: str,
        dtype: str,
        quantization: str,
        threads: int,
        adapters: Sequence[AdapterWeights] = (),
    ) -> None:
        self._description = description = checkpoint.describe()
        self.kernels, self.dtype, self.quantization = kernels, dtype, checkpoint.quantization_name(quantization)
        self.vocab_size = checkpoint.vocab_size
        self._kv_dtype: torch.dtype = getattr(torch, dtype)
        heads = description.heads
        sizes = heads.kv * heads.size, self._kv_dtype.itemsize
        self._layout = layout = KvLayout.of(description, *sizes, description.delta_heads, checkpoint.feature_size)
        self.block_bytes, self.kv_space = layout.block_bytes, KvSpace(groups=layout.groups)
        self._head_values = BLOCK_TOKENS * heads.size

        files, panel = WeightFiles(checkpoint, description), library.specpool_panel_width()
        self._packer = WeightPacker(files, adapters, self._kv_dtype, quantization, panel)
        self._decoder = DecoderBuilder(description, self._packer).build(checkpoint, layout)
        self._decoder.kv_format = abi.DTYPES[self._kv_dtype]
        self._read_rest(files)
        files.close()
        self._tokens = np.array(description.vocabulary.tokens) if description.vocabulary else None
        self._outputs: Logits = np.empty((0, self._decoder.head.outputs), np.float32)
        self._logits: Logits = np.empty((0, self.vocab_size), np.float32)
        self._library = library
        self._runtime = library.specpool_start(threads)
        weakref.finalize(self, library.specpool_stop, self._runtime).atexit = False

    def allocate_kv(self, blocks: int, host_blocks: int = 0, states: int = 0) -> KvStore:
        # Left untouched, so that pages take memory only once they are used. Unwritten slots are always masked.
        self.kv_space = self.kv_space._replace(blocks=blocks, states=states)
        kv_bytes, features = self.block_bytes - self._layout.feature_bytes, None
        self._kv = torch.empty(blocks * kv_bytes // self._kv_dtype.itemsize, dtype=self._kv_dtype)
        if size := self._decoder.taps.size:
            self._features = features = torch.empty(blocks, BLOCK_TOKENS, size, dtype=torch.bfloat16)
            self._decoder.taps.features = features.data_ptr()
        self._states = torch.empty(states * self.kv_space.groups.state_size, self.block_bytes, dtype=torch.uint8)
        self._decoder.kv, self._decoder.states = self._kv.data_ptr(), self._states.data_ptr()
        self._decoder.kv_blocks = blocks
        return KvStore([self._kv.view(-1, blocks, self._head_values)], host_blocks, self._states, features)

    def forward(self, segments: Sequence[Segment]) -> Logits:
        return self._for_all_tokens(self._run(segments))

    def swap_adapter(self, slot: int, adapter: AdapterWeights) -> None:
        self._packer.swap_adapter(slot - 1, adapter)

    def _read_rest(self, files: WeightFiles) -> None:
        """For a subclass that has weights outside the decoder."""

    def _run(self, segments: Sequence[Segment]) -> Logits:
        """Runs the pass. Its logits have a column for each row of the output head."""
        batch, rows = self._batch(segments), sum([each.logit_rows for each in segments])
        if rows > len(self._outputs):
            self._outputs = np.empty((rows, self._outputs.shape[1]), np.float32)
        self._library.specpool_forward(
            self._runtime, ctypes.byref(self._decoder), batch.buffer_info()[0], len(segments), self._outputs.ctypes.data
        )
        return self._outputs[:rows]

    def _for_all_tokens(self, outputs: Logits) -> Logits:
        if self._tokens is None:
            return outputs
        if len(outputs) > len(self._logits):
            self._logits = np.full((len(outputs), self.vocab_size), UNPROPOSED, np.float32)
        for logits, own in zip(self._logits, outputs, strict=False):  # row by row is several times quicker
            logits[self._tokens] = own
        return self._logits[: len(outputs)]

    def _batch(self, segments: Sequence[Segment]) -> "array[int]":
        batch, space = array("q"), self.kv_space
        groups = space.groups.count
        for tokens, start, row, logit_rows, _, fork in segments:
            # The kernels read the table in place. Only this thread changes it, and so it cannot move meanwhile.
            address, entries = row.blocks.buffer_info()
            # The kernels do not check their indices.
            if (
                min(tokens) < 0
                or max(tokens) >= self.vocab_size
                or start + len(tokens) > entries // groups * BLOCK_TOKENS
            ):
                raise IndexError("a segment has a token outside the vocabulary, or too few blocks")
            if fork is not None and (len(tokens) != 1 or groups > 1 or not 0 <= fork < space.blocks):
                raise IndexError("a leaf has more than one token or KV group, or a block that does not exist")
            if not 0 <= row.adapter <= len(self._packer.adapters):
                raise IndexError("a segment has an adapter that does not exist")
            if space.has_gaps:
                space.check(row.blocks, start, start + len(tokens))
            batch.extend((start, len(tokens), logit_rows, -1 if fork is None else fork, row.adapter, address, *tokens))
        return batch
