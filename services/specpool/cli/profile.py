"""`specpool profile`."""

import logging
import os
import platform
import re
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

from specpool.cli.engine_settings import engine_settings
from specpool.cli.values import writable
from specpool.errors import StartupError
from specpool.host.resources import usable_cores
from specpool.models.emulated import is_emulated
from specpool.models.profile import Profile, StageProfile
from specpool.scheduling.blocks import BLOCK_TOKENS
from specpool.scheduling.cost import CostModel
from specpool.worker.loaders import EngineSettings
from specpool.worker.setup import Engine, start_engine

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_NOTES = [
    "Measured: each pass time is the median of three.",
    "Assumed: acceptance and the link and host bandwidths are defaults. Set them to your own.",
]


def profile(args: Namespace) -> None:
    if is_emulated(args.target) or is_emulated(args.draft or ""):
        raise StartupError("an emulated device has nothing to measure; give real models")
    output = writable(args.output)
    own = engine_settings(args, "target", args.target)
    target, device = apart(own, _measure, "target", own)
    draft = None
    if args.draft:
        settings = draft_settings(args, args.draft)
        draft, _ = apart(settings, _measure, "draft", settings)
    result = Profile(
        format="specpool-profile", version=1, device=device, basis="measured", notes=_NOTES, target=target, draft=draft
    )
    partial = output.with_name(f".{output.name}.{os.getpid()}")  # an emulated device may be reading the file
    partial.write_text(result.model_dump_json(indent=2) + "\n")
    partial.replace(output)
    logger.info("wrote %s", output)


def draft_settings(args: Namespace, source: str) -> EngineSettings:
    settings = engine_settings(args, "draft", source, device=args.draft_device)
    return replace(settings, dtype="auto", quantization=args.draft_quantization)


def apart(settings: EngineSettings, work: Callable[..., Result], *arguments: object) -> Result:
    """An engine takes all of a GPU's memory, and only the end of its process surely gives that back."""
    if not settings.devices.is_cuda:
        return work(*arguments)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def describe(engine: Engine, settings: EngineSettings, cost: CostModel) -> tuple[StageProfile, str]:
    """A stage's profile, and a name for its device."""
    status, devices = engine.status, settings.devices
    per_token, total = status.kv_block_bytes // BLOCK_TOKENS, status.kv_blocks * status.kv_block_bytes
    weights = status.dtype if status.quantization == "none" else status.quantization
    device = devices.gpus if devices.is_cuda else f"{_cpu_name()}, {settings.threads or usable_cores()} threads"
    return StageProfile.of(status.model, per_token, total, cost), f"{device}, {status.kernels} kernels, {weights}"


def _measure(role: str, settings: EngineSettings) -> tuple[StageProfile, str]:
    engine = start_engine(role, settings, measure_thoroughly=True)
    return describe(engine, settings, engine.model.cost)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()
