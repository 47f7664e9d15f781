"""What both protocols do with a call: let it in, and have it checked and tokenized."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass

from opentelemetry.trace import Tracer

from specpool.cluster.cards import Card
from specpool.cluster.shell import clock
from specpool.core.waits import Cause, Wait
from specpool.errors import AuthenticationError, InvalidRequestError, SpecpoolError, UnavailableError
from specpool.gateway.access import POOL, Keys, Tenant
from specpool.gateway.context import RELAY, RequestContext
from specpool.gateway.dispatch import Dispatcher
from specpool.gateway.metrics import GatewayMetrics
from specpool.gateway.offload import Offload
from specpool.gateway.outline import Outline, admit_packed
from specpool.gateway.permits import Permits
from specpool.gateway.readiness import Readiness
from specpool.gateway.relay import NotTakenError
from specpool.gateway.siblings import HERE, Siblings
from specpool.gateway.streaming import Going, Rounds, Streamer, open_answers
from specpool.limits import MAX_BODY_BYTES
from specpool.telemetry.propagation import Propagators
from specpool.v1.gateway_pb2 import PoolStatus

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Terms:
    max_requests: int
    reader_timeout_s: float
    urgent_tenants: frozenset[str]
    opted_out_tenants: frozenset[str]  # of online learning


class Frontend:
    def __init__(
        self,
        dispatcher: Dispatcher,
        offload: Offload,
        readiness: Readiness,
        siblings: Siblings | None,
        keys: Keys,
        terms: Terms,
        tracer: Tracer | None,
    ) -> None:
        self.model = offload.admission.tokenizer.name
        self.offload = offload
        self.readiness = readiness
        self.keys = keys
        self.metrics = GatewayMetrics(dispatcher, self.model)
        self._streamer = Streamer(dispatcher, offload, self.metrics)
        self._siblings = siblings
        self._dispatcher = dispatcher
        self._terms = terms
        self._tracer = tracer
        self._propagators = Propagators()
        self._permits = Permits(terms.max_requests)
        self._contexts: set[RequestContext] = set()
        self._strangers = frozenset[str]()  # names that are opted out, and are no tenant's

    @contextlib.contextmanager
    def open_context(
        self, operation: str, headers: Mapping[str, str], body_bytes: int, tenant: Tenant | None = None
    ) -> Iterator[RequestContext]:
        """Spans a whole call. Nothing but a SpecpoolError or a cancellation leaves it.

        `tenant` is given for a caller that another gateway has let in.
        """
        parent = self._propagators.parent_in(headers)
        context, error_type = RequestContext(operation, self.model, headers, self._tracer, parent), None
        self._contexts.add(context)
        try:
            context.tenant = tenant or self.keys.tenant_of(headers.get("authorization"))
            self._take_permits(context, 1)
            self.count_body(context, body_bytes)
            yield context
        except SpecpoolError as error:
            error_type = error.code.name.lower()
            raise
        except (asyncio.CancelledError, GeneratorExit, ConnectionError):
            error_type = None if context.summaries and len(context.summaries) == context.permits else "cancelled"
            if context.is_dropped and context.task and not context.task.uncancel():
                raise UnavailableError("the client stopped reading for too long (--reader-timeout)") from None
            raise
        except Exception as error:
            error_type = "internal"
            logger.exception("the gateway has failed on a request", extra=context.tags)
            raise SpecpoolError(f"the gateway has failed; its log has the cause, under {context.request_id}") from error
        finally:
            self._contexts.discard(context)
            self._permits.give_back(context.tenant.id, context.permits, context.held_bytes)
            duration_s = time.monotonic() - context.started_s
            context.end(error_type, duration_s)
            if context.is_inference:
                self.metrics.request_ended(context, error_type, duration_s)

    def authorize(self, authorization: str) -> None:
        """For a call whose request is read before its context is opened."""
        try:
            self.keys.tenant_of(authorization)
        except AuthenticationError:
            self.metrics.refused("unauthenticated")
            raise

    def count_body(self, context: RequestContext, body_bytes: int) -> None:
        """A chunked or compressed body's size is known only as it comes."""
        if body_bytes > MAX_BODY_BYTES:
            raise InvalidRequestError(f"the body is too large: a request has at most {MAX_BODY_BYTES} bytes")
        if body_bytes > context.body_bytes:
            self.hold(context, body_bytes - context.body_bytes)
            context.body_bytes = body_bytes

    def hold(self, context: RequestContext, size_bytes: int) -> None:
        """Counts memory against the gateway's bound, until the request ends."""
        self._permits.take_bytes(context.tenant.id, size_bytes, is_shared=self.keys.has_several_tenants)
        context.held_bytes += size_bytes

    def drop_stalled_readers(self) -> None:
        latest_s = time.monotonic() - self._terms.reader_timeout_s
        for context in self._contexts:
            if context.task and (context.unread_since_s or math.inf) < latest_s:
                logger.warning("the client has stopped reading (--reader-timeout)", extra=context.tags)
                context.unread_since_s, context.is_dropped = None, True
                context.task.cancel()

    def further_models(self) -> Sequence[str] | None:
        """What a request may name beside the model: adapters, and other pools' models. None until that is known."""
        adapters = self.readiness.adapters()
        return (*adapters, *self._siblings.names) if self._siblings and adapters is not None else adapters

    @contextlib.asynccontextmanager
    async def answers(
        self, context: RequestContext, outline: Outline, most_tokens: int | None = None, *, is_relayed: bool = False
    ) -> AsyncIterator[Rounds]:
        """Enters once a pool has taken the request, and leaving cancels it. `most_tokens` is a limit that may exceed
        the room which the prompt leaves."""
        if (
            outline.priority < 0
            and self.keys.has_several_tenants
            and context.tenant.name not in self._terms.urgent_tenants
        ):
            raise InvalidRequestError("a priority below 0 is only for tenants that --urgent-tenant names", "priority")
        self._take_permits(context, outline.answers)
        while (siblings := self._siblings) and (card := await self._route(context, outline, is_relayed)) is not HERE:
            operation, context.operation = context.operation, RELAY
            try:
                async with siblings.relay.answers(card, context, outline.packed, most_tokens) as relayed:
                    self.metrics.totals["relayed_requests"] += 1
                    yield relayed
                    return
            except NotTakenError:
                context.operation = operation
                siblings.forget(card)
        self._dispatcher.entered_requests += 1
        try:
            answers = await self._admit(context, outline, most_tokens, is_relayed)
            async with contextlib.aclosing(self._streamer.rounds(context, answers)) as rounds:
                yield rounds
        finally:
            self._dispatcher.entered_requests -= 1

    async def _route(self, context: RequestContext, outline: Outline, is_relayed: bool) -> Card:
        assert self._siblings
        if not (card := self._siblings.choose(outline, is_relayed=is_relayed)):
            with self._holding(context):
                async with self.readiness.patience():
                    while not card:
                        await self._siblings.next_look()
                        card = self._siblings.choose(outline, is_relayed=is_relayed)
        return card

    async def _admit(
        self, context: RequestContext, outline: Outline, most_tokens: int | None, is_relayed: bool
    ) -> list[Going]:
        with self._holding(context) if self.readiness.adapters() is None else contextlib.nullcontext():
            bounds = await self.readiness.bounds(is_relayed=is_relayed)
        started_s = clock()
        admitted = await self.offload.run(outline.lane, admit_packed, outline.packed, bounds)
        self.hold(context, sum(each.size_bytes for each in admitted))
        answers = await open_answers(self.offload.admission, admitted)
        allows_learning = self._allows_learning(context.tenant)
        for each in admitted:
            if most_tokens:
                each.spec.sampling.max_tokens = min(most_tokens, bounds.max_model_len - each.spec.prompt_length)
            each.spec.allows_learning = allows_learning
            each.spec.tenant, each.spec.request_id = context.tenant.id, context.id
            each.spec.callers_id = context.callers_id
            if context.trace:
                each.spec.trace.update(context.trace)
        self.metrics.totals["requests"] += 1
        context.admitted(admitted[0].spec, [each.index for each in admitted], outline.answers, started_s)
        return answers

    async def status(self) -> PoolStatus:
        status = await self._dispatcher.pool_status()
        status.model, status.ready = self.model, self.readiness.obstacle() is None
        return status

    @contextlib.contextmanager
    def _holding(self, context: RequestContext) -> Iterator[None]:
        """For a wait that comes before the queue."""
        started_s = clock()
        self._dispatcher.held_answers += context.permits
        try:
            yield
        finally:
            self._dispatcher.held_answers -= context.permits
            context.note(wait := Wait(Cause.NO_TARGET, started_s, clock()))
            self._dispatcher.waits_s[wait.cause] += wait.seconds

    def _allows_learning(self, tenant: Tenant) -> bool:
        """A name that matches nobody may be a misspelling of anybody's. The pool's own requests are only checks."""
        names = self._terms.opted_out_tenants
        if (strangers := names - self.keys.names) and strangers != self._strangers:
            logger.error("--opt-out-tenant names %s, which is no tenant, so nothing is learnt from any", min(strangers))
        self._strangers = strangers
        return not (strangers or tenant == POOL or tenant.name in names)

    def _take_permits(self, context: RequestContext, permits: int) -> None:
        if permits > context.permits:
            self._permits.take(context.tenant.id, context.permits, permits, is_shared=self.keys.has_several_tenants)
            context.permits = permits
