"""Loads a worker's model on its kind of device, and finds how much memory is left for KV."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from specpool.core.learning.draft import SLOTS
from specpool.host.memory_share import host_bytes_within
from specpool.host.resources import free_memory_bytes, usable_cores
from specpool.models import identity
from specpool.models.checkpoint import Checkpoint, fetch_weights
from specpool.models.drafts.vocabulary import Trim
from specpool.models.emulated import Emulation, is_emulated
from specpool.models.learnable import RANK, learned_modules
from specpool.models.lora import Adapter, adapter_bytes
from specpool.models.lora_module import LoraModule
from specpool.perf.batch_limits import BatchLimits
from specpool.perf.cost import UnitPrices
from specpool.perf.memory import ACTIVATION_BYTES, GPU_PROCESS_BYTES, format_size, gpu_kv_budget, kv_budgets
from specpool.runner.backends.cuda.model import GpuModel
from specpool.runner.backends.cuda.packing import Shapes
from specpool.runner.backends.cuda.shard import ShardSettings
from specpool.runner.backends.cuda.streams import free_bytes
from specpool.runner.backends.emulated import EmulatedModel
from specpool.runner.devices import Devices
from specpool.runner.loading import KernelPath, choose_path, gpu_bytes_to_leave, load_model
from specpool.runner.model import Model
from specpool.runner.ranks import Ranks
from specpool.runner.roofline import Roofline
from specpool.runner.weights.lora import AdapterWeights, BlankWeights
from specpool.runner.weights.peft import PeftWeights

logger = logging.getLogger(__name__)

_GPU_THREADS = 2  # for the little that torch does on the host


@dataclass(frozen=True)
class EngineSettings:
    source: str  # a hub name, s3://BUCKET/PREFIX, a folder or an emulated device
    name: str | None
    dtype: str
    quantization: str
    kernels: str
    threads: int | None
    max_model_len: int | None
    kv_cache_bytes: int | None
    host_cache_bytes: int | None
    limits: BatchLimits
    devices: Devices = field(default_factory=Devices)
    lora_modules: tuple[LoraModule, ...] = ()
    drafts: tuple[str, ...] = ()  # of a target: any head among these gets its features
    target: str | None = None  # of a draft
    trim: Trim = None  # its vocabulary
    learn: Path | None = None  # where a draft keeps its versions
    learning_bytes: int = 0  # to leave on the device, for its own trainer or a local draft's
    memory_share: float | None = None  # the most of its device's memory to use


@dataclass(frozen=True)
class Loaded:
    model: Model
    digest: str
    kv_bytes: int  # on each rank
    host_bytes: int
    least_prices: UnitPrices
    slowdown: float = 0
    ranks: Ranks = field(default_factory=Ranks)
    threads: int = 1


def load(role: str, checkpoint: Checkpoint, settings: EngineSettings, length: int, adapters: list[Adapter]) -> Loaded:
    if is_emulated(settings.source):
        return _emulate(role, settings)
    devices, host_bytes = settings.devices, settings.host_cache_bytes or 0
    has_adapters = bool(adapters or settings.learn)
    kernels = choose_path(checkpoint, devices, settings.kernels, settings.quantization, has_adapters=has_adapters)
    fetch_weights(checkpoint.source, checkpoint)
    threads = settings.threads or (_GPU_THREADS if devices.is_cuda else max(usable_cores() // len(devices.names), 1))
    devices.claim(role)
    ranks = Ranks(len(devices.names))
    with ThreadPoolExecutor(1) as hasher:
        digest = hasher.submit(identity.checkpoint_digest, checkpoint)
        if isinstance(kernels, str):
            shapes = Shapes(settings.limits, length, role == "draft", checkpoint.describe().block)
            model, kv_bytes = _load_gpu_path(checkpoint, settings, kernels, shapes, threads, ranks, adapters)
        else:
            model, kv_bytes = _load_host_model(checkpoint, settings, kernels, threads, adapters)
    least = Roofline.of(devices.names[0], threads).least_prices(checkpoint, model.dtype, ranks.own.count, length)
    return Loaded(model, digest.result(), kv_bytes, host_bytes // ranks.own.count, least, ranks=ranks, threads=threads)


def _adapter_weights(checkpoint: Checkpoint, settings: EngineSettings, adapters: list[Adapter]) -> list[AdapterWeights]:
    if settings.learn:
        return [BlankWeights(learned_modules(checkpoint), RANK)] * SLOTS
    return [*map(PeftWeights, adapters)]


def _load_gpu_path(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    kernels: str,
    shapes: Shapes,
    threads: int,
    ranks: Ranks,
    adapters: list[Adapter],
) -> tuple[Model, int]:
    devices = settings.devices
    dtype = checkpoint.resolve_dtype(settings.dtype, on_gpu=devices.is_cuda)
    quantization = "none" if settings.quantization == "auto" else settings.quantization
    logger.info("loading %s on %s, and capturing its graphs", checkpoint.name, ", ".join(devices.names))
    form = kernels, dtype, quantization, devices.deterministic
    weights = _adapter_weights(checkpoint, settings, adapters)
    left_bytes = gpu_bytes_to_leave(devices, settings.memory_share)
    model = GpuModel(ShardSettings(checkpoint, devices.names, *form, shapes, threads, weights), ranks)
    if devices.is_cuda:  # whoever gives a size has left room for the trainer, which another worker may be running
        spared = 0 if settings.kv_cache_bytes else settings.learning_bytes
        return model, gpu_kv_budget(model.free_bytes() - spared - left_bytes, settings.kv_cache_bytes)
    room_bytes = host_bytes_within(model.free_bytes(), settings.memory_share)
    return model, kv_budgets(room_bytes, {}, [1] * len(devices.names), settings.kv_cache_bytes)[0]


def _load_host_model(
    checkpoint: Checkpoint, settings: EngineSettings, path: KernelPath, threads: int, adapters: list[Adapter]
) -> tuple[Model, int]:
    devices, budget = settings.devices, None
    dtype = checkpoint.resolve_dtype(settings.dtype, on_gpu=devices.is_cuda)
    weight_bytes = checkpoint.weight_bytes(dtype, path.quantization(settings.quantization), is_tuned=bool(path.library))
    if not devices.is_cuda:
        fixed = {f"the weights of {checkpoint.name}": weight_bytes, "activations": ACTIVATION_BYTES}
        fixed |= {"--host-cache-size": settings.host_cache_bytes} if settings.host_cache_bytes else {}
        fixed |= {"--lora-modules": adapter_bytes(adapters, dtype, on_gpu=False)} if adapters else {}
        fixed |= {"--learn": settings.learning_bytes} if settings.learning_bytes else {}
        room_bytes = host_bytes_within(free_memory_bytes(), settings.memory_share)
        (budget,) = kv_budgets(room_bytes, fixed, [1], settings.kv_cache_bytes)
    logger.info("loading %s (%s) for %d threads", checkpoint.name, format_size(weight_bytes), threads)
    form = {"dtype": dtype, "quantization": settings.quantization, "device": devices.names[0]}
    left_bytes = GPU_PROCESS_BYTES + gpu_bytes_to_leave(devices, settings.memory_share)
    model = load_model(
        checkpoint, path, threads=threads, adapters=_adapter_weights(checkpoint, settings, adapters), **form
    )
    return model, budget or gpu_kv_budget(free_bytes(devices.names[0]) - left_bytes, settings.kv_cache_bytes)


def _emulate(role: str, settings: EngineSettings) -> Loaded:
    emulation = Emulation(settings.source)
    profile, stage = emulation.profile, emulation.stage(role)
    logger.warning(
        "EMULATING %s on %s, from %s times: the text is meaningless", stage.model, profile.device, profile.basis
    )
    return Loaded(
        EmulatedModel(emulation, role),
        digest=stage.model,
        kv_bytes=settings.kv_cache_bytes or stage.kv_cache_bytes,
        host_bytes=profile.host_cache_bytes if settings.host_cache_bytes is None else settings.host_cache_bytes,
        least_prices=emulation.least_prices(role),
        slowdown=emulation.slowdown,
    )
