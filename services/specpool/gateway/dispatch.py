"""The shell round a gateway's core: hands it requests, and their commits to whoever streams them."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from specpool.cluster.request_pool import Record, RequestPool
from specpool.cluster.shell import Shell, clock
from specpool.core.commands import Command, Deliver, Lookup, Sync
from specpool.core.gateway import MIXED_MODELS, GatewayCore
from specpool.core.generation import Generation
from specpool.core.registry import LOCAL_DRAFT, SAMPLE, Page
from specpool.core.subset import Listing
from specpool.core.waits import AT_GATEWAYS, Wait
from specpool.errors import AbandonedError, SpecpoolError, UnavailableError
from specpool.gateway.roster import Roster
from specpool.host.credentials import PoolCredentials
from specpool.host.secret import VARIABLE
from specpool.v1.common_pb2 import WorkerStatus
from specpool.v1.gateway_pb2 import PassCost, PoolStatus
from specpool.v1.pool_pb2 import Commit, RequestSpec


class Inbox:
    """One request's commits and failures, in order, for one reader."""

    def __init__(self) -> None:
        self.events: deque[tuple[Subscription, Commit | SpecpoolError]] = deque()
        self._arrival: asyncio.Future[None] | None = None

    def put(self, subscription: "Subscription", event: Commit | SpecpoolError) -> None:
        self.events.append((subscription, event))
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def has_commit(self) -> bool:
        return bool(self.events) and isinstance(self.events[0][1], Commit)

    async def wait(self) -> None:
        """Until a commit is next; a failure is raised. Other tasks always get a turn, however long the backlog."""
        if self.events:
            await asyncio.sleep(0)
        else:
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        if isinstance(event := self.events[0][1], SpecpoolError):
            raise event


@dataclass(eq=False)
class Subscription:
    """Where one answer's commits go."""

    inbox: Inbox
    note: Callable[[str | Wait], None]  # for the request's trace
    generation: Generation | None = None
    resubmissions: int = 0  # that have been noted


