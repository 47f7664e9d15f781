"""A worker's Prometheus metrics. Most are read from its status when scraped, so they cost a pass nothing."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from collections.abc import Sequence as Series
from typing import Any

from prometheus_client.core import Metric

from specpool.cluster.shell import clock
from specpool.core.observer import Observer, Outcome
from specpool.core.request import Request
from specpool.core.scheduler import Slot
from specpool.core.sequence import Sequence
from specpool.core.target import TargetCore
from specpool.core.waits import FOR_DRAFTS, Cause
from specpool.core.worker import WorkerCore
from specpool.limits import MAX_SPECULATION
from specpool.telemetry.families import SECONDS, Families
from specpool.telemetry.logs import tags_of
from specpool.v1.common_pb2 import LearningStatus, WorkerStatus
from specpool.worker.learning.metrics import learning_metrics
from specpool.worker.spans import Spans, predicted_speedup

logger = logging.getLogger(__name__)

_READ_TIMEOUT_S = 10.0

# By their names in the status.
_COUNTERS = {
    "rounds": "Drafts of one request, or their verifications",
    "batches": "Batches that have run",
    "failed_batches": "Batches that raised an error",
    "drafted_tokens": "Draft tokens proposed, or on a target verified",
    "cached_tokens": "Tokens whose KV came from the prefix cache, host memory or a peer",
    "preemptions": "Requests that gave up their KV for lack of room",
    "requests_moved_in": "Running requests taken over from a peer",
    "kv_blocks_received": "KV blocks pulled from peers",
    "kv_blocks_sent": "KV blocks sent to peers",
    "host_blocks_restored": "KV blocks brought back from host memory",
    "failed_pulls": "Pulls of KV that failed, so that it was recomputed",
}
_ROLE_COUNTERS = {
    "target": {
        "accepted_tokens": "Draft tokens accepted",
        "generated_tokens": "Tokens committed",
        "prefill_tokens": "Prompt tokens computed",
        "late_drafts": "Rounds that ran without the draft that was asked for",
    },
    "draft": {
        "tested_guesses": "Draft tokens that the committed text has tested",
        "right_guesses": "Tested draft tokens that were right",
    },
}
_GAUGES = {
    "active_requests": "Requests that the worker holds KV for",
    "kv_blocks": "KV blocks on the device",
    "kv_blocks_in_use": "Those that running requests hold",
}
_POWERS = [1 << power for power in range(14)]


class WorkerMetrics(Observer):
    """Also passes on to the traces and the log what they want of the core."""

    def __init__(self, role: str, spans: Spans) -> None:
        self.local_learning = LearningStatus()  # a local draft's, since only its target is scraped
        self._spans = spans
        self._draft_waits_s = dict.fromkeys(FOR_DRAFTS, 0.0)
        self._loop = asyncio.get_running_loop()
        self._families = families = Families(role, 0)
        self._seconds = families.histogram("batch_duration_seconds", "Of each batch", SECONDS)
        self._requests = families.histogram("batch_requests", "Requests in each batch", _POWERS[:11])
        self._tokens = families.histogram("batch_tokens", "Tokens in each batch, draft tokens too", _POWERS)
        self._queued = families.histogram("queue_duration_seconds", "From arrival to a request's first pass", SECONDS)

    def follow(self, core: WorkerCore[Any, Any], complaint: Callable[[], str]) -> None:
        """`complaint` says why the worker has no lease in Redis, if it has none."""
        self._core, self._complaint = core, complaint

    def admitted(self, request: Request) -> None:
        self._spans.admitted(request)

    def transferred(self, sequence: Sequence, whence: str, landed: int, wanted: int, started_s: float) -> None:
        self._spans.transferred(sequence, whence, landed, wanted, started_s)

    def waited(self, request: Request, cause: Cause, started_s: float, draft_id: str = "") -> None:
        if cause in self._draft_waits_s:
            self._draft_waits_s[cause] += clock() - started_s
        self._spans.waited(request, cause, started_s, draft_id)

    def scheduled(self, slots: Series[Slot[Any]]) -> None:
        now_s = clock()
        for request in [slot.sequence for slot in slots if not slot.sequence.sent_tokens]:
            if not request.generated:
                self._queued.observe(max(now_s - request.arrived_ms / 1000, 0))
        self._spans.scheduled(slots)
        self._requests.observe(len(slots))
        self._tokens.observe(sum([slot.count + slot.lookahead + len(slot.leaves) for slot in slots]))

    def stepped(self, started_s: float, size: int, outcomes: Iterable[Outcome], plain_round_s: float = 0.0) -> None:
        self._seconds.observe(clock() - started_s)
        self._spans.stepped(started_s, size, outcomes, plain_round_s)

    def failed(self, request: Request, cause: str) -> None:
        logger.warning("a request has failed: %s", cause, extra=tags_of(request.spec))

    def removed(self, request: Request) -> None:
        self._spans.removed(request)

    async def _read(self) -> tuple[WorkerStatus, list[Metric]]:
        core, status = self._core, self._core.snapshot()
        status.learning.MergeFrom(self.local_learning)
        return status, list(self._speculation(core, status)) if isinstance(core, TargetCore) else []

    def collect(self) -> Iterator[Metric]:
        """Runs on the thread that serves a scrape."""
        status, speculation = asyncio.run_coroutine_threadsafe(self._read(), self._loop).result(_READ_TIMEOUT_S)
        families = self._families
        acceptance = status.acceptance if status.acceptance or status.tested_guesses else math.nan
        yield from families.common(status.queued_requests, status.busy_s, acceptance)
        yield families.registered(self._complaint())
        yield families.gauge("kv_usage", "The share of KV blocks in use", status.kv_blocks_in_use / status.kv_blocks)
        for name, meaning in _GAUGES.items():
            yield families.gauge(name, meaning, getattr(status, name))
        for name, meaning in (_COUNTERS | _ROLE_COUNTERS[status.role]).items():
            yield families.counter(name, meaning, getattr(status, name))
        received_bytes = status.kv_blocks_received * status.kv_block_bytes
        yield families.counter("kv_received_bytes", "KV pulled from peers", received_bytes)
        yield families.counter("kv_wait_seconds", "Time that requests have waited for their KV", status.kv_wait_s)
        yield from learning_metrics(families, status.learning)
        yield from speculation

    def _speculation(self, core: TargetCore, status: WorkerStatus) -> Iterator[Metric]:
        families, predicted = self._families, predicted_speedup(status) or math.nan
        yield families.gauge("speculation_k", "The draft length last chosen", status.speculation_k)
        yield families.gauge("predicted_speedup", "Of the best k above 0, chosen or not; NaN if unknown", predicted)
        yield families.counter(
            "decode_seconds", "Real time spent decoding, with waits for drafts", core.gain.decoding_s
        )
        yield families.counter("plain_decode_seconds", "What that should have taken unaided", core.gain.plain_s)
        waits_s = {cause.value: seconds for cause, seconds in self._draft_waits_s.items()}
        yield families.counters("wait_seconds", "Time that answers have stood still", "cause", waits_s)
        yield from self._by_source(status)
        yield from self._by_position(core.speculator.depths)

    def _by_source(self, status: WorkerStatus) -> Iterator[Metric]:
        acceptances = {each.name: each.acceptance if each.drafted_tokens else math.nan for each in status.proposers}
        yield self._families.gauges("acceptance_by_source", "Recent acceptance, by proposer", "source", acceptances)
        for verb in ("drafted", "accepted"):
            counts = {each.name: getattr(each, f"{verb}_tokens") for each in status.proposers}
            yield self._families.counters(f"{verb}_by_source", f"Draft tokens {verb}, by source", "source", counts)

    def _by_position(self, depths: dict[tuple[int, int], int]) -> Iterator[Metric]:
        for index, verb in enumerate(("drafted", "accepted")):
            counts = {
                str(position): sum(rounds for depth, rounds in depths.items() if depth[index] > position)
                for position in range(MAX_SPECULATION)
            }
            yield self._families.counters(f"{verb}_by_position", f"Tokens {verb}, by position", "position", counts)
