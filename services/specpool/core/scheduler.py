"""Continuous batching: which sequences a worker takes on, and how much of each goes into the next pass."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, Self, TypeVar

from specpool.core.kv_cache import BLOCK_TOKENS, BlockManager, blocks_for
from specpool.core.kv_group_cache import GroupedBlockManager
from specpool.core.kv_groups import KvGroups, places_for
from specpool.core.sequence import Sequence
from specpool.perf.batch_limits import BatchLimits
from specpool.perf.cost import Work
from specpool.spec_decode.budget import Cut
from specpool.v1.common_pb2 import WorkerStatus

Scheduled = TypeVar("Scheduled", bound=Sequence)

_HEAD_START_MS = 1000  # for a round, with each step of priority
_PATIENCE = 2  # times the steps that a turn for every resident would take


class Room(NamedTuple):
    """What a worker can take on."""

    requests: int
    kv_blocks: int  # in runs of 16 tokens, each of which takes a block for every attention group
    prefill_tokens: int  # may be overdrawn by one sequence; beyond that, other workers would start sooner

    def fits(self, length: int) -> bool:
        return self.requests > 0 and self.prefill_tokens > 0 and blocks_for(length) <= self.kv_blocks

    def holds(self, length: int) -> bool:
        """However many prompts it has yet to compute, which only delay a newcomer."""
        return self._replace(prefill_tokens=1).fits(length)

    def after(self, length: int, prefill_tokens: int) -> "Room":
        return Room(self.requests - 1, self.kv_blocks - blocks_for(length) - 1, self.prefill_tokens - prefill_tokens)


NO_ROOM = Room(0, 0, 0)
_Extent = tuple[int, tuple[int, ...]]  # a Cut, or a plain tuple like one, which is quicker to make


@dataclass(slots=True)
class Slot(Generic[Scheduled]):
    sequence: Scheduled
    count: int  # pending tokens to compute
    draws: bool  # whether those are all, so that the pass yields logits
    lookahead: int  # draft tokens that may follow them
    leaves: tuple[int, ...] = ()  # the depths of second choices, one for each of the sequence's forks


@dataclass(frozen=True)
class SchedulerOutput(Generic[Scheduled]):
    slots: list[Slot[Scheduled]]
    preempted: list[Scheduled]  # no longer resident


# Given the running sequences, the pass so far and the most tokens that it may add, chooses further draft tokens.
Spend = Callable[[list[Scheduled], Work, int], Mapping[Scheduled, Cut]]


class Scheduler(Generic[Scheduled]):
    def __init__(self, blocks: BlockManager, limits: BatchLimits) -> None:
        self.blocks = blocks
        self.limits = limits
        self.places = places_for(limits.max_requests, blocks.states.count)
        self.runs = blocks.pool.count // len(blocks.groups.windows)
        self._stride = blocks.groups.count
        self._recurrent = blocks if isinstance(blocks, GroupedBlockManager) and blocks.groups.state_size else None
        self._resident: dict[Scheduled, None] = {}

    @classmethod
    def of(cls, status: WorkerStatus) -> Self:
        limits = BatchLimits(status.max_batch_size, status.max_batch_tokens, status.max_active_requests)
        groups, root = KvGroups(tuple(status.kv_windows) or (0,), status.kv_state_size), status.kv_id.encode()
        if groups == KvGroups():
            return cls(BlockManager(status.kv_blocks, root), limits)
        return cls(GroupedBlockManager(status.kv_blocks, groups, status.kv_states, root), limits)

    @property
    def resident(self) -> Collection[Scheduled]:
        return self._resident.keys()

    def room(self) -> Room:
        # One spare block for each resident keeps a newcomer from being preempted as soon as it has been prefilled.
        runs = self.blocks.pool.available // len(self.blocks.groups.windows) - len(self._resident)
        prompts = sum(s.pending - s.awaited for s in self._resident if is_prefilling(s))
        return Room(self.places - len(self._resident), runs, self.limits.max_tokens - prompts)

    def admit(self, sequence: Scheduled) -> None:
        """Reserves blocks for all known tokens if it can, so that later arrivals cannot starve a long prefill."""
        self._resident[sequence] = None
        self.blocks.reuse_prefix(sequence)
        self.blocks.grow(sequence, len(sequence.tokens))

    def remove(self, sequence: Scheduled) -> None:
        self.blocks.release(sequence)
        self._resident.pop(sequence, None)

    def plan(
        self, wanted: Mapping[Scheduled, int], spend: Spend[Scheduled] | None = None, *, may_preempt: bool = True
    ) -> SchedulerOutput[Scheduled]:
        """`wanted` maps each sequence that is ready to the lookahead that it would like.

        Tenants take turns, those of each that have waited longest go first, and prefills always get a part of the
        pass, so nothing starves. While a step runs, nothing can be preempted, so the plan may have to be empty.
        """
        counts = {sequence: sequence.unscheduled for sequence in wanted}
        prefills = [sequence for sequence, count in counts.items() if count > BLOCK_TOKENS]
        for sequence in prefills:
            if not sequence.launched:
                self.blocks.reuse_prefix(sequence)
                counts[sequence] = sequence.unscheduled
        prefills = sorted((sequence for sequence in prefills if counts[sequence] > BLOCK_TOKENS), key=_age)
        running = _in_turns(sorted([s for s, count in counts.items() if count <= BLOCK_TOKENS], key=_place))
        running = self._within_batch(running)
        stride = self._stride
        short = [s for s in running + prefills if len(s.tokens) + s.drawing > len(s.blocks) // stride * BLOCK_TOKENS]
        if not (may_preempt or all(self.blocks.grow(s, len(s.tokens) + s.drawing) for s in short)):
            return SchedulerOutput([], [])
        if preempted := [victim for sequence in sorted(short, key=_age) for victim in self._make_room(sequence)]:
            running, prefills = ([s for s in group if s in self._resident] for group in (running, prefills))

        # Running sequences share the lookahead evenly, but leave prefills what they need of half of what is spare.
        most, needed, prompts = self.limits.max_tokens, *(sum(map(counts.__getitem__, s)) for s in (running, prefills))
        spare = max(most - needed, 0)
        reserved = min(prompts, max(spare // 2, most // 8))
        drafting = list(filter(wanted.__getitem__, running))
        share = max(spare - reserved, 0) // max(len(drafting), 1)
        cuts: dict[Scheduled, _Extent] = {sequence: (min(wanted[sequence], share), ()) for sequence in drafting}
        drafted = sum([depth for depth, _ in cuts.values()])
        if spend and spare - reserved > drafted:
            tokens, context = min(needed + prompts + drafted, most), sum([sequence.computed for sequence in running])
            cuts |= spend(running, Work(tokens, len(running) + drafted, context, context), spare - reserved - drafted)
        slots: list[Slot[Scheduled]] = []
        left = most - self._fill(slots, running, counts, cuts, most - reserved)
        # Each tenant's prompts get an even part of what is left, and what one does not need goes to the others.
        by_tenant = defaultdict[str, list[Scheduled]](list)
        for sequence in prefills:
            by_tenant[sequence.tenant].append(sequence)
        for index, own in enumerate(sorted(by_tenant.values(), key=lambda own: sum(map(counts.__getitem__, own)))):
            cuts = {each: (wanted[each], ()) for each in own}
            left -= self._fill(slots, own, counts, cuts, left // (len(by_tenant) - index))
        if self._recurrent:
            return self._with_states(self._recurrent, slots, preempted, may_preempt=may_preempt)
        return SchedulerOutput(slots, preempted)

    def _with_states(
        self,
        blocks: GroupedBlockManager,
        slots: list[Slot[Scheduled]],
        preempted: list[Scheduled],
        *,
        may_preempt: bool,
    ) -> SchedulerOutput[Scheduled]:
        """Which states a pass must write depends on where it ends, so they are given last."""
        for slot in sorted(slots, key=lambda slot: _age(slot.sequence)):
            sequence = slot.sequence
            blocks.cache_full_blocks(sequence)  # a draft's accepted tokens may have taken it past a state
            # A chunk that ends with a run needs one state and not two.
            excess = (sequence.computed + sequence.launched + slot.count) % BLOCK_TOKENS
            if not slot.draws and excess < slot.count:
                slot.count -= excess
            while sequence in self._resident and not blocks.give_states(sequence, slot.count):
                if not may_preempt:
                    return SchedulerOutput([], [])
                preempted.append(self._preempt())
        slots = [slot for slot in slots if slot.sequence in self._resident]
        for slot in slots:
            slot.lookahead = blocks.give_spare_states(slot.sequence, slot.count, slot.lookahead)
        return SchedulerOutput(slots, preempted)

    def _within_batch(self, running: list[Scheduled]) -> list[Scheduled]:
        """Whoever has been passed over for too long goes first, whatever its priority and its tenant."""
        size = self.limits.batch_size
        if len(running) > size:
            most = _PATIENCE * -(-len(self._resident) // size)
            running.sort(key=lambda each: -each.passed_over if each.passed_over >= most else 0)
        for each in running[:size]:
            each.passed_over = 0
        for each in running[size:]:
            each.passed_over += 1
        return running[:size]

    def _fill(
        self,
        slots: list[Slot[Scheduled]],
        ready: list[Scheduled],
        counts: Mapping[Scheduled, int],
        cuts: Mapping[Scheduled, _Extent],
        budget: int,
    ) -> int:
        """Appends to `slots`, and returns how many tokens that took."""
        left = budget
        for sequence in ready:
            if (count := counts[sequence]) > left:
                if left:
                    slots.append(Slot(sequence, left, False, 0))
                return budget
            left -= count
            if sequence not in cuts:
                slots.append(Slot(sequence, count, True, 0))
                continue
            lookahead, leaves = cuts[sequence]
            lookahead = min(lookahead, left)
            if not self.blocks.grow(sequence, len(sequence.tokens) + lookahead):
                lookahead = len(sequence.blocks) // self._stride * BLOCK_TOKENS - len(sequence.tokens)
            if leaves:
                leaves = tuple(depth for depth in leaves if depth < lookahead)
                leaves = leaves[: self.blocks.fork(sequence, min(len(leaves), left - lookahead))]
            slots.append(Slot(sequence, count, True, lookahead, leaves))
            left -= lookahead + len(leaves)
        return budget - left

    def _make_room(self, sequence: Scheduled) -> list[Scheduled]:
        """Preempts until the sequence's tokens fit. The last one left can take every block, so it finishes."""
        preempted = []
        while sequence in self._resident and not self.blocks.grow(sequence, len(sequence.tokens)):
            preempted.append(self._preempt())
        return preempted

    def _preempt(self) -> Scheduled:
        """Removes the least urgent, of the tenant with most blocks, youngest first."""
        held = Counter[str]()
        for each in self._resident:
            held[each.tenant] += self.blocks.runs_held(each)
        youngest = max(reversed(self._resident), key=lambda s: (s.priority, held[s.tenant], s.arrived_ms))
        self.remove(youngest)
        return youngest


def _age(sequence: Sequence) -> tuple[int, int]:
    return sequence.priority, sequence.arrived_ms


def _place(sequence: Sequence) -> int:
    return sequence.ready_ms + sequence.priority * _HEAD_START_MS


def _in_turns(sequences: list[Scheduled]) -> list[Scheduled]:
    """Each tenant's first, then each one's second, and so on."""
    if len({sequence.tenant for sequence in sequences}) < 2:
        return sequences
    turns = defaultdict[str, Iterator[int]](itertools.count)
    return sorted(sequences, key=lambda sequence: next(turns[sequence.tenant]))


def is_prefilling(sequence: Sequence) -> bool:
    return sequence.pending - sequence.awaited > BLOCK_TOKENS
