"""Pods and clients, a second at a time, under the real autoscaler. The simulator says how fast the pods serve."""

import itertools
import math
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache

from specpool.perf.capacity import Split
from specpool.perf.splits import Bounds, Budget, Objectives
from specpool.v1.common_pb2 import WorkerStatus
from specpool.v1.gateway_pb2 import PassCost, PoolStatus
from specpool_operator.autoscaler import Autoscaler
from specpool_operator.pods import Pod, Pool, Pools
from specpool_operator.settings import Policy
from specpool_operator.status import readiness, status_of
from support.simulations import ANSWER, PROMPT, goodput, setup, simulation

_BATCH_SIZE = 32
_SETUP = setup(1, 1, batch_size=_BATCH_SIZE)
HARDWARE = _SETUP.hardware()


@cache
def _simulated(acceptance, has_local_drafts, split, clients):
    own = setup(*split, acceptance, batch_size=_BATCH_SIZE, local_drafts=has_local_drafts)
    return goodput(simulation(own, clients, duration_s=1.5))


def served(acceptance, has_local_drafts, split, requests):
    """Tokens a second, between the simulations at the powers of two on either side."""
    if not requests:
        return 0
    copies = 1 if split.drafts else split.targets  # targets that share no draft have nothing to do with each other
    split = Split(split.drafts, split.targets // copies)
    clients = min(requests / copies, 2 * _BATCH_SIZE * split.targets)  # any more only queue
    low = 2 ** math.floor(math.log2(max(clients, 1)))
    at_low = _simulated(acceptance if split.drafts or has_local_drafts else 0, has_local_drafts, split, low)
    if clients <= low:
        return copies * at_low * clients / low
    at_high = _simulated(acceptance if split.drafts or has_local_drafts else 0, has_local_drafts, split, 2 * low)
    return copies * (at_low + (at_high - at_low) * (clients / low - 1))


def budget(devices=4, draft_weight=1):
    return Budget(devices, Bounds(0, 64, draft_weight), Bounds(1, 64))


def policy(devices=4, token_ms=14, first_token_s=2, **changes):
    objectives = Objectives(first_token_s, token_ms / 1000)
    return replace(Policy(budget(devices), objectives, window_s=10, scale_up_s=10, scale_down_s=60), **changes)


@dataclass
class Worker:
    status: WorkerStatus
    made_s: float
    ready_s: float
    local_draft: WorkerStatus | None = None
    gone_s: float | None = None
    frozen: bool = False
    pending: bool = False
    crashing: bool = False

    @property
    def statuses(self):
        return [self.status, self.local_draft] if self.local_draft else [self.status]


@dataclass
class World:
    policy: Policy
    start: Split = Split(1, 1)  # noqa: RUF009
    clients: int = 0
    rate: float = 0  # requests a second, in place of clients
    acceptance: float = 0.85
    has_local_drafts: bool = False
    load_s: float = 20
    drain_s: float = 3
    interval_s: int = 5
    has_gateway: bool = True
    rolling: str = ""  # a role
    room: float = math.inf  # for pods, in the cluster
    allowance: float = math.inf  # of a shared budget
    now_s: int = 0
    requests: float = 0
    autoscaler: Autoscaler = field(default_factory=Autoscaler)
    workers: list[Worker] = field(default_factory=list)
    decisions: list = field(default_factory=list)
    occupied: list[Split] = field(default_factory=list)

    def __post_init__(self):
        self._numbers = itertools.count()
        self.scale(self.start)
        for worker in self.workers:
            worker.made_s, worker.ready_s = -1000, 0

    @property
    def goals(self):
        return [goal for goal, _ in itertools.groupby(decision.goal for decision in self.decisions)]

    def run(self, seconds):
        for _ in range(seconds):
            self.now_s += 1
            self.workers = [w for w in self.workers if w.gone_s is None or w.gone_s > self.now_s]
            self._schedule()
            self._serve()
            if (self.now_s - 1) % self.interval_s == 0:
                seen = self.policy, self.pools(), self._status(), self.allowance
                self.decisions.append(self.autoscaler.step(self.now_s, *seen))
                self.scale(self.decisions[-1].replicas)
            self.occupied.append(self.pools().occupied)
        return self.decisions[-1]

    def scale(self, split):
        for role, count in zip(Pools._fields, split, strict=True):
            staying = [w for w in self.workers if w.status.role == role and w.gone_s is None]
            for worker in sorted(staying, key=lambda worker: worker.pending)[count:]:
                worker.gone_s = self.now_s + self.drain_s * (not worker.pending)
            for _ in range(count - len(staying)):
                own, name = replace(_SETUP, local_drafts=self.has_local_drafts), f"{role}-{next(self._numbers)}"
                status = own.status(role, name)
                status.host_row_s = own.overheads.host_request_s
                local = own.status("draft", f"local-{name}", name) if own.local_drafts and role == "target" else None
                self.workers.append(Worker(status, self.now_s, math.inf, local, pending=True))
        self._schedule()

    def _schedule(self):
        for worker in (each for each in self.workers if each.pending and each.gone_s is None):
            if sum(not each.pending for each in self.workers) < self.room:
                worker.pending, worker.ready_s = False, self.now_s + self.load_s

    def pools(self):
        def pool(role):
            own = [worker for worker in self.workers if worker.status.role == role]
            pods = [
                Pod(
                    w.status.id,
                    w.ready_s <= self.now_s,
                    w.gone_s is not None,
                    w.pending,
                    w.crashing,
                    self.now_s - w.made_s,
                )
                for w in own
            ]
            return Pool(sum(not pod.terminating for pod in pods), tuple(pods), self.rolling == role)

        return Pools(*map(pool, Pools._fields))

    def resource_status(self):
        decision, pools = self.decisions[-1], self.pools()
        ready = readiness(decision, pools, self.policy.scheduling_timeout_s)
        return status_of({"metadata": {"generation": 1}}, decision, pools, ready, datetime.now(UTC))

    def serving(self, role):
        return [w for w in self.workers if w.status.role == role and w.ready_s <= self.now_s and w.gone_s is None]

    def _serve(self):
        drafts, targets = self.serving("draft"), self.serving("target")
        self.requests = self.clients or self.requests + self.rate
        if not targets:
            return
        rate = served(self.acceptance, self.has_local_drafts, Split(len(drafts), len(targets)), self.requests)
        finished = min(rate / ANSWER, self.requests) / len(targets)
        for status in (each for worker in drafts + targets if not worker.frozen for each in worker.statuses):
            status.uptime_s += 1
            status.mean_context = PROMPT + ANSWER // 2
            status.active_requests = round(self.requests / len(targets))
            done = round(finished * self.now_s) - round(finished * (self.now_s - 1))
            status.generated_tokens += round(finished * ANSWER)
            for name, each in {"started_requests": 1, "finished_requests": 1, "prefill_tokens": PROMPT}.items():
                setattr(status, name, getattr(status, name) + done * each)
            status.finished_tokens += done * ANSWER
            status.tested_guesses += 100 * bool(self.requests)
            status.right_guesses += round(100 * self.acceptance) * bool(self.requests)
        if not self.clients:
            self.requests -= finished * len(targets)

    def _status(self):
        if not self.has_gateway:
            return "no metrics from the gateway"
        workers = [each for worker in self.serving("draft") + self.serving("target") for each in worker.statuses]
        costs = {each.id: PassCost(**getattr(HARDWARE, each.role).cost._asdict()) for each in workers}
        return PoolStatus(
            ready=bool(self.serving("target")), workers=workers, requests=round(self.requests), costs=costs
        )
