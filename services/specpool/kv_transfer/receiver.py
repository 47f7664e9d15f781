"""The receiver's end of a pull. transfer.proto describes the handshake."""

import asyncio
import contextlib
import logging
import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress

import grpc

from specpool.host.credentials import PoolCredentials
from specpool.kv_transfer.links import Links
from specpool.kv_transfer.turn import TransferTurn
from specpool.runner.groups import Meeting
from specpool.v1.transfer_pb2 import PullReply, PullRequest
from specpool.v1.transfer_pb2_grpc import KvTransferStub

logger = logging.getLogger(__name__)

_GROUP_BLOCKS = 64  # small pulls share a handshake, up to this
_JITTER_S = 0.004


@dataclass(eq=False)
class Order:
    """The blocks must stay pinned until `done` has been called, which it always is.

    An order without blocks is a survey, which only learns what the peer holds.
    """

    names: list[bytes]
    blocks: list[int]
    recompute_s: float  # the transfer may take this much longer than the timeout
    done: Callable[["Order"], None]
    landed: set[int] = field(default_factory=set)
    held: set[bytes] = field(default_factory=set)  # for a survey
    link_s: float = 0.0  # its part of the transfer's time
    has_failed: bool = False
    placed_s: float = field(default_factory=time.monotonic)


class KvReceiver:
    """Belongs to the event loop, but for `_receive`, which runs on the transfer thread."""

    def __init__(
        self, worker_id: str, credentials: PoolCredentials, links: Links, turn: TransferTurn, timeout_s: float
    ) -> None:
        self._id = worker_id
        self._credentials = credentials
        self._links = links
        self._turn = turn
        self._timeout_s = timeout_s
        self._loop = asyncio.get_running_loop()
        self._queues: dict[str, deque[Order]] = {}  # one for each peer, so that a silent one delays no other
        self._tasks: set[asyncio.Task[None]] = set()

    def pull(self, peer: str, address: str, order: Order) -> None:
        if peer not in self._queues:
            self._queues[peer] = deque()
            task = asyncio.create_task(self._drain(peer, address))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._queues[peer].append(order)

    async def _drain(self, peer: str, address: str) -> None:
        queue = self._queues[peer]
        group: list[Order] = []
        channel = self._credentials.channel(address)
        try:
            while queue:
                while queue and sum(len(order.names) for order in group) < _GROUP_BLOCKS:
                    group.append(queue.popleft())
                timely = [o for o in group if time.monotonic() - o.placed_s < self._timeout_s + o.recompute_s]
                # The peer sends all that it holds of a request, so surveys cannot share one with pulls.
                for alike in ([o for o in timely if not o.blocks], [o for o in timely if o.blocks]):
                    if alike:
                        await self._pull(peer, channel, alike)
                while group:
                    order = group.pop(0)
                    order.done(order)
        except (grpc.RpcError, asyncio.InvalidStateError, RuntimeError, OSError) as error:
            for order in (*group, *queue):
                order.has_failed = True
            cause = error.details() if isinstance(error, grpc.aio.AioRpcError) else str(error) or "no answer in time"
            logger.warning("cannot pull KV from %s, so recomputing it: %s", peer, str(cause).partition("\n")[0])
        finally:
            for order in (*group, *self._queues.pop(peer)):
                order.done(order)
            await channel.close()

    async def _pull(self, peer: str, channel: grpc.aio.Channel, orders: list[Order]) -> None:
        names = [name for order in orders for name in order.names]
        within_s = self._timeout_s + sum(order.recompute_s for order in orders)
        agreed_by_s = self._loop.time() + self._timeout_s
        while True:
            call = KvTransferStub(channel).Pull(metadata=self._credentials.metadata)
            try:
                async with asyncio.timeout_at(agreed_by_s):
                    link_id = self._links.id_of(peer)
                    with contextlib.suppress(asyncio.InvalidStateError):  # refused already: the read says why
                        await call.write(
                            PullRequest(receiver_id=self._id, sender_id=peer, names=names, link_id=link_id)
                        )
                    reply = await call.read()
                if not isinstance(reply, PullReply) or len(reply.held) != len(names):
                    raise RuntimeError("its reply does not match the request")
                if not orders[0].blocks:
                    held = set(compress(names, reply.held))
                    for order in orders:
                        order.held = held.intersection(order.names)
                    return None
                if not any(reply.held):
                    return None
                if self._turn.free and link_id == self._links.id_of(peer):
                    async with self._turn.take():
                        await call.write(PullRequest(within_s=within_s))
                        return await self._turn.run(partial(self._receive, peer, reply, orders, within_s))
            finally:
                call.cancel()
            # Holding nothing, wait for this end to come free. The jitter parts two workers that ask each other.
            async with asyncio.timeout_at(agreed_by_s), self._turn.take():
                pass
            await asyncio.sleep(random.uniform(0, _JITTER_S))

    def _receive(self, peer: str, reply: PullReply, orders: list[Order], within_s: float) -> None:
        coming = list(compress(((order, block) for order in orders for block in order.blocks), reply.held))
        landed, block_s = 0, 0.0
        try:
            if reply.meeting_port:
                self._links.connect(peer, reply.link_id, Meeting(reply.meeting_host, reply.meeting_port))
            started_s = time.monotonic()
            for count in self._links.receive(peer, [block for _, block in coming], within_s):
                landed = count
            block_s = (time.monotonic() - started_s) / landed
        except BaseException:
            self._links.drop(peer)
            raise
        finally:
            for order, block in coming[:landed]:
                order.landed.add(block)
                order.link_s += block_s
