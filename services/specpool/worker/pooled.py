"""The requests that a worker holds for the pool."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic

from specpool.pool import updates
from specpool.pool.prefix import Progress
from specpool.pool.updates import Update
from specpool.pool.worker_side import Claim, Grant
from specpool.scheduling.batching import Scheduler
from specpool.scheduling.sequence import Sequence
from specpool.worker.job import Job, Outcome, Stage

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Held:
    job: Job
    progress: Progress


class PooledJobs(Generic[Outcome]):
    def __init__(self, stage: Stage[Outcome], scheduler: Scheduler, vocab_size: int, max_length: int) -> None:
        self._stage = stage
        self._scheduler = scheduler
        self._vocab_size = vocab_size
        self._max_length = max_length
        self._held: dict[str, _Held] = {}
        self._claimed: list[str] = []
        self._updates: list[Update] = []

    def accept(self, grant: Grant) -> list[Job]:
        """Returns the jobs that are ready for the next batch."""
        for request_id in grant.dropped:
            self._forget(request_id)
        self._claimed = [claim.request_id for claim in grant.claims if self._take(claim)]
        return [self._held[request_id].job for request_id in self._claimed]

    def settle(self, outcomes: Mapping[Job, Outcome], preempted: list[Sequence]) -> None:
        """Answers for every claim of the last grant."""
        for request_id, held in list(self._held.items()) if preempted else ():
            if held.job.sequence in preempted:
                self._record(request_id, updates.hand_back("release", request_id, held.progress.prefix))
        for request_id in self._claimed:
            if (claimed := self._held.get(request_id)) is None:
                continue
            if claimed.job in outcomes:
                update = self._stage.update(request_id, claimed.job, claimed.progress, outcomes[claimed.job])
            else:
                update = updates.hand_back("again", request_id, claimed.progress.prefix)
            self._record(request_id, update)

    def take_updates(self) -> list[Update]:
        taken, self._updates = self._updates, []
        return taken

    def forget_all(self) -> None:
        """Their full blocks stay in the prefix cache, so taking them up again is cheap."""
        for request_id in list(self._held):
            self._forget(request_id)
        self._claimed, self._updates = [], []

    def _take(self, claim: Claim) -> bool:
        request_id = claim.request_id
        if claim.spec is not None:
            self._forget(request_id)
            job = Job.of(claim.spec, list(claim.tokens), claim.arrived_ms, self._vocab_size)
            self._held[request_id] = _Held(job, Progress(claim.prefix.incarnation))
        held = self._held.get(request_id)
        if held is not None:
            held.progress.extend(claim.tokens)
        if held is None or held.progress.prefix != claim.prefix:
            logger.warning("request %s differs from the pool's copy; reading it afresh", request_id)
            self._record(request_id, updates.hand_back("release", request_id, claim.prefix))
            return False
        if claim.prefix.length >= self._max_length:
            outcome = self._stage.failure(f"the request has outgrown the worker's context of {self._max_length} tokens")
            self._record(request_id, self._stage.update(request_id, held.job, held.progress, outcome))
            return False
        if claim.spec is None:
            held.job.sequence.commit(claim.tokens)
        else:
            self._scheduler.admit(held.job.sequence)
        self._stage.prepare(held.job, claim)
        return True

    def _record(self, request_id: str, update: Update) -> None:
        self._updates.append(update)
        if update.ends_hold:
            self._forget(request_id)

    def _forget(self, request_id: str) -> None:
        if held := self._held.pop(request_id, None):
            self._scheduler.remove(held.job.sequence)
