"""From flags, profiles and measurements to what `simulate` and `advise` simulate."""

import math
import random
import re
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from specpool.cli.bench_plan import request_source
from specpool.models.profile import Profile, profile_path, read_profile
from specpool.perf.batch_limits import batch_limits
from specpool.perf.capacity import Split
from specpool.spec_decode.speculation import SpeculativeConfig
from specpool_loadgen import workloads
from specpool_loadgen.advice.measurements import DraftMeasurements, Measurements
from specpool_loadgen.simulator.scripts import Script, afresh, invented
from specpool_loadgen.simulator.setup import Setup, Subject

_REPEATS = 4


def named_profile(name: str) -> Profile:
    return read_profile(profile_path(name.removeprefix("emulated:")))


def is_cpu(profile: Profile) -> bool:
    """Goes by the device's name, in which `specpool profile` gives a CPU's threads."""
    return bool(re.search(r"\d+ threads", profile.device))


def from_profile(args: Namespace, name: str) -> Subject:
    profile, requests = named_profile(name), request_source(args)
    if args.acceptance is not None:
        profile = profile.model_copy(update={"acceptance": args.acceptance})

    def scripts(repeat: int) -> Iterator[Script]:
        stream = workloads.with_options(requests(), args.seed, args.max_tokens, False, {})
        return invented(stream, profile.acceptance, args.seed + repeat)

    draft = profile.draft.model if profile.draft else ""
    subject = Subject(profile.target.model, draft, _setup(args, profile, lookup=False), partial(scripts, 0))
    repeats = (replace(subject, scripts=partial(scripts, repeat + 1)) for repeat in range(_REPEATS))
    return replace(subject, repeats=tuple(repeats))


def from_measurements(
    args: Namespace, measurements: Measurements, draft: DraftMeasurements, costs: Profile | None = None
) -> Subject:
    """`costs` are those of another device than the one that was measured."""
    profile = (costs or draft.profile).model_copy(update={"acceptance": draft.profile.acceptance})
    sample, chance = measurements.scripts(draft), random.Random(args.seed)

    def subject(own: Profile, scripts: list[Script], seed: int) -> Subject:
        return Subject(measurements.target, draft.model, _setup(args, own, lookup=True), partial(afresh, scripts, seed))

    repeats, timings = [], [] if costs else draft.repeats
    for repeat in range(_REPEATS):
        timed = dict(zip(("target", "draft"), timings[repeat % len(timings)], strict=True)) if timings else {}
        # Half of a sample differs from the whole by as much as the whole does from all prompts.
        half = chance.sample(sample, math.ceil(len(sample) / 2))
        repeats.append(subject(profile.model_copy(update=timed), half, args.seed + repeat + 1))
    return replace(subject(profile, sample, args.seed), repeats=tuple(repeats))


def _setup(args: Namespace, profile: Profile, *, lookup: bool) -> Setup:
    on_gpu = not is_cpu(profile)
    target = batch_limits("target", on_gpu, args.max_batch_size, args.max_batch_tokens, args.max_active_requests)
    draft = batch_limits("draft", on_gpu, args.draft_max_batch_size, args.draft_max_batch_tokens)
    setup = Setup(profile, Split(0, 1), target, draft, SpeculativeConfig(lookup=lookup), host_speed=args.host_speed)
    return replace(setup, is_memory_spare=not on_gpu)
