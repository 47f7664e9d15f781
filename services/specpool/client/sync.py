"""The blocking client."""

from typing import Any, Self, Unpack

import grpc

from specpool.client import calls
from specpool.client.results import Chunk, Completion, Transcript
from specpool.errors import RequestCancelledError
from specpool.params import SamplingOptions
from specpool.v1.gateway_pb2 import GetPoolStatusRequest, PoolStatus
from specpool.v1.gateway_pb2_grpc import GatewayStub


class Stream:
    """Iterate for the chunks. Leaving a `with` block early cancels the request."""

    def __init__(self, call: Any, address: str) -> None:
        self._call = call
        self._address = address
        self._transcript = Transcript()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        if self._call.cancelled():
            raise RequestCancelledError("the request was cancelled")
        with calls.specpool_errors(self._address):
            response = next(self._call, None)
        if response is None:
            raise StopIteration
        return self._transcript.add(response)

    def result(self) -> Completion:
        """Waits for the rest, and returns the whole answer."""
        with self:
            for _ in self:
                pass
        return self._transcript.completion()

    def cancel(self) -> None:
        """Safe from any thread. Reading on raises RequestCancelledError."""
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()


class Client:
    """Safe to share between threads. `timeout_s` bounds a whole answer, and ends the request on the server too."""

    def __init__(self, address: str = calls.DEFAULT_ADDRESS, *, model: str | None = None) -> None:
        """If `model` is given, a pool that serves another refuses the requests."""
        self._address = address
        self._model = model or ""
        self._channel = grpc.insecure_channel(address, options=calls.CHANNEL_OPTIONS)
        self._stub = GatewayStub(self._channel)

    def generate(
        self, prompt: calls.Prompt, *, timeout_s: float | None = None, **options: Unpack[SamplingOptions]
    ) -> Completion:
        """Continues text or token ids."""
        return self.generate_stream(prompt, timeout_s=timeout_s, **options).result()

    def chat(
        self, messages: calls.Messages, *, timeout_s: float | None = None, **options: Unpack[SamplingOptions]
    ) -> Completion:
        """Answers messages, through the model's chat template."""
        return self.chat_stream(messages, timeout_s=timeout_s, **options).result()

    def generate_stream(
        self, prompt: calls.Prompt, *, timeout_s: float | None = None, **options: Unpack[SamplingOptions]
    ) -> Stream:
        request = calls.prompt_request(self._model, prompt, options)
        return Stream(self._stub.Generate(request, timeout=timeout_s), self._address)

    def chat_stream(
        self, messages: calls.Messages, *, timeout_s: float | None = None, **options: Unpack[SamplingOptions]
    ) -> Stream:
        request = calls.chat_request(self._model, messages, options)
        return Stream(self._stub.Generate(request, timeout=timeout_s), self._address)

    def status(self, *, timeout_s: float = calls.STATUS_TIMEOUT_S) -> PoolStatus:
        with calls.specpool_errors(self._address):
            return self._stub.GetPoolStatus(GetPoolStatusRequest(), timeout=timeout_s)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
