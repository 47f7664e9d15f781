"""Telling whether two workers' KV blocks are interchangeable."""

import contextlib
import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from specpool.core.kv_cache import BLOCK_TOKENS
from specpool.errors import StartupError
from specpool.host.cache import cache_folder
from specpool.limits import PROTOCOL
from specpool.models.checkpoint import Checkpoint, read_json
from specpool.models.digests import digest_of
from specpool.models.hub import SHA256
from specpool.spec_decode.proposer import MODEL

# Raise this with any change to the kernels' arithmetic or to a block's layout.
_KV_FORMAT = 2
_HASHING_THREADS = 4


def checkpoint_digest(checkpoint: Checkpoint) -> str:
    """Covers the config, its rope's stretch, every weight and how a draft uses them, and not where they are stored."""
    config = read_json(checkpoint.folder / "config.json")
    method, source = "" if checkpoint.method == MODEL else checkpoint.method, checkpoint.tokenizer_source
    source_config = "" if source is checkpoint else (source.folder / "config.json").read_text()
    return digest_of(config, file_digests(checkpoint), *filter(None, [checkpoint.stretched_to, method, source_config]))


def file_digests(checkpoint: Checkpoint) -> list[str]:
    """The SHA-256 of each weight file that is there. An emulated device has none."""
    with ThreadPoolExecutor(_HASHING_THREADS) as threads:
        return list(threads.map(file_digest, filter(Path.exists, checkpoint.weight_files())))


def kv_id(model_digest: str, *, kernels: str, dtype: str, quantization: str, block_bytes: int, devices: str) -> str:
    versions = PROTOCOL, _KV_FORMAT, BLOCK_TOKENS
    return digest_of(versions, model_digest, kernels, dtype, quantization, block_bytes, devices)[:32]


def file_digest(path: Path) -> str:
    """The file's SHA-256. Working it out takes seconds for each gigabyte, so that is done at most once."""
    # The hub's cache names a large file by it. Only the first link counts: a blob may be a link into a shared store.
    blob = path.readlink() if path.is_symlink() else path
    if blob.parent.name == "blobs" and SHA256.fullmatch(blob.name):
        return blob.name
    with contextlib.suppress(OSError, ValueError, StartupError):
        if SHA256.fullmatch(known := _memo(path).read_text()):
            return known
    stamp = _stamp(path)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with contextlib.suppress(OSError, StartupError):  # a cache that cannot be written costs only time
        if _stamp(path) == stamp:
            _memo(path).write_text(digest)
    return digest


def _memo(path: Path) -> Path:
    return cache_folder("digests-1") / _stamp(path)


def _stamp(path: Path) -> str:
    """Changes with any write to the file, even one that puts its time of modification back."""
    stat = path.stat()
    return digest_of(str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
