"""Telling whether a gateway and a target were given the same model. The gateway may not have its weights."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from specpool.models.checkpoint import Checkpoint, read_json
from specpool.models.digests import digest_of

_WINDOW_BYTES, _WINDOWS = 4096, 4  # read from each tensor, since hashing all of a large model takes minutes
_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit
_NOT_THE_MODELS = ("transformers_version", "_name_or_path")


@dataclass(frozen=True)
class Fingerprint:
    """Whatever is not known is empty."""

    config: str = ""
    weights: str = ""
    repository: str = ""
    revision: str = ""
    files: str = ""

    @classmethod
    def of(cls, checkpoint: Checkpoint, file_digests: Sequence[str] = ()) -> "Fingerprint":
        config = read_json(checkpoint.folder / "config.json")
        config = {name: value for name, value in config.items() if name not in _NOT_THE_MODELS}
        tensors: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # a target says what is wrong with them
            tensors = dict(each for path in checkpoint.weight_files() for each in _samples(path))
        hub = re.search(r"/models--([^/]+)/snapshots/([^/]+)$", checkpoint.folder.as_posix())
        repository, revision = (hub[1].lower(), hub[2]) if hub else ("", "")
        files = digest_of(sorted(file_digests))[:32] if file_digests else ""
        return cls(digest_of(config)[:32], digest_of(tensors)[:32] if tensors else "", repository, revision, files)


@dataclass(frozen=True)
class ExpectedModel:
    """What a gateway's --model says that its targets run."""

    source: str
    fingerprint: Fingerprint
    name: str | None  # that it answers under, unless the user chose that

    def difference(self, theirs: Fingerprint, their_name: str) -> str | None:
        """Goes by the best evidence that both have: the weights, the hub's repository, its hashes, or the name."""
        ours = self.fingerprint
        if not (ours.config and theirs.config):
            return None
        if ours.config != theirs.config:
            return "their configs differ"
        if ours.weights and theirs.weights:
            return None if ours.weights == theirs.weights else "their weights differ"
        if ours.repository and theirs.repository:
            if ours.repository != theirs.repository:
                return "they are from different repositories"
            # Without a pin, a commit to the model's card between two pods' starts would stop the pool.
            return "their revisions differ" if "@" in self.source and ours.revision != theirs.revision else None
        if ours.files and theirs.files:
            return None if ours.files == theirs.files else "their weight files are not the hub's"
        if self.name not in (None, their_name):
            return "their names differ, and the gateway has no weights to compare (--served-model-name vouches for it)"
        return None


def _samples(path: Path) -> Iterator[tuple[str, str]]:
    """A digest of each tensor in a safetensors file, so that the way that they are split over files does not count."""
    with path.open("rb", buffering=0) as file:
        if (header_bytes := int.from_bytes(file.read(8), "little")) > _MOST_HEADER_BYTES:
            raise ValueError("not a safetensors file")
        for name, tensor in dict(json.loads(file.read(header_bytes))).items():
            if name != "__metadata__":
                (start, end), digest = tensor["data_offsets"], hashlib.sha256()
                for offset in range(start, end, max((end - start) // _WINDOWS, _WINDOW_BYTES)):
                    file.seek(8 + header_bytes + offset)
                    digest.update(file.read(min(_WINDOW_BYTES, end - offset)))
                yield name, digest.hexdigest()
