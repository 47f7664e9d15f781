"""Continuous batching: which sequences a worker takes on, and how much of each goes into the next pass."""

from collections.abc import Mapping
from dataclasses import dataclass

from specpool.scheduling.blocks import BLOCK_TOKENS, BlockManager, blocks_for
from specpool.scheduling.sequence import Sequence


@dataclass(frozen=True)
class BatchLimits:
    max_requests: int
    max_tokens: int


@dataclass(frozen=True)
class Room:
    """What a worker can take on. It takes the oldest waiting sequences, and stops at the first that does not fit."""

    requests: int
    kv_blocks: int
    prefill_tokens: int  # may be overdrawn by one sequence; beyond that, other workers would start sooner

    def fits(self, length: int) -> bool:
        return self.requests > 0 and self.prefill_tokens > 0 and blocks_for(length) <= self.kv_blocks


NO_ROOM = Room(0, 0, 0)


@dataclass(frozen=True)
class Slot:
    sequence: Sequence
    count: int  # pending tokens to compute
    lookahead: int  # guesses that may follow them

    @property
    def catches_up(self) -> bool:
        """Whether the pass reaches the last known token, and so yields logits. Valid until the pass has run."""
        return self.count == self.sequence.pending


@dataclass(frozen=True)
class Plan:
    slots: list[Slot]
    preempted: list[Sequence]  # no longer resident


class Scheduler:
    def __init__(self, blocks: BlockManager, limits: BatchLimits) -> None:
        self.blocks = blocks
        self.cached_tokens = 0
        self._limits = limits
        self._resident: dict[Sequence, None] = {}

    @property
    def resident(self) -> list[Sequence]:
        return list(self._resident)

    def room(self) -> Room:
        # One spare block for each resident keeps a newcomer from being preempted as soon as it has been prefilled.
        return Room(
            requests=self._limits.max_requests - len(self._resident),
            kv_blocks=self.blocks.available - len(self._resident),
            prefill_tokens=self._limits.max_tokens - sum(s.pending for s in self._resident if _prefilling(s)),
        )

    def admit(self, sequence: Sequence) -> None:
        """Reserves blocks for all known tokens if it can, so that later arrivals cannot starve a long prefill."""
        self._resident[sequence] = None
        self.cached_tokens += self.blocks.reuse_prefix(sequence)
        self.blocks.grow(sequence, len(sequence.tokens))

    def remove(self, sequence: Sequence) -> None:
        self.blocks.release(sequence)
        self._resident.pop(sequence, None)

    def plan(self, wanted: Mapping[Sequence, int]) -> Plan:
        """`wanted` maps each sequence that is ready to the lookahead that it would like."""
        preempted: list[Sequence] = []
        for sequence in sorted(wanted, key=_age):
            if sequence in self._resident:
                self.cached_tokens += self.blocks.reuse_prefix(sequence)
                preempted += self._make_room(sequence)
        ready = sorted((s for s in wanted if s in self._resident), key=lambda s: (_prefilling(s), _age(s)))

        # Running sequences come first and share the lookahead evenly, but leave half of what is spare to prefills.
        running = [sequence for sequence in ready if not _prefilling(sequence)]
        spare = max(self._limits.max_tokens - sum(sequence.pending for sequence in running), 0)
        share = spare // (1 if len(running) == len(ready) else 2) // max(sum(wanted[s] > 0 for s in running), 1)

        slots, budget = [], self._limits.max_tokens
        for sequence in ready:
            count = min(sequence.pending, budget)
            if count == 0:
                break
            lookahead = min(wanted[sequence], share, budget - count)
            if not self.blocks.grow(sequence, len(sequence.tokens) + lookahead):
                lookahead = len(sequence.blocks) * BLOCK_TOKENS - len(sequence.tokens)
            slots.append(Slot(sequence, count, lookahead))
            budget -= count + lookahead
        return Plan(slots, preempted)

    def _make_room(self, sequence: Sequence) -> list[Sequence]:
        """Preempts the youngest until the sequence's tokens fit. The oldest can take every block, so it finishes."""
        preempted = []
        while sequence in self._resident and not self.blocks.grow(sequence, len(sequence.tokens)):
            youngest = max(reversed(self._resident), key=_age)
            self.remove(youngest)
            preempted.append(youngest)
        return preempted


def _age(sequence: Sequence) -> int:
    return sequence.arrived_ms


def _prefilling(sequence: Sequence) -> bool:
    return sequence.pending > BLOCK_TOKENS
