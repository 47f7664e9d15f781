"""The HTTP routes."""

import asyncio
import contextlib
import json
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from importlib.metadata import version

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from specpool.errors import (
    AuthenticationError,
    DeadlineExceededError,
    InvalidRequestError,
    SlowBodyError,
    SpecpoolError,
    UnavailableError,
)
from specpool.gateway.context import CHAT, COMPLETION, RequestContext
from specpool.gateway.frontend import Frontend
from specpool.gateway.http import catalog, jobs
from specpool.gateway.http.connections import Connections
from specpool.gateway.http.failures import CONTEXT, WRITER, errors_as_json, name_the_request
from specpool.gateway.http.messages_request import MessagesBody
from specpool.gateway.http.origins import Origins
from specpool.gateway.http.requests import ChatBody, CompletionBody
from specpool.gateway.http.responses_request import ResponsesBody
from specpool.gateway.http.sending import EventStream, send_json
from specpool.gateway.metrics import FOR_ROUTERS
from specpool.gateway.offload import Lane, lane_for
from specpool.gateway.outline import READ_ON_THE_LOOP_BYTES, Outline
from specpool.gateway.pace import Pace
from specpool.telemetry.endpoint import METRICS_TYPE, Endpoint

_BODY_TIMEOUT_S = 60.0
_WRITTEN_ON_THE_LOOP_BYTES = 1 << 13  # of serialized responses
_JSON_GROWTH = 8  # of a response, on its way to JSON
_DESCRIPTION = web.AppKey("description", bytes)  # in OpenAPI


def build_app(
    frontend: Frontend, endpoint: Endpoint, connections: Connections, origins: Origins, keep_alive_s: float
) -> web.Application:
    routes = _Routes(frontend, endpoint, keep_alive_s, is_local=origins.is_local)
    app = web.Application(middlewares=[errors_as_json, origins.guard])
    app.router.add_get("/", routes.health)
    app.router.add_get("/health", routes.health)
    app.router.add_get("/metrics", routes.metrics)
    app.router.add_get("/version", routes.version)
    app.router.add_get("/openapi.json", routes.openapi)
    app.router.add_get("/v1/models", routes.models)
    app.router.add_get("/v1/models/{name:.+}", routes.models)
    app.router.add_post("/v1/completions", routes.completions)
    app.router.add_post("/v1/chat/completions", routes.chat)
    app.router.add_post("/v1/responses", routes.responses)
    app.router.add_post("/v1/messages", routes.messages)
    app.router.add_post("/v1/messages/count_tokens", routes.count_tokens)
    app.router.add_post("/tokenize", routes.tokenize)
    app.router.add_post("/detokenize", routes.detokenize)
    app[_DESCRIPTION] = json.dumps(catalog.openapi(app.router.routes(), routes.release)).encode()
    app.on_response_prepare.extend([connections.close_if_due, origins.add_cors_headers, name_the_request])
    logging.getLogger("aiohttp.server").addFilter(_quotes_no_request)
    return app


