"""The holder's end of a pull. transfer.proto describes the handshake."""

import asyncio
import contextlib
import logging
import math
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import grpc

from specpool.core.kv_tiers import Place
from specpool.host.causes import first_line
from specpool.host.ports import listen
from specpool.kv_transfer.links import Links
from specpool.kv_transfer.turn import TransferTurn
from specpool.rpc import Context
from specpool.runner.groups import Meeting
from specpool.v1.transfer_pb2 import PullReply, PullRequest
from specpool.v1.transfer_pb2_grpc import KvTransferServicer

logger = logging.getLogger(__name__)


@dataclass
class PinnedBlocks:
    places: list[Place | None]
    sent: int = 0


# Pins the named blocks while the context lasts, and says where each is, if anywhere.
Pin = Callable[[Sequence[bytes]], AbstractContextManager[PinnedBlocks]]


class KvSender(KvTransferServicer):
    def __init__(self, worker_id: str, host: str, links: Links, turn: TransferTurn, pin: Pin, timeout_s: float) -> None:
        self.asked_s = -math.inf  # when the last pull ended
        self._id = worker_id
        self._host = host
        self._links = links
        self._turn = turn
        self._pin = pin
        self._timeout_s = timeout_s

    @property
    def is_busy(self) -> bool:
        return not self._turn.free

    async def Pull(self, requests: object, context: Context) -> None:  # type: ignore[override]
        try:
            ask = await self._read(context)
            if ask and ask.sender_id != self._id:
                await context.abort(grpc.StatusCode.NOT_FOUND, "another worker has this address now")
            if ask:
                async with self._turn.take():
                    await self._offer(ask, context)
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the receiver fell silent")
        finally:
            self.asked_s = time.monotonic()

    async def _offer(self, ask: PullRequest, context: Context) -> None:
        with self._pin(ask.names) as pinned, contextlib.ExitStack() as stack:
            reply = PullReply(held=[place is not None for place in pinned.places], link_id=ask.link_id)
            meeting = None
            if any(reply.held) and (not ask.link_id or ask.link_id != self._links.id_of(ask.receiver_id)):
                listener: socket.socket = stack.enter_context(listen(self._host, 0, "--advertise-host"))
                meeting = Meeting(self._host, listener.getsockname()[1], listener)
                reply.link_id, reply.meeting_host, reply.meeting_port = secrets.token_hex(8), self._host, meeting.port
            await context.write(reply)
            go = await self._read(context) if any(reply.held) else None
            if go and go.within_s > 0:
                await self._turn.run(partial(self._send, ask.receiver_id, reply.link_id, meeting, pinned, go.within_s))

    def _send(self, peer: str, link_id: str, meeting: Meeting | None, pinned: PinnedBlocks, within_s: float) -> None:
        places = [place for place in pinned.places if place is not None]
        try:
            if meeting:
                self._links.connect(peer, link_id, meeting)
            self._links.send(peer, places, within_s)
            pinned.sent = len(places)
        except (RuntimeError, OSError) as error:
            self._links.drop(peer)
            logger.warning("dropped the link to %s: %s", peer, first_line(error))

    async def _read(self, context: Context) -> PullRequest | None:
        async with asyncio.timeout(self._timeout_s):
            message = await context.read()
        return message if isinstance(message, PullRequest) else None
