"""Runs in a pod: streams completions that arrive at random, and prints a line of JSON as each ends.

Its argument is JSON: the Service, its key, a seed, and pairs of a time and the requests a second then.
"""

import asyncio
import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np

PROMPTS, PROMPT_TOKENS, ANSWER_TOKENS = 50, 100, 32
END = Path("/tmp/end")  # once it exists, no more are sent


async def ask(http: aiohttp.ClientSession, seed: int, texts: dict[int, str]) -> None:
    """On emulated devices a text is a function of its prompt and seed, so each must equal the first to its prompt."""
    prompt = random.Random(seed).choices(range(32, 256), k=PROMPT_TOKENS)
    body = {"prompt": prompt, "seed": seed, "max_tokens": ANSWER_TOKENS, "stream": True}
    started_s, text, times_s = time.time(), "", []
    record: dict[str, Any] = {"started_s": started_s}
    try:
        async with http.post("/v1/completions", json=body | {"cache_salt": str(started_s)}) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    text += json.loads(line[5:])["choices"][0]["text"]
                    times_s.append(time.time())
        record |= {"first_token_s": times_s[0] - started_s, "token_s": (times_s[-1] - times_s[0]) / (len(text) - 1)}
        record["is_changed"] = len(text) != ANSWER_TOKENS or text != texts.setdefault(seed, text)
    except Exception as error:
        record["error"] = f"{error!r:.200}"
    print(json.dumps(record), flush=True)


async def send(host: str, key: str, seed: int, rates: list[tuple[float, float]]) -> None:
    chance, texts, (times_s, per_s) = random.Random(seed), dict[int, str](), zip(*rates, strict=True)
    headers = {"Authorization": f"Bearer {key}", "Connection": "close"}  # as the changelog advises for release 0.1.0
    options: dict[str, Any] = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout(120)}
    session, due_s = aiohttp.ClientSession(f"http://{host}:8000", headers=headers, **options), time.time()
    async with session as http, asyncio.TaskGroup() as tasks:
        while not END.exists():  # noqa: ASYNC240
            due_s += chance.expovariate(float(np.interp(due_s, times_s, per_s)))
            await asyncio.sleep(due_s - time.time())
            tasks.create_task(ask(http, chance.randrange(PROMPTS), texts))


if __name__ == "__main__":
    asyncio.run(send(**json.loads(sys.argv[1])))
