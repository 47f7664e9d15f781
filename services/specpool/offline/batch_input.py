"""A file in OpenAI's batch format, read a line at a time."""

import contextlib
import hashlib
import http.client
import io
import json
import os
import shutil
import sqlite3
import stat
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from specpool.client.addresses import is_this_machine
from specpool.errors import StartupError
from specpool.limits import MAX_BODY_BYTES

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_DOWNLOAD_WAIT_S = 60
_PADDING = " \t\n\ufeff"  # files that have been joined have byte order marks in their middle


class Fault(NamedTuple):
    code: str
    message: str


class Request(NamedTuple):
    route: str
    body: bytes
    model: str | None
    has_deadline: bool


@dataclass(frozen=True, slots=True)
class Line:
    position: int  # among those that are not blank, from 0
    number: int  # as an editor shows it
    digest: str  # of its number and its text
    custom_id: str | None
    content: Request | Fault


class BatchInput:
    def __init__(self, source: str) -> None:
        """`source` is a path or a URL."""
        self.name = source
        self._path: Path | None = None  # unless a copy is read
        with self._reading():
            binary = self._open()
            self._stamp = _stamp(os.fstat(binary.fileno()))
            # Only a byte order mark counts, or one bad first line could decide how all are read.
            encoding = json.detect_encoding(binary.read(4))
            encoding = encoding if encoding in ("utf-16", "utf-32") else "utf-8"
            self._file = io.TextIOWrapper(binary, encoding, errors="surrogateescape")
            self.count = sum(1 for _ in self._texts())

    def lines(self) -> Iterator[Line]:
        """Reads from the start. Only one such pass can be under way."""
        # A database without a name lives in a temporary file, so the ids take no more memory than its cache.
        with self._reading(), contextlib.closing(sqlite3.connect("")) as ids:
            ids.execute("CREATE TABLE ids (digest BLOB PRIMARY KEY, number INTEGER) WITHOUT ROWID")
            for position, (number, text) in enumerate(self._texts()):
                self.check_unchanged()
                raw = text.encode(errors="surrogatepass")
                custom_id, content = _parse(text, len(raw))
                if custom_id is not None:
                    key = _digest(custom_id.encode())
                    if not ids.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, number)).rowcount:
                        (first,) = ids.execute("SELECT number FROM ids WHERE digest = ?", (key,)).fetchone()
                        content = Fault("duplicate_custom_id", f"line {first} has the same custom_id")
                yield Line(position, number, _digest(b"%d %b" % (number, raw)).hex(), custom_id, content)

    def check_format(self) -> None:
        """A file without one good line is of another kind, and is not worth loading a model for."""
        first = None
        for line in self.lines():
            if isinstance(line.content, Request):
                return
            first = first or f"line {line.number}: {line.content.message}"
        if first:
            raise StartupError(
                f"{self.name} is not in OpenAI's batch format, with a JSON request on each line; {first}"
            )

    def check_unchanged(self) -> None:
        with self._reading():
            if self._path and _stamp(self._path.stat()) != self._stamp:
                raise StartupError(f"{self.name} was changed during the run")

    def close(self) -> None:
        self._file.close()

    def _open(self) -> IO[bytes]:
        if self.name.startswith(("http://", "https://")):
            is_local = is_this_machine(urllib.parse.urlsplit(self.name).hostname or "")
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))
            with opener.open(self.name, timeout=_DOWNLOAD_WAIT_S) as reply:
                copy = _copy(reply)
                if getattr(reply, "length", None):
                    raise OSError("the download was cut short")
                return copy
        path = Path(self.name).expanduser()
        if stat.S_ISREG(path.stat().st_mode):
            self._path = path
            return path.open("rb")
        with path.open("rb") as pipe:
            return _copy(pipe)

    def _texts(self) -> Iterator[tuple[int, str]]:
        """The lines that are not blank. Of one that is too long, only enough to tell that."""
        self._file.seek(0)
        number, most = 0, MAX_BODY_BYTES + len(_PADDING)
        while piece := self._file.readline(most):
            number, text = number + 1, piece
            if len(piece) < most:
                text = text.strip(_PADDING)
            while len(piece) == most and not piece.endswith("\n"):
                piece = self._file.readline(most)
            if len(text) == most or text.strip():
                yield number, text

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, http.client.HTTPException, sqlite3.Error) as error:
            raise StartupError(f"cannot read {self.name}: {getattr(error, 'strerror', None) or error}") from error


def _parse(text: str, size_bytes: int) -> tuple[str | None, Request | Fault]:
    if size_bytes > MAX_BODY_BYTES:
        return None, Fault("line_too_large", f"it has more than {MAX_BODY_BYTES >> 20} MiB, the most for a request")
    not_text = None if _is_text(text) else Fault("invalid_encoding", "it is not UTF-8")
    try:
        fields = json.loads(text)
        if not isinstance(fields, dict):
            return None, Fault("invalid_request", "it is not a JSON object with a custom_id, a url and a body")
        if not (isinstance(custom_id := fields.get("custom_id"), str) and _is_text(custom_id)):
            return None, not_text or Fault("invalid_custom_id", "it needs a custom_id that is a string")
        return custom_id, not_text or _request(fields)
    except RecursionError:
        return None, Fault("invalid_json", "it is nested too deep")
    except ValueError as error:
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return None, not_text or Fault("invalid_json", f"it is not JSON ({cause})")


def _request(fields: dict[str, Any]) -> Request | Fault:
    method, route, body = fields.get("method", "POST"), fields.get("url"), fields.get("body")
    if not isinstance(method, str) or method.upper() != "POST":
        return Fault("invalid_method", f"the method must be POST, not {method!r:.80}")
    if route not in ROUTES:
        return Fault("invalid_url", f"the url must be one of {', '.join(ROUTES)}, not {route!r:.80}")
    if not isinstance(body, dict):
        return Fault("invalid_request", "it needs a body that is a JSON object")
    if body.get("stream"):
        return Fault("invalid_request", "an answer in a file cannot be streamed; leave out stream")
    # Half of a surrogate pair goes back to the escape that it was, for the gateway to judge.
    packed = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
    model = body.get("model")
    return Request(route, packed, model if isinstance(model, str) else None, body.get("timeout_s") is not None)


def _is_text(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _copy(stream: IO[bytes]) -> IO[bytes]:
    """For a source that can be read only once."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    shutil.copyfileobj(stream, copy)
    copy.seek(0)
    return copy


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=12).digest()


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
