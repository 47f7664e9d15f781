"""What a core asks its shell to do. Each says which of the core's methods takes the outcome, if there is one."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from specpool.core.kv_tiers import Fetch, Spill
from specpool.core.prefix import Prefixes
from specpool.core.registry import shard_of
from specpool.core.step import Grammar
from specpool.errors import SpecpoolError
from specpool.v1.pool_pb2 import Commit, DraftOrder, Envelope, KvSource, RequestSpec


@dataclass(frozen=True, slots=True)
class Dial:
    """Opens a stream: `opened` once the peer has answered, `receive` for each envelope, and `closed` in any case."""

    peer: str


@dataclass(frozen=True, slots=True)
class Send:
    peer: str
    envelope: Envelope


@dataclass(frozen=True, slots=True)
class Close:
    """The core hears nothing more of this stream, not even `closed`."""

    peer: str
    is_silent: bool = True  # or else just no longer needed


@dataclass(frozen=True, slots=True)
class Deliver:
    """Passes a request's next tokens, or its failure, to its client."""

    request_id: int
    event: Commit | SpecpoolError


class Ticket(NamedTuple):
    """A waiting request, as the queue has it. It holds none of the request's text."""

    key: str
    tenant: str
    priority: int
    length: int
    generated: int
    tokens_left: int
    age_s: float
    adapter: str = ""  # the key of the one that it needs


class Change(NamedTuple):
    """A request's new state: waiting with a ticket, held by a target, or with neither, gone."""

    request_id: int  # also its place among its tenant's requests of the same priority
    ticket: Ticket | None = None
    holder: str = ""


@dataclass(frozen=True, slots=True)
class Sync:
    """Writes a gateway's requests to the request pool, all or nothing: `synced`.

    Unless it `replaces` all that is there, it applies only on top of the version before, and the pool must then
    hold `waiting` and `held` requests.
    """

    version: int
    replaces: bool
    changes: list[Change]
    waiting: int
    held: int
    adds_requests: bool  # so a Redis that is out of memory refuses it


@dataclass(frozen=True, slots=True)
class Poll:
    """Reads the heads of these gateways' queues: `polled`."""

    gateways: list[str]
    reach: int  # how many offers it wants from each

    def split(self, shards: int) -> dict[int, "Poll"]:
        parts = defaultdict[int, Poll](lambda: Poll([], self.reach))
        for gateway in self.gateways:
            parts[shard_of(gateway, shards)].gateways.append(gateway)
        return parts


@dataclass(frozen=True, slots=True)
class Lookup:
    """Reads and writes the table of prefixes: `found`. The keys are request ids."""

    prompts: dict[int, Prefixes]
    notes: list[tuple[str, Prefixes]]  # each with the target that has taken it
    strangers: dict[int, str]  # workers to locate

    def split(self, shards: int) -> dict[int, "Lookup"]:
        """Prompts that share any prefix share the shortest, so that decides the shard."""
        parts = defaultdict[int, Lookup](lambda: Lookup({}, [], {}))
        for request_id, prefixes in self.prompts.items():
            parts[shard_of(prefixes[0][1], shards)].prompts[request_id] = prefixes
        for holder, prefixes in self.notes:
            parts[shard_of(prefixes[0][1], shards)].notes.append((holder, prefixes))
        for request_id, worker in self.strangers.items():
            parts[shard_of(worker, shards)].strangers[request_id] = worker
        return parts


class Found(NamedTuple):
    """By request id."""

    holders: dict[int, dict[str, int]]  # by target: how many of the prompt's tokens it has probably cached
    sources: dict[int, KvSource]  # of the strangers that are alive

    @classmethod
    def joined(cls, parts: Iterable["Found"]) -> "Found":
        whole = cls({}, {})
        for part in parts:
            whole.holders.update(part.holders)
            whole.sources.update(part.sources)
        return whole


@dataclass(frozen=True, slots=True)
class CompileGrammar:
    """Makes a request's grammar matcher: `compiled`."""

    key: str
    spec: RequestSpec


@dataclass(frozen=True, slots=True)
class ComputeMask:
    """Has a slow grammar work out its next mask while the request sits out: `compiled`."""

    key: str
    matcher: Grammar
    tokens: list[int]  # which the core leaves alone meanwhile


@dataclass(frozen=True, slots=True)
class FetchKv:
    """Copies blocks in from a peer or, without one, from the host tier: `kv.fetched`."""

    fetch: Fetch
    source: KvSource | None = None
    recompute_s: float = 0.0


@dataclass(frozen=True, slots=True)
class SpillKv:
    """Copies blocks out to the host tier: `kv.spilled`."""

    spill: Spill


@dataclass(frozen=True, slots=True)
class ReadFeatures:
    """Fills in an order's features. It must come before any later step or copy, which may reuse the blocks."""

    order: DraftOrder
    slots: list[int]  # as KvStore.features takes them


KvCommand = FetchKv | SpillKv | ReadFeatures
Command = Dial | Send | Close | Deliver | Sync | Poll | Lookup | CompileGrammar | ComputeMask | KvCommand
