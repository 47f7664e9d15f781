"""Files that torch.save has written, as some heads and token maps are published. Only tensors and lists are read."""

from functools import partial
from pathlib import Path
from typing import Any

from specpool.errors import StartupError
from specpool.host.apart import in_new_process
from specpool.host.cache import cache_folder, make_once
from specpool.host.causes import first_line
from specpool.models.identity import file_digest


def token_ids(path: Path) -> Any:
    return in_new_process(_as_list, path)


def as_safetensors(path: Path) -> Path:
    """A copy in the cache, made once."""
    copy = cache_folder("heads-1") / f"{file_digest(path)}.safetensors"
    return make_once(copy, partial(in_new_process, _convert, path))


def _as_list(path: Path) -> Any:
    return ids.tolist() if hasattr(ids := _load(path), "tolist") else ids


def _convert(path: Path, copy: Path) -> None:
    from safetensors.torch import save_file

    if not isinstance(tensors := _load(path), dict) or not all(hasattr(each, "clone") for each in tensors.values()):
        raise StartupError(f"{path} does not hold tensors by name")
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, copy)


def _load(path: Path) -> Any:
    import torch

    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises whatever it meets
        raise StartupError(f"cannot read {path}: {first_line(error)}") from error