class _Routes:
    def __init__(self, frontend: Frontend, endpoint: Endpoint, keep_alive_s: float, *, is_local: bool) -> None:
        self.release = version("specpool")
        self._is_local = is_local
        self._frontend = frontend
        self._endpoint = endpoint
        self._keep_alive_s = keep_alive_s
        self._started = int(time.time())

    async def health(self, request: web.Request) -> web.Response:
        """The cause may name Redis, workers and models, so strangers do not get it."""
        if obstacle := self._endpoint.probes["/readyz"]():
            raise UnavailableError("the gateway is not ready" if self._is_stranger(request) else obstacle)
        return web.json_response({"status": "ok"})

    async def metrics(self, request: web.Request) -> web.Response:
        """On a quiet pool, the counters give each request's size and cache hits. So strangers get only the load."""
        only = FOR_ROUTERS if self._is_stranger(request) else None
        return web.Response(body=self._endpoint.metrics(only), headers={"Content-Type": METRICS_TYPE})

    async def version(self, request: web.Request) -> web.Response:
        self._check_key(request)
        return web.json_response({"version": self.release})

    async def openapi(self, request: web.Request) -> web.Response:
        self._check_key(request)
        return web.Response(body=request.app[_DESCRIPTION], content_type="application/json")

    async def models(self, request: web.Request) -> web.Response:
        self._check_key(request)
        frontend, wanted = self._frontend, request.match_info.get("name", "")
        frontend.offload.admission.check_model(wanted, frontend.readiness.adapters() or ())
        models = catalog.models(frontend, self._started)
        page = {"has_more": False, "first_id": next(iter(models)), "last_id": next(reversed(models))}
        return web.json_response(models[wanted] if wanted else {"object": "list", "data": [*models.values()]} | page)

    async def count_tokens(self, request: web.Request) -> web.StreamResponse:
        frontend = self._frontend
        with self._context(request, "tokenize"):
            raw, adapters = await self._read(request), frontend.readiness.adapters() or ()
            return await send_json(
                request, await frontend.offload.run(lane_for(len(raw)), jobs.count_tokens, raw, adapters)
            )

    async def tokenize(self, request: web.Request) -> web.StreamResponse:
        frontend = self._frontend
        with self._context(request, "tokenize"):
            raw, max_model_len = await self._read(request), frontend.readiness.max_model_len()
            adapters = frontend.readiness.adapters() or ()
            return await send_json(
                request, await frontend.offload.run(lane_for(len(raw)), jobs.tokenize, raw, max_model_len, adapters)
            )

    async def detokenize(self, request: web.Request) -> web.StreamResponse:
        frontend = self._frontend
        with self._context(request, "detokenize"):
            raw, bounds = await self._read(request), await frontend.readiness.bounds()
            return await send_json(
                request, await frontend.offload.run(lane_for(len(raw)), jobs.detokenize, raw, bounds)
            )

    async def completions(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, COMPLETION, CompletionBody)

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, CHAT, ChatBody)

    async def responses(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, CHAT, ResponsesBody)

    async def messages(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, CHAT, MessagesBody)

    async def _answer(self, request: web.Request, operation: str, kind: type[jobs.Generation]) -> web.StreamResponse:
        frontend = self._frontend
        with self._context(request, operation) as context:
            raw = await self._read(request)
            lane, adapters = lane_for(len(raw), READ_ON_THE_LOOP_BYTES), frontend.further_models()
            outline, delivery = await frontend.offload.run(lane, jobs.read_generation, kind, raw, adapters)
            context.is_streamed = delivery.is_streamed
            async with _deadline(delivery.timeout_s, DeadlineExceededError, "the answer did not end within timeout_s"):
                if delivery.is_streamed:
                    return await self._stream(request, outline, delivery)
                async with frontend.answers(context, outline, delivery.most_tokens) as rounds:
                    writer = delivery.writer(context.id, context.model)
                    responses, size_bytes = defaultdict(list), 0
                    async for waiting in rounds:
                        for opening, response in waiting:
                            responses[response.index].append(packed := opening + response.SerializeToString())
                            frontend.hold(context, _JSON_GROWTH * len(packed))
                            size_bytes += len(packed)
            ordered = [responses[index] for index in sorted(responses)]
            return await send_json(
                request, await frontend.offload.run(_lane(size_bytes), jobs.write_whole, writer, ordered)
            )

    async def _stream(self, request: web.Request, outline: Outline, delivery: jobs.Delivery) -> web.StreamResponse:
        frontend, context, unsent = self._frontend, request[CONTEXT], ""
        request[WRITER] = delivery.writer(context.id, context.model)  # for a failure before it is admitted
        with EventStream(request, self._keep_alive_s) as stream:
            async with frontend.answers(context, outline, delivery.most_tokens) as rounds:
                writer = request[WRITER] = delivery.writer(context.id, context.model)  # which may now name an adapter
                async for waiting in rounds:
                    for echo, response in waiting:
                        if not echo:
                            unsent += writer.events(response)
                            continue
                        packed, context.unread_since_s = echo + response.SerializeToString(), None
                        lane = _lane(len(packed))
                        writer, events = await frontend.offload.run(lane, jobs.write_events, writer, packed)
                        context.unread_since_s = time.monotonic()
                        await stream.send(unsent.encode() + events if unsent else events)
                        unsent = ""
                    if unsent and len(context.summaries) < context.permits:  # the last go out with the stream's end
                        await stream.send(unsent.encode())
                        unsent = ""
            return await stream.end((unsent + writer.ending()).encode())

    def _is_stranger(self, request: web.Request) -> bool:
        """Whether the caller may be on another machine, and has no key."""
        if not self._is_local:
            try:
                self._check_key(request)
            except AuthenticationError:
                return True
        return False

    def _check_key(self, request: web.Request) -> None:
        self._frontend.keys.tenant_of(_headers(request).get(hdrs.AUTHORIZATION))

    @contextlib.contextmanager
    def _context(self, request: web.Request, operation: str) -> Iterator[RequestContext]:
        with self._frontend.open_context(operation, _headers(request), request.content_length or 0) as request[CONTEXT]:
            try:
                yield request[CONTEXT]
            except asyncio.CancelledError:
                if request.transport and request.transport.get_write_buffer_size():
                    request.transport.abort()  # closing would wait for the client to read
                raise

    async def _read(self, request: web.Request) -> bytes:
        timeout_s = None if request.content.is_eof() else _BODY_TIMEOUT_S
        async with _deadline(timeout_s, SlowBodyError, f"the body did not come in {_BODY_TIMEOUT_S:g} s"):
            raw, pace = bytearray(), Pace()
            try:
                async for piece in request.content.iter_any():
                    raw += piece
                    self._frontend.count_body(request[CONTEXT], len(raw))
                    await pace.give_way()  # a compressed body's pieces are all ready at once
            except (web.RequestPayloadError, HttpProcessingError):
                raise InvalidRequestError("the body's encoding is broken") from None
        return bytes(raw)


def _lane(reply_bytes: int) -> Lane:
    return "loop" if reply_bytes <= _WRITTEN_ON_THE_LOOP_BYTES else "reply"


def _deadline(seconds: float | None, kind: type[SpecpoolError], message: str) -> AbstractAsyncContextManager[None]:
    return contextlib.nullcontext() if seconds is None else _timeout(seconds, kind(message))


@contextlib.asynccontextmanager
async def _timeout(seconds: float, error: SpecpoolError) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise error from None


def _headers(request: web.Request) -> Mapping[str, str]:
    """Anthropic's clients send their key as x-api-key. It counts as a bearer token, unless there is one."""
    if hdrs.AUTHORIZATION in request.headers or not (key := request.headers.get("x-api-key")):
        return request.headers
    headers = request.headers.copy()
    headers[hdrs.AUTHORIZATION] = f"Bearer {key}"
    return headers


def _quotes_no_request(record: logging.LogRecord) -> bool:
    """aiohttp logs the line that it cannot parse, which may hold a key or a prompt."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))
