"""Models from the Hugging Face hub, a mirror of it, or its cache.

Files are asked for by name, because many mirrors lack the routes that list a repository.
"""

import contextlib
import errno
import logging
import os
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RevisionNotFoundError,
)

from specpool.errors import StartupError
from specpool.host.causes import first_line
from specpool.models.head_formats import is_head

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

WEIGHTS, WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
SHA256 = re.compile("[0-9a-f]{64}")
CONFIG, _GENERATION_CONFIG = "config.json", "generation_config.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt")
SMALL_FILES = (  # that a model may have beside its config
    *(_GENERATION_CONFIG, WEIGHT_INDEX, *_VOCABULARIES),
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/default.jinja", "additional_chat_templates/tool_use.jinja"),
)
_WARM_TIMEOUT_S = 5  # for an answer that the cache can do without
_COLD_TIMEOUT_S = 60  # a mirror may have to fetch a file before it answers
_RETRY_WAITS_S = (1, 2, 4, 8)
_RETRIED_BY_THE_LIBRARY = {("HEAD", status) for status in (500, 502, 503, 504)}
_THREADS = 16


@dataclass(frozen=True)
class HubModel:
    """The `Remote` for a repository on the hub."""

    name: str
    revision: str | None = None

    @classmethod
    def named(cls, source: str) -> "HubModel":
        name, _, revision = source.partition("@")
        return cls(name, revision or None)

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def snapshot(self) -> Path:
        cached = None
        try:
            cached = self._cached()
            # Loading only a tokenizer leaves a config and a vocabulary too, and then the hub is worth waiting for.
            is_warm = bool(cached and _has_any(cached, (_GENERATION_CONFIG, WEIGHTS, WEIGHT_INDEX)))
            return self._refresh(is_warm)
        except Exception as error:  # the hub's own errors, its HTTP client's and the disk's
            if not cached:
                raise StartupError(self._explain(error)) from error
            if not isinstance(error, OfflineModeIsEnabled):
                logger.warning("using the cached copy of %s: %s", self, _cause(error))
            return cached

    def fetch(self, snapshot: Path, files: Iterable[str], *, optional: bool = False) -> None:
        lacking = (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN) if optional else (HTTPStatus.NOT_FOUND,)

        def add(file: str) -> None:
            try:
                self._download(file, snapshot.name)
            except Exception as error:
                if _status(error) not in lacking:
                    raise StartupError(f"cannot fetch {file} of {self}: {_cause(error)}") from error

        _for_each(add, files)

    def adapter(self, config: str, weights: str) -> Path:
        try:
            folder = self._download(config, self.revision).parent
        except Exception as error:  # as in `snapshot`; the library has tried the cache already
            raise StartupError(self._explain(error, config)) from error
        self.fetch(folder, [weights], optional=True)
        return folder

    def note(self, snapshot: Path) -> None:
        with contextlib.suppress(Exception):  # the hub's or the disk's; the earlier snapshot then stays the cached one
            self._point_at(snapshot)

    def digests(self, snapshot: Path, files: Iterable[str]) -> list[str]:
        """The SHA-256 of each file, without a download. Empty unless the hub gives them all at once."""

        def ask(file: str) -> str:
            url = hf_hub_url(self.name, file, revision=snapshot.name)
            return get_hf_file_metadata(url, timeout=_WARM_TIMEOUT_S).etag or ""

        with contextlib.suppress(Exception), ThreadPoolExecutor(_THREADS) as threads:
            if all(map(SHA256.fullmatch, found := list(threads.map(ask, files)))):
                return found
        return []

    def _cached(self) -> Path | None:
        config = try_to_load_from_cache(self.name, CONFIG, revision=self.revision)
        folder = Path(config).parent if isinstance(config, str) else None
        return folder if folder and (_has_any(folder, _VOCABULARIES) or is_head(folder)) else None

    def _refresh(self, is_warm: bool) -> Path:
        def ask(file: str, revision: str | None) -> str | None:
            timeout_s = _WARM_TIMEOUT_S if is_warm else max(constants.HF_HUB_ETAG_TIMEOUT, _COLD_TIMEOUT_S)
            url = hf_hub_url(self.name, file, revision=revision)
            head = partial(get_hf_file_metadata, url, timeout=timeout_s, retry_on_errors=not is_warm)
            return (head() if is_warm else _retried(head)).commit_hash

        def add_if_there(file: str) -> None:
            try:
                ask(file, commit)
            except HfHubHTTPError as error:
                # For a file that it lacks, a mirror that is a bucket answers 403, and some proxies 400.
                if isinstance(error, GatedRepoError) or _status(error) not in (400, 403, 404):
                    raise
                if _status(error) == HTTPStatus.FORBIDDEN:
                    logger.warning("going on without %s of %s, to which the hub answers 403", file, self)
            else:
                self._download(file, commit)

        if not (commit := ask(CONFIG, self.revision)):
            raise OSError("its answer names no commit, so it is not a Hugging Face hub")
        _for_each(add_if_there, [f for f in SMALL_FILES if not try_to_load_from_cache(self.name, f, revision=commit)])
        # The config comes last, so that a start that is cut short leaves nothing that passes for a whole snapshot.
        folder = self._download(CONFIG, commit).parent
        # A snapshot that has weights stays the cached one until this has its own.
        if not ((earlier := self._cached()) and any(earlier.glob("*.safetensors"))):
            self._point_at(folder)
        return folder

    def _point_at(self, snapshot: Path) -> None:
        """The library records what a revision stands for whenever it is asked for a file by that revision."""
        if self._cached() != snapshot:
            self._download(CONFIG, self.revision)

    def _download(self, file: str, revision: str | None) -> Path:
        return Path(_retried(partial(hf_hub_download, self.name, file, revision=revision)))

    def _explain(self, error: Exception, config: str = CONFIG) -> str:
        if isinstance(error, HFValidationError):
            return f"unknown model: {self} is neither a folder nor a Hugging Face name"
        if isinstance(error, RevisionNotFoundError):
            return f"{self.name} has no revision {self.revision or 'main'}"
        if _status(error) == HTTPStatus.NOT_FOUND:
            return f"unknown model: {self} is no folder, and {_hub()} has no {config} for it (404)"
        return f"cannot fetch {self}, and it is not in the cache: {_cause(error)}"


