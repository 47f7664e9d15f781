"""The device that a run uses: its memory, and loading models onto it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from specpool.errors import StartupError
from specpool.host.resources import free_memory_bytes, usable_cores
from specpool.models.checkpoint import Checkpoint
from specpool.perf.memory import format_size
from specpool.runner.devices import Devices, find_devices
from specpool.runner.loading import choose_path, load_model
from specpool.runner.model import Model
from specpool.runner.weights.pretrained import load_pretrained


@dataclass(frozen=True)
class Machine:
    device: str
    threads: int

    @classmethod
    def find(cls, device: str, threads: int | None) -> "Machine":
        """Also sets torch's threads."""
        machine = cls(find_devices(device, 1)[0], threads or usable_cores())
        torch.set_num_threads(machine.threads)
        return machine

    @property
    def is_cuda(self) -> bool:
        return self.device != "cpu"

    def teacher_dtype(self, target: Checkpoint) -> str:
        """Most CPUs run torch's 16-bit products several times slower than its 32-bit ones."""
        return target.resolve_dtype("auto", on_gpu=True) if self.is_cuda else "float32"

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] if self.is_cuda else free_memory_bytes()

    def check_memory(self, needs: Mapping[str, int]) -> None:
        if sum(needs.values()) > (free := self.free_bytes()):
            listed = ", ".join(f"{format_size(size)} for {name}" for name, size in needs.items())
            raise StartupError(
                f"too little memory: {format_size(free)} is free on {self.device}, but this needs {listed}. "
                "Try smaller models, shorter prompts or a lower --max-tokens"
            )

    def load_runner(self, checkpoint: Checkpoint) -> Model:
        path = choose_path(checkpoint, Devices((self.device,)), "torch" if self.is_cuda else "auto", "none")
        assert not isinstance(path, str), "the GPU path was not asked for"
        dtype = checkpoint.resolve_dtype("auto", on_gpu=self.is_cuda)
        return load_model(checkpoint, path, dtype=dtype, quantization="none", threads=self.threads, device=self.device)

    def load_module(self, checkpoint: Checkpoint, dtype: str) -> Any:
        """Its dropout is off, which leaves a run no random state to save."""
        transformers.logging.disable_progress_bar()
        return load_pretrained(checkpoint, dtype).to(self.device)
