"""Telling whether two workers' KV blocks are interchangeable."""

import hashlib
import json
import re
from pathlib import Path

from specpool.limits import PROTOCOL
from specpool.models.checkpoint import Checkpoint
from specpool.scheduling.blocks import BLOCK_TOKENS

# Raise this with any change to the kernels' arithmetic or to a block's layout.
_KV_FORMAT = 1


def checkpoint_digest(checkpoint: Checkpoint) -> str:
    """Covers the config and every weight, and not where they are stored."""
    config = json.loads((checkpoint.folder / "config.json").read_bytes())
    return _digest(config, [_file_digest(path) for path in checkpoint.weight_files()])


def kv_id(model_digest: str, *, kernels: str, dtype: str, quantization: str, block_bytes: int, devices: str) -> str:
    versions = PROTOCOL, _KV_FORMAT, BLOCK_TOKENS
    return _digest(versions, model_digest, kernels, dtype, quantization, block_bytes, devices)[:32]


def _file_digest(path: Path) -> str:
    stored = path.resolve()
    if stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name):
        return stored.name  # the hub's cache names a large file by its SHA-256
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
