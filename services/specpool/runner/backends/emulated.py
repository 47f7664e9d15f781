"""A device that takes as long as its profile says, in place of a model. Like a GPU, it queues its work.

Its KV for a token is a hash of every token up to that one, and its logits follow from that hash. So a block that
is lost, stale or misplaced changes the text, as it would with a real model.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

import numpy as np
import torch

from specpool.core.history import History
from specpool.core.kv_cache import BLOCK_TOKENS
from specpool.core.kv_tiers import Place
from specpool.models.emulated import ALPHABET, VOCAB_SIZE, Emulation
from specpool.perf.cost import Work
from specpool.runner.input_batch import DRAWN, Segment
from specpool.runner.kv import KvStore
from specpool.runner.kv_layout import KvSpace
from specpool.runner.noise import gumbel_pair
from specpool.runner.sampling import BadLogitsError, Choice, Logits, Sampler, token_logprobs
from specpool.runner.timing import work_in
from specpool.v1.common_pb2 import TokenLogprobs

Outcome = TypeVar("Outcome")
Pair = tuple[int, int]  # the only two tokens that a row of logits gives a chance, likelier first

_MASK = (1 << 64) - 1
_MULTIPLIER = 0x9E3779B97F4A7C15
_LETTERS = len(ALPHABET)
_LEAD, _UNLIKELY = 0.5, -1e4  # the first's logit over the second's, and the logit of the rest
_HOTTEST = 100.0  # up to this temperature, no noise lifts the rest
_CHAIN_STEPS = 8
_RIGHT, _SECOND_RIGHT, _WRONG = (  # by the right letter
    [(ALPHABET[(letter + first) % _LETTERS], ALPHABET[(letter + second) % _LETTERS]) for letter in range(_LETTERS)]
    for first, second in ((0, 1), (_LETTERS // 2, 0), (_LETTERS // 2, _LETTERS // 2 + 1))
)


class EmulatedModel:
    kernels = dtype = "emulated"
    quantization = "none"
    vocab_size = VOCAB_SIZE
    kv_space = KvSpace()
    buckets: tuple[int, ...] = ()
    _free_s: ClassVar[float] = 0.0  # when the work that it has been given will have ended. A process has one device

    def __init__(self, emulation: Emulation, role: str) -> None:
        self.block_bytes = emulation.stage(role).kv_bytes_per_token * BLOCK_TOKENS
        self.chain_steps = _CHAIN_STEPS if role == "draft" else 0
        self._emulation = emulation
        self._role = role
        self._right = self._right_or_second = 0.0  # shares of the 2^24 values of a hash's top bits

    def allocate_kv(self, blocks: int, host_blocks: int = 0, states: int = 0) -> KvStore:
        self.kv_space = KvSpace(blocks)
        hashes = torch.zeros(1, blocks, BLOCK_TOKENS, dtype=torch.int64)
        self._kv = memoryview(hashes.numpy().view(np.uint64).reshape(-1))  # type: ignore[arg-type]
        return _PacedStore(hashes, host_blocks, self.block_bytes, self._emulation)

    def forward(self, segments: Sequence[Segment]) -> Logits:
        started_s = self._begin()
        pairs = [self._pair(value) for segment in segments for value in self._extend(segment)]
        logits = np.array(list(map(_logits, pairs)), np.float32).reshape(-1, VOCAB_SIZE)
        return self._queue(logits, started_s, [work_in(segments)]).result()

    def sample(self, segments: Sequence[Segment]) -> "_Queued[_Output]":
        started_s, output, drafts = self._begin(), _Output([], [], []), self._role == "draft"
        for segment in segments:
            row = segment.row
            if segment.tokens[0] == DRAWN:
                segment = Segment((row.drawn,), segment.start, row, 1, (row.drawn,))
            for position, value in enumerate(self._extend(segment), segment.position(0)):
                output.pairs.append(pair := self._pair(value))
                if drafts:
                    output.choices.append(_choose(segment, position, pair))
                else:
                    row.drawn = _draw(segment, position, pair)
                    output.tokens.append(row.drawn)
        return self._queue(output, started_s, [work_in(segments)])

    def chain(self, segments: Sequence[Segment], steps: Sequence[int]) -> "_Queued[list[list[Choice]]]":
        started_s, kv, drafts = self._begin(), self._kv, []
        for segment, count in zip(segments, steps, strict=True):
            hashes, choices = self._extend(segment), list[Choice]()
            drafts.append(choices)
            blocks, position = segment.row.blocks, segment.start + len(segment.tokens)
            for step in range(count):
                if step:
                    hashes[0] = _followed_by(hashes[0], choices[-1].token)
                    kv[blocks[position // BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS] = hashes[0]
                    position += 1
                if not (choice := _choose(segment, position, self._pair(hashes[0]), choices)):
                    break
                choices.append(choice)
        passes = [work_in(segments)]
        for step in range(1, max(steps)):
            starts = [segment.start for segment, count in zip(segments, steps, strict=True) if count > step]
            passes.append(Work(len(starts), len(starts), *[sum(starts)] * 2))
        return self._queue(drafts, started_s, passes)

    def _begin(self) -> float:
        emulation = self._emulation
        emulation.refresh()
        acceptance = emulation.acceptance if self._role == "draft" else 1.0
        self._right = acceptance * (1 << 24)
        self._right_or_second = (acceptance + (1 - acceptance) * emulation.runner_up) * (1 << 24)
        return time.perf_counter()

    def _queue(self, outcome: Outcome, started_s: float, passes: list[Work]) -> "_Queued[Outcome]":
        busy_s = sum([self._emulation.pass_s(self._role, work) for work in passes])
        EmulatedModel._free_s = max(self._free_s, started_s) + busy_s
        return _Queued(outcome, busy_s, self._free_s)

    def _extend(self, segment: Segment) -> list[int]:
        """Writes the segment's KV, and returns the hashes of the tokens whose logits are wanted."""
        tokens, position, row, logit_rows, _, fork = segment
        kv, blocks, hashes, last = self._kv, row.blocks, [], position - 1
        value = kv[blocks[last // BLOCK_TOKENS] * BLOCK_TOKENS + last % BLOCK_TOKENS] if position else 0
        if fork is not None:
            own, other = fork * BLOCK_TOKENS, blocks[position // BLOCK_TOKENS] * BLOCK_TOKENS
            kv[own : own + BLOCK_TOKENS] = kv[other : other + BLOCK_TOKENS]
        for token in tokens:
            block = blocks[position // BLOCK_TOKENS] if fork is None else fork
            kv[block * BLOCK_TOKENS + position % BLOCK_TOKENS] = value = _followed_by(value, token)
            hashes.append(value)
            position += 1
        return hashes[len(hashes) - logit_rows :]

    def _pair(self, value: int) -> Pair:
        """A wrong row of logits has two other tokens, and so is wrong for any seed.

        In the `runner_up` share of wrong rows, the second is the likeliest of a right row.
        """
        luck, right = value >> 40, (value & 0xFFFFF) % _LETTERS
        return (_RIGHT if luck < self._right else _SECOND_RIGHT if luck < self._right_or_second else _WRONG)[right]


def _followed_by(value: int, token: int) -> int:
    value = (value + token + 1) * _MULTIPLIER & _MASK
    return value ^ value >> 29


def _logits(pair: Pair) -> Logits:
    logits = np.full(VOCAB_SIZE, _UNLIKELY, np.float32)
    logits[pair[0]], logits[pair[1]] = 0, -_LEAD
    return logits


def _draw(segment: Segment, position: int, pair: Pair) -> int:
    """What the sampler would draw, or -1. A GPU samples at no cost to the host, so the usual cases take a short cut."""
    sampler = segment.row.sampler
    if sampler.is_plain and sampler.temperature <= _HOTTEST:
        return pair[_lead(sampler, position, pair) < 0] if sampler.temperature else pair[0]
    if position < sampler.prompt_length:  # these logits are only for scoring the prompt
        return 0
    try:
        return sampler.sample(_logits(pair), History(segment.row.tokens, segment.draft, position))
    except BadLogitsError:
        return -1


def _choose(segment: Segment, position: int, pair: Pair, chained: Sequence[Choice] = ()) -> Choice | None:
    sampler = segment.row.sampler
    if sampler.is_plain and not sampler.temperature:
        return _GREEDY[pair]
    if sampler.is_plain and sampler.temperature <= _HOTTEST:
        return _choice(pair, _lead(sampler, position, pair))
    history = History(segment.row.tokens, [*segment.draft, *(each.token for each in chained)], position)
    try:
        return sampler.propose(_logits(pair), history, masks=not chained)
    except BadLogitsError:
        return None


def _lead(sampler: Sampler, position: int, pair: Pair) -> float:
    """How far the first token's logit is above the second's, with the noise added."""
    first, second = gumbel_pair(sampler.seed_key, position, pair)
    return _LEAD + sampler.temperature * (first - second)


def _choice(pair: Pair, lead: float) -> Choice:
    return Choice(pair[lead < 0], 1 / (1 + math.exp(-abs(lead))), pair[lead >= 0], 1.0)


_GREEDY = {pair: _choice(pair, _LEAD) for pair in (*_RIGHT, *_SECOND_RIGHT, *_WRONG)}


@dataclass(slots=True)
class _Output:
    pairs: list[Pair]
    tokens: list[int]  # a target's
    choices: list[Choice | None]  # a draft's

    def token(self, index: int) -> int:
        if (token := self.tokens[index]) < 0:
            raise BadLogitsError
        return token

    def choice(self, index: int) -> Choice:
        if not (choice := self.choices[index]):
            raise BadLogitsError
        return choice

    def logprobs(self, index: int, token: int, top: int) -> TokenLogprobs:
        return token_logprobs(_logits(self.pairs[index]), token, top)


@dataclass(slots=True)
class _Queued(Generic[Outcome]):
    outcome: Outcome
    busy_s: float
    end_s: float

    def poll_s(self) -> float:
        return max(self.end_s - time.perf_counter(), 0)

    def wait(self) -> None:
        _sleep_until(self.end_s)

    def result(self) -> Outcome:
        self.wait()
        return self.outcome


class _PacedStore(KvStore):
    """Really copies the hashes, in the time that the real blocks would take."""

    def __init__(self, hashes: torch.Tensor, host_blocks: int, block_bytes: int, emulation: Emulation) -> None:
        super().__init__([hashes], host_blocks)
        self.block_bytes = block_bytes
        self._emulation = emulation

    def gather(self, places: Sequence[Place], buffer: torch.Tensor) -> None:
        from_host = sum(place.on_host for place in places)
        link_s = self._emulation.link_s(len(places) * self.block_bytes)
        end_s = self._host_copy_end_s(from_host) + link_s
        super().gather(places, buffer)
        _sleep_until(end_s)

    def write_out(self, blocks: Sequence[int], slots: Sequence[int]) -> None:
        end_s = self._host_copy_end_s(len(blocks))
        super().write_out(blocks, slots)
        _sleep_until(end_s)

    def bring_back(self, slots: Sequence[int], blocks: Sequence[int]) -> None:
        end_s = self._host_copy_end_s(len(blocks))
        super().bring_back(slots, blocks)
        _sleep_until(end_s)

    def _host_copy_end_s(self, blocks: int) -> float:
        return time.perf_counter() + self._emulation.host_copy_s(blocks * self.block_bytes)


def _sleep_until(end_s: float) -> None:
    if (left_s := end_s - time.perf_counter()) > 0:
        time.sleep(left_s)
