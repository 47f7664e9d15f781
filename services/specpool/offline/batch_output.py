"""A batch's results: one line for each of the input's, in the same order.

The file is its own record of how far the job has come. Each line opens with an id that is made from the model and from
the input line that it answers, so a later run can tell whether the file is its job's, and where to go on.
"""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from specpool.errors import StartupError
from specpool.offline.backlog import Backlog
from specpool.offline.batch_input import Fault, Line

_ID_PREFIX = "batch_req_1"  # ends with the version of how ids are made
_OPENING = b'{"id": "'
_GOOD_ENDING = b'"error": null}\n'


class Outcome(NamedTuple):
    response: dict[str, Any] | None  # None if the line was never sent
    fault: Fault | None


class BatchOutput:
    def __init__(self, path: str, model: str) -> None:
        self.written = self.failed = 0  # lines in the file
        self._path = Path(path).expanduser()
        self._id_prefix = _ID_PREFIX + hashlib.sha256(os.fsencode(model)).hexdigest()[:8]
        self._checked = 0  # positions below this have no stale result in the backlog
        with self._writing(), contextlib.ExitStack() as stack:
            is_new = not self._path.exists()
            self._is_file = is_new or self._path.is_file()  # a pipe or a device cannot be resumed
            self._file = stack.enter_context(self._path.open("a+b" if self._is_file else "ab", buffering=0))
            self._status = os.fstat(self._file.fileno())
            if self._is_file:
                self._lock()
            mode = stat.S_IMODE(self._status.st_mode) & 0o666
            self._backlog = Backlog(self._path.resolve() if self._is_file else None, mode)
            stack.callback(self._backlog.close)
            if is_new:  # whoever has removed the output wants to start again
                self._backlog.clear()
            self._stack = stack.pop_all()

    def resume(self, lines: Iterator[Line]) -> Iterator[Line]:
        """Passes over the lines that the file answers, and takes off a result that a kill has cut short."""
        if not self._is_file:
            return lines
        with self._writing(), open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            end, line = 0, next(lines, None)
            while start := file.read(len(opening := self._opening(line))):
                # A machine that has lost power can leave zeros at a file's end.
                if line is None or not opening.startswith(start.rstrip(b"\0") if self.written else start):
                    raise self._refusal(start, line)
                if not (record := start + file.readline()).endswith(b"\n"):
                    self._file.truncate(end)
                    break
                try:
                    json.loads(record)
                except (ValueError, RecursionError):
                    raise self._refusal(b"", line) from None
                self._count(record)
                end, line = end + len(record), next(lines, None)
        self._backlog.drop(0, self.written - 1)
        return itertools.chain([line], lines) if line else lines

    def recall(self, line: Line) -> bool:
        """Whether an earlier run has left this line's result. Call it for each line, in order, before `add`."""
        record = self._backlog.get(line.position)
        if record and (isinstance(line.content, Fault) or not _answers(record, self._opening(line))):
            self._backlog.drop(line.position, line.position)
            record = None
        self._checked = line.position + 1
        if record and line.position == self.written:
            self._write_backlog()
        return record is not None

    def add(self, line: Line, outcome: Outcome) -> None:
        fault = outcome.fault
        error = fault and {"code": fault.code, "message": f"line {line.number}: {fault.message}", "line": line.number}
        fields = {"id": self._id(line), "custom_id": line.custom_id, "response": outcome.response, "error": error}
        record = json.dumps(fields).encode() + b"\n"
        if line.position == self.written:
            self._write(record)
            self._write_backlog()
        else:
            self._backlog.put(line.position, record)

    def finish(self) -> None:
        if self._is_file:
            with self._writing():
                os.fsync(self._file.fileno())
        self._backlog.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another run-batch is writing {self._path}") from None
        except OSError:  # a file system without such locks. The backlog has one of another kind
            pass

    def _id(self, line: Line) -> str:
        return self._id_prefix + line.digest

    def _opening(self, line: Line | None) -> bytes:
        return _OPENING + (self._id(line) if line else self._id_prefix).encode()

    def _refusal(self, start: bytes, line: Line | None) -> StartupError:
        if start.startswith(self._opening(None)):
            where = f"from line {line.number} on" if line else "and has more lines"
            cause = f"answers another input, or this one before it was changed: it differs {where}"
        elif start.startswith(_OPENING + _ID_PREFIX.encode()):
            cause = "has the answers of another model"
        elif self.written:
            cause = f"has been edited: its line {self.written + 1} is not as run-batch wrote it"
        else:
            cause = "exists, and is not this job's output"
        return StartupError(f"{self._path} {cause}; name another output, or remove it to start again")

    def _write_backlog(self) -> None:
        first = self.written
        while self.written < self._checked and (record := self._backlog.get(self.written)):
            self._write(record)
        if self.written > first:
            self._backlog.drop(first, self.written - 1)

    def _write(self, record: bytes) -> None:
        with self._writing():
            if self._is_file and not (self._path.exists() and os.path.samestat(self._path.stat(), self._status)):
                raise StartupError(f"{self._path} was moved, removed or replaced during the run")
            rest = memoryview(record)
            while rest:
                rest = rest[self._file.write(rest) :]
        self._count(record)

    def _count(self, record: bytes) -> None:
        self.written += 1
        self.failed += not record.endswith(_GOOD_ENDING)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise StartupError(f"cannot write {self._path}: {error.strerror or error}") from error


def _answers(record: bytes, opening: bytes) -> bool:
    """Whether the pool gave it for this very line. A fault that was found without the pool may lie in another line."""
    return record.startswith(opening) and json.loads(record)["response"] is not None
