"""The control plane in Redis: the registry with its leases, each gateway's queues and owners, and the prefixes."""

import asyncio
import contextlib
import functools
import hashlib
import json
import logging
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from importlib.resources import files
from typing import Any, NamedTuple, TypeVar

import msgpack
import redis

from specpool.cluster.address import PoolAddress
from specpool.cluster.cards import VERSION, Card
from specpool.cluster.identity import Identity
from specpool.cluster.other_pools import other_pools
from specpool.cluster.redis_errors import ErrorLog, FullRedisError, reaching_redis
from specpool.cluster.sentinels import close, follow_primary
from specpool.core.commands import Change, Found, Lookup, Poll, Sync
from specpool.core.node import LEASE_S
from specpool.core.placement import Offer
from specpool.core.pool_writer import Synced
from specpool.core.registry import LOCAL_DRAFT, ROLES, Page, Registry, shard_of
from specpool.core.subset import Listed
from specpool.errors import StartupError, UnavailableError
from specpool.host.secret import VARIABLE
from specpool.limits import PROTOCOL
from specpool.models.fingerprint import Fingerprint
from specpool.perf.cost import CostModel
from specpool.v1.common_pb2 import WorkerStatus
from specpool.v1.pool_pb2 import KvSource

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_LEAVE_S = 1.0
_SHARD_PATIENCE_S = 0.25  # on a Cluster, before one of these calls goes on without a master that is silent
_IMPATIENT = ("poll", "lookup", "forget")
_FORGET_EVERY_S = 1.0  # at most, while Redis is full
_AT_ONCE = 3  # calls of one kind, since each takes a connection and keeps it
_KEEP_S = 3600  # for the keys that belong to no member
_EVERYONE, _WITNESSES = 1 << 20, 16  # of each role in a shard; a newcomer is compared with the latter
_MOST_CARDS = 8  # of each pool


def _script(name: str, flags: str = " flags=allow-oom") -> str:
    parts = (files(__package__).joinpath(f"lua/{part}.lua").read_text() for part in ("prelude", name))
    return "\n".join([f"#!lua{flags}", *parts])


# A Redis that is out of memory refuses new requests, before any write, and lets all else go on.
_SCRIPTS = {name: _script(name) for name in ("renew", "look", "leave", "sync", "survey", "cards", *_IMPATIENT)}
_SCRIPTS["add"] = _script("sync", "")
_DIGESTS = {name: hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest() for name, text in _SCRIPTS.items()}


class Record(NamedTuple):
    """A member, as of its last renewal. A gateway's status has only what `Dispatcher` gives it."""

    status: WorkerStatus
    identity: Identity
    cost: CostModel | None

    @property
    def listed(self) -> Listed:
        return Listed(self.status.id, self.status.callers, self.status.active_requests)

    @property
    def is_staying(self) -> bool:
        return not (self.status.leaving or self.status.draining)


@dataclass(frozen=True)
class Member:
    id: str
    role: str
    identity: Identity
    model_id: str = ""
    partner: str = ""  # the only target that a draft worker serves, if any


