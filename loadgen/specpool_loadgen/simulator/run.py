"""One simulation: starts the pool, plays the clients, and reports as `bench` does."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from specpool.core.draft import DraftCore
from specpool.core.gateway import GatewayCore
from specpool.core.observer import Observer
from specpool.core.target import TargetCore
from specpool.core.worker import WorkerSettings
from specpool.errors import SpecpoolError, StartupError
from specpool.limits import MAX_SPECULATION
from specpool.perf.capacity import Split
from specpool.v1.common_pb2 import SamplingParams
from specpool.v1.pool_pb2 import Commit, RequestSpec
from specpool_loadgen.arrivals import Schedule, arrival_times_s
from specpool_loadgen.baselines import Partnered
from specpool_loadgen.drivers import Sample
from specpool_loadgen.progress import Tell, tell_nobody
from specpool_loadgen.report import Objectives, Result, summarize
from specpool_loadgen.runner import ENDED_IN_WARMUP, Reading, Record
from specpool_loadgen.simulator.model import ScriptedModel
from specpool_loadgen.simulator.pool import Pool
from specpool_loadgen.simulator.scripts import END, Script
from specpool_loadgen.simulator.setup import Setup
from specpool_loadgen.simulator.shells import Gateway, Worker
from specpool_loadgen.simulator.trace import Trace
from specpool_loadgen.simulator.transfers import Transfers
from specpool_loadgen.timeline import Timeline

_START_S = 3.0  # by then the members have found each other, and their subsets have evened out
_EVENTS_PER_TELLING = 256


@dataclass(frozen=True)
class Simulated:
    split: Split
    result: Result
    timeline: Timeline


def simulate(
    setup: Setup,
    scripts: Iterator[Script],
    schedule: Schedule,
    objectives: Objectives | None = None,
    tell: Tell = tell_nobody,
) -> Simulated:
    return Simulation(setup, scripts, schedule).run(objectives or Objectives(), tell)


@dataclass(eq=False)
class _Client:
    sample: Sample
    ended: Callable[[Sample, float], None]

    def receive(self, event: Commit | SpecpoolError, time_s: float) -> bool:
        if isinstance(event, SpecpoolError):
            self.sample.error = str(event)
        else:
            self.sample.chunks.append((time_s, len(event.token_ids)))
        if isinstance(event, SpecpoolError) or event.finish_reason:
            self.ended(self.sample, time_s)
        return True


class Simulation:
    def __init__(self, setup: Setup, scripts: Iterator[Script], schedule: Schedule) -> None:
        self._setup, self._schedule = setup, schedule
        self._scripts = itertools.islice(scripts, schedule.requests)
        self._sent: dict[int, Script] = {}
        self._trace = Trace(_START_S + schedule.warmup_s)
        self._pool = pool = Pool(setup.overheads.scaled(1 / setup.host_speed), self._trace, setup.redis_masters)
        self._clock, profile = pool.clock, setup.profile
        transfers = Transfers(pool, setup.link_bytes_per_s or profile.link_bytes_per_s, profile.host_bytes_per_s)
        self.workers = [
            self._worker(role, number, transfers)
            for role, count in zip(("draft", "target"), setup.split, strict=True)
            for number in range(1, count + 1)
        ]
        for target in self.workers[setup.split.drafts :] if setup.local_drafts else ():
            self.workers.append(draft := self._worker("draft", len(self.workers) + 1, transfers, target.id))
            target.house(draft)
        names = (f"gateway-{number + 1}" for number in range(setup.gateway_count()))
        self._gateways = [Gateway(pool, name, GatewayCore(name, pool.clock.read)) for name in names]
        self._longest = min(worker.core.status.max_model_len for worker in self.workers) - MAX_SPECULATION
        self._samples: list[Sample] = []
        self._end_s = _START_S + schedule.warmup_s + (schedule.duration_s or math.inf)
        self._under_way = self._ended = 0
        self._sending = bool(schedule.rate)

    def run(self, objectives: Objectives, tell: Tell) -> Simulated:
        schedule, clock, gateways = self._schedule, self._clock, self._gateways
        clock.run(_START_S)
        for _ in range(schedule.clients or 0):
            self._send()
        if schedule.rate:
            self._await_arrival(arrival_times_s(schedule.rate, schedule.burstiness, schedule.seed))

        if schedule.warmup_s:
            self._advance(_START_S + schedule.warmup_s, tell)
            if clock.now_s < _START_S + schedule.warmup_s:
                raise StartupError(ENDED_IN_WARMUP)
        first, busy_before_s = self._read(), self._busy_s()
        self._advance(self._end_s, tell, wait_it_out=not schedule.requests and self._end_s < math.inf)
        last, busy_s = self._read(), self._busy_s()
        if schedule.drain:
            self._advance(math.inf, tell)

        record = Record(self._setup.profile.target.model, "simulated", True, schedule, None, self._samples, first, last)
        result = summarize(record, objectives)
        del result["format"], result["version"], result["host_cpu"]
        result |= {"basis": "simulated", **self._setup.split._asdict(), "gateways": len(gateways)}
        result |= {name: (busy_s[name] - busy_before_s[name]) / result["window_s"] for name in busy_s}
        roles = {status.id: status.role for status in last.workers}
        return Simulated(self._setup.split, result, Timeline(roles, self._trace.spans))

    def _worker(self, role: str, number: int, transfers: Transfers, partner: str = "") -> Worker:
        setup, pool, clock = self._setup, self._pool, self._clock.read
        status, cost = setup.status(role, f"{role}-{number}", partner), setup.stage(role).cost
        has_local_draft = setup.local_drafts and role == "target"
        device = "shared" if setup.shared_device else status.id if has_local_draft else partner
        policy = Partnered(partner) if partner else setup.policy
        settings = WorkerSettings(device, policy=policy, takes_turns=setup.shared_device)
        core = (
            TargetCore(status, cost, settings, setup.speculation, clock, Observer())
            if role == "target"
            else DraftCore(status, cost, settings, clock, Observer())
        )
        model = ScriptedModel(role, cost, pool.costs, self._sent)
        return Worker(pool, core, model, transfers, shares=setup.shared_device)

    def _advance(self, until_s: float, tell: Tell, *, wait_it_out: bool = False) -> None:
        clock, schedule = self._clock, self._schedule
        if until_s < math.inf:
            clock.at(until_s, lambda: None)
        for events in itertools.count():
            if clock.now_s >= until_s or not (self._under_way or self._sending or wait_it_out):
                return
            clock.step()
            if events % _EVENTS_PER_TELLING == 0:
                elapsed_s = clock.now_s - _START_S
                share = max(elapsed_s / (self._end_s - _START_S), self._ended / (schedule.requests or math.inf))
                tell(share, f"{self._ended} requests in {elapsed_s:.1f} simulated s")

    def _read(self) -> Reading:
        return Reading(self._clock.now_s, [worker.core.snapshot() for worker in self.workers], 0.0)

    def _busy_s(self) -> dict[str, float]:
        gateways_s = sum(gateway.thread.busy_s for gateway in self._gateways) / len(self._gateways)
        return {"redis_busy": max(master.busy_s for master in self._pool.masters), "gateways_busy": gateways_s}

    def _await_arrival(self, times_s: Iterator[float]) -> None:
        time_s = _START_S + next(times_s)
        self._sending = time_s < self._end_s and len(self._samples) != self._schedule.requests
        if self._sending:
            self._clock.at(time_s, self._send)
            self._clock.at(time_s, self._await_arrival, times_s)

    def _send(self) -> None:
        now_s, number = self._clock.now_s, len(self._samples)
        if now_s >= self._end_s or not (script := next(self._scripts, None)):
            return
        if not script.prompt:
            raise StartupError(f"prompt {number + 1} is empty")
        if (length := len(script.prompt) + script.max_tokens) > self._longest:
            raise StartupError(f"a request may reach {length} tokens, and a worker has KV for {self._longest}")
        self._samples.append(sample := Sample(now_s))
        self._sent[number], self._under_way = script, self._under_way + 1
        sampling = SamplingParams(seed=number, max_tokens=script.max_tokens, stop_token_ids=[END])
        spec = RequestSpec(prompt_length=len(script.prompt), sampling=sampling)
        client = _Client(sample, lambda sample, time_s: self._clock.at(time_s, self._finish, sample))
        self._gateways[number % len(self._gateways)].submit(client, spec, list(script.prompt))

    def _finish(self, sample: Sample) -> None:
        sample.ended_s = self._clock.now_s
        self._under_way, self._ended = self._under_way - 1, self._ended + 1
        if self._schedule.clients:
            self._send()
