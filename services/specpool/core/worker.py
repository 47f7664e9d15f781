"""What the cores of targets and draft workers share: admitting requests, their KV, and one step after another."""

import itertools
import math
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence as Series
from dataclasses import dataclass, field
from typing import Generic, TypeVar, cast

from specpool.core.commands import CompileGrammar
from specpool.core.kv_connector import KvConnector
from specpool.core.node import Clock, Node
from specpool.core.observer import Observer
from specpool.core.overlap import TIMER_S, Overlap
from specpool.core.placement import Load, Policy, Pooled
from specpool.core.request import Request
from specpool.core.scheduler import NO_ROOM, Room, Scheduler, SchedulerOutput, Slot
from specpool.core.sequence import Sequence
from specpool.core.step import Damage, Grammar, NewRequest, Result, Step, StepItem, StepOutput, Update
from specpool.core.waits import Cause
from specpool.perf.cost import CostModel, merge_saving_s
from specpool.v1.common_pb2 import WorkerStatus

Held = TypeVar("Held", bound=Request)


@dataclass(frozen=True)
class WorkerSettings:
    device: str = ""  # named by the workers that share it
    transfer_timeout_s: float = 5.0
    policy: Policy = field(default_factory=Pooled)
    takes_turns: bool = False  # with other processes, so that the device can have only one of its steps at a time
    sample_tokens: int = 0  # that a target keeps for online learning


@dataclass(slots=True)
class Running(Generic[Held]):
    slots: list[Slot[Held]]
    step: Step
    started_s: float
    is_early: bool


