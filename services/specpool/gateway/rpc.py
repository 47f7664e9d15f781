"""The gateway's gRPC service. It takes and gives serialized messages, since gRPC would parse them on the event loop."""

import asyncio
import contextlib
import json
import math
import time
from collections.abc import AsyncIterator, Iterator, Sequence

import grpc

from specpool.errors import (
    REQUEST_ID_KEY,
    ContextLengthError,
    DeadlineExceededError,
    InvalidRequestError,
    RequestCancelledError,
    SpecpoolError,
)
from specpool.gateway.access import Tenant
from specpool.gateway.admission import Admission, ModelLimits
from specpool.gateway.context import CHAT, COMPLETION, RequestContext
from specpool.gateway.frontend import Frontend
from specpool.gateway.offload import lane_for
from specpool.gateway.outline import READ_ON_THE_LOOP_BYTES, Outline, unpack
from specpool.gateway.relay import MODEL_KEY, Sender
from specpool.rpc import Context, errors_as_status
from specpool.v1 import gateway_pb2 as wire

# A client whose deadline passes just cancels the call, and does so a little before the deadline as it is known here:
# that was counted from the call's arrival, and gRPC may send a timeout as up to 4% longer than it is.
_DEADLINE_SLACK_S, _DEADLINE_SLACK_SHARE = 0.1, 0.04


class GatewayService:
    def __init__(self, frontend: Frontend, *, is_relayed: bool = False) -> None:
        """`is_relayed` on the port where other pools' gateways call."""
        self._frontend = frontend
        self._is_relayed = is_relayed

    def add_to(self, server: grpc.aio.Server) -> None:
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Generate": grpc.unary_stream_rpc_method_handler(self._generate),
            "Tokenize": grpc.unary_unary_rpc_method_handler(self._tokenize),
            "Detokenize": grpc.unary_unary_rpc_method_handler(self._detokenize),
            "GetPoolStatus": grpc.unary_unary_rpc_method_handler(self._status),
        }
        name = wire.DESCRIPTOR.services_by_name["Gateway"].full_name
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])

    async def _generate(self, raw: bytes, context: Context) -> None:
        frontend = self._frontend
        tenant, most_tokens = Sender.of(_headers(context)) if self._is_relayed else (None, None)
        async with self._serving(_likely_operation(raw), raw, context, tenant) as request_context:
            lane = lane_for(len(raw), READ_ON_THE_LOOP_BYTES)
            outline = await frontend.offload.run(lane, _outline, raw, frontend.further_models())
            if outline.is_chat:
                request_context.operation = CHAT
            request_context.is_streamed = True
            async with frontend.answers(request_context, outline, most_tokens, is_relayed=self._is_relayed) as rounds:
                model = [(MODEL_KEY, json.dumps(request_context.model))] if self._is_relayed else []
                await context.send_initial_metadata(((REQUEST_ID_KEY, request_context.request_id), *model))
                async for waiting in rounds:
                    for opening, response in waiting:
                        await context.write(opening + response.SerializeToString())

    async def _tokenize(self, raw: bytes, context: Context) -> bytes:
        frontend = self._frontend
        async with self._serving("tokenize", raw, context):
            max_model_len, adapters = frontend.readiness.max_model_len(), frontend.readiness.adapters() or ()
            return await frontend.offload.run(lane_for(len(raw)), _tokens, raw, max_model_len, adapters)

    async def _detokenize(self, raw: bytes, context: Context) -> bytes:
        frontend = self._frontend
        async with self._serving("detokenize", raw, context):
            return await frontend.offload.run(lane_for(len(raw)), _text, raw, await frontend.readiness.bounds())

    async def _status(self, raw: bytes, context: Context) -> bytes:
        return (await self._frontend.status()).SerializeToString()

    @contextlib.asynccontextmanager
    async def _serving(
        self, operation: str, raw: bytes, context: Context, tenant: Tenant | None = None
    ) -> AsyncIterator[RequestContext]:
        headers, request_context = _headers(context), None
        async with errors_as_status(context):
            try:
                with (
                    self._frontend.open_context(operation, headers, len(raw), tenant) as request_context,
                    _telling_why_it_ended(request_context, context.time_remaining()),
                ):
                    yield request_context
            except SpecpoolError as error:
                # A call that finds no permit is refused before its context is ours, and has only its caller's id.
                error.request_id = request_context.request_id if request_context else headers.get(REQUEST_ID_KEY)
                if request_context and isinstance(error, ContextLengthError) and not error.param:
                    error.param = "messages" if request_context.operation == CHAT else "prompt"
                raise


@contextlib.contextmanager
def _telling_why_it_ended(request_context: RequestContext, timeout_s: float | None) -> Iterator[None]:
    """gRPC ends a call in the same way whether its client has left or its deadline has passed."""
    due_s = time.monotonic() + (math.inf if timeout_s is None else timeout_s * (1 - _DEADLINE_SLACK_SHARE))
    try:
        yield
    except (asyncio.CancelledError, grpc.aio.InternalError) as error:
        is_whole = len(request_context.summaries) == request_context.permits
        if time.monotonic() >= due_s - _DEADLINE_SLACK_S and not (is_whole or request_context.is_dropped):
            raise DeadlineExceededError("the call's deadline has passed") from None
        if isinstance(error, grpc.aio.InternalError):  # a write that meets the end of the call
            raise RequestCancelledError("the client has gone") from None
        raise


def _likely_operation(raw: bytes) -> str:
    """A large chat shows itself only once another process has read it."""
    try:
        is_chat = len(raw) <= READ_ON_THE_LOOP_BYTES and unpack(wire.GenerateRequest, raw).HasField("chat")
    except InvalidRequestError:  # which is raised again within the request's context
        is_chat = False
    return CHAT if is_chat else COMPLETION


def _outline(admission: Admission, raw: bytes, adapters: Sequence[str] | None) -> Outline:
    return Outline.of(admission, unpack(wire.GenerateRequest, raw), adapters)


def _tokens(admission: Admission, raw: bytes, max_model_len: int | None, adapters: Sequence[str]) -> bytes:
    tokens = admission.tokenize(unpack(wire.TokenizeRequest, raw), adapters)
    return wire.TokenizeResponse(token_ids=tokens, max_model_len=max_model_len or 0).SerializeToString()


def _text(admission: Admission, raw: bytes, bounds: ModelLimits) -> bytes:
    text = admission.detokenize(unpack(wire.DetokenizeRequest, raw), bounds)
    return wire.DetokenizeResponse(text=text).SerializeToString()


def _headers(context: Context) -> dict[str, str]:
    return {key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)}
