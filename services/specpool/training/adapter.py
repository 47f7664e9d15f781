"""A LoRA adapter on a model of transformers', to train, and to keep in PEFT's format."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save

from specpool.models.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX

Weights = dict[str, torch.Tensor]  # by PEFT's names


class TrainedAdapter:
    """It begins by changing nothing. The model's own weights are frozen."""

    def __init__(self, model: Any, modules: Iterable[str], rank: int) -> None:
        model.requires_grad_(False)
        self.weights: Weights = {}
        self._config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank}
        self._modules = list(modules)
        for name in self._modules:
            linear = model.get_decoder().get_submodule(name.removeprefix("model."))
            (outputs, depth), device = linear.weight.shape, linear.weight.device
            a = torch.randn(rank, depth, device=device) / math.sqrt(depth)
            b = torch.zeros(outputs, rank, device=device)
            for letter, factor in (("A", a), ("B", b)):
                self.weights[f"{PEFT_PREFIX}{name}.lora_{letter}.weight"] = factor.requires_grad_()
            linear.register_forward_hook(partial(_adapted, a, b))

    def copy(self) -> Weights:
        return {name: each.detach().to("cpu", copy=True) for name, each in self.weights.items()}

    @torch.no_grad()
    def assign(self, weights: Mapping[str, torch.Tensor]) -> None:
        for name, each in self.weights.items():
            each.copy_(weights[name])

    def save(self, folder: Path) -> None:
        """All is on the disk when it returns."""
        folder.mkdir(0o700, exist_ok=True)
        config = json.dumps(self._config | {"target_modules": self._modules}, indent=2).encode()
        try:
            for name, content in ((ADAPTER_CONFIG, config), (ADAPTER_WEIGHTS, save(self.copy()))):
                with (folder / name).open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)  # a rollback needs a little room on the disk
            raise


def read_weights(folder: Path) -> Weights:
    return {name: each.clone() for name, each in load_file(folder / ADAPTER_WEIGHTS).items()}  # the file may be deleted


def _adapted(
    a: torch.Tensor, b: torch.Tensor, module: object, inputs: tuple[torch.Tensor], output: torch.Tensor
) -> torch.Tensor:
    return output + (inputs[0].float() @ a.T @ b.T).to(output.dtype)
