"""What every simulated shell does: it feeds a core its events, keeps its streams, and renews its lease."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from specpool.core.commands import Close, Command, Dial, Send
from specpool.core.node import RENEW_S, Loss, Node
from specpool.core.registry import Page, Registry, shard_of
from specpool.core.subset import Listed
from specpool.v1.pool_pb2 import Envelope
from specpool_loadgen.simulator.clock import Action
from specpool_loadgen.simulator.pool import TICK_S, Pool, Thread

Core = TypeVar("Core", bound=Node)


@dataclass(eq=False)
class Stream:
    """What is sent on it arrives in order, or not at all."""

    dialer: "Member[Any]"
    answerer: "Member[Any]"
    is_open: bool = False  # as the dialer sees it
    lost_to: tuple[str, ...] = ()  # the members that get no more of what is sent

    def __post_init__(self) -> None:
        self.arrivals_s = {self.dialer: 0.0, self.answerer: 0.0}  # of the latest that is on its way to each

    def peer_of(self, member: "Member[Any]") -> "Member[Any]":
        return self.answerer if member is self.dialer else self.dialer


class Member(ABC, Generic[Core]):
    """Events wait in its inbox while its thread is busy, and then all go to the core before it is asked to act."""

    def __init__(self, pool: Pool, member_id: str, role: str, core: Core, partner: str = "") -> None:
        self.id, self.role, self.core = member_id, role, core
        self.thread = Thread(pool.clock)
        self.streams: dict[str, Stream] = {}  # by peer
        self.is_alive = True
        self.housemate: Member[Any] | None = None  # in the same process, so messages between the two are free
        self._pool, self._clock, self._costs = pool, pool.clock, pool.costs
        self._inbox: list[tuple[float, Action, tuple[Any, ...]]] = []
        self._is_due = False
        self._timer_s = pool.clock.now_s
        self.home = shard_of(partner or member_id, len(pool.shards))
        self._partner, self._partners = partner, list[str]()
        self._registry, self._has_joined = Registry[Listed](len(pool.shards), self.home), False
        pool.members[member_id] = self
        self.post(0, self._renew)
        self._clock.at(self._timer_s, self._wake, self._timer_s)

    def post(self, cost_s: float, action: Action, *args: object) -> None:
        if self.is_alive:
            self._inbox.append((cost_s, action, args))
            self._make_due()

    def exit(self, loss: Loss) -> None:
        """Ends the process, and `loss` is what its peers will see of that."""
        self.is_alive = False
        for stream in self.streams.values() if loss is not Loss.SILENT else ():
            self._hang_up(stream, loss)
        for _, action, args in self._inbox:
            if action == self._answer:
                self._hang_up(args[0], Loss.BROKEN)

    def _make_due(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._clock.at(self.thread.free_s, self._run)

    def _wake(self, timer_s: float) -> None:
        if timer_s == self._timer_s:
            self._timer_s = math.inf
            self._make_due()

    def _run(self) -> None:
        now_s, thread, self._is_due = self._clock.now_s, self.thread, False
        if not self.is_alive:
            return
        if thread.free_s > now_s:
            self._make_due()
            return
        inbox, self._inbox = self._inbox, []
        thread.spend(sum([cost_s for cost_s, _, _ in inbox]))
        for _, action, args in inbox:
            if self.is_alive:
                action(*args)
        if not self.is_alive:
            return
        self._act()
        wake_s = max(self.core.wake_s, now_s + TICK_S)
        if wake_s < self._timer_s:
            self._timer_s = wake_s
            self._clock.at(wake_s, self._wake, wake_s)

    def _act(self) -> None:
        for command in self.core.commands():
            self._carry_out(command)

    def _carry_out(self, command: Command) -> None:
        if isinstance(command, Send):
            peer = (stream := self.streams[command.peer]).peer_of(self)
            self.thread.spend(cost_s := 0.0 if peer is self.housemate else self._costs.message_s / 2)
            self._transmit(stream, peer.post, cost_s, peer._receive, stream, command.envelope)
        elif isinstance(command, Dial):
            stream = self.streams[command.peer] = Stream(self, self._pool.members[command.peer])
            self._transmit(stream, stream.answerer._dialed, stream)
        else:
            assert isinstance(command, Close)
            self._hang_up(self.streams.pop(command.peer), Loss.ENDED)

    def _transmit(self, stream: Stream, action: Action, *args: object) -> None:
        peer = stream.peer_of(self)
        if peer.id not in stream.lost_to:
            sent_s = max(self.thread.free_s, self._clock.now_s)
            arrival_s = sent_s if peer is self.housemate else self._pool.arrival_s(self.id, peer.id, sent_s)
            stream.arrivals_s[peer] = max(stream.arrivals_s[peer], arrival_s)
            self._clock.at(stream.arrivals_s[peer], action, *args)

    def _hang_up(self, stream: Stream, loss: Loss) -> None:
        peer = stream.peer_of(self)
        self._transmit(stream, peer.post, 0, peer.closed, stream, loss)

    def _dialed(self, stream: Stream) -> None:
        self.post(0, self._answer, stream)
        if not self.is_alive:
            self._hang_up(stream, Loss.BROKEN)

    def _answer(self, stream: Stream) -> None:
        if older := self.streams.get(stream.dialer.id):
            self._hang_up(older, Loss.ENDED)
            self.closed(older, Loss.ENDED)
        self.streams[stream.dialer.id] = stream
        self.core.opened(stream.dialer.id)

    def _receive(self, stream: Stream, envelope: Envelope) -> None:
        peer = stream.peer_of(self).id
        if self.streams.get(peer) is stream:
            if self is stream.dialer and not stream.is_open:
                stream.is_open = True
                self.core.opened(peer)
            self.core.receive(peer, envelope)

    def closed(self, stream: Stream, loss: Loss) -> None:
        peer = stream.peer_of(self).id
        if self.streams.get(peer) is stream:
            del self.streams[peer]
            self.core.closed(peer, loss)

    def _renew(self) -> None:
        me, role, partner = self._listed(), self.role, self._partner
        self._pool.call_redis(self, self.home, lambda redis, at_s: redis.renew(at_s, role, me, partner), self._renewed)

    def _renewed(self, partners: list[str] | None) -> None:
        self._clock.after(RENEW_S, self.post, 0, self._renew)
        if partners is not None:
            self._partners, is_first, self._has_joined = partners, not self._has_joined, True
            if is_first:
                self._look()

    def _look(self) -> None:
        wanted = self._wanted()

        def looked(pages: dict[int, Page[Listed] | None]) -> None:
            self._clock.after(RENEW_S, self.post, 0, self._look)
            for shard, page in pages.items():
                self._registry.read(shard, page)
            if any(pages.values()):
                self._discover(self._registry.view(wanted))

        self._pool.call_shards(self, "look", dict.fromkeys(self._registry.due(wanted), wanted), looked)

    def _listed(self) -> Listed:
        return Listed(self.id)

    @abstractmethod
    def _wanted(self) -> Mapping[str, int]: ...

    @abstractmethod
    def _discover(self, page: Page[Listed]) -> None: ...
