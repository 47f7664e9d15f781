"""Models under s3://BUCKET/PREFIX, and their copies in the cache.

A version is one listing of the prefix: the names, sizes and ETags of the files that a model can have. In the cache:

    objects/DIGEST          an object, fetched once for all the versions that have it
    versions/DIGEST.json    a listing
    versions/DIGEST/        its snapshot, with a link for each file that has been needed so far
    fallback                names the snapshot to use while the store is out of reach
"""

import contextlib
import errno
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from specpool.errors import StartupError
from specpool.host.cache import cache_folder, make_once, write_whole
from specpool.models.bucket import CHANGED, PART_BYTES, Bucket, BucketError, Object
from specpool.models.digests import digest_of
from specpool.models.hub import CONFIG, SMALL_FILES
from specpool.perf.memory import format_size

logger = logging.getLogger(__name__)

_FOLDERS = sorted({re.sub(r"[^/]*$", "", name) for name in SMALL_FILES})
# Only these and the small files ever become paths, so no key can lead out of a snapshot.
_OTHER_FILES = re.compile(r"[^/\0]+\.safetensors|pytorch_model\.bin|mask_embedding\.pt|adapter_config\.json")
_STRAY_ADAPTER = "adapter_model.safetensors"  # a model that has one beside it is refused, as in a folder


class S3Model:
    """The `Remote` for a prefix in a bucket."""

    def __init__(self, source: str) -> None:
        bucket, _, prefix = source.removeprefix("s3://").partition("/")
        if not re.fullmatch(r"[\w.-]{1,255}", bucket, re.ASCII):
            raise StartupError("expected s3://BUCKET/PREFIX, without a host or a key; AWS_ENDPOINT_URL names a host")
        self.name, self._bucket = source, bucket
        self._prefix = prefix if prefix.endswith("/") or not prefix else f"{prefix}/"

    def snapshot(self) -> Path:
        return self._open(CONFIG, [*SMALL_FILES, _STRAY_ADAPTER])

    def adapter(self, config: str, weights: str) -> Path:
        self.note(folder := self._open(config, [weights]))
        return folder

    def fetch(self, snapshot: Path, files: Iterable[str], *, optional: bool = False) -> None:
        """The listing tells which files there are, so `optional` makes no difference."""
        with self._explained():
            stored = json.loads(snapshot.with_suffix(".json").read_bytes())
            listing = {name: Object(*each) for name, each in stored.items()}
            if missing := _missing(snapshot, listing, files):
                with contextlib.closing(Bucket(self._bucket, self._prefix)) as bucket:
                    self._add(bucket, snapshot, listing, missing)

    def note(self, snapshot: Path) -> None:
        root = snapshot.parents[1]
        with contextlib.suppress(OSError):  # the earlier one then stays
            if _fallback(root) != snapshot:
                write_whole(root / "fallback", lambda path: path.write_text(snapshot.name))

    def _open(self, config: str, others: list[str]) -> Path:
        with self._explained(), contextlib.closing(Bucket(self._bucket, self._prefix)) as bucket:
            root = cache_folder("s3-1") / f"{self._bucket:.63}-{digest_of(bucket.endpoint, self._prefix)[:32]}"
            earlier = _fallback(root)
            try:
                snapshot = self._present(bucket, root, config, others)
            except (BucketError, OSError) as error:
                if not (earlier and (earlier / config).exists()):
                    raise
                logger.warning("using the cached copy of %s: %s", self.name, _cause(error))
                return earlier
        # A snapshot that has weights stays the fallback until this one has its own.
        if not (earlier and any(earlier.glob("*.safetensors"))):
            self.note(snapshot)
        return snapshot

    def _present(self, bucket: Bucket, root: Path, config: str, others: list[str]) -> Path:
        listing = _listing(bucket)
        if config not in listing:
            raise BucketError(f"{bucket.endpoint} has no {self._prefix}{config} in {self._bucket}; check the prefix")
        snapshot = root / "versions" / digest_of(listing)[:32]
        snapshot.mkdir(parents=True, exist_ok=True)
        make_once(snapshot.with_suffix(".json"), lambda path: path.write_text(json.dumps(listing)))
        if missing := _missing(snapshot, listing, [*others, config]):
            self._add(bucket, snapshot, listing, missing)
        return snapshot

    def _add(self, bucket: Bucket, snapshot: Path, listing: dict[str, Object], names: list[str]) -> None:
        (objects := snapshot.parents[1] / "objects").mkdir(exist_ok=True)
        paths = {name: objects / digest_of(name, listing[name])[:32] for name in names}
        for name, path in paths.items():
            if listing[name].size_bytes > PART_BYTES and not path.exists():
                logger.info("fetching %s of %s (%s)", name, self.name, format_size(listing[name].size_bytes))
            make_once(path, partial(bucket.download, name, listing[name]))
        # If an upload was under way, the listing itself may have been half of one model and half of another.
        if _listing(bucket) != listing:
            raise BucketError(CHANGED)
        for name, path in paths.items():
            (link := snapshot / name).parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):  # another process has made the same link
                link.symlink_to(os.path.relpath(path, link.parent))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (BucketError, OSError) as error:
            raise StartupError(f"cannot fetch {self.name}: {_cause(error)}") from error


def _listing(bucket: Bucket) -> dict[str, Object]:
    found = (each for folder in _FOLDERS for each in bucket.objects(folder).items())
    return {name: each for name, each in found if name in (CONFIG, *SMALL_FILES) or _OTHER_FILES.fullmatch(name)}


def _missing(snapshot: Path, listing: dict[str, Object], files: Iterable[str]) -> list[str]:
    return [name for name in files if name in listing and not (snapshot / name).exists()]


def _fallback(root: Path) -> Path | None:
    with contextlib.suppress(OSError):
        return root / "versions" / (root / "fallback").read_text()
    return None


def _cause(error: Exception) -> str:
    if not isinstance(error, OSError):
        return str(error)
    folder = cache_folder("s3-1")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk that holds {folder} is full; make room, or set SPECPOOL_CACHE_DIR"
    return f"cannot write to {folder} ({error.strerror}); set SPECPOOL_CACHE_DIR"
