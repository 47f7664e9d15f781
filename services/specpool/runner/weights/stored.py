"""Reads pieces of a checkpoint's tensors, and checks each against what the config calls for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from specpool.errors import StartupError
from specpool.models.checkpoint import Checkpoint
from specpool.models.description import Part
from specpool.models.tensors import FLOATS, Stored

# A file's pages count against the process while it is open, and opening it parses a header of up to 70,000 tensors.
_MOST_MAPPED_BYTES = 64 << 20


class StoredTensors:
    def __init__(self, checkpoint: Checkpoint, headers: dict[str, Stored]) -> None:
        self.checkpoint, self.headers = checkpoint, headers
        self._files: dict[Path, Any] = {}
        self._mapped_bytes = 0

    def close(self) -> None:
        self._files, self._mapped_bytes = {}, 0

    def read(self, name: str, shape: tuple[int, ...], *part: slice, dtypes: tuple[str, ...] = FLOATS) -> torch.Tensor:
        """The kernels trust these shapes, so a checkpoint that contradicts its config must stop here."""
        stored = self.headers.get(name)
        if not stored or stored.shape != shape:
            found = f"has shape {stored.shape}" if stored else "is missing"
            raise self.checkpoint.refuse(f"its config calls for {name} of shape {shape}, which {found}")
        if stored.dtype not in dtypes:
            raise self.checkpoint.refuse(f"{name} is stored as {stored.dtype}, which its config does not call for")
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self.close()
        if not (file := self._files.get(stored.path)):
            file = self._files[stored.path] = safe_open(stored.path, framework="pt")
        piece: torch.Tensor = file.get_slice(stored.name)[part] if part else file.get_tensor(stored.name)
        self._mapped_bytes += piece.nbytes
        return piece


@dataclass(frozen=True)
class StoredModule:
    """One linear layer's tensors, by the ends of their names. Shapes are one expert's, where a tensor holds all."""

    tensors: StoredTensors
    part: Part

    def header(self, name: str) -> Stored | None:
        return self.tensors.headers.get(f"{self.part.module}.{name}")

    def shape(self, name: str) -> tuple[int, ...] | None:
        stored = self.header(name)
        return stored.shape[bool(self.part.expert) :] if stored else None

    def read(self, name: str, shape: tuple[int, ...], *within: slice, dtypes: tuple[str, ...] = FLOATS) -> torch.Tensor:
        name = f"{self.part.module}.{name}"
        if not self.part.expert:
            return self.tensors.read(name, shape, *within, dtypes=dtypes)
        index, count = self.part.expert
        return self.tensors.read(name, (count, *shape), slice(index, index + 1), *within, dtypes=dtypes)[0]

    def rows(self, name: str, shape: tuple[int, int], rows: slice, dtypes: tuple[str, ...] = FLOATS) -> torch.Tensor:
        """Reads rows of a matrix that may be stored transposed. `shape` and the result have the outputs first."""
        if self.part.is_transposed:
            return self.read(name, shape[::-1], slice(None), rows, dtypes=dtypes).T
        return self.read(name, shape, rows, dtypes=dtypes)

    def refuse(self, name: str, reason: str) -> StartupError:
        return self.tensors.checkpoint.refuse(f"{self.part.module}.{name} {reason}")
