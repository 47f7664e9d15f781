"""The output folder: the result, and below it all that a run needs to resume."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from specpool.errors import StartupError
from specpool.host.cache import flush_to_disk, partials_of, remove_partials, write_whole
from specpool.training.settings import Settings

_VERSION = 1
_RUN, _SCORE = "specpool-training-run", "specpool-training-score"
_DIGESTS = ("target", "draft", "prompts")


def stamp(kind: str) -> dict[str, object]:
    return {"format": kind, "version": _VERSION}


def read_stamped(text: str | bytes, kind: str, path: Path) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except ValueError:
        content = None
    if not isinstance(content, dict) or content.get("format") != kind:
        raise StartupError(f"{path} is damaged, or is not a {kind} file")
    if content.get("version") != _VERSION:
        raise StartupError(f"{path} has version {content.get('version')}, and this specpool reads version {_VERSION}")
    return content


class Folder:
    """One process holds it at a time, until `close`."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self.path, self._work = path, path / "training"
        self.answers, self.lessons = self._work / "answers.jsonl", self._work / "lessons"
        self.checkpoint = self._work / "checkpoint.safetensors"
        self._record, self._score = self._work / "run.json", path / "score.json"
        self._run = stamp(_RUN) | {"settings": asdict(settings)}
        self._published: list[str] = []
        self.spent_s = 0.0  # by earlier processes
        if path.exists() and not path.is_dir():
            raise StartupError(f"{path} is not a folder")
        path.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(path, os.O_RDONLY)
        try:
            self._claim(settings)
        except BaseException:
            self.close()
            raise
        for file in (self._record, self.answers, self.checkpoint):  # a killed run may have been writing one
            remove_partials(file)

    def close(self) -> None:
        os.close(self._lock)

    def score(self) -> dict[str, Any] | None:
        """Only a finished run has one."""
        if self._score.name not in self._published or not self._score.exists():
            return None
        return read_stamped(self._score.read_bytes(), _SCORE, self._score)

    def record(self, spent_s: float) -> None:
        self.spent_s = spent_s
        text = json.dumps(self._run | {"spent_s": spent_s, "published": self._published}, indent=2)
        write_whole(self._record, lambda partial: partial.write_text(text))

    def publish(self, write: Callable[[Path], None], score: Mapping[str, object]) -> dict[str, Any]:
        """Moves in the files that `write` makes and then the score, and drops what only training needed."""
        staging, stamped = self._work / "result", stamp(_SCORE) | dict(score)
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        write(staging)
        names = [*sorted(path.name for path in staging.iterdir()), self._score.name]
        (staging / self._score.name).write_text(json.dumps(stamped, indent=2) + "\n")
        for name in names:
            if name not in self._published and os.path.lexists(self.path / name):
                raise StartupError(f"{self.path / name} is not from this run; move it, and run the command again")
        self._published = names
        self.record(self.spent_s)
        for name in names:
            shutil.copymode(self._record, staging / name)  # safetensors would let no other user read the weights
            flush_to_disk(staging / name)
            (staging / name).replace(self.path / name)
        staging.rmdir()
        self.checkpoint.unlink(missing_ok=True)
        shutil.rmtree(self.lessons, ignore_errors=True)
        return stamped

    def _claim(self, settings: Settings) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another run is using {self.path}") from None
        except OSError:  # a file system without locks
            pass
        if self._record.exists():
            run = read_stamped(self._record.read_bytes(), _RUN, self._record)
            if changes := _changes(run["settings"], asdict(settings)):
                raise StartupError(
                    f"{self.path} holds a run with {changes}; repeat its command, or name another folder"
                )
            self.spent_s, self._published = run["spent_s"], run["published"]
            return
        # A run that was killed as it began leaves these, and a new volume has the last.
        harmless = {self._work, *partials_of(self._record), self.path / "lost+found"}
        if other := next((each for each in self.path.rglob("*") if each not in harmless), None):
            raise StartupError(f"{self.path} holds other files, such as {other.name}; name a new or empty folder")
        self._work.mkdir(exist_ok=True)
        self.record(0.0)


def _changes(old: Mapping[str, object], new: Mapping[str, object]) -> str:
    def change(name: str) -> str:
        flag = f"--{name.replace('_', '-')}"
        if old.get(name) is None:
            return f"no {flag}"
        return f"a different {flag}" if name in _DIGESTS else f"{flag} {old[name]}"

    return " and ".join(change(name) for name in new if old.get(name) != new[name])
