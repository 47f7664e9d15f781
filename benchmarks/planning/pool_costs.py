"""Measures the simulator's overheads on real processes: what the pool costs Redis, a gateway and a worker's host."""

import argparse
import asyncio
import json
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import redis

from harness.fleet import fleet
from harness.rig import Rig
from harness.servers import cpu_s
from specpool.cluster.address import PoolAddress
from specpool.cluster.identity import Identity
from specpool.cluster.request_pool import Member, RequestPool
from specpool.core.commands import Change, Poll, Sync, Ticket
from specpool_loadgen.arrivals import Schedule
from specpool_loadgen.drivers import GrpcDriver
from specpool_loadgen.runner import run
from specpool_loadgen.simulator import overheads
from specpool_loadgen.workloads import Request

BATCH, REPEATS, TOKENS, SHORT_K, LONG_K = 32, 500, 300, 2, 8


async def redis_calls(url: str) -> dict[str, float]:
    info: Any = redis.Redis.from_url(url).info()
    pool = RequestPool(PoolAddress(url, "costs"), Member("gateway", "gateway", Identity("")))

    async def each_call_s(count: int) -> tuple[float, float]:
        """Redis's time and this process's, as a mean over syncs and polls of so many requests."""
        changes = [Change(number, Ticket(f"gateway/{number}.1", "", 0, 120, 0, 128, 0)) for number in range(count)]
        redis_s, host_s = cpu_s(info["process_id"]), time.process_time()
        for version in range(REPEATS):
            await pool.sync(Sync(version, not version, changes, count, 0, False))
            await pool.poll(Poll(["gateway"], BATCH))
        return (cpu_s(info["process_id"]) - redis_s) / 2 / REPEATS, (time.process_time() - host_s) / 2 / REPEATS

    (redis_s, host_s), (full_redis_s, full_host_s) = await each_call_s(0), await each_call_s(BATCH)
    await pool.leave()
    items_s = {"redis_item_s": (full_redis_s - redis_s) / BATCH, "host_item_s": (full_host_s - host_s) / BATCH}
    return {"redis_call_s": redis_s, "host_call_s": host_s, **items_s}


class Decoding(NamedTuple):
    gateway_s: float  # of CPU, beyond what each takes when idle
    target_s: float
    draft_s: float
    draft_rounds: int


class Meter:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        (gateway,) = (child for child in psutil.Process().children() if "gateway" in child.cmdline())
        self._pids = gateway.pid, self._worker("target").pid, self._worker("draft").pid
        before_s = self._read_s()
        time.sleep(3)
        self._idle_shares = [used_s / 3 for used_s in self._since_s(before_s)]

    def decode(self, clients: int, k: int, max_tokens: int = TOKENS, requests: int | None = None) -> Decoding:
        options = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0, "speculation": k}
        prompts = (Request([number % 200 + 1] * 8, options=options) for number in range(requests or clients))
        draft, started_s, before_s = self._worker("draft"), time.monotonic(), self._read_s()
        schedule = Schedule(clients=clients, requests=requests or clients)
        samples = asyncio.run(run(GrpcDriver(self._rig.address), prompts, schedule, None)).samples
        if error := next((sample.error for sample in samples if sample.error), None):
            raise SystemExit(f"a request failed: {error}")
        elapsed_s, pairs = time.monotonic() - started_s, zip(self._since_s(before_s), self._idle_shares, strict=True)
        gateway_s, target_s, draft_s = (used_s - share * elapsed_s for used_s, share in pairs)
        return Decoding(gateway_s, target_s, draft_s, self._worker("draft").rounds - draft.rounds)

    def _worker(self, role: str) -> Any:
        return next(worker for worker in self._rig.client.status().workers if worker.role == role)

    def _read_s(self) -> list[float]:
        return list(map(cpu_s, self._pids))

    def _since_s(self, before_s: list[float]) -> list[float]:
        return [now_s - then_s for now_s, then_s in zip(self._read_s(), before_s, strict=True)]


def line(one: tuple[float, float], other: tuple[float, float]) -> tuple[float, float]:
    """The intercept and the slope through two points."""
    slope = (other[1] - one[1]) / (other[0] - one[0])
    return one[1] - one[0] * slope, slope


def members(meter: Meter) -> dict[str, float]:
    meter.decode(BATCH, LONG_K, max_tokens=16)  # the first requests pay for imports
    plain = {clients: meter.decode(clients, 0) for clients in (1, BATCH)}
    receive_s, commit_s = line(*((clients, each.gateway_s / TOKENS) for clients, each in plain.items()))
    step_s, request_s = line(*((clients, each.target_s / TOKENS) for clients, each in plain.items()))
    drafting = {k: meter.decode(BATCH, k) for k in (SHORT_K, LONG_K)}
    _, token_s = line(*((k, each.draft_s / each.draft_rounds) for k, each in drafting.items()))
    return {
        "message_s": 2 * receive_s,
        "host_step_s": step_s - receive_s,
        "host_request_s": request_s,
        "host_draft_token_s": token_s,
        "gateway_request_s": meter.decode(BATCH, 0, max_tokens=1, requests=2 * REPEATS).gateway_s / 2 / REPEATS
        - commit_s,
        "gateway_commit_s": commit_s,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the figures in the simulator's overheads.py")
    args = parser.parse_args()
    with fleet(1, 1, slowdown=1) as workers:
        costs = members(Meter(workers.rig)) | asyncio.run(redis_calls(workers.rig.redis_url))
    micros = {name: int(float(f"{seconds * 1e6:.2g}")) for name, seconds in costs.items()}
    print(json.dumps({name.removesuffix("_s") + "_us": value for name, value in micros.items()}, indent=2))
    if min(micros.values()) <= 0:
        raise SystemExit("a cost came out as nothing: the machine is too busy to measure on")
    if args.write:
        text = (path := Path(overheads.__file__)).read_text()
        for name, value in micros.items():
            text = re.sub(rf"(\b{name}: float = )\S+", rf"\g<1>{value}e-6", text)
        path.write_text(text)
