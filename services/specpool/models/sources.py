"""Where a model's or an adapter's files come from: a folder, the hub or a bucket."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from specpool.errors import StartupError
from specpool.models.hub import HubModel


class Remote(Protocol):
    """Files that are fetched into a cache. A snapshot is a folder there, with files of one version only."""

    @property
    def name(self) -> str: ...

    def snapshot(self) -> Path:
        """A folder with all of a model but its weights. It is the present version, or else the one in the cache."""

    def fetch(self, snapshot: Path, files: Iterable[str], *, optional: bool = False) -> None:
        """Adds files to a snapshot. One that the source lacks stays missing."""

    def note(self, snapshot: Path) -> None:
        """Makes it the one to use while the source is out of reach."""

    def adapter(self, config: str, weights: str) -> Path:
        """A snapshot with those two files of an adapter, as far as the source has them."""


def remote(source: str, kind: str = "model") -> Remote | None:
    """Returns None if the source is a local folder."""
    if source.startswith("s3://"):
        from specpool.models.s3 import S3Model  # so that only those who use a bucket need botocore

        return S3Model(source)
    path = Path(source).expanduser()
    if path.is_dir():
        return None
    if "://" in source:
        raise StartupError(f"unknown {kind}: the only URL that can name one is s3://BUCKET/PREFIX")
    if source.startswith((".", "/", "~")) or path.exists():
        raise StartupError(f"unknown {kind}: {source} is not a folder")
    return HubModel.named(source)