class RequestPool:
    """One member's calls. They raise UnavailableError if nobody knows whether they ran, and may all be repeated."""

    def __init__(self, address: PoolAddress, member: Member) -> None:
        self.name = address.name
        self.member = member
        self.errors = ErrorLog()  # has those that a call passes over. Its caller may add those that it raises
        self._redis: Any = address.client()
        self._shards = range(len(prefixes := address.prefixes))
        self._prefixes = [*prefixes, f"specpool:{{{address.service}/service/{VERSION}}}:"]
        self._home = shard_of(member.partner or member.id, len(self._shards))
        self._registry = Registry[Record](len(self._shards), self._home)
        self._has_joined = False
        self._forgot_s = -math.inf
        self._places = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_AT_ONCE))  # by script
        identity = member.identity
        self._fields = {"secret_id": identity.secret_id, "fingerprint": json.dumps(asdict(identity.model))}

    async def renew(self, status: WorkerStatus | None = None, cost: CostModel | None = None) -> Record | None:
        """Joins, or stays. Returns a target's own draft worker. Raises StartupError if it does not belong here."""
        me = self.member
        status = status or WorkerStatus(id=me.id, role=me.role)
        record = {**self._fields, "model_id": me.model_id, "status": status.SerializeToString()}
        with reaching_redis():
            await follow_primary(self._redis)
        if not self._has_joined and me.role != "gateway":
            self._check_belongs(status, await self._witnesses())
        rival, is_new, partner = await self._call(
            "renew",
            self._home,
            role=LOCAL_DRAFT if me.partner else me.role,
            record=_pack(record | {"cost": json.dumps(cost)}),
            partner=me.partner,
        )
        if rival:
            raise self._other_model(_record(rival).status, status)
        if is_new and me.role == "target" and len(self._shards) > 1:  # another may have joined elsewhere meanwhile
            self._check_model(status, await self._witnesses())
        self._has_joined = True
        return _record(partner) if partner else None

    async def look(self, wanted: Mapping[str, int]) -> Page[Record]:
        """Counts the pool's members, and samples up to so many of these roles."""
        shards = self._registry.due(wanted)
        pages = await asyncio.gather(*(self._if_reached(self._page(shard, wanted)) for shard in shards))
        for shard, page in zip(shards, pages, strict=True):
            self._registry.read(shard, page)
        if not any(pages):
            raise UnavailableError("cannot use Redis")
        return self._registry.view(wanted)

    async def workers(self) -> list[Record]:
        """All of them. Only this, `gateways` and `survey` take longer in a larger pool."""
        wanted = dict.fromkeys(ROLES[1:], _EVERYONE)
        workers = _records(await asyncio.gather(*(self._page(shard, wanted) for shard in self._shards)))
        return sorted(workers, key=lambda worker: worker.status.id)

    async def gateways(self) -> list[WorkerStatus]:
        pages = await asyncio.gather(*(self._page(shard, {"gateway": _EVERYONE}) for shard in self._shards))
        return [each.status for each in _records(pages)]

    async def cards(self, own: Card | None = None) -> tuple[str, list[Card]]:
        """This pool's name among those of its service, and a few of each one's cards. A gateway leaves its `own`."""
        pool = f"{self.name}/{PROTOCOL}"
        card = replace(own, pool=pool).pack() if own else ""
        return pool, list(map(Card.unpack, await self._call("cards", -1, pool=pool, card=card, most=_MOST_CARDS)))

    async def leave(self) -> None:
        with contextlib.suppress(UnavailableError, TimeoutError):
            async with asyncio.timeout(_LEAVE_S):
                await self._call("leave", self._home, is_whole_pool=len(self._shards) == 1)
        await close(self._redis)

    async def sync(self, sync: Sync) -> Synced:
        fields = {name: getattr(sync, name) for name in ("version", "replaces", "waiting", "held")}
        script, changes = "add" if sync.adds_requests else "sync", list(map(_packed, sync.changes))
        write = functools.partial(self._call, script, self._home, changes=changes, **fields)
        try:
            try:
                is_whole = await write()
            except FullRedisError:
                if not await self._forget_prefixes():
                    raise
                is_whole = await write()
        except UnavailableError as error:
            self.errors.note(error)
            return Synced.FULL if isinstance(error, FullRedisError) else Synced.FAILED
        return Synced.DONE if is_whole else Synced.DIVERGED

    async def poll(self, poll: Poll) -> list[Offer]:
        """Leaves out the queues of a shard that is out of reach."""
        parts = poll.split(len(self._shards)).items()
        replies = await self._reached(
            self._call("poll", shard, gateways=own.gateways, reach=own.reach) for shard, own in parts
        )
        return [_offer(*each) for packed in replies for each in msgpack.unpackb(packed)]

    async def lookup(self, lookup: Lookup) -> Found:
        """Finds nothing in a shard that is out of reach."""
        parts = lookup.split(len(self._shards)).items()
        return Found.joined(await self._reached(self._found(*part) for part in parts))

    async def survey(self) -> tuple[int, int]:
        """The pool's waiting requests, and those that targets hold."""
        counts = await asyncio.gather(*(self._call("survey", shard) for shard in self._shards))
        return sum(waiting for waiting, _ in counts), sum(held for _, held in counts)

    async def others(self) -> list[str]:
        """Describes a few of the other pools on this Redis."""
        return await other_pools(self._redis, self.name)

    def _check_model(self, me: WorkerStatus, members: list[Record]) -> None:
        for other in (each.status for each in members):
            if me.role == other.role == "target" and other.model_id != me.model_id:
                raise self._other_model(other, me)

    def _check_belongs(self, me: WorkerStatus, members: list[Record]) -> None:
        self._check_model(me, others := [each for each in members if each.status.id != me.id])
        # One member with the same secret is enough, so a rollout that the gateways lead can change it.
        if others and all(each.identity.secret_id != self.member.identity.secret_id for each in others):
            raise StartupError(
                f"this worker's {VARIABLE} differs from that of {others[0].status.id}, in the pool "
                f"{self.name!r}; give every member the same. To change it, start with a gateway"
            )

    def _other_model(self, other: WorkerStatus, me: WorkerStatus) -> StartupError:
        return StartupError(
            f"the pool {self.name!r} already serves {other.model}, whose weights "
            f"or config differ from those of {me.model}; give this one another --pool"
        )

    async def _forget_prefixes(self) -> bool:
        """Returns whether there were any. They are only hints, and most of what a pool keeps, so they make way."""
        if time.monotonic() - self._forgot_s < _FORGET_EVERY_S:
            return False
        self._forgot_s = time.monotonic()
        if had_any := any(await self._reached(self._call("forget", shard) for shard in self._shards)):
            logger.warning("Redis is out of memory, so the pool has dropped its table of prefixes; raise its maxmemory")
        return had_any

    async def _witnesses(self) -> list[Record]:
        wanted = dict.fromkeys(ROLES, _WITNESSES)
        return _records(await self._reached(self._page(shard, wanted) for shard in self._shards))

    async def _page(self, shard: int, wanted: Mapping[str, int]) -> Page[Record]:
        rows = [(role.decode(), *rest) for role, *rest in await self._call("look", shard, wanted=wanted)]
        return Page({role: count for role, count, _ in rows}, {role: list(map(_record, own)) for role, _, own in rows})

    async def _found(self, shard: int, lookup: Lookup) -> Found:
        prompts, strangers = list(lookup.prompts.values()), list(lookup.strangers.values())
        cached, records = await self._call("lookup", shard, prompts=prompts, notes=lookup.notes, strangers=strangers)
        statuses = {key: _record(each).status for key, each in zip(lookup.strangers, records, strict=True) if each}
        return Found(
            dict(zip(lookup.prompts, map(dict, msgpack.unpackb(cached)), strict=True)),
            {key: KvSource(id=s.id, address=s.stream_address, kv_id=s.kv_id) for key, s in statuses.items()},
        )

    async def _if_reached(self, call: Awaitable[Result]) -> Result | None:
        try:
            return await call
        except UnavailableError as error:
            self.errors.note(error)
            return None

    async def _reached(self, calls: Iterable[Awaitable[Result]]) -> list[Result]:
        return [result for result in await asyncio.gather(*map(self._if_reached, calls)) if result is not None]

    async def _call(self, script: str, shard: int, **args: object) -> Any:
        """The shard -1 is the service's."""
        args |= {"member": self.member.id, "roles": ROLES, "lease_ms": int(LEASE_S * 1000), "keep_ms": _KEEP_S * 1000}
        # Neither key exists, so while the slot is being moved both masters turn the call away, and the client tries
        # again. With one key the new master would run it, and make keys that the move then refuses to overwrite.
        words = 2, self._prefixes[shard], f"{self._prefixes[shard]}-", _pack(args)
        patience_s = _SHARD_PATIENCE_S if len(self._shards) > 1 and script in _IMPATIENT else None
        async with self._places[script]:
            with reaching_redis():
                async with asyncio.timeout(patience_s):
                    try:
                        return await self._redis.evalsha(_DIGESTS[script], *words)
                    except redis.exceptions.NoScriptError:
                        return await self._redis.eval(_SCRIPTS[script], *words)


