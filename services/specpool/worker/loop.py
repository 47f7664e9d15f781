"""A worker's loop: claim a batch, run it, report it."""

import contextlib
import logging
import threading
import time
from typing import Generic

from specpool.errors import UnavailableError
from specpool.models.tokenizer import tokenizer_mismatch
from specpool.pool.scripts import BLOCK_S, HEARTBEAT_S
from specpool.pool.worker_side import WorkerPool
from specpool.scheduling.batching import NO_ROOM, Scheduler
from specpool.v1.common_pb2 import WorkerStatus
from specpool.worker.direct import DirectJobs
from specpool.worker.job import Job, Outcome, Stage
from specpool.worker.pooled import PooledJobs

logger = logging.getLogger(__name__)

_REJOIN_S = 0.2


class WorkerLoop(Generic[Outcome]):
    """`run` and `keep_lease` each take a thread. Only the first touches the scheduler and the model."""

    def __init__(
        self, stage: Stage[Outcome], scheduler: Scheduler, pool: WorkerPool, status: WorkerStatus, patience_s: float
    ) -> None:
        """`patience_s` is the longest wait that one of this worker's own updates can ask of it."""
        self.direct: DirectJobs[Outcome] = DirectJobs(scheduler)
        self.joined = False
        self.status = status  # replaced, never changed, so other threads may read it
        self._counters = WorkerStatus()
        self._counters.CopyFrom(status)
        self._stage = stage
        self._scheduler = scheduler
        self._pool = pool
        self._patience_s = patience_s
        self._pooled = PooledJobs(stage, scheduler, status.vocab_size, status.max_model_len)
        self._stopping = threading.Event()

    def run(self) -> None:
        complaint = None
        while not self._stopping.is_set():
            try:
                self._pool.load_scripts()
                self._check_tokenizer(self._pool.heartbeat())
                self._pool.join(self._snapshot())
                self.joined, complaint = True, None
                logger.info("joined the pool as %s", self.status.id)
                self._serve()
            except UnavailableError as error:
                if complaint != str(error):
                    complaint = str(error)
                    logger.warning("%s; joining again as soon as possible", complaint)
                self.joined = False
                self._pooled.forget_all()
                self._serve_without_pool()
        with contextlib.suppress(UnavailableError):
            self._pool.leave()

    def keep_lease(self) -> None:
        """On a thread of its own, so that a long pass is not mistaken for a death."""
        while not self._stopping.wait(HEARTBEAT_S):
            with contextlib.suppress(UnavailableError):
                targets = self._pool.heartbeat()
                if self.status.role == "draft":  # it may have joined before any target
                    self._check_tokenizer(targets)

    def wake(self) -> None:
        with contextlib.suppress(UnavailableError):
            self._pool.wake()

    def stop(self) -> None:
        self._stopping.set()
        self.wake()

    def _serve(self) -> None:
        wait_s = 0.0
        while not self._stopping.is_set():
            self.direct.admit()
            has_direct = bool(self.direct.running)
            room = NO_ROOM if self.direct.waiting else self._scheduler.room()
            grant = self._pool.exchange(
                self._pooled.take_updates(), self._snapshot(), room, wait_s=wait_s, wants_turn=has_direct
            )
            jobs = self._pooled.accept(grant)
            if grant.has_turn:
                self._run_batch(jobs)
            # The bell does not ring for room that a dropped request frees, nor twice for direct calls.
            if grant.dropped or self._has_new_direct_work(grant.has_turn):
                wait_s = 0
            else:
                wait_s = min(self._patience_s, BLOCK_S) if grant.has_turn else max(grant.wait_s, 0.001)

    def _has_new_direct_work(self, had_turn: bool) -> bool:
        before = self.direct.running
        self.direct.admit()
        return bool(self.direct.running) and (had_turn or self.direct.running != before)

    def _serve_without_pool(self) -> None:
        self.direct.admit()
        if self.direct.running:
            self._run_batch([])
        else:
            self._stopping.wait(_REJOIN_S)
        self._snapshot()

    def _run_batch(self, pooled: list[Job]) -> None:
        jobs = {job.sequence: job for job in (*pooled, *self.direct.running)}
        plan = self._scheduler.plan({sequence: self._stage.lookahead(job) for sequence, job in jobs.items()})
        batch = [(jobs[slot.sequence], slot) for slot in plan.slots]
        outcomes: dict[Job, Outcome] = {}
        if batch:
            started = time.perf_counter()
            try:
                outcomes = self._stage.run(batch, self._counters)
            except Exception as error:
                # Dying instead would hand the same requests to the next worker, and take that one down too.
                logger.exception("a batch of %d requests failed", len(batch))
                outcomes = {job: self._stage.failure(f"the model failed: {error!r}") for job, _ in batch}
            self._counters.busy_s += time.perf_counter() - started
            self._counters.batches += 1
        for slot in plan.slots:
            self._scheduler.blocks.seal(slot.sequence)
        self._counters.preemptions += len(plan.preempted)
        self._pooled.settle(outcomes, plan.preempted)
        self.direct.settle(outcomes, plan.preempted)

    def _snapshot(self) -> WorkerStatus:
        status = WorkerStatus(
            active_requests=len(self._scheduler.resident),
            kv_blocks_in_use=self._scheduler.blocks.in_use,
            cached_tokens=self._scheduler.cached_tokens,
        )
        status.MergeFrom(self._counters)
        self.status = status
        return status

    def _check_tokenizer(self, targets: list[WorkerStatus]) -> None:
        for target in targets:
            if target.tokenizer_id != self.status.tokenizer_id:
                raise tokenizer_mismatch(self.status.model, target.model)