class Dispatcher(Shell[GatewayCore]):
    def __init__(
        self, pool: RequestPool, credentials: PoolCredentials, roster: Roster, outage_s: float, *, may_idle: bool
    ) -> None:
        """`may_idle` if having no target is no outage, while no request is in the pool."""
        super().__init__(pool.member.id, GatewayCore(pool.member.id, clock, self._waited), pool, credentials)
        self.roster = roster
        self.outage: str | None = None  # set once requests have stopped waiting for Redis or a target to come back
        self.waits_s = dict.fromkeys(AT_GATEWAYS, 0.0)  # any thread may read this
        self.held_answers = 0  # which wait for a pool with a target, and so are in no queue yet
        self.entered_requests = 0  # which are past that wait, and can go to no other pool
        self.outage_s = outage_s
        self._may_idle = may_idle
        self._subscriptions: dict[int, Subscription] = {}
        self._served_s = clock()

    @property
    def workers(self) -> list[WorkerStatus]:
        """Empty while Redis is out of reach. Any thread may read this."""
        return [] if self.complaint else [worker.status for worker in self.roster.workers]

    def count(self, role: str) -> int:
        """Of the whole pool's workers: 0 while Redis is out of reach. Any thread may call this."""
        return 0 if self.complaint else self.roster.counts[role]

    def obstacle(self) -> str | None:
        """Why no waiting request can start now, if none can."""
        targets = [worker for worker in self.workers if worker.role == "target"]
        if self.complaint or not targets:
            hint = "If one has loaded, check that it has this gateway's --pool and --redis-url"
            return self.complaint or f"no target worker is live in the pool {self._pool.name!r}. {hint}"
        if not self.core.peers:
            address = targets[0].stream_address
            return f"no target worker is live and in reach. If {address} is up, check the network and {VARIABLE}"
        return None

    def start(self, subscription: Subscription, spec: RequestSpec, tokens: list[int], model_id: str = "") -> None:
        """The caller owes an `end`."""
        subscription.generation = generation = self.core.submit(spec, tokens, model_id)
        self._subscriptions[generation.id] = subscription
        self.wake()

    def take(self, inbox: Inbox) -> tuple[Subscription, Commit]:
        subscription, event = inbox.events.popleft()
        assert isinstance(event, Commit)
        if generation := subscription.generation:
            was_paused = generation.is_paused
            self.core.read(generation)
            if was_paused:
                self.wake()
            if subscription.resubmissions != generation.resubmissions:
                subscription.resubmissions = generation.resubmissions
                subscription.note("submitted again")
        return subscription, event

    def end(self, subscription: Subscription) -> None:
        """Cancels the answer, if it has not ended."""
        if generation := subscription.generation:
            if generation.id in self.core.generations:
                self.core.cancel(generation)  # first, since that may end a wait
                self.wake()
            self._subscriptions.pop(generation.id, None)

    async def leave(self) -> None:
        for subscription in list(self._subscriptions.values()):
            subscription.inbox.put(subscription, UnavailableError("the gateway is shutting down"))
            self.end(subscription)
        await super().leave()

    async def pool_status(self) -> PoolStatus:
        """All but the model and whether it is ready."""
        if not self.complaint:
            with contextlib.suppress(UnavailableError):
                listed = await self._pool.workers()
                if len(listed) != self.count("target") + self.count("draft"):  # so that readiness agrees with the list
                    self._discovered(await self._pool.look(self._wanted()))
                    self.wake()
                costs = {each.status.id: PassCost(**each.cost._asdict()) for each in listed if each.cost}
                workers, (waiting, held) = (await self.roster.statuses(listed), await self._pool.survey())
                waiting += sum(gateway.queued_requests for gateway in await self._pool.gateways())
                return PoolStatus(workers=workers, requests=waiting + held, waiting_requests=waiting, costs=costs)
        return PoolStatus()

    def counts(self) -> tuple[int, int]:
        """The requests that have no token yet, and the rest. Any thread may call this."""
        generations = list(self.core.generations.values())
        waiting = sum(len(each.tokens) == each.spec.prompt_length for each in generations)
        return waiting, len(generations) - waiting

    def give_up_on_the_hopeless(self) -> None:
        """Call it a few times a second. Running requests need no Redis, so they are left alone."""
        now_s, core = clock(), self.core
        is_idle = self._may_idle and not (core.generations or self.complaint)
        if is_idle or not (obstacle := self.obstacle()):
            self._served_s, self.outage = now_s, None
        elif mismatch := not (self.complaint or core.peers) and self.roster.mismatch:
            core.fail([each for each in core.waiting() if each.model_id], AbandonedError, MIXED_MODELS)
            core.fail(core.waiting(), AbandonedError, mismatch)
        elif now_s - self._served_s > self.outage_s:
            self.outage = f"gave up after {self.outage_s:g} s: {obstacle}"
            core.fail(core.waiting(), AbandonedError, self.outage)
        for generation in [each for each, since_s in core.stranded.items() if now_s - since_s > self.outage_s]:
            version = " in the version that began this answer" if generation.model_id else ""
            cause = f"no live target has the adapter {generation.spec.adapter!r}{version}"
            core.fail([generation], AbandonedError, f"gave up after {self.outage_s:g} s: {cause}")
        self.wake()

    def _waited(self, generation: Generation, wait: Wait) -> None:
        self.waits_s[wait.cause] += wait.seconds
        if subscription := self._subscriptions.get(generation.id):
            subscription.note(wait)

    def _carry_out(self, command: Command) -> None:
        if isinstance(command, Deliver):
            if subscription := self._subscriptions.get(command.request_id):
                subscription.inbox.put(subscription, command.event)
        elif isinstance(command, Sync):
            self._spawn(self._pool.sync(command), self.core.synced)
        elif isinstance(command, Lookup):
            self._spawn(self._pool.lookup(command), self.core.found)
        else:
            super()._carry_out(command)

    async def _renew(self) -> None:
        """A pool's last target reads here whether any request may still come to it."""
        me, all_are_leaving = self._pool.member, self.roster.counts["target"] > 0 and not self.roster.staying_targets
        status = WorkerStatus(id=me.id, role=me.role, draining=all_are_leaving)
        status.queued_requests, status.active_requests = self.held_answers, self.entered_requests
        await self._pool.renew(status)

    def _wanted(self) -> Mapping[str, int]:
        return {"target": self.core.subset.sample_size, "draft": SAMPLE, LOCAL_DRAFT: SAMPLE}

    def _discovered(self, page: Page[Record]) -> None:
        targets = self.roster.update(page, self.core.subset.chosen)
        self.streams.learn({each.status.id: each.status.stream_address for each in targets})
        listing = Listing([each.listed for each in targets], page.counts["target"], page.counts["gateway"])
        adapters = {each.status.id: each.status.adapters for each in targets}
        self.core.discover(listing, {each.status.id: each.status.model_id for each in targets}, adapters)
