"""On emulated devices: many open streams on one gateway, and each process's memory over many requests."""

import argparse
import asyncio
import json
import random
from collections.abc import Awaitable, Callable, Iterator

import aiohttp
import psutil

import specpool
from harness.rig import Rig
from harness.trials import GPU_FLAGS
from specpool.host.ports import free_port
from specpool.host.resources import allow_many_files

_PROFILE = "emulated:rtx4090-qwen3-assumed-3ms-draft"
_MARKS = 5

Ask = Callable[[int, int, Callable[[], None]], Awaitable[int]]


def asker(client: specpool.AsyncClient, session: aiohttp.ClientSession, url: str) -> Ask:
    """Odd requests go over HTTP. Some have a grammar of their own, logprobs or a salt."""

    async def ask(number: int, tokens: int, on_chunk: Callable[[], None]) -> int:
        prompt = random.Random(number).choices(range(32, 127), k=40)
        k = 2 if number % 3 == 0 else None
        if number % 2:
            body = {"prompt": prompt, "max_tokens": tokens, "stream": True, "cache_salt": str(number), "speculation": k}
            async with session.post(url, json=body, raise_for_status=True) as reply:
                text = ""
                async for line in reply.content:
                    if line.startswith(b"data: {"):
                        text += json.loads(line[6:])["choices"][0]["text"]
                        on_chunk()
            return len(text)
        regex = f"[a-z]{{{tokens}}}|#{number}" + "#" * tokens if number % 20 == 0 else None
        stream = client.generate_stream(
            prompt, max_tokens=tokens, regex=regex, speculation=k, logprobs=1 if number % 6 == 0 else None
        )
        async for _ in stream:
            on_chunk()
        return (await stream.result()).usage.completion_tokens

    return ask


def memory_mib() -> dict[str, float]:
    def role(process: psutil.Process) -> str:
        return next((word for word in process.cmdline() if word in ("gateway", "draft", "target")), "redis")

    # The gateway's own children count too.
    own = (child for child in psutil.Process().children(recursive=True) if "janitor" not in " ".join(child.cmdline()))
    return {f"{role(child)} {child.pid}": round(child.memory_info().rss / 2**20, 1) for child in own}


async def hold_streams(ask: Ask, count: int) -> dict[str, object]:
    streaming, most, peak = set[int](), 0, memory_mib()

    async def one(number: int) -> bool:
        nonlocal most, peak
        tokens = await ask(number, 96, lambda: streaming.add(number))
        if len(streaming) > most:
            most, peak = len(streaming), memory_mib()
        streaming.remove(number)
        return tokens == 96

    whole = sum(await asyncio.gather(*map(one, range(count))))
    return {"streams": count, "whole_answers": whole, "most_streaming_at_once": most, "memory_mib": peak}


async def wear(ask: Ask, count: int) -> dict[str, object]:
    marks = []
    for mark in range(_MARKS):
        numbers = iter(range(mark * count // _MARKS, (mark + 1) * count // _MARKS))

        async def client(numbers: Iterator[int] = numbers) -> None:
            for number in numbers:
                assert await ask(number, 6, lambda: None) == 6

        await asyncio.gather(*(client() for _ in range(128)))
        marks.append(memory_mib())
    by_process = {name: [each.get(name) for each in marks] for name in marks[-1]}
    return {"requests": count, "memory_mib_at_each_fifth": by_process}


async def measure(rig: Rig, port: int, run: Callable[[Ask], Awaitable[dict[str, object]]]) -> None:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with (
        specpool.AsyncClient(rig.address, max_retries=0) as client,
        aiohttp.ClientSession(connector=connector, timeout=timeout) as session,
    ):
        figures = await run(asker(client, session, f"http://127.0.0.1:{port}/v1/completions"))
    print(json.dumps({"basis": "emulated"} | figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--requests", type=int, default=100_000)
    args = parser.parse_args()
    allow_many_files()
    if args.streams:
        with Rig(_PROFILE, http_port=(port := free_port())) as rig:
            for _ in range(2):  # with KV enough for every stream
                rig.add("target", "pooled", **GPU_FLAGS, kv_cache_size="40GiB", max_active_requests=args.streams)
            rig.workers("target")
            asyncio.run(measure(rig, port, lambda ask: hold_streams(ask, args.streams)))
    if args.requests:
        with Rig(f"{_PROFILE},slowdown=0.05", http_port=(port := free_port())) as rig:
            rig.add("target", "pooled", **GPU_FLAGS)
            rig.add("draft", "pooled", **GPU_FLAGS)
            rig.workers("target")
            asyncio.run(measure(rig, port, lambda ask: wear(ask, args.requests)))
