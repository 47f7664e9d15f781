"""A gateway's Prometheus metrics. Counts are of its own requests, so they can be summed over gateways."""

import functools
import math
import time
from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from prometheus_client import Histogram
from prometheus_client.core import GaugeMetricFamily, Metric

from specpool.gateway.context import PROVIDER, RequestContext
from specpool.gateway.dispatch import Dispatcher
from specpool.params import FINISH_REASONS
from specpool.telemetry.families import SECONDS, Families

# The Gateway API Inference Extension reads these by default.
FOR_ROUTERS = ("vllm:num_requests_waiting", "vllm:num_requests_running", "vllm:kv_cache_usage_perc")
_LABELS = ["gen_ai_operation_name", "gen_ai_provider_name", "gen_ai_request_model", "gen_ai_response_model"]
_ERROR_TYPES = (
    "invalid_argument",
    "unauthenticated",
    "resource_exhausted",
    "unavailable",
    "internal",
    "cancelled",
    "deadline_exceeded",
)
_COUNTERS = {
    "requests": "Requests admitted",
    "relayed_requests": "Requests passed to another pool, which counts them in the other metrics",
    "prompt_tokens": "In the prompts of requests that have ended",
    "cached_prompt_tokens": "Those among them that were not computed",
    "completion_tokens": "In the answers of requests that have ended",
}


class GatewayMetrics:
    def __init__(self, dispatcher: Dispatcher, model: str) -> None:
        self.totals = dict.fromkeys(_COUNTERS, 0)
        self._dispatcher = dispatcher
        self._model = model
        self._families = Families("gateway", time.process_time())
        self._answers = Counter[str](dict.fromkeys(FINISH_REASONS.values(), 0))
        self._errors = Counter[str](dict.fromkeys(_ERROR_TYPES, 0))  # from 0, or rate() would miss each one's first
        self.round_gaps = self._families.histogram("round_gap_seconds", "Between an answer's rounds", SECONDS)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(
                f"gen_ai_server_{name}_seconds", meaning, [*_LABELS, *labels], registry=None, buckets=SECONDS
            )

        self._duration = histogram("request_duration", "Of whole requests", "error_type")
        self._first_token = histogram("time_to_first_token", "From a request's arrival")
        self._per_token = histogram("time_per_output_token", "Each answer's mean, after its first token")
        self._labelled = functools.cache(self._label)

    def first_token(self, context: RequestContext, seconds: float) -> None:
        self._labelled(self._first_token, context.operation, context.model).observe(seconds)

    def answer_ended(self, context: RequestContext, finish_reason: int, token_s: float | None) -> None:
        self._answers[FINISH_REASONS[finish_reason]] += 1
        if token_s is not None:
            self._labelled(self._per_token, context.operation, context.model).observe(token_s)

    def request_ended(self, context: RequestContext, error_type: str | None, duration_s: float) -> None:
        self._labelled(self._duration, context.operation, context.model, error_type or "").observe(duration_s)
        self.totals["prompt_tokens"] += context.prompt_tokens
        self.totals["cached_prompt_tokens"] += context.cached_tokens
        self.totals["completion_tokens"] += context.completion_tokens
        if error_type:
            self._errors[error_type] += 1

    def refused(self, error_type: str) -> None:
        self._errors[error_type] += 1

    def collect(self) -> Iterator[Metric]:
        families, dispatcher, (waiting, running) = (self._families, self._dispatcher, self._dispatcher.counts())
        waiting += dispatcher.held_answers
        scores = [worker.acceptance for worker in dispatcher.workers if worker.tested_guesses]
        yield from families.common(waiting, time.process_time(), fmean(scores) if scores else math.nan)
        yield families.gauge("running_requests", "Requests that have had their first token", running)
        yield families.gauge("outstanding_requests", "Requests that wait or run; scale on this", waiting + running)
        yield families.registered(dispatcher.complaint)
        for name, meaning in _COUNTERS.items():
            yield families.counter(name, meaning, self.totals[name])
        yield families.counter("resubmissions", "Requests given to the pool again", dispatcher.core.resubmissions)
        yield families.counters("answers", "Answers that have ended", "finish_reason", dict(self._answers))
        yield families.counters("errors", "Requests refused, failed or cancelled", "error_type", dict(self._errors))
        waits_s = {cause.value: seconds for cause, seconds in dispatcher.waits_s.items()}
        yield families.counters("wait_seconds", "Time that answers have stood still", "cause", waits_s)
        for histogram in (self._duration, self._first_token, self._per_token):
            yield from histogram.collect()

        targets = [worker for worker in dispatcher.workers if worker.role == "target"]
        yield families.gauge("pool_targets", "The pool's live targets; 0 without Redis", dispatcher.count("target"))
        blocks = sum(target.kv_blocks for target in targets)
        usage = sum(target.kv_blocks_in_use for target in targets) / blocks if blocks else 1.0
        for name, value in zip(FOR_ROUTERS, (waiting, running, usage), strict=True):
            family = GaugeMetricFamily(name, "For routers that know vLLM's name", labels=["model_name"])
            family.add_metric([self._model], value)
            yield family

    def _label(self, histogram: Histogram, operation: str, *further: str) -> Histogram:
        return histogram.labels(operation, PROVIDER, self._model, *further)
