"""Decides when a request's KV comes from host memory or from a peer, and when cold blocks are written out."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from specpool.core.commands import Command, FetchKv, SpillKv
from specpool.core.host_tier import HostTier
from specpool.core.kv_cache import BLOCK_TOKENS, Wanted
from specpool.core.kv_tiers import Fetch, Place, Spill, Tiers
from specpool.core.node import Clock
from specpool.core.observer import Observer
from specpool.core.placement import Policy
from specpool.core.scheduler import Scheduler
from specpool.core.sequence import Sequence
from specpool.perf.cost import CostModel, LinkCost
from specpool.v1.common_pb2 import WorkerStatus
from specpool.v1.pool_pb2 import KvSource

_SHUN_TIMEOUTS = 10  # for so many timeouts after a pull has failed, its peer is not asked again


class _UnderWay(NamedTuple):
    started_s: float
    cost: CostModel
    source: KvSource | None  # for blocks from the host, the peer to turn to afterwards
    at_any_cost: bool = False


class KvConnector:
    """Copies run beside the model. A request that awaits one stays out of the steps meanwhile."""

    def __init__(
        self,
        status: WorkerStatus,
        scheduler: Scheduler[Sequence],
        policy: Policy,
        timeout_s: float,
        clock: Clock,
        command: Callable[[Command], None],
        observer: Observer,
    ) -> None:
        self.link = LinkCost()
        self._status = status
        self._scheduler = scheduler
        self._tiers = Tiers(scheduler.blocks, HostTier(status.host_blocks))
        self._policy = policy
        self._timeout_s = timeout_s
        self._clock = clock
        self._command = command
        self._observer = observer
        self._under_way: dict[Fetch, _UnderWay] = {}
        self._pulling_blocks = 0
        # A peer may be alive and out of reach, and then each attempt would cost a request the whole timeout.
        self._shunned_until_s: dict[str, float] = {}

    @property
    def is_idle(self) -> bool:
        return not self._under_way

    def fetch(self, sequence: Sequence, source: KvSource | None, cost: CostModel, *, at_any_cost: bool = False) -> None:
        """Starts to get what the sequence lacks, if that beats computing it, and then sets `sequence.awaited`."""
        if sequence.awaited or not (source or self._tiers.host.count):
            return
        under_way = _UnderWay(self._clock(), cost, source, at_any_cost)
        if self._tiers.host.count and (hosted := self._tiers.missing(sequence, self._tiers.on_host)).runs:
            self._begin(FetchKv(self._tiers.begin_fetch(sequence, hosted, from_host=True)), under_way)
            return
        is_alike = source is not None and source.kv_id == self._status.kv_id
        wanted = self._tiers.missing(sequence, lambda _: is_alike)
        if not self._is_worth_pulling(sequence, wanted, under_way):
            return
        if names := self._scheduler.blocks.candidates(sequence):
            # Windows and states are of use only where the peer can resume, so it is asked what it has first.
            sequence.awaited = wanted.runs * BLOCK_TOKENS
            self._begin(FetchKv(Fetch(sequence, names, [], []), source), under_way)
        else:
            self._pull(sequence, wanted, under_way)

    def surveyed(self, fetch: Fetch, held: Collection[bytes], *, has_failed: bool = False) -> None:
        """Takes a peer's answer to a fetch without blocks."""
        under_way, sequence, now_s = self._under_way.pop(fetch), fetch.sequence, self._clock()
        self._status.kv_wait_s += now_s - under_way.started_s
        sequence.awaited = 0
        if has_failed and under_way.source:
            self._shun(under_way.source.id)
        elif self._is_worth_pulling(sequence, wanted := self._tiers.missing(sequence, held.__contains__), under_way):
            self._pull(sequence, wanted, under_way._replace(started_s=now_s))

    def fetched(self, fetch: Fetch, landed: Collection[int], link_s: float = 0, *, has_failed: bool = False) -> None:
        """`landed` are the blocks that were filled, and `link_s` is how long the link took over them."""
        (started_s, cost, source, _), status = self._under_way.pop(fetch), self._status
        status.kv_wait_s += self._clock() - started_s
        whence, computed = source.id if source and not fetch.slots else "host", fetch.sequence.computed
        self._observer.transferred(fetch.sequence, whence, len(landed), len(fetch.blocks), started_s)
        self._tiers.end_fetch(fetch, landed)
        if fetch.slots:
            status.host_blocks_restored += len(landed)
            if fetch.sequence.computed > computed:  # or it would ask for the same again, for ever
                self.fetch(fetch.sequence, source, cost)
            return
        self._pulling_blocks -= len(fetch.blocks)
        status.kv_blocks_received += len(landed)
        if has_failed:
            self._shun(whence)
        elif landed:
            self.link.record(len(landed), link_s)

    def spill(self) -> None:
        if spill := self._tiers.begin_spill():
            self._command(SpillKv(spill))

    def spilled(self, spill: Spill, *, copied: bool) -> None:
        self._tiers.end_spill(spill, copied=copied)
        self._status.host_blocks_in_use = self._tiers.host.in_use

    def pin(self, names: Iterable[bytes]) -> list[Place | None]:
        """For a peer's pull: says where each block is, if anywhere, and pins it until `take_back`."""
        return self._tiers.pin(names)

    def take_back(self, places: list[Place | None], sent: int) -> None:
        self._tiers.take_back(places)
        self._status.kv_blocks_sent += sent

    def _is_worth_pulling(self, sequence: Sequence, wanted: Wanted, under_way: _UnderWay) -> bool:
        if not (wanted.runs and under_way.source):
            return False
        if under_way.at_any_cost:
            return True
        if (now_s := self._clock()) < self._shunned_until_s.get(under_way.source.id, now_s):
            return False
        # The policy counts in runs, and one run may take more or less than one block.
        per_run, requests = self._tiers.piece_count(wanted) / wanted.runs, len(self._scheduler.resident)
        run_s, queued = self.link.block_s * per_run, round(self._pulling_blocks / per_run)
        if self._policy.pulls(under_way.cost, run_s, sequence.computed, wanted.runs, queued, requests):
            return True
        self.link.passed_over()
        return False

    def _pull(self, sequence: Sequence, wanted: Wanted, under_way: _UnderWay) -> None:
        fetch, start = self._tiers.begin_fetch(sequence, wanted, from_host=False), sequence.computed
        self._pulling_blocks += len(fetch.blocks)
        recompute_s = under_way.cost.prefill_s(start, start + sequence.awaited)
        self._begin(FetchKv(fetch, under_way.source, recompute_s), under_way)

    def _begin(self, command: FetchKv, under_way: _UnderWay) -> None:
        self._under_way[command.fetch] = under_way
        self._command(command)

    def _shun(self, peer: str) -> None:
        now_s = self._clock()
        self._shunned_until_s = {each: end_s for each, end_s in self._shunned_until_s.items() if end_s > now_s}
        self._status.failed_pulls += peer not in self._shunned_until_s
        self._shunned_until_s[peer] = now_s + _SHUN_TIMEOUTS * self._timeout_s
