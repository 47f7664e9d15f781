"""What the pool asks of Redis and of a worker's planner. docs/performance.md gives the method."""

import asyncio
import json
import multiprocessing
import time
from multiprocessing.synchronize import Barrier
from typing import Any

import redis

import specpool
from specpool.pool import updates
from specpool.pool.gateway_side import GatewayPool
from specpool.pool.prefix import Progress
from specpool.pool.scripts import PoolAddress
from specpool.pool.worker_side import Membership, WorkerPool
from specpool.scheduling.batching import Room
from specpool.scheduling.cost import CostModel
from specpool.scheduling.placement import Load, Move
from specpool.v1.common_pb2 import Proposal, SamplingParams, WorkerStatus
from specpool.v1.pool_pb2 import Commit, RequestSpec
from specpool_loadgen.rig import Rig

DEVICE = "emulated:rtx4090-qwen3,slowdown=2"
WINDOW_S = 6
COUPLES, BATCH = 3, 32


async def steady(rig: Rig, requests: int, running: int, context: int) -> dict[str, float]:
    """Bytes and planning time while requests decode, from when `running` of them have begun to speculate."""
    async with specpool.AsyncClient(rig.address) as client:
        prompts = ([index % 256, index // 256, *[1] * (context - 2)] for index in range(requests))
        streams = [client.generate_stream(prompt, max_tokens=2000) for prompt in prompts]
        readers = [asyncio.create_task(stream.result()) for stream in streams]
        server = redis.Redis.from_url(rig.redis_url)

        async def read() -> tuple[dict[str, Any], specpool.WorkerStatus, specpool.WorkerStatus]:
            draft, target = (await client.status(timeout_s=60)).workers
            stats: Any = server.info("stats")
            return stats, draft, target

        while (await read())[2].accepted_tokens < 20 * running or server.zcard("specpool:{default}:open:target") < (
            requests - running
        ):
            await asyncio.sleep(0.5)
        await asyncio.sleep(2)
        before = await read()
        await asyncio.sleep(WINDOW_S)
        after = await read()
        for reader in readers:
            reader.cancel()
        await asyncio.gather(*readers, return_exceptions=True)
    moved = sum(after[0][name] - before[0][name] for name in ("total_net_input_bytes", "total_net_output_bytes"))
    return {
        "bytes_per_round": round(moved / (after[2].rounds - before[2].rounds)),
        **{
            f"{new.role}_planning_ms_per_batch": round(
                1000 * (new.planning_s - old.planning_s) / (new.batches - old.batches), 2
            )
            for old, new in ((before[1], after[1]), (before[2], after[2]))
        },
    }


def with_workers(requests: int, running: int, context: int) -> dict[str, float]:
    with Rig(DEVICE) as rig:
        rig.add("target", max_active_requests=running, max_batch_tokens=4096, kv_cache_size="100GB", draft_wait=30)
        rig.add("draft", max_batch_tokens=4096, kv_cache_size="100GB")
        rig.workers("target")
        return asyncio.run(steady(rig, requests, running, context))


def hammer(url: str, index: int, barrier: Barrier, counts: Any) -> None:
    """A draft and a target that compute nothing, and pass one batch back and forth through the real scripts."""
    address = PoolAddress(url, f"hammer{index}")
    pools = {role: WorkerPool(address, Membership(role, role, role, 4)) for role in ("draft", "target")}
    status, cost = WorkerStatus(), CostModel((1,), (1.0,))
    load = Load("", "", "", "", 0, BATCH, cost, 0, Room(BATCH, 1 << 20, 0), 0, 0, 4, 0)
    progress = {f"{number:024}": Progress(1, [1] * 120) for number in range(BATCH)}

    async def submit() -> None:
        gateway = GatewayPool(address, "gateway")
        await gateway.join()
        for name, each in progress.items():
            await gateway.submit(name, RequestSpec(sampling=SamplingParams()), [1] * 120, each.prefix)

    asyncio.run(submit())
    for pool in pools.values():
        pool.join(status)
    for role in ("target", "draft"):
        pools[role].adopt([Move(name, None) for name in progress])
    inbox, proposal = redis.Redis.from_url(url), Proposal(token_ids=[1, 2, 3, 4], confidences=[0.5] * 4)
    barrier.wait()
    end_s = time.monotonic() + WINDOW_S
    while time.monotonic() < end_s:
        proposals = [updates.propose(name, each.prefix, proposal) for name, each in progress.items()]
        pools["draft"].exchange(proposals, status, load, seats=0)
        pools["target"].exchange([], status, load, seats=BATCH)
        commits = []
        for name, each in progress.items():
            before = each.prefix
            each.extend([1, 2, 3])
            event = Commit(token_ids=[1, 2, 3])
            commits.append(updates.commit(name, before, each.prefix, event, k=4, draft_wait_s=9, goes_on=False))
        pools["target"].exchange(commits, status, load, seats=0)
        pools["draft"].exchange([], status, load, seats=BATCH)
        events: Any = inbox.lpop(f"{address.prefix}inbox:gateway", BATCH)
        counts[index] += len(events)


def saturation() -> dict[str, float]:
    context = multiprocessing.get_context("spawn")
    with Rig(DEVICE) as rig:
        barrier, counts = context.Barrier(COUPLES + 1), context.Array("l", COUPLES)
        drivers = [context.Process(target=hammer, args=(rig.redis_url, i, barrier, counts)) for i in range(COUPLES)]
        for driver in drivers:
            driver.start()
        server = redis.Redis.from_url(rig.redis_url)

        def cpu_s() -> float:
            used: Any = server.info("cpu")
            return float(used["used_cpu_sys"] + used["used_cpu_user"])

        barrier.wait(120)
        before_s = cpu_s()
        for driver in drivers:
            driver.join()
        busy_s = cpu_s() - before_s
    rounds = sum(counts[:])
    return {
        "rounds_per_s": round(rounds / WINDOW_S),
        "redis_cpu": round(busy_s / WINDOW_S, 2),
        "rounds_per_redis_cpu_s": round(rounds / busy_s),
    }


def main() -> None:
    for context in (100, 2000):
        print(json.dumps({"context": context} | with_workers(32, 32, context)), flush=True)
    for requests in (500, 5000):
        print(json.dumps({"pooled_requests": requests} | with_workers(requests, 128, 100)), flush=True)
    print(json.dumps(saturation()))


if __name__ == "__main__":
    main()
