"""One benchmark run: sends requests on a schedule, and records what comes back."""

import asyncio
import contextlib
import itertools
import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Unpack

import psutil

import specpool
from specpool.client.connection import Credentials
from specpool.errors import SpecpoolError, StartupError
from specpool.host.resources import usable_cores
from specpool_loadgen.arrivals import Schedule, arrival_times_s
from specpool_loadgen.drivers import Caches, Driver, Sample
from specpool_loadgen.progress import Tell, tell_nobody
from specpool_loadgen.repeats import Salts
from specpool_loadgen.workloads import Request

ENDED_IN_WARMUP = "every request had ended before --warmup did; send more, or warm up for less"

_MOST_UNDER_WAY = 20_000
_WATCH_S = 0.25
_MOST_STATUSES = 240  # beyond which every other one is dropped, and they are read half as often
_CANCEL_S = 0.5  # gRPC reports a cancelled call later, and to this event loop


@dataclass(frozen=True)
class Reading:
    time_s: float
    workers: list[specpool.WorkerStatus]
    host_busy_s: float  # for each core that this process may use, within any CPU quota
    status: specpool.PoolStatus | None = None


@dataclass(frozen=True)
class Record:
    """Times are real seconds. Rates are taken between the two readings."""

    model: str
    protocol: str
    chunks_are_rounds: bool
    schedule: Schedule
    slowdown: float | None  # None on real devices
    samples: list[Sample]
    first: Reading
    last: Reading
    statuses: list[tuple[float, specpool.PoolStatus]] = field(default_factory=list)  # from the window, if asked for
    caches: Caches | None = None  # None if no server was driven


async def run(
    driver: Driver,
    requests: Iterator[Request],
    schedule: Schedule,
    status_address: str | None,
    *,
    tell: Tell = tell_nobody,
    samples_status: bool = False,
    keeps_apart: bool = False,
    **credentials: Unpack[Credentials],
) -> Record:
    """With `keeps_apart`, no request finds in a cache what another run, the warm-up or its own prompt left there."""
    statuses: list[tuple[float, specpool.PoolStatus]] = []
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(driver.close)
        served = await driver.open()
        model, slowdown = served.model, served.slowdown
        gateway = None
        if status_address:
            gateway = await stack.enter_async_context(specpool.AsyncClient(status_address, **credentials))
        start = await _read(gateway, must_answer=True)
        sender = _Sender(driver, itertools.islice(requests, schedule.requests), schedule, slowdown or 1.0)
        sender.salts = Salts() if keeps_apart else None

        sending = asyncio.create_task(sender.send_all())
        stack.callback(sending.cancel)
        stack.callback(asyncio.create_task(sender.keep_telling(tell)).cancel)
        first = start
        if schedule.warmup_s:
            await asyncio.wait([sending], timeout=schedule.warmup_s * (slowdown or 1))
            if sending.done():
                raise StartupError(ENDED_IN_WARMUP)
            first = await _read(gateway)
            sender.salts = Salts() if keeps_apart else None  # before any request of the window can be sent
        sampling = asyncio.create_task(_sample(gateway if samples_status else None, statuses))
        stack.callback(sampling.cancel)
        await asyncio.wait([sending], timeout=sender.end_s - time.perf_counter() if schedule.duration_s else None)
        if schedule.duration_s and not schedule.requests:  # an open loop may have sent its last request early
            await asyncio.sleep(sender.end_s - time.perf_counter())
        last = await _read(gateway)
        sampling.cancel()
        if samples_status and first.status and last.status:
            statuses = [(first.time_s, first.status), *statuses, (last.time_s, last.status)]
        if schedule.drain or sending.done():
            await sending
        else:
            sending.cancel()
            await asyncio.wait([sending])
            await asyncio.sleep(_CANCEL_S)
    protocol, are_rounds = driver.protocol, driver.chunks_are_rounds
    caches = driver.caches if keeps_apart else "warm"
    return Record(model, protocol, are_rounds, schedule, slowdown, sender.samples, first, last, statuses, caches)


class _Sender:
    def __init__(self, driver: Driver, requests: Iterator[Request], schedule: Schedule, scale: float) -> None:
        self.samples: list[Sample] = []
        self.salts: Salts | None = None
        self._start_s = time.perf_counter()
        self.end_s = self._start_s + scale * (schedule.warmup_s + (schedule.duration_s or math.inf))
        self._driver = driver
        self._requests = requests
        self._schedule = schedule
        self._scale = scale
        self._under_way = 0

    async def send_all(self) -> None:
        schedule = self._schedule
        async with asyncio.TaskGroup() as tasks:
            for _ in range(schedule.clients or 0):
                tasks.create_task(self._client())
            times_s = arrival_times_s(schedule.rate, schedule.burstiness, schedule.seed) if schedule.rate else ()
            for time_s, request in zip(times_s, self._requests, strict=False):
                if (due_s := self._start_s + time_s * self._scale) >= self.end_s:
                    break
                await asyncio.sleep(due_s - time.perf_counter())
                tasks.create_task(self._send(request, due_s))

    async def keep_telling(self, tell: Tell) -> None:
        while True:
            await asyncio.sleep(_WATCH_S)
            ended, elapsed_s = len(self.samples) - self._under_way, time.perf_counter() - self._start_s
            share = max(elapsed_s / (self.end_s - self._start_s), ended / (self._schedule.requests or math.inf))
            tell(share, f"{ended} requests ended, {self._under_way} under way")

    async def _client(self) -> None:
        while time.perf_counter() < self.end_s and (request := next(self._requests, None)):
            await self._send(request, time.perf_counter())
            await asyncio.sleep(0)  # a request that fails at once must not keep the loop from everything else

    async def _send(self, request: Request, due_s: float) -> None:
        sample = Sample(due_s)
        self.samples.append(sample)
        self._under_way += 1
        try:
            if self._under_way > _MOST_UNDER_WAY:
                raise SpecpoolError(f"not sent: {_MOST_UNDER_WAY} requests were already under way")
            async with asyncio.timeout(self._schedule.timeout_s * self._scale):
                await self._driver.send(self.salts.salted(request) if self.salts else request, sample)
        except SpecpoolError as error:
            sample.error = str(error)
        except TimeoutError:
            sample.error = f"no whole answer within {self._schedule.timeout_s:g} s"
        finally:
            self._under_way -= 1
        sample.ended_s = time.perf_counter()


async def _sample(gateway: specpool.AsyncClient | None, statuses: list[tuple[float, specpool.PoolStatus]]) -> None:
    every_s = _WATCH_S
    while gateway:
        await asyncio.sleep(every_s)
        with contextlib.suppress(SpecpoolError):
            status = await gateway.status()
            statuses.append((time.perf_counter(), status))
        if len(statuses) > _MOST_STATUSES:
            statuses[:], every_s = statuses[::2], 2 * every_s


async def _read(gateway: specpool.AsyncClient | None, *, must_answer: bool = False) -> Reading:
    status = None
    try:
        status = await gateway.status() if gateway else None
    except SpecpoolError:  # a gateway that has died under load must not cost the whole run's figures
        if must_answer:
            raise
    times = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
    busy_s = sum(sum(cpu) - cpu.idle - getattr(cpu, "iowait", 0) for i, cpu in enumerate(times) if i in allowed)
    return Reading(time.perf_counter(), list(status.workers) if status else [], busy_s / usable_cores(), status)
