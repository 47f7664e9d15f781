"""One call to a gateway, as its spans and its log lines tell it. None gets any of the caller's text, but for its id."""

import asyncio
import logging
import secrets
import time
from collections.abc import Mapping, Sequence

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context

from specpool.client.metadata import REQUEST_ID_FORM
from specpool.core.waits import Wait
from specpool.errors import REQUEST_ID_KEY
from specpool.gateway.access import Tenant
from specpool.params import FINISH_REASONS
from specpool.telemetry.logs import ids, tags
from specpool.telemetry.propagation import carrier_of
from specpool.telemetry.tracing import record_span
from specpool.v1.gateway_pb2 import Summary
from specpool.v1.pool_pb2 import RequestSpec

logger = logging.getLogger(__name__)

PROVIDER = "specpool"
CHAT, COMPLETION = "chat", "text_completion"  # the GenAI conventions' operations
RELAY = "relay"  # what either becomes when another pool serves it
_SETTINGS = ("max_tokens", "temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty")
# Each of a request's answers waits on its own. After so many spans, only a wait that is the longest yet gets one.
_MOST_WAITS = 64


class RequestContext:
    def __init__(
        self, operation: str, model: str, headers: Mapping[str, str], tracer: Tracer | None, parent: Context
    ) -> None:
        self.id = secrets.token_hex(12)  # unique, and beyond any caller's choice
        self.callers_id = given if REQUEST_ID_FORM.fullmatch(given := headers.get(REQUEST_ID_KEY, "")) else ""
        self.request_id = self.callers_id or self.id  # what the caller is told, and finds its logs and spans by
        self.operation = operation
        self.model = model  # or the adapter, once the request has been admitted
        self.is_streamed = False
        self.tenant = Tenant()
        self.permits = self.body_bytes = self.held_bytes = 0
        self.started_s = time.monotonic()
        self.first_token_s: float | None = None  # since the start
        self.summaries: dict[int, Summary] = {}
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self.task = asyncio.current_task()
        self.unread_since_s: float | None = None  # while a response waits for the client
        self.is_dropped = False  # for waiting too long
        self._answers: Sequence[int] = ()  # their indexes
        self._waits = 0
        self._longest_wait: Wait | None = None
        self._tracer = tracer
        self._span: Span | None = None
        if tracer:
            self._span = tracer.start_span(self._name, parent, SpanKind.SERVER, self._ids | self._identity)
        self._context = set_span_in_context(self._span, parent) if self._span else parent
        self.trace = carrier_of(self._context)

    @property
    def tags(self) -> dict[str, object]:
        return tags(self.id, self.callers_id, self.trace) | {"tenant": self.tenant.name}

    @property
    def is_inference(self) -> bool:
        return self.operation in (CHAT, COMPLETION)

    @property
    def _name(self) -> str:
        return f"{self.operation} {self.model}"

    @property
    def _ids(self) -> dict[str, str]:
        return {f"specpool.{name}": value for name, value in ids(self.id, self.callers_id).items()}

    @property
    def _identity(self) -> dict[str, str]:
        """What the conventions want a sampler to see. Other calls lack it, or they would be counted as inference."""
        facts = {"operation.name": self.operation, "provider.name": PROVIDER, "request.model": self.model}
        return {f"gen_ai.{name}": value for name, value in facts.items() if self.is_inference}

    def admitted(self, spec: RequestSpec, answers: Sequence[int], choices: int, started_s: float) -> None:
        """Takes the first answer's spec, every answer's index, and when checking and tokenizing began."""
        self.model, self._answers = spec.adapter or self.model, answers
        if self._span and self._span.is_recording():
            given = {field.name: value for field, value in spec.sampling.ListFields() if field.name in _SETTINGS}
            given |= {"choice.count": choices} if choices != 1 else {}
            self._span.set_attributes({f"gen_ai.request.{name}": value for name, value in given.items()})
            self._record("admission", started_s, time.perf_counter(), {})

    def note(self, event: str | Wait) -> None:
        if isinstance(event, Wait):
            self._waited(event)
        elif self._span:
            self._span.add_event(event)

    def end(self, error_type: str | None, duration_s: float) -> None:
        if self._span and self._span.is_recording():
            self._end_span(self._span, error_type)
        if logger.isEnabledFor(logging.INFO):
            figures = {
                "prompt_tokens": self.prompt_tokens,
                "completion_tokens": self.completion_tokens,
                "first_token_s": self.first_token_s and round(self.first_token_s, 3),
                "duration_s": round(duration_s, 3),
                **(_figures(self._longest_wait) if self._longest_wait else {}),
            }
            reasons = {FINISH_REASONS[summary.finish_reason] for summary in self.summaries.values()}
            outcome = error_type or ",".join(sorted(reasons)) or "ok"
            logger.info("%s ended: %s", self.operation, outcome, extra=self.tags | figures)

    def _waited(self, wait: Wait) -> None:
        self._waits += 1
        if not self._longest_wait or wait.seconds > self._longest_wait.seconds:
            self._longest_wait = wait
        elif self._waits > _MOST_WAITS:
            return
        self._record("queue", wait.started_s, wait.ended_s, {"specpool.cause": wait.cause.value})
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("an answer has waited for a target", extra=self.tags | _figures(wait))

    def _record(self, name: str, started_s: float, ended_s: float, attributes: dict[str, str]) -> None:
        if self._tracer and self._span and self._span.is_recording():
            attributes = attributes | self._ids | {"specpool.role": "gateway"}
            record_span(self._tracer, name, self._context, started_s, ended_s, attributes)

    def _end_span(self, span: Span, error_type: str | None) -> None:
        span.update_name(self._name)
        span.set_attributes(self._identity)
        if self.tenant.name:
            span.set_attribute("specpool.tenant", self.tenant.name)
        if self.is_streamed:
            span.set_attribute("gen_ai.request.stream", self.is_streamed)
        if self.first_token_s:
            span.set_attribute("specpool.time_to_first_token_s", self.first_token_s)
            if self.is_streamed:
                span.set_attribute("gen_ai.response.time_to_first_chunk", self.first_token_s)
        if self._answers:
            ends = map(self.summaries.get, self._answers)
            span.set_attributes(
                {
                    "gen_ai.response.id": self.id,
                    "gen_ai.response.model": self.model,
                    "gen_ai.response.finish_reasons": [FINISH_REASONS[s.finish_reason] if s else "error" for s in ends],
                    "gen_ai.usage.input_tokens": self.prompt_tokens,
                    "gen_ai.usage.cache_read.input_tokens": self.cached_tokens,
                    "gen_ai.usage.output_tokens": self.completion_tokens,
                }
            )
        if reasoning := sum(summary.reasoning_tokens for summary in self.summaries.values()):
            span.set_attribute("gen_ai.usage.reasoning.output_tokens", reasoning)
        if error_type:
            span.set_attribute("error.type", error_type)
            span.set_status(StatusCode.ERROR)
        span.end()


def _figures(wait: Wait) -> dict[str, object]:
    return {"queue_cause": wait.cause.value, "queue_s": round(wait.seconds, 3)}
