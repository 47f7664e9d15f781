"""A draft worker that gives each request a version of its model, and lets a trainer run while its device is idle."""

import hashlib
import math
from dataclasses import dataclass
from typing import Protocol

from specpool.core.draft import DraftCore
from specpool.core.learning.lineup import BASE, PARTS, Lineup, number_of
from specpool.core.learning.sample import gets_versions, teaches
from specpool.core.learning.trial import Evidence, Trial
from specpool.core.node import Clock, Loss
from specpool.core.observer import Observer
from specpool.core.request import DraftRequest
from specpool.core.scheduler import Slot
from specpool.core.step import Drafted, Step, StepOutput
from specpool.core.worker import Running, WorkerSettings
from specpool.perf.cost import CostModel
from specpool.v1.common_pb2 import WorkerStatus
from specpool.v1.pool_pb2 import DraftOrder, Envelope, KeptAnswer

SLOTS = len(PARTS) + 1  # the last is for requests that are still on a version that has gone
_IDLE_S = 0.1


class Trainer(Protocol):
    """None of these waits."""

    @property
    def is_hungry(self) -> bool:
        """It is running, and has read all that it was given."""

    def allow(self, may_run: bool) -> None: ...

    def teach(self, answer: KeptAnswer) -> None: ...


@dataclass(slots=True)
class _Stay:
    version: str
    part: str  # that the version had when the request came. Empty if it is no evidence
    right: int = 0
    tested: int = 0


class LearningDraftCore(DraftCore):
    def __init__(
        self,
        status: WorkerStatus,
        cost: CostModel,
        settings: WorkerSettings,
        clock: Clock,
        observer: Observer,
        trainer: Trainer,
    ) -> None:
        super().__init__(status, cost, settings, clock, observer)
        self.trial = Trial()
        self.slots = {BASE: 0}  # the model's adapters, by the version that each holds
        self._trainer = trainer
        self._stays: dict[int, _Stay] = {}  # by request id, until its last step has ended
        self._taught: dict[str, int] = {}  # by target: the number of the last answer that the trainer has had
        self._serving: set[str] = set()  # the targets on this device that have requests
        self._idle_since_s = math.inf
        self._parts = {part: status.learning.versions.add(part=part) for part in PARTS}

    def follow(self, lineup: Lineup) -> None:
        """A request whose version is not in `slots` yet gets the base."""
        self.trial.follow(lineup)
        for part, own in self._parts.items():
            own.number = number_of(getattr(lineup, part))
        status = self.status.learning
        status.promotions, status.rejections, status.rollbacks = lineup.promotions, lineup.rejections, lineup.rollbacks

    def vacate_slot(self) -> int | None:
        """One that no step will read until it is in `slots` again."""
        needed = {BASE, *self.trial.lineup.versions, *(stay.version for stay in self._stays.values())}
        self.slots = {version: slot for version, slot in self.slots.items() if version in needed}
        return min(set(range(1, SLOTS + 1)) - set(self.slots.values()), default=None)

    def teach_again(self) -> None:
        """For a new trainer."""
        self._taught.clear()

    def _greet(self, peer: str) -> None:
        super()._greet(peer)
        pupil = self._to(peer).pupil
        pupil.SetInParent()
        pupil.device = self._settings.device
        if self._trainer.is_hungry:
            pupil.wants_after = self._taught.get(peer, 0)

    def _lost(self, peer: str, loss: Loss, *, was_open: bool) -> None:
        super()._lost(peer, loss, was_open=was_open)
        self._taught.pop(peer, None)
        self._serving.discard(peer)

    def _received(self, peer: str, envelope: Envelope) -> None:
        super()._received(peer, envelope)
        if envelope.is_serving:
            self._serving.add(peer)
        elif envelope.HasField("is_serving"):
            self._serving.discard(peer)
        for answer in envelope.answers:
            if answer.number > self._taught.get(peer, 0):  # it may have asked twice
                self._taught[peer] = answer.number
                self.status.learning.answers += 1
                self._trainer.teach(answer)

    def _advance(self, now_s: float) -> None:
        super()._advance(now_s)
        is_idle = self.is_idle and self.takes_requests and not self._serving
        self._idle_since_s = min(self._idle_since_s, now_s) if is_idle else math.inf
        self._trainer.allow(now_s - self._idle_since_s >= _IDLE_S)

    def _new_request(self, peer: str, order: DraftOrder) -> DraftRequest:
        request, spec, lineup = super()._new_request(peer, order), order.spec, self.trial.lineup
        # Every draft worker draws the same lot, so a request that moves can take its KV along.
        lot = hashlib.blake2b(f"{spec.request_id} {spec.sampling.seed}".encode(), digest_size=4).digest()
        part = self.trial.part_for(int.from_bytes(lot) / (1 << 32)) if teaches(spec) else ""
        version = getattr(lineup, part or "promoted") if gets_versions(spec) else BASE
        self._stays[request.id] = stay = _Stay(version, part) if version in self.slots else _Stay(BASE, "")
        if stay.version:
            request.salt = hashlib.sha256(f"version {stay.version} ".encode() + request.salt).digest()
        return request

    def _launch(self, slots: list[Slot[DraftRequest]], expected_s: float, *, is_ahead: bool = False) -> Step:
        step = super()._launch(slots, expected_s, is_ahead=is_ahead)
        for index, request in enumerate(step.new_requests):
            stay = self._stays[request.id]
            is_rival = stay.part not in ("", "promoted")
            step.new_requests[index] = request._replace(version_slot=self.slots[stay.version], is_rival=is_rival)
        return step

    def _settle(
        self,
        running: Running[DraftRequest],
        results: list[tuple[Slot[DraftRequest], Drafted]],
        output: StepOutput[Drafted],
    ) -> None:
        for slot, result in results:
            if proposal := result.proposal:
                stay = self._stays[slot.sequence.id]
                stay.right, stay.tested = proposal.right_tokens, proposal.tested_tokens
        super()._settle(running, results, output)

    def _free(self, request: DraftRequest) -> None:
        super()._free(request)
        if (stay := self._stays.pop(request.id)).part:
            self.trial.add(Evidence(stay.version, stay.right, stay.tested))
            self._parts[stay.part].right_tokens += stay.right
            self._parts[stay.part].tested_tokens += stay.tested
