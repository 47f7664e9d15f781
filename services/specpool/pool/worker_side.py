"""The pool as a worker uses it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgpack
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from specpool.errors import UnavailableError
from specpool.pool.prefix import Prefix, unpack_tokens
from specpool.pool.scripts import BLOCK_S, SOCKET_TIMEOUT_S, SOURCES, PoolAddress, reaching_redis
from specpool.pool.updates import Update
from specpool.scheduling.batching import Room
from specpool.scheduling.blocks import BLOCK_TOKENS
from specpool.v1.common_pb2 import Proposal, WorkerStatus
from specpool.v1.pool_pb2 import RequestSpec


@dataclass(frozen=True)
class Claim:
    request_id: str
    prefix: Prefix
    arrived_ms: int
    spec: RequestSpec | None  # only when the worker did not hold the request
    tokens: list[int]  # those that the worker does not know yet
    k: int  # for drafts
    proposal: Proposal  # for targets: the latest draft, which may be stale or empty


@dataclass(frozen=True)
class Grant:
    dropped: list[str]  # requests to forget, before taking the claims
    claims: list[Claim]
    has_turn: bool  # the device is this worker's until its next exchange
    wait_s: float  # without the turn: when something will next fall due


@dataclass(frozen=True)
class Membership:
    id: str
    role: str
    device: str  # workers that name the same device take turns
    max_length: int
    pool_k: int  # what a target drafts for requests that leave it to the pool


class WorkerPool:
    """One thread may call `exchange`; any thread may call the rest."""

    def __init__(self, address: PoolAddress, member: Membership) -> None:
        self._address = address
        self._member = member
        self._redis = redis.Redis.from_url(
            address.redis_url,
            socket_timeout=SOCKET_TIMEOUT_S,
            socket_connect_timeout=SOCKET_TIMEOUT_S,
            retry=Retry(NoBackoff(), 0),
        )
        # The exchange is on every round's critical path, so it skips the client's pooling and pipeline layers.
        pool = self._redis.connection_pool
        self._connection: Any = pool.connection_class(**pool.connection_kwargs)
        self._bell = f"{address.prefix}bell:{member.id}"

    def load_scripts(self) -> None:
        with reaching_redis():
            for source in SOURCES.values():
                self._redis.script_load(source)

    def join(self, status: WorkerStatus) -> None:
        """Gives up whatever the worker held before."""
        self._call("join", role=self._member.role, device=self._member.device, status=status.SerializeToString())

    def leave(self) -> None:
        self._call("leave")

    def heartbeat(self) -> list[WorkerStatus]:
        """Returns the live targets."""
        _, statuses = self._call("heartbeat", roles=["target"])
        return [WorkerStatus.FromString(status) for status in statuses]

    def wake(self) -> None:
        self._call("wake")

    def exchange(
        self, updates: Sequence[Update], status: WorkerStatus, room: Room, *, wait_s: float, wants_turn: bool = False
    ) -> Grant:
        """Reports the last batch, waits up to `wait_s` for the bell, and claims the next batch, in one round trip.

        Redis runs the claim the moment that the bell rings, so a waiting worker wakes with its work in hand.
        """
        member = self._member
        fields = [update.fields for update in updates]
        commands = [self._address.command("report", member.id, updates=fields, status=status.SerializeToString())]
        if wait_s > 0:
            commands.append(("BLPOP", self._bell, max(min(wait_s, BLOCK_S), 0.002)))  # 0 would wait for ever
        commands.append(
            self._address.command(
                "claim",
                member.id,
                requests=max(room.requests, 0),
                kv_blocks=room.kv_blocks,
                prefill_tokens=room.prefill_tokens,
                block_tokens=BLOCK_TOKENS,
                max_length=member.max_length,
                pool_k=member.pool_k,
                wants_turn=wants_turn,
            )
        )
        with reaching_redis():
            try:
                self._connection.send_packed_command(self._connection.pack_commands(commands))
                *_, reply = [self._connection.read_response() for _ in commands]
            except BaseException:
                self._connection.disconnect()  # or the next exchange would read this one's replies
                raise
        if not reply:
            raise UnavailableError("the pool no longer lists this worker: its lease ran out, or Redis lost its data")
        dropped, claims, has_turn, wait_ms = msgpack.unpackb(reply, raw=True)
        return Grant([name.decode() for name in dropped], [_claim(*row) for row in claims], has_turn, wait_ms / 1000)

    def _call(self, script: str, **args: object) -> Any:
        with reaching_redis():
            return self._redis.execute_command(*self._address.command(script, self._member.id, **args))  # type: ignore[no-untyped-call]


def _claim(
    request_id: bytes,
    incarnation: int,
    length: int,
    token_hash: bytes,
    arrived_ms: int,
    spec: bytes,
    tokens: bytes,
    k: int,
    proposal: bytes,
) -> Claim:
    return Claim(
        request_id.decode(),
        Prefix(incarnation, length, token_hash),
        arrived_ms,
        RequestSpec.FromString(spec) if spec else None,
        unpack_tokens(tokens),
        k,
        Proposal.FromString(proposal),
    )
