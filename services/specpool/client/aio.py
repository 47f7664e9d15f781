"""The asyncio client. Its methods mean what the blocking client's do."""

import asyncio
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, Unpack

import grpc

from specpool.client import calls
from specpool.client.results import Chunk, Completion, Transcript
from specpool.errors import RequestCancelledError
from specpool.params import SamplingOptions
from specpool.v1.gateway_pb2 import GetPoolStatusRequest, PoolStatus
from specpool.v1.gateway_pb2_grpc import GatewayStub

if TYPE_CHECKING:
    from specpool.v1.gateway_pb2_grpc import GatewayAsyncStub


class AsyncStream:
    """Iterate for the chunks. Leaving an `async with` block early, or cancelling the task, cancels the request."""

    def __init__(self, call: Any, address: str) -> None:
        self._call = call
        self._address = address
        self._transcript = Transcript()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        try:
            with calls.specpool_errors(self._address):
                response = await self._call.read()
        except asyncio.CancelledError:
            # gRPC raises this for a cancelled call too, which must not pass for the task's own cancellation.
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise RequestCancelledError("the request was cancelled") from None
        if response is grpc.aio.EOF:
            raise StopAsyncIteration
        return self._transcript.add(response)

    async def result(self) -> Completion:
        async with self:
            async for _ in self:
                pass
        return self._transcript.completion()

    def cancel(self) -> None:
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()


class AsyncClient:
    """Belongs to the event loop that first uses it."""

    def __init__(self, address: str = calls.DEFAULT_ADDRESS, *, model: str | None = None) -> None:
        self._address = address
        self._model = model or ""

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        return grpc.aio.insecure_channel(self._address, options=calls.CHANNEL_OPTIONS)

    @cached_property
    def _stub(self) -> "GatewayAsyncStub":
        return GatewayStub(self._channel)

    async def generate(
        self, prompt: calls.Prompt, *, timeout_s: float | None = None, **options: Unpack[SamplingOptions]
    ) -> Completion:
        return await self.generate_stream(prompt, timeout_s=timeout_s, **options).result()

    async def chat(
        self, messages: calls.Messages, *, timeout_s: float | None = None, **options: Unpack[SamplingOptions]
    ) -> Completion:
        return await self.chat_stream(messages, timeout_s=timeout_s, **options).result()

    def generate_stream(
        self, prompt: calls.Prompt, *, timeout_s: float | None = None, **options: Unpack[SamplingOptions]
    ) -> AsyncStream:
        request = calls.prompt_request(self._model, prompt, options)
        return AsyncStream(self._stub.Generate(request, timeout=timeout_s), self._address)

    def chat_stream(
        self, messages: calls.Messages, *, timeout_s: float | None = None, **options: Unpack[SamplingOptions]
    ) -> AsyncStream:
        request = calls.chat_request(self._model, messages, options)
        return AsyncStream(self._stub.Generate(request, timeout=timeout_s), self._address)

    async def status(self, *, timeout_s: float = calls.STATUS_TIMEOUT_S) -> PoolStatus:
        with calls.specpool_errors(self._address):
            return await self._stub.GetPoolStatus(GetPoolStatusRequest(), timeout=timeout_s)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