def _records(pages: list[Page[Record]]) -> list[Record]:
    return [record for role in ROLES for page in pages for record in page.samples[role]]


def _pack(value: object) -> bytes:
    """Lua's msgpack knows no binary type, and its strings hold any bytes."""
    return bytes(msgpack.packb(value, use_bin_type=False))


def _record(packed: bytes) -> Record:
    fields = msgpack.unpackb(packed, raw=True)
    identity, prices = _identity(fields[b"secret_id"], fields[b"fingerprint"]), json.loads(fields[b"cost"])
    return Record(WorkerStatus.FromString(fields[b"status"]), identity, prices and CostModel(*prices))


@functools.lru_cache(maxsize=16)  # nearly all members have the same
def _identity(secret_id: bytes, model: bytes) -> Identity:
    return Identity(secret_id.decode(), Fingerprint(**json.loads(model)))


def _packed(change: Change) -> dict[str, object]:
    ticket = change.ticket and change.ticket._asdict() | {"age_ms": int(change.ticket.age_s * 1000)}
    return {"id": change.request_id, "ticket": ticket, "holder": change.holder}


def _offer(
    key: str, length: int, generated: int, left: int, tenant: str, priority: int, age_ms: int, adapter: str
) -> Offer:
    return Offer(key, length, generated, left, {}, "", tenant, priority, age_ms / 1000, adapter)
