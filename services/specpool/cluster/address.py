"""Where a pool's Redis is: one server, the primary that Sentinels name, or a Cluster."""

import asyncio
import itertools
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import Redis, RedisCluster
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import RedisClusterException, RedisError

from specpool.cluster.redis_errors import reaching_redis
from specpool.cluster.sentinels import Sentinels, close
from specpool.cluster.tls import PrimaryTlsConnection, TlsConnection, check_files
from specpool.core.registry import CLUSTER_SHARDS
from specpool.errors import StartupError
from specpool.host.ports import join_address
from specpool.limits import PROTOCOL

Client = Redis | RedisCluster

_TIMEOUT_S, _SENTINEL_TIMEOUT_S = 3.0, 1.0
_PLACE = ("host", "port", "connection_class")
_DEFAULT_PORTS = {"sentinel": 26379, "cluster": 6379}


@dataclass(frozen=True)
class PoolAddress:
    redis_url: str = field(repr=False)
    name: str = "default"
    password: str | None = field(default=None, repr=False)  # for a URL that has none
    sentinel_password: str | None = field(default=None, repr=False)
    service: str | None = None  # that the pool shares with those that it replaces

    def __post_init__(self) -> None:
        for kind, name in {"pool": self.name, "service": self.service}.items():
            if name is not None and not re.fullmatch(r"[\w.-]{1,128}", name):
                raise StartupError(f"a {kind}'s name has only letters, digits, '.', '_' and '-', unlike {name!r}")
        try:
            for url in [self.url_of(*seed) for seed in self.seeds] if self.kind else [self.redis_url]:
                parse_url(url)
        except ValueError:  # whose message may quote a password
            raise StartupError(
                "bad --redis-url: expected redis://, rediss://, unix://, redis+sentinel://HOSTS/SERVICE or "
                "redis+cluster://HOSTS, with any password percent-encoded"
            ) from None
        if self.kind == "sentinel" and not self.primary_name:
            raise StartupError("bad --redis-url: name the Sentinels' service, as in redis+sentinel://HOSTS/SERVICE")

    @property
    def prefixes(self) -> list[str]:
        """Of each shard's keys. A Cluster's shards are evenly spaced over its slots, and so over its masters."""
        if self.kind != "cluster":
            return [f"specpool:{{{self.name}/{PROTOCOL}}}:"]
        found, numbers = dict[int, str](), itertools.count()
        while len(found) < CLUSTER_SHARDS:
            prefix = f"specpool:{{{self.name}/{PROTOCOL}/{next(numbers)}}}:"
            found.setdefault(key_slot(prefix.encode()) * CLUSTER_SHARDS // REDIS_CLUSTER_HASH_SLOTS, prefix)
        return [found[shard] for shard in range(CLUSTER_SHARDS)]

    @property
    def kind(self) -> str | None:
        """None for a single server."""
        return match[1] if (match := re.match(r"rediss?\+(sentinel|cluster)://", self.redis_url)) else None

    @property
    def seeds(self) -> list[tuple[str, int]]:
        hosts = [urlsplit(f"//{host}") for host in self._parts[2].split(",")]
        if not all(host.hostname for host in hosts):
            raise ValueError("a host is missing")
        return [(str(host.hostname), host.port or _DEFAULT_PORTS[str(self.kind)]) for host in hosts]

    @property
    def primary_name(self) -> str:
        """Which the Sentinels know it by."""
        return unquote(self._parts[3].strip("/"))

    def url_of(self, host: str, port: int) -> str:
        scheme, user, _, _, query = self._parts
        return f"{scheme}://{user}{join_address(host, port)}{query}"

    @property
    def _parts(self) -> tuple[str, ...]:
        match = re.fullmatch(r"(rediss?)\+\w+://([^/?]*@|)([^/?]*)([^?]*)(.*)", self.redis_url, re.DOTALL)
        assert match
        return match.groups()

    @property
    def _is_encrypted(self) -> bool:
        return self.redis_url.lower().startswith("rediss")

    @property
    def _options(self) -> dict[str, Any]:
        """All that the URL gives but the servers."""
        url = self.url_of(*self.seeds[0]) if self.kind else self.redis_url
        return {name: value for name, value in parse_url(url).items() if name not in _PLACE}

    def check_options(self) -> None:
        """Those in the URL's query, and the files that they name. It needs no Redis."""
        for name in (name for name in self._options if name.startswith("ssl") and not self._is_encrypted):
            raise StartupError(f"bad --redis-url: {name} is for TLS, so the URL must begin with rediss")
        check_files(self._options)
        try:
            if isinstance(client := self.client(), Redis):
                client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        except (TypeError, RedisError, RedisClusterException) as error:
            cause = re.sub(r".*unexpected keyword argument", "it cannot take the option", str(error))
            raise StartupError(f"bad --redis-url: {cause}") from error

    def client(self) -> Client:
        """Retries nothing: members repeat their own calls, with what is true by then. End it with `close`."""
        options: dict[str, Any] = {"password": self.password, "retry": Retry(NoBackoff(), 0), **_timeouts(_TIMEOUT_S)}
        if self.kind:
            options |= self._options | {"ssl": self._is_encrypted}
            return self._cluster(options) if self.kind == "cluster" else self._primary(options)
        client = Redis.from_url(self.redis_url, **options)
        if self._is_encrypted:
            client.connection_pool.connection_class = TlsConnection
        return client

    def _cluster(self, options: dict[str, Any]) -> RedisCluster:
        nodes = [ClusterNode(*seed) for seed in self.seeds]
        cluster = RedisCluster(startup_nodes=nodes, require_full_coverage=False, **options)
        if self._is_encrypted:  # RedisCluster takes no class, and has made its first nodes by now
            hosts = [host for host, _ in self.seeds]
            cluster.connection_kwargs.update(connection_class=TlsConnection, url_hosts=hosts)
            for node in cluster.nodes_manager.startup_nodes.values():
                node.connection_class, node.connection_kwargs["url_hosts"] = TlsConnection, hosts
        return cluster

    def _primary(self, options: dict[str, Any]) -> Redis:
        own = {name: value for name, value in options.items() if name.startswith("ssl")}
        own |= {"password": self.sentinel_password, **_timeouts(_SENTINEL_TIMEOUT_S)}
        sentinels = Sentinels(self.seeds, sentinel_kwargs=own)
        if options.pop("ssl"):
            options |= {"connection_class": PrimaryTlsConnection, "url_hosts": [host for host, _ in self.seeds]}
            for sentinel in sentinels.sentinels:
                sentinel.connection_pool.connection_class = TlsConnection
        primary: Redis = sentinels.master_for(self.primary_name, **options)
        return primary


def _timeouts(seconds: float) -> dict[str, Any]:
    return {"socket_timeout": seconds, "socket_connect_timeout": seconds}


def check_redis(address: PoolAddress) -> None:
    """Raises UnavailableError unless it answers, and can run scripts like the pool's."""

    async def run_script() -> None:
        client: Any = address.client()
        with reaching_redis():
            try:
                await client.eval("#!lua flags=no-writes\nreturn 0", 1, address.prefixes[0])
            finally:
                await close(client)

    asyncio.run(run_script())