class WorkerCore(Node, Generic[Held, Result]):
    """If `wants_step`, its shell calls `schedule`, and later `finish`. Two steps may be running, and end in order.

    A request is *waiting* until there is room for it, and then *resident*, with blocks. A resident is *ready* while it
    is owed a round and is in no step. One that leaves keeps its blocks, as an *orphan*, until its steps have ended.
    """

    def __init__(
        self, status: WorkerStatus, cost: CostModel, settings: WorkerSettings, clock: Clock, observer: Observer
    ) -> None:
        """The core takes over `status`, which also gives it the worker's identity and sizes."""
        super().__init__(clock)
        self.status = status
        self.scheduler: Scheduler[Held] = Scheduler.of(status)
        scheduler, timeout_s = cast(Scheduler[Sequence], self.scheduler), settings.transfer_timeout_s
        self.kv = KvConnector(status, scheduler, settings.policy, timeout_s, clock, self._commands.append, observer)
        self.cost = cost
        self._settings = settings
        self._observer = observer
        self._pace = max(status.emulated_slowdown, 1)
        self._ids = itertools.count()
        self._requests: dict[str, Held] = {}  # by key: waiting or resident
        self._waiting: dict[Held, None] = {}
        self._ready: dict[Held, None] = {}
        self._away: dict[Held, float] = {}  # with the other stage: when each should be back, where that can be told
        self._running = deque[Running[Held]]()
        self._overlap = Overlap()
        self._orphans: dict[Held, None] = {}
        self._finished: list[int] = []
        self._next: list[Held] = []  # what `wants_step` has found
        self._is_evacuated = self._may_overlap = False
        self._delay_until_s: float | None = None
        self._early_s = math.inf  # when to think of the next step, while one is running
        self._k = self._context = 0  # of the last step
        self._started_s = clock()

    @property
    def wake_s(self) -> float:
        return min(super().wake_s, self._delay_until_s or math.inf, self._early_s)

    @property
    def is_idle(self) -> bool:
        return not (self._requests or self._running)

    @property
    def partner(self) -> str:
        return self._settings.policy.partner

    @property
    def takes_requests(self) -> bool:
        return not (self.status.draining or self._is_evacuated)

    def snapshot(self) -> WorkerStatus:
        status = WorkerStatus()
        status.CopyFrom(self.status)
        blocks = self.scheduler.blocks
        status.active_requests, status.kv_blocks_in_use = len(self.scheduler.resident), blocks.in_use
        status.queued_requests = len(self._waiting) + len(self._ready)
        status.cached_tokens, status.mean_context = blocks.reused_tokens, self._context
        status.uptime_s, status.streams = self._clock() - self._started_s, len(self.peers)
        status.callers = self.callers
        return status

    def drain(self) -> None:
        """From now on it takes no new requests, and its own move to its peers where they can."""
        self.status.draining = True

    def evacuate(self, cause: str = "") -> None:
        """Gives every request back. With a cause, the running step may never end, and its requests are suspect."""
        self._is_evacuated = True
        suspects = {slot.sequence for slot in self._running[0].slots} if self._running else ()
        for request in list(self._requests.values()):
            self._give_back(request, cause if request in suspects else "")

    def resume(self) -> None:
        """After `evacuate`, once a step that stalled has ended after all."""
        self._is_evacuated = False

    def compiled(self, key: str, grammar: Grammar | str) -> None:
        """Takes a request's grammar matcher, or the reason why there is none."""
        if request := self._requests.get(key):
            if isinstance(grammar, str):
                self._fail(request, grammar, is_invalid=True)
            else:
                request.matcher, request.awaits_grammar = grammar, False
                if request in self._ready:
                    self._observer.waited(request, Cause.GRAMMAR, request.ready_ms / 1000)

    def wants_step(self) -> bool:
        """Call `commands` first, which acts on all that has fallen due."""
        self._next = self._early() if self._running else self._runnable()
        if self._next:
            return not self._delays_batch(len(self._next))
        self._delay_until_s = None
        return False

    def schedule(self) -> Step | None:
        """Comes straight after `wants_step`. It may lack the blocks for a step. Commands may follow either way."""
        ready, self._next, self._delay_until_s = self._next, [], None
        output = self._plan(ready)
        for request in output.preempted:
            self._preempt(request)
        self.kv.spill()
        if not (slots := output.slots):
            self._may_overlap = False
            return None
        self._context = sum([slot.sequence.computed for slot in slots]) // len(slots)
        self._observer.scheduled(slots)
        return self._launch(slots, self._expected_s(slots))

    def finish(self, output: StepOutput[Result]) -> None:
        self.cost = output.cost
        if output.damage is not Damage.NONE:
            self.evacuate(output.error if output.damage is Damage.DEVICE_LOST else "")
        running, now_s = self._running.popleft(), self._clock()
        if not running.is_early:
            self._overlap.woke(now_s - running.started_s - output.busy_s - output.host_s)
        self._overlap.finished(now_s, output.gap_s, sum(each.step.expected_s for each in self._running))
        sound, spoilt = [], []
        for slot, result in zip(running.slots, output.results or itertools.repeat(None), strict=False):
            request = slot.sequence
            request.steps -= 1
            request.launched -= slot.count
            request.drawing -= slot.draws
            if request.is_removed:
                if not request.steps:
                    self._free(request)
            elif result is None or request.spoilt_by:
                request.spoilt_by = request.spoilt_by or output.error
                if not request.steps:
                    spoilt.append(request)
            else:
                sound.append((slot, result))
        if output.error:
            self.status.failed_batches += 1
        else:
            self._settle(running, sound, output)
        if output.error or spoilt:
            self._recover(spoilt)
        for following in self._running:
            following.started_s = now_s
        self._expect_overlap()
        self.kv.spill()

    def _advance(self, now_s: float) -> None:
        while self._waiting and self.scheduler.room().fits(len((request := next(iter(self._waiting))).tokens)):
            self._admit(request)

    def _add(self, request: Held, *, has_room: bool = False) -> None:
        self._requests[request.key] = request
        self._waiting[request] = None
        if self._is_evacuated:
            self._give_back(request)
        elif len(request.tokens) >= self.status.max_model_len:
            self._fail(request, f"the request has outgrown the worker's context of {self.status.max_model_len} tokens")
        else:
            if request.awaits_grammar:
                self._commands.append(CompileGrammar(request.key, request.spec))
            if has_room:
                self._admit(request)

    def _admit(self, request: Held) -> None:
        del self._waiting[request]
        self.scheduler.admit(request)
        self._observer.admitted(request)
        self._admitted(request)

    def _preempt(self, request: Held) -> None:
        self.status.preemptions += 1
        self._give_back(request)

    def _make_ready(self, request: Held) -> None:
        request.ready_ms = int(self._clock() * 1000)
        self._ready[request] = None

    def _remove(self, request: Held) -> None:
        del self._requests[request.key]
        self._waiting.pop(request, None)
        self._ready.pop(request, None)
        self._away.pop(request, None)
        request.is_removed = True
        if request.steps:
            self._orphans[request] = None
        else:
            self._free(request)

    def _free(self, request: Held) -> None:
        """Its full blocks stay in the prefix cache, so taking it up again is cheap."""
        self._observer.removed(request)
        self.scheduler.remove(request)
        self._orphans.pop(request, None)
        self._forget_row(request)

    def _forget_row(self, request: Held) -> None:
        if request.sent_tokens:
            self._finished.append(request.id)
        request.sent_tokens = 0

    def _cancel(self, keys: Series[str]) -> None:
        for key in keys:
            if request := self._requests.get(key):
                self._remove(request)

    def _forget(self, peer: str) -> None:
        self._cancel([key for key, request in self._requests.items() if request.peer == peer])

    def _runnable(self) -> list[Held]:
        return [request for request in self._ready if not (request.awaited or request.awaits_grammar)]

    def _early(self) -> list[Held]:
        """The requests for a step to follow the one that is running, once it is time and if that pays."""
        if not self._may_overlap or (self._early_s < math.inf and self._clock() < self._early_s):
            return []
        self._early_s, gain = math.inf, self._overlap.gain(self._running[0].step.expected_s)
        ready, (successors, loss) = self._runnable(), self._successors(gain)
        if len(ready) >= self.scheduler.limits.batch_size:  # so nobody loses a place
            return ready + [request for request in successors if not request.drawing]
        return ready + successors if gain * (len(ready) + len(successors)) > loss else []

    def _expect_overlap(self) -> None:
        running = self._running
        self._may_overlap = (
            len(running) == 1 and not self._settings.takes_turns and self._overlap.gain(running[0].step.expected_s) > 0
        )
        self._early_s = self._overlap.due_s if self._may_overlap else math.inf

    def _launch(self, slots: list[Slot[Held]], expected_s: float, *, is_ahead: bool = False) -> Step:
        step = Step(self._finished, [], [], self._items(slots), expected_s, is_ahead)
        self._finished, ready, now_s = [], self._ready, self._clock()
        for slot in slots:
            request = slot.sequence
            tokens, blocks = request.tokens, request.blocks
            sent_tokens, sent_blocks = request.sent_tokens, request.sent_blocks
            if sent_tokens < len(tokens) or sent_blocks < len(blocks):
                if not sent_tokens:
                    step.new_requests.append(NewRequest(request.id, request.spec, request.matcher))
                step.updates.append(Update(request.id, tokens[sent_tokens:], sent_blocks, blocks[sent_blocks:]))
                request.sent_tokens, request.sent_blocks = len(tokens), len(blocks)
            if request.steps:
                request.ready_ms = int(now_s * 1000)
            elif not is_ahead:
                del ready[request]
            request.steps += 1
            request.launched += slot.count
            request.drawing += slot.draws
        self._running.append(Running(slots, step, now_s, bool(self._running)))
        self._overlap.launched(now_s, expected_s)
        self._expect_overlap()
        return step

    def _send_away(self, request: Held, now_s: float) -> None:
        """Notes that it has gone to the other stage, and when it should be back."""
        request.left_s = now_s
        if request.absence_s:
            self._away[request] = now_s + request.absence_s

    def _due_back_s(self) -> list[float]:
        """For those that are away, and those that will leave once the running step has ended."""
        due_s: list[float] = list(self._away.values())
        for running in self._running:
            for slot in running.slots:
                if slot.sequence.absence_s and self._will_leave(slot.sequence):
                    due_s.append(self._overlap.free_s + slot.sequence.absence_s)
        return due_s

    def _will_leave(self, request: Held) -> bool:
        return not request.is_removed

    def _delays_batch(self, ready: int) -> bool:
        """Whether to hold the next step for requests that are about to come back from the other stage.

        Where a pass costs much the same at any size, two groups that take turns are each slower than one would be.
        """
        places = self.scheduler.limits.batch_size - ready
        yields = self._settings.takes_turns or (self._settings.device and self.status.role == "draft")
        if not yields and len(self._away) <= places and 0 < len(due_s := self._due_back_s()) <= places:
            now_s = self._clock()
            saving_s = merge_saving_s(self.cost, self.status.role, ready, len(due_s), self._k, self._context)
            free_s = max(now_s, self._overlap.free_s) if self._running else now_s
            until_s = self._delay_until_s or free_s + saving_s
            coming = [when_s for when_s in due_s if when_s > now_s - saving_s]  # the rest are overdue
            if coming and max(now_s + TIMER_S, *coming) < until_s:
                self._delay_until_s = None if self._running else until_s
                return True
        self._delay_until_s = None
        return False

    def _room(self) -> Room:
        return self.scheduler.room() if self.takes_requests else NO_ROOM

    def _load(self, room: Room, requests: int, score: tuple[float, float] = (0.0, 0.0)) -> Load:
        status = self.status
        return Load(
            id=status.id,
            role=status.role,
            address=status.stream_address,
            kv_id=status.kv_id,
            max_length=status.max_model_len,
            batch_size=status.max_batch_size,
            cost=self.cost,
            pull_block_s=self.kv.link.block_s * len(self.scheduler.blocks.groups.windows),
            room=room,
            requests=requests,
            prefill_tokens=0 if room is NO_ROOM else status.max_batch_tokens - room.prefill_tokens,
            k=self._k,
            context=self._context,
            score=score,
            draining=not self.takes_requests,
            device=self._settings.device,
            partner=self.partner,
            callers=self.callers,
            is_pinned=self._settings.policy.is_pinned,
        )

    def _now_ms(self) -> int:
        return int(self._clock() * 1000)

    @abstractmethod
    def _admitted(self, request: Held) -> None:
        """It has just become resident."""

    @abstractmethod
    def _plan(self, ready: list[Held]) -> SchedulerOutput[Held]: ...

    def _successors(self, gain: float) -> tuple[list[Held], float]:
        """Those in the running step that can be in the next too, and what the step's requests would lose, in steps,
        if that were planned now. `gain` is what each that is in it would gain."""
        return [], 0.0

    @abstractmethod
    def _expected_s(self, slots: list[Slot[Held]]) -> float:
        """How long a step should take. Also notes its k."""

    @abstractmethod
    def _items(self, slots: list[Slot[Held]]) -> list[StepItem]: ...

    @abstractmethod
    def _settle(
        self, running: Running[Held], results: list[tuple[Slot[Held], Result]], output: StepOutput[Result]
    ) -> None:
        """Takes in the results of the requests that are still there."""

    @abstractmethod
    def _recover(self, requests: list[Held]) -> None:
        """For those that were in a step that raised, and are in no other. It may have spoilt their last blocks."""

    @abstractmethod
    def _give_back(self, request: Held, suspicion: str = "") -> None:
        """Removes a request that another worker can serve, and tells its peer."""

    @abstractmethod
    def _fail(self, request: Held, cause: str, *, is_invalid: bool = False) -> None:
        """Removes a request that cannot be served, and tells its peer."""
