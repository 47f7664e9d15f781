"""From flags, profiles and measurements to what `simulate` and `advise` simulate."""

import re
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path

from specpool.cli.bench_plan import request_source
from specpool.cli.parser import BATCH_DEFAULTS, GPU_BATCH_DEFAULTS
from specpool.errors import StartupError
from specpool.models.profile import Profile, read_profile
from specpool.scheduling.batching import BatchLimits
from specpool.scheduling.capacity import Split
from specpool.scheduling.speculation import Speculation
from specpool_loadgen import workloads
from specpool_loadgen.advice.measurements import DraftMeasurements, Measurements
from specpool_loadgen.simulator.scripts import Script, afresh, invented
from specpool_loadgen.simulator.setup import Setup, Subject

_BATCHES_HELD = 8


def named_profile(name: str) -> Profile:
    shipped = {path.stem: path for path in Path(str(files("specpool.models") / "profiles")).glob("*.json")}
    path = shipped.get(name.removeprefix("emulated:")) or Path(name.removeprefix("emulated:")).expanduser()
    if not path.is_file():
        raise StartupError(f"unknown profile {name!r}: give a file, or one of {', '.join(sorted(shipped))}")
    return read_profile(path)


def is_cpu(profile: Profile) -> bool:
    """Going by how `specpool profile` names one."""
    return bool(re.search(r"\d+ threads", profile.device))


def from_profile(args: Namespace, name: str) -> Subject:
    profile, requests = named_profile(name), request_source(args, "paper")
    if args.acceptance is not None:
        profile = profile.model_copy(update={"acceptance": args.acceptance})

    def scripts() -> Iterator[Script]:
        stream = workloads.with_options(requests(), args.seed, args.max_tokens, False, {})
        return invented(stream, profile.acceptance, args.seed)

    draft = profile.draft.model if profile.draft else ""
    return Subject(profile.target.model, draft, _setup(args, profile, lookup=False), scripts)


def from_measurements(
    args: Namespace, measurements: Measurements, draft: DraftMeasurements, costs: Profile | None = None
) -> Subject:
    """`costs` are those of another device than the one that was measured."""
    profile = (costs or draft.profile).model_copy(update={"acceptance": draft.profile.acceptance})
    scripts = partial(afresh, measurements.scripts(draft), args.seed)
    return Subject(measurements.target, draft.model, _setup(args, profile, lookup=True), scripts)


def _setup(args: Namespace, profile: Profile, *, lookup: bool) -> Setup:
    defaults = BATCH_DEFAULTS if is_cpu(profile) else GPU_BATCH_DEFAULTS

    def limits(role: str, size: int | None, tokens: int | None, requests: int | None = None) -> BatchLimits:
        size = size or defaults[role][0]
        return BatchLimits(size, tokens or defaults[role][1], requests or _BATCHES_HELD * size)

    target = limits("target", args.max_batch_size, args.max_batch_tokens, args.max_active_requests)
    draft = limits("draft", args.draft_max_batch_size, args.draft_max_batch_tokens)
    return Setup(profile, Split(0, 1), target, draft, Speculation(lookup=lookup), host_speed=args.host_speed)
