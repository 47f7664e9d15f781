"""Passes a request to another pool's gateway, as the gRPC call that it would take from a client."""

import contextlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import grpc

from specpool.client.connection import KEEPALIVE_OPTIONS, entries_of, error_of
from specpool.cluster.cards import Card
from specpool.errors import FINAL_KEY, REQUEST_ID_KEY, AbandonedError, OverloadedError, SpecpoolError, UnavailableError
from specpool.gateway.access import Tenant
from specpool.gateway.context import RequestContext
from specpool.gateway.outline import READ_ON_THE_LOOP_BYTES
from specpool.gateway.streaming import Round, Rounds
from specpool.host.credentials import PoolCredentials
from specpool.v1.gateway_pb2 import GenerateResponse

MODEL_KEY = "specpool-model"  # in the reply's metadata: the name under which it is served, as JSON
_SENDER_KEY = "specpool-sender"
_GENERATE = "/specpool.v1.Gateway/Generate"
_KEPT_S = 60.0  # a channel, since its gateway's card was last drawn
_RECONNECT = (("grpc.max_reconnect_backoff_ms", 1_000),)

_Call = grpc.aio.UnaryStreamCall[bytes, bytes]


class Sender(NamedTuple):
    """What the first gateway has settled. Only a holder of the pool's secret is believed."""

    tenant: Tenant
    most_tokens: int | None

    def entry(self) -> tuple[str, str]:
        return _SENDER_KEY, json.dumps([self.tenant.name, self.tenant.id, self.most_tokens])

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> Self:
        name, tenant_id, most_tokens, *_ = json.loads(headers[_SENDER_KEY])
        return cls(Tenant(name, tenant_id), most_tokens)


class NotTakenError(UnavailableError):
    """Nothing of the request has run, so it may go elsewhere."""


@dataclass
class _Link:
    channel: grpc.aio.Channel
    seen_s: float = 0.0
    calls: int = 0


class Relay:
    def __init__(self, credentials: PoolCredentials) -> None:
        self._credentials = credentials
        self._links: dict[str, _Link] = {}  # by address

    async def connect(self, cards: Sequence[Card]) -> None:
        """Ahead of any request, so that none waits for a gateway that is out of reach."""
        now_s = time.monotonic()
        for address in (card.address for card in cards):
            if address not in self._links:
                self._links[address] = _Link(self._credentials.channel(address, (*KEEPALIVE_OPTIONS, *_RECONNECT)))
            self._links[address].seen_s = now_s
            self._links[address].channel.get_state(try_to_connect=True)
        unused = [address for address, link in self._links.items() if not link.calls and now_s - link.seen_s > _KEPT_S]
        for link in [self._links.pop(address) for address in unused]:
            await link.channel.close(None)

    def reaches(self, card: Card) -> bool:
        link = self._links.get(card.address)
        return bool(link and link.channel.get_state() is grpc.ChannelConnectivity.READY)

    @contextlib.asynccontextmanager
    async def answers(
        self, card: Card, context: RequestContext, packed: bytes, most_tokens: int | None
    ) -> AsyncIterator[Rounds]:
        """Enters once the other gateway has taken the request. Leaving cancels it."""
        link, sender = self._links[card.address], Sender(context.tenant, most_tokens)
        metadata = (*self._credentials.metadata, *context.trace.items(), (REQUEST_ID_KEY, context.request_id))
        generate: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = link.channel.unary_stream(_GENERATE)
        call = generate(packed, metadata=(*metadata, sender.entry()))
        link.calls += 1
        try:
            if model := entries_of(await call.initial_metadata()).get(MODEL_KEY):
                context.model = json.loads(model)
            else:
                await _read(call, refusal=NotTakenError)  # raises, since a call that is taken names its model
            async with contextlib.aclosing(_rounds(call, context)) as rounds:
                yield rounds
        finally:
            link.calls -= 1
            call.cancel()


async def _rounds(call: _Call, context: RequestContext) -> AsyncGenerator[Iterator[Round]]:
    while (raw := await _read(call)) is not None:
        response = GenerateResponse.FromString(raw)
        if response.HasField("summary"):
            context.summaries[response.index] = response.summary
        context.unread_since_s = time.monotonic()
        is_long = len(raw) > READ_ON_THE_LOOP_BYTES  # as an opening, it is written out away from the event loop
        yield iter([(raw, GenerateResponse(index=response.index)) if is_long else (b"", response)])
        context.unread_since_s = None


async def _read(call: _Call, refusal: type[SpecpoolError] = UnavailableError) -> bytes | None:
    try:
        raw = await call.read()
    except grpc.aio.AioRpcError as failure:
        if FINAL_KEY not in entries_of(failure.trailing_metadata()) and failure.code() is not OverloadedError.code:
            raise refusal(f"another pool's gateway had the request, and has failed: {failure.details()}") from None
        error = error_of(failure, "another pool's gateway")
        raise (AbandonedError(failure.details() or "") if isinstance(error, UnavailableError) else error) from None
    return raw if isinstance(raw, bytes) else None
