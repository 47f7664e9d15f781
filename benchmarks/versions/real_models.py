"""Tokens a second with the demo's models on the CPU, under `specpool serve` and its defaults."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Sequence

import specpool
from harness.servers import serving
from specpool_loadgen import workloads
from versions.results import Results
from versions.streams import streams_figure
from versions.trees import Tree, in_turn

_STREAM_COUNTS = (1, 8)
_SAMPLINGS = {
    "greedy": specpool.SamplingOptions(temperature=0),
    "seeded at temperature 0.8": specpool.SamplingOptions(temperature=0.8, seed=1),
}
_MAX_TOKENS = 48
_STARTS = 2  # two processes that load the same model can differ in speed by a tenth for life


async def speeds(trees: Sequence[Tree], results: Results, trials: int) -> None:
    """Both servers stay up, and take turns on the same prompts. No server sees a prompt twice."""
    old, new = trees
    requests, turns = workloads.chat(seed=0), itertools.count()
    differing = dict.fromkeys(_SAMPLINGS, 0)
    for start in range(_STARTS):
        async with contextlib.AsyncExitStack() as stack:
            clients = {}
            for tree in in_turn(trees, start):  # one at a time, since workers profile their passes as they start
                address = stack.enter_context(serving(environment=tree.environment))
                clients[tree] = await stack.enter_async_context(specpool.AsyncClient(address, max_retries=0))
            warm_up = [next(requests)]
            for client in clients.values():
                await _wave(client, warm_up, _SAMPLINGS["greedy"])
            for _, turn in zip(range(trials), turns, strict=False):
                for name, count in itertools.product(_SAMPLINGS, _STREAM_COUNTS):
                    wave, figure = list(itertools.islice(requests, count)), f"{name}, {streams_figure(count)}"
                    rates, texts = {}, {}
                    for tree in in_turn(trees, turn):
                        rates[tree], texts[tree] = await _wave(clients[tree], wave, _SAMPLINGS[name])
                        results.add(tree, f"Real models, {figure}: tokens a second", rates[tree], 1, basis="measured")
                    paired = f"Real models, {figure}: speed over {old.name}'s on the same prompts"
                    results.add(new, paired, rates[new] / rates[old], 2, basis="measured")
                    differing[name] += sum(ours != theirs for ours, theirs in zip(texts[new], texts[old], strict=True))
    for name, count in differing.items():
        results.add(new, f"Real models, {name}: answers unlike {old.name}'s", count, basis="measured")


async def _wave(
    client: specpool.AsyncClient, requests: Sequence[workloads.Request], sampling: specpool.SamplingOptions
) -> tuple[float, list[str]]:
    """Tokens a second from the first request to the last token, and the answers."""
    options, started_s = sampling | {"max_tokens": _MAX_TOKENS}, time.perf_counter()
    answers = await asyncio.gather(*(client.chat(each.messages or [], **options) for each in requests))
    tokens = sum(len(answer.token_ids) for answer in answers)
    return tokens / (time.perf_counter() - started_s), [answer.text for answer in answers]
