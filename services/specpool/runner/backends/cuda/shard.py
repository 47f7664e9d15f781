"""One rank's weights, KV, fixed buffers and graphs."""

import importlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from specpool.core.kv_cache import BLOCK_TOKENS
from specpool.errors import StartupError
from specpool.models.checkpoint import Checkpoint
from specpool.runner.backends.cuda import layout
from specpool.runner.backends.cuda.decoder import Cache, Decoder
from specpool.runner.backends.cuda.heads import BlockDecoder, HeadDecoder
from specpool.runner.backends.cuda.layout import Batch
from specpool.runner.backends.cuda.packing import CONTEXT, Packed, Packer, Shapes
from specpool.runner.backends.cuda.sampler import DeviceSampler
from specpool.runner.backends.cuda.streams import Body, Stream, free_bytes
from specpool.runner.backends.cuda.weights import Loader
from specpool.runner.groups import Meeting, make_group
from specpool.runner.input_batch import DRAWN, Segment, features_of
from specpool.runner.kv import KvStore
from specpool.runner.kv_layout import KvSpace
from specpool.runner.ranks import Later, Rank
from specpool.runner.weights.files import WeightFiles
from specpool.runner.weights.lora import AdapterWeights
from specpool.runner.weights.taps import tap_weights

OPS = {"triton": "specpool.runner.backends.cuda.kernels", "twins": "specpool.runner.backends.cuda.reference"}
_GROUP_TIMEOUT_S = 1800.0  # a rank may load that much sooner than another; a dead one is noticed at once


@dataclass(frozen=True)
class ShardSettings:
    checkpoint: Checkpoint
    devices: tuple[str, ...]  # by rank
    kernels: str
    dtype: str
    quantization: str
    deterministic: bool
    shapes: Shapes
    threads: int = 1
    adapters: Sequence[AdapterWeights] = ()  # they are pickled for the other ranks


