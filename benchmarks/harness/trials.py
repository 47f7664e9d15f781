"""Pools that differ in one setting, taking turns on the same requests."""

import asyncio
import contextlib
import itertools
import math
import random
import secrets
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import stats

from harness.forked_rig import ForkedRig
from harness.rig import Rig
from specpool.models.emulated import is_emulated
from specpool_loadgen import workloads
from specpool_loadgen.arrivals import Schedule
from specpool_loadgen.drivers import GrpcDriver
from specpool_loadgen.report import Objectives, Result, summarize
from specpool_loadgen.runner import Record, run
from specpool_loadgen.workloads import Request

# Plain decoding gets batches as large as KV allows: a cap would flatter speculation.
GPU_FLAGS = {"max_batch_size": 256, "max_batch_tokens": 2048}
_PAPER_OUTPUT_TOKENS = 128


@contextlib.contextmanager
def starting_pool(target: str, draft: str | None, /, **target_flags: object) -> Iterator[Rig]:
    """One target and at most one draft worker. Real ones take turns on the cores; emulated ones have a GPU each."""
    shared = {"shared_device": secrets.token_hex(4) if draft else None, "kv_cache_size": "1GiB"}
    flags: Mapping[str, Any] = GPU_FLAGS if is_emulated(target) else shared
    with (ForkedRig if is_emulated(target) else Rig)(target) as rig:
        rig.add("target", **{**flags, **target_flags})
        if draft:
            rig.add("draft", model=draft, **flags)
        yield rig


@contextlib.contextmanager
def pool(target: str, draft: str | None, /, **target_flags: object) -> Iterator[Rig]:
    """The same, once its workers have joined."""
    with starting_pool(target, draft, **target_flags) as rig:
        rig.workers("target")
        yield rig


def send(rig: Rig, requests: Iterator[Request], schedule: Schedule, **options: object) -> tuple[Record, Result]:
    """Greedy, unless `options` says otherwise."""
    requests = (replace(request, options={**request.options, "temperature": 0, **options}) for request in requests)
    record = asyncio.run(run(GrpcDriver(rig.address), requests, schedule, rig.address))
    result = summarize(record, Objectives())
    if result["errors"]:
        raise SystemExit(f"requests failed: {result['error_messages']}")
    return record, result


def decode_speed(record: Record) -> float:
    """Tokens a second after the first, for each user."""
    tokens = sum(sample.tokens - sample.chunks[0][1] for sample in record.samples)
    return (
        (record.slowdown or 1) * tokens / sum(sample.chunks[-1][0] - sample.chunks[0][0] for sample in record.samples)
    )


def tokens_made(record: Record, edges_s: Sequence[float]) -> list[float]:
    """Between each two edges. A chunk's tokens count as made evenly since the chunk before, not in whole batches."""
    made = np.zeros(len(edges_s))
    for sample in record.samples:
        if sample.error:
            raise SystemExit(f"a request failed: {sample.error}")
        if sample.chunks:
            times_s, counts = zip(*sample.chunks, strict=True)
            made += np.interp(edges_s, times_s, np.cumsum(counts), left=0)
    return [float(tokens) for tokens in np.diff(made)]


def steady_from_the_start(running: int, seed: int = 0) -> Iterator[Request]:
    """The paper's workload. The first requests begin part of the way through their answers, as in a steady state."""
    chance = random.Random(seed + 1)
    for index, request in enumerate(workloads.paper(seed)):
        done = chance.randrange(_PAPER_OUTPUT_TOKENS) if index < running else 0
        assert isinstance(request.prompt, list)
        options = {**request.options, "max_tokens": _PAPER_OUTPUT_TOKENS - done, "temperature": 0}
        yield replace(request, prompt=request.prompt + [32] * done, options=options)


def take_turns(names: Sequence[str], trial: Callable[[str, int], float], rounds: int) -> dict[str, list[float]]:
    """Each round starts with another contender, so that none always follows the same one."""
    speeds: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        for name in itertools.islice(itertools.cycle(names), index, index + len(names)):
            speeds[name].append(trial(name, index))
    return speeds


def ratio(speeds: Sequence[float], baseline: Sequence[float]) -> list[float]:
    """The geometric mean over the pairs, and the ends of its 95% confidence interval."""
    logs = [math.log(speed / base) for speed, base in zip(speeds, baseline, strict=True)]
    margin = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs) if len(logs) > 1 else math.nan
    return [round(math.exp(statistics.fmean(logs) + offset), 3) for offset in (0, -margin, margin)]


def floors_row(draft: str, speeds: Mapping[str, Sequence[float]], auto: Rig) -> dict[str, object]:
    """`speeds` has "plain", "DRAFT auto", and any number of "DRAFT k=K". Plain decoding is the fixed k of 0."""
    means = {name: statistics.geometric_mean(own) for name, own in speeds.items()}
    best = max((name for name in means if name == "plain" or name.startswith(f"{draft} k=")), key=means.__getitem__)
    return {
        "draft": draft,
        "pairs": len(speeds["plain"]),
        "plain": round(means["plain"], 1),
        "auto": round(means[f"{draft} auto"], 1),
        "best_fixed_k": int(best.partition("=")[2] or 0),
        "auto_over_plain": ratio(speeds[f"{draft} auto"], speeds["plain"]),
        "auto_over_best_fixed": ratio(speeds[f"{draft} auto"], speeds[best]),
        "last_reason": auto.workers("target")[0].speculation_reason,
    }
