"""The model that a worker sees: packs a batch, queues its graphs, and leaves the waiting to its caller."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from specpool.core.kv_cache import blocks_for
from specpool.errors import StartupError
from specpool.host.ports import listen
from specpool.runner.backends.cuda import layout
from specpool.runner.backends.cuda.launch import Launch
from specpool.runner.backends.cuda.packing import CONTEXT, Packed, Placed
from specpool.runner.backends.cuda.sampler_output import DeviceSamplerOutput, Sampled, choices
from specpool.runner.backends.cuda.sampling_metadata import Encoded, MetadataEncoder
from specpool.runner.backends.cuda.shard import Shard, ShardSettings
from specpool.runner.groups import Meeting
from specpool.runner.input_batch import Row, Segment
from specpool.runner.kv import KvStore
from specpool.runner.kv_layout import KvSpace
from specpool.runner.model import DeviceLostError
from specpool.runner.ranks import COLLECTIVE, Ranks
from specpool.runner.sampling import Choice, Logits, Sampler
from specpool.runner.weights.lora import AdapterWeights
from specpool.v1.common_pb2 import SamplingParams


class GpuModel:
    def __init__(self, settings: ShardSettings, ranks: Ranks) -> None:
        self.kernels = settings.kernels + "-deterministic" * settings.deterministic
        self.dtype, self.quantization = settings.dtype, settings.checkpoint.quantization_name(settings.quantization)
        self.vocab_size = settings.checkpoint.vocab_size
        self.buckets, self.chain_steps = settings.shapes.buckets, settings.shapes.chain_steps
        self._shapes = settings.shapes
        self._ranks = ranks
        meeting = None
        if ranks.own.count > 1:
            listener = listen("127.0.0.1", 0, "--tensor-parallel")
            meeting = Meeting("127.0.0.1", listener.getsockname()[1], listener)
        self._shard: Shard = ranks.build(COLLECTIVE, Shard, settings, meeting)
        self._stream = self._shard.stream
        self._encoder = MetadataEncoder(self._shapes.slots, self.vocab_size, drafts=self._shapes.drafts)
        self.block_bytes = self._shard.decoder.layout.block_bytes
        self.kv_space = KvSpace(groups=self._shard.decoder.layout.groups)

    def free_bytes(self) -> int:
        """The least on any rank, with every graph captured and after the largest pass. Ask before `allocate_kv`."""
        runs = blocks_for(1 + self._shapes.chain_width)
        self.allocate_kv((runs + 1) * len(self.kv_space.groups.windows), states=1)
        # With every option, since CUDA loads a kernel at its first use, and could then stall behind a transfer.
        params = SamplingParams(logprobs=1, repetition_penalty=2, logit_bias={0: 1})
        row = Row(self.kv_space.table(range(runs)), [0], Sampler(params, 1, self.vocab_size))
        first = Segment([0], 0, row, 1)
        other = Segment([0], 1, row, 1, [0], fork=runs if self.kv_space.groups.count == 1 else None)
        for rows in self._shapes.head_buckets:
            self.sample([first, *[other] * (rows - 1)]).result()
        if self.chain_steps:
            self.chain([first], [1]).result()
        return int(min(self._ranks.call(COLLECTIVE, "free_bytes")))

    def allocate_kv(self, blocks: int, host_blocks: int = 0, states: int = 0) -> KvStore:
        self.kv_space = self.kv_space._replace(blocks=blocks, states=states)
        try:
            self._ranks.call(COLLECTIVE, "allocate_kv", blocks, host_blocks, states)
        except torch.OutOfMemoryError as error:
            advice = "lower --kv-cache-size or --max-batch-tokens"
            raise StartupError(f"{self._stream.device} has too little memory for KV and graphs; {advice}") from error
        store: KvStore = self._ranks.own.parts["store"]
        return store

    def forward(self, segments: Sequence[Segment]) -> Logits:
        """For checking the path against others. Serving never brings logits to the host."""
        (packed, placed, bucket), stream = self._pack(segments), self._stream
        logits: Logits = np.empty((0, self.vocab_size), np.float32)
        with self._guarded():
            self._shard.feed(segments)
            join_ranks = self._ranks.issue(COLLECTIVE, "run", packed, bucket, 0)
            if len(rows := placed.ends.repeat(placed.logit_rows) - 1 - placed.rows_after()):
                states = self._shard.states.index_select(0, stream.upload(rows))
                logits = stream.download(self._shard.decoder.logits(states).float())
            stream.wait()
            join_ranks()
        return logits

    def sample(self, segments: Sequence[Segment]) -> Launch[DeviceSamplerOutput]:
        (packed, placed, bucket), stream = self._pack(segments), self._stream
        with self._guarded():
            start = stream.record()
            self._shard.feed(segments)
            join_ranks = self._ranks.issue(COLLECTIVE, "run", packed, bucket, 0)
            # The layers are running by now, so a grammar's masks cost the device no time.
            runs = self._run_heads(self._encoder.encode(segments, placed))
            return Launch(start, stream.record(), join_ranks, lambda: DeviceSamplerOutput(runs), self._guarded)

    def chain(self, segments: Sequence[Segment], steps: Sequence[int]) -> Launch[list[list[Choice]]]:
        """Each segment goes on for its own number of draft tokens; one with none only computes its KV."""
        shard, stream, block = self._shard, self._stream, self._shapes.block
        drafting = [index for index, count in enumerate(steps) if count]
        bucket, longest = self._shapes.bucket(len(drafting)), self.chain_steps if block else max(steps)
        earlier, beyond = list[Segment](), [max(count - 1, 0) for count in steps]
        if block:
            earlier, segments = list(segments), [_last_token(segments[i]) for i in drafting]
        elif sum(len(segment.tokens) for segment in segments) > 2 * bucket:  # prompts get a pass of their own first
            heads = (Segment(s.tokens[: len(s.tokens) - s.logit_rows], s.start, s.row, 0) for s in segments)
            earlier = [head for head in heads if head.tokens]
            segments, beyond = [_last_token(segments[i]) for i in drafting], [beyond[i] for i in drafting]
        first = self._pack(earlier) if earlier else None
        if block:
            packed, placed = shard.packer.pack([each.block_after(block, 1) for each in segments], block.size * bucket)
            placed = placed._replace(lengths=placed.lengths - block.size)
        else:
            packed, placed = shard.packer.pack(segments, 2 * bucket, beyond)
        with self._guarded():
            words, masks, changes, _ = self._encoder.encode(segments, placed)
            words[:, layout.ROOM] = [steps[index] for index in drafting]
            start = stream.record()
            if first:
                shard.feed(earlier)
                shard.run(first[0], first[2], CONTEXT if block else 0)
            shard.sampler.update(changes)
            if drafting:
                shard.feed(segments)
                shard.sampler.load(words, masks, bucket)
                shard.run(packed, bucket, longest)
            output, end = stream.download(shard.sampler.output[:longest, : len(drafting)]), stream.record()

        def read() -> list[list[Choice]]:
            drafts: list[list[Choice]] = [[] for _ in steps]
            for column, index in enumerate(drafting):
                drafts[index] = choices(output[: steps[index], column])
            return drafts

        return Launch(start, end, lambda: None, read, self._guarded)  # a draft model has one rank

    def swap_adapter(self, slot: int, adapter: AdapterWeights) -> None:
        """The copies go on the passes' own stream, and the graphs keep their addresses. A draft model has one rank."""
        with self._stream.current():
            self._shard.swap_adapter(slot - 1, adapter)

    def _pack(self, segments: Sequence[Segment]) -> tuple[Packed, Placed, int]:
        bucket = self._shapes.bucket(sum([len(segment.tokens) for segment in segments]))
        return *self._shard.packer.pack(segments, bucket), bucket

    def _run_heads(self, encoded: Encoded) -> list[Sampled]:
        sampler, most, runs = self._shard.sampler, self._shapes.head_buckets[-1], []
        sampler.update(encoded.changes)
        for first in range(0, len(encoded.words), most):
            words = encoded.words[first : first + most]
            masks = {row - first: mask for row, mask in encoded.masks.items() if first <= row < first + most}
            sampler.load(words, masks, bucket := self._shapes.bucket(len(words)))
            self._shard.heads[bucket]()
            runs.append(sampler.download(len(words), with_logprobs=encoded.wants_logprobs))
        return runs

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """A fault spoils a CUDA context for good, and any error leaves ranks out of step."""
        try:
            with self._stream.current():
                yield
        except Exception as error:
            # The device may lack some of what it was to be sent.
            self._shard.packer.forget()
            self._encoder.priors.forget()
            if self._ranks.own.count > 1 or isinstance(error, torch.AcceleratorError):
                raise DeviceLostError(f"a pass failed on {self._stream.device}: {error!r}") from error
            try:
                self._stream.wait()  # the pass's blocks are about to be given to others
            except RuntimeError:  # Triton and cuBLAS report a spoilt context as any other error
                raise DeviceLostError(f"{self._stream.device} has failed: {error!r}") from error
            raise


def _last_token(segment: Segment) -> Segment:
    return segment._replace(tokens=segment.tokens[-1:], start=segment.start + len(segment.tokens) - 1)