class Shard:
    def __init__(self, rank: Rank, settings: ShardSettings, meeting: Meeting | None) -> None:
        device, dtype = torch.device(settings.devices[rank.index]), getattr(torch, settings.dtype)
        checkpoint, shapes = settings.checkpoint, settings.shapes
        torch.set_num_threads(settings.threads)
        self.stream, self._rank, self._shapes = Stream(device), rank, shapes
        self.ops: Any = importlib.import_module(OPS[settings.kernels])
        group = None
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if meeting:
            # NCCL then orders kernels of different communicators as they were issued, so they cannot block each other.
            os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
            store = meeting.attend("ranks", _GROUP_TIMEOUT_S)
            group = make_group(store, rank.index, rank.count, device, meeting.host, _GROUP_TIMEOUT_S, expendable=False)
        description = checkpoint.describe()
        files = WeightFiles(checkpoint, description)
        try:
            loader = Loader(description, files, rank, device, dtype, settings.quantization, settings.adapters)
            weights, self.swap_adapter = loader.load(tap_weights(checkpoint, files)), loader.swap_adapter
        except torch.OutOfMemoryError as error:
            advice = "try --quantization int8 or a larger --tensor-parallel"
            raise StartupError(f"the weights of {checkpoint.name} do not fit on {device}; {advice}") from error
        kind = BlockDecoder if description.block else HeadDecoder if description.fusion else Decoder
        self.decoder = kind(
            checkpoint, description, weights, self.ops, group, shapes.max_length, settings.deterministic
        )
        self._feature_size = checkpoint.feature_size
        self.block_shape = (self.decoder.layout.block_layers, 2, weights.heads.kv, BLOCK_TOKENS, weights.heads.size)

        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        self.states = weights.embedding.new_zeros(shapes.capacity, weights.embedding.shape[1])
        if isinstance(self.decoder, HeadDecoder):
            self.decoder.features = torch.zeros_like(self.states, dtype=torch.bfloat16)
        self._words = zeros(layout.FIELDS * self.decoder.tiling.tiles(shapes.capacity))
        self._table_entries = shapes.table_blocks * self.decoder.layout.groups.count
        self._tables = zeros((1 + shapes.slots) * self._table_entries)
        self._drawn = zeros(1 + shapes.slots)  # each slot's last token. Only rank 0 knows it, and the others keep zeros
        self._graphs: dict[tuple[int, int], Body] = {}
        self.heads: dict[int, Body] = {}  # the graphs of the output head and sampling, by bucket
        if rank.index == 0:
            self.sampler = DeviceSampler(self.stream, self.ops, shapes, checkpoint.vocab_size, dtype)

    def allocate_kv(self, blocks: int, host_blocks: int, states: int) -> None:
        """Graphs have the KV's address in them, so they are captured anew."""
        shapes, samples, weights = self._shapes, self._rank.index == 0, self.decoder.weights
        groups, block_bytes = self.decoder.layout.groups, self.decoder.layout.block_bytes
        self._graphs.clear()
        self.heads.clear()
        self.stream.release()
        with self.stream.current():
            # A block is contiguous, so that it moves in one copy. The last is the spare one, for padding.
            self._kv = self.states.new_empty(blocks + 1, *self.block_shape)
            features = self.states.new_empty(blocks + 1, BLOCK_TOKENS, self._feature_size, dtype=torch.bfloat16)
            recurrent = self.states.new_empty(states + 1, groups.state_size, block_bytes, dtype=torch.uint8)
            self._cache = Cache(self._kv, recurrent.view(torch.float32).flatten(1), features)
            self._rank.parts["store"] = KvStore(
                [self._kv[:-1].view(1, blocks, -1)],
                host_blocks,
                recurrent.flatten(0, 1),
                features[:-1] if self._feature_size else None,
            )
            space = KvSpace(blocks, states, groups)
            self.packer = Packer(shapes, self.decoder.tiling, len(weights.embedding), space, weights.adapters)
            self._tables.zero_()
            if samples:
                self.sampler.metadata.zero_()
            # The largest goes first, so that the others fit in its memory.
            for bucket, steps in sorted(shapes.graphs(), reverse=True):
                padding, _ = self.packer.pack([], bucket * (shapes.chain_width if steps > 0 else 1))
                self.stream.upload(padding.words.ravel(), self._words)
                body = partial(self._chain, bucket, steps) if steps else partial(self._pass, bucket)
                self._graphs[bucket, steps] = self.stream.capture(body)
            for bucket in shapes.head_buckets[::-1] if samples else ():
                self.heads[bucket] = self.stream.capture(partial(self._head, bucket))
        self.stream.wait()

    def free_bytes(self) -> int:
        return free_bytes(self.stream.device)

    def feed(self, segments: Sequence[Segment]) -> None:
        """Gives a head the features for its next pass."""
        if isinstance(self.decoder, HeadDecoder):
            words = features_of(segments, self.states.shape[1]).view(np.int16)
            self.stream.upload(words, self.decoder.features.view(torch.int16))

    def run(self, packed: Packed, bucket: int, steps: int) -> Later | None:
        """Rank 0 has more to queue, and records the end itself."""
        with self.stream.current():
            self.stream.upload(packed.words.ravel(), self._words)
            if packed.changes is not None:
                places, blocks = self.stream.upload(packed.changes)
                self._tables.index_copy_(0, places, blocks.int())
            self._graphs[bucket, steps]()
            if packed.leaves is not None:
                own, other, places = self.stream.upload(packed.leaves)
                self._kv[own, :, :, :, places] = self._kv[other, :, :, :, places]
                if self._feature_size:
                    self._cache.features[own, places] = self._cache.features[other, places]
            return Later(self.stream.record().wait) if self._rank.index else None

    def _batch(self, tokens: int) -> Batch:
        words = self._words[: layout.FIELDS * self.decoder.tiling.tiles(tokens)].view(layout.FIELDS, -1)
        batch = Batch.of(words, tokens, self._tables)
        drawn = self.decoder.summed(self._drawn.index_select(0, batch.tables // self._table_entries))
        return batch._replace(tokens=torch.where(batch.tokens == DRAWN, drawn, batch.tokens))

    def _pass(self, tokens: int) -> None:
        self.states[:tokens] = self.decoder.hidden(self._batch(tokens), self._cache)

    def _head(self, rows: int) -> None:
        states = self.states.index_select(0, self.sampler.metadata[:rows, layout.STATE])
        self.sampler.draw(self.decoder.logits(states, self.sampler.logits[:rows]), self._drawn)

    def _chain(self, requests: int, steps: int) -> None:
        if isinstance(self.decoder, BlockDecoder):
            if steps == CONTEXT:
                return self.decoder.store_context(self._batch(requests), self._cache)
            return self.decoder.draft(
                self._batch(self._shapes.chain_width * requests), self._cache, self.sampler.sample
            )
        last, room = (self.sampler.metadata[:requests, word] for word in (layout.STATE, layout.ROOM))
        return self.decoder.chain(self._batch(2 * requests), self._cache, last, room, steps, self.sampler.sample)