def _retried(call: Callable[[], Result]) -> Result:
    """huggingface_hub retries 429, lost connections and the common 5xx to a HEAD. This retries any other 5xx."""
    for wait_s in _RETRY_WAITS_S:
        try:
            return call()
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            refusal = _root(error)
            if not isinstance(refusal, HfHubHTTPError) or _status(refusal) < 500:
                raise
            if (refusal.response.request.method, _status(refusal)) in _RETRIED_BY_THE_LIBRARY:
                raise
            logger.warning("%s answers %d; trying again in %d s", _hub(), _status(refusal), wait_s)
            time.sleep(wait_s)
    return call()


def _cause(wrapped: Exception) -> str:
    error, status = _root(wrapped), _status(wrapped)
    # By the text, as the Xet downloader's errors have no errno.
    if any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT)):
        return f"the disk that holds {constants.HF_HUB_CACHE} is full; make room, or set HF_HOME"
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
        return f"cannot write to {constants.HF_HUB_CACHE} ({error.strerror}); set HF_HOME"
    if isinstance(error, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, GatedRepoError):
        return f"it is gated ({status}): accept its terms on Hugging Face, and set HF_TOKEN"
    causes = {
        401: f"{_hub()} wants a valid token (401): set HF_TOKEN, and check the name, as a wrong one gets this too",
        403: f"{_hub()} forbids it (403): this token, or this mirror, has no access to it",
        429: f"{_hub()} is limiting this client's requests (429); try later, or set HF_TOKEN",
    }
    if status:
        return causes.get(status, f"{_hub()} is failing ({status})" if status >= 500 else f"{_hub()} answers {status}")
    return f"no usable answer from {_hub()} ({first_line(error)})"


def _root(error: Exception) -> BaseException:
    """The library reports a failed HEAD as a file that is missing from the cache."""
    return (isinstance(error, LocalEntryNotFoundError) and error.__cause__) or error


def _status(error: Exception) -> int:
    root = _root(error)
    return root.response.status_code if isinstance(root, HfHubHTTPError) else 0


def _hub() -> str:
    """The hub's address for a message, without any password that HF_ENDPOINT has."""
    return constants.ENDPOINT.partition("://")[2].rpartition("@")[2] or constants.ENDPOINT


def _has_any(folder: Path, files: Iterable[str]) -> bool:
    return any((folder / file).exists() for file in files)


def _for_each(work: Callable[[str], None], files: Iterable[str]) -> None:
    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(work, files))
