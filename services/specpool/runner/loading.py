"""Chooses the kernel path for a model, and loads it."""

import ctypes
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specpool.errors import StartupError
from specpool.host.memory_share import within
from specpool.models.checkpoint import Checkpoint
from specpool.models.drafts.heads import Head
from specpool.runner.backends.cpu import build
from specpool.runner.backends.cpu.heads import NativeBlockHead, NativeHead
from specpool.runner.backends.cpu.model import NativeModel, obstacle
from specpool.runner.devices import Devices, gpu_path_kernels
from specpool.runner.model import Model
from specpool.runner.weights.lora import AdapterWeights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class KernelPath:
    name: str
    library: ctypes.CDLL | None  # None for plain torch

    def quantization(self, requested: str) -> str:
        """Resolves "auto": 8 bits where they are faster."""
        return requested if requested != "auto" else "int8" if self.library else "none"


def choose_kernels(checkpoint: Checkpoint, requested: str) -> KernelPath:
    """Only "auto" falls back to plain torch; kernels asked for by name run or fail."""
    if requested == "torch":
        return KernelPath("torch", None)
    try:
        runnable = [name for name in build.runnable_kernels() if requested in ("auto", name)]
        if reason := obstacle(checkpoint):
            raise StartupError(reason)
        if not runnable:
            needs = "x86-64 Linux with AVX2" if requested == "auto" else ", ".join(build.FEATURES[requested])
            raise StartupError(f"they need {needs}")
        return KernelPath(runnable[0], build.load_library(build.compiler_flags(runnable[0])))
    except StartupError as error:
        if requested != "auto":
            raise StartupError(f"cannot run {checkpoint.name} on the {requested} kernels: {error}") from error
        logger.warning("%s runs on plain torch, which is slower than the tuned kernels: %s", checkpoint.name, error)
        return KernelPath("torch", None)


def choose_path(
    checkpoint: Checkpoint, devices: Devices, requested: str, quantization: str, *, has_adapters: bool = False
) -> str | KernelPath:
    """The GPU path's kernels, or else the host's. It needs no weights, so a refusal comes before their download."""
    if kernels := gpu_path_kernels(checkpoint, devices, requested):
        return kernels
    path = choose_kernels(checkpoint, "torch" if devices.is_cuda else requested)
    if not path.library:
        from specpool.runner.backends.reference import model as plain  # see load_model

        needs = {
            "--learn or --lora-modules": has_adapters,
            "--deterministic": devices.deterministic,
            "a head": checkpoint.head or isinstance(checkpoint, Head),
            "a draft with another tokenizer or fewer tokens": getattr(checkpoint, "vocabulary", None),
        }
        for feature in filter(needs.get, needs):
            raise StartupError(f"{feature} needs tuned kernels, and {checkpoint.name} runs on plain torch here")
        if reason := plain.obstacle(checkpoint, quantization):
            raise checkpoint.refuse(reason)
    return path


def gpu_sizes_bytes() -> list[int]:
    return [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]


def gpu_bytes_to_leave(devices: Devices, share: float | None) -> int:
    """What `share` leaves to others of the free memory. Only the first GPU is asked, since asking takes some."""
    if not (share and devices.is_cuda):
        return 0
    free_bytes, total_bytes = torch.cuda.mem_get_info(devices.names[0])
    return free_bytes - within(free_bytes, total_bytes, share)


def load_model(
    checkpoint: Checkpoint,
    path: KernelPath,
    *,
    dtype: str,
    quantization: str,
    threads: int,
    device: str = "cpu",
    adapters: Sequence[AdapterWeights] = (),
) -> Model:
    dtype, quantization = checkpoint.resolve_dtype(dtype), path.quantization(quantization)
    torch.set_num_threads(threads)
    if path.library is None:
        assert not adapters, "choose_path refuses them"
        # Imported here because transformers' model code costs seconds and memory that the tuned path can spare.
        from specpool.runner.backends.reference.model import PlainModel

        return PlainModel(checkpoint, dtype=dtype, quantization=quantization, device=device)
    description = checkpoint.describe()
    return (NativeBlockHead if description.block else NativeHead if description.fusion else NativeModel)(
        checkpoint,
        path.library,
        kernels=path.name,
        dtype=dtype,
        quantization=quantization,
        threads=threads,
        adapters=adapters,
    )
