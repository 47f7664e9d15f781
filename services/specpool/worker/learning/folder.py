"""The versions of one draft model on disk, which several workers may share. Any method may wait, or raise OSError."""

import contextlib
import fcntl
import json
import os
import re
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

from specpool.core.learning.lineup import Lineup
from specpool.errors import StartupError
from specpool.host.cache import remove_partials, write_whole

_FORMAT = 1
_VERSION = re.compile(r"\d{1,9}-[0-9a-f]+")


def prepare(root: Path) -> None:
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"cannot make the folder {root} for --learn: {error.strerror}") from error
    if not os.access(root, os.W_OK | os.X_OK):
        raise StartupError(f"cannot write to the folder {root} for --learn")


class VersionFolder:
    def __init__(self, root: Path, base_digest: str) -> None:
        self.path = root.absolute() / base_digest
        self.staged = self.path / "staged"  # the trainer's
        self._state, self._stamp = self.path / "state.json", {"format": _FORMAT, "base": base_digest}

    def read(self) -> Lineup:
        """Raises ValueError for a state that this release did not write, or that is another base's."""
        try:
            state = json.loads(self._state.read_bytes())
            lineup = Lineup(**state["lineup"] | {"rejected": tuple(state["lineup"]["rejected"])})
            is_sound = all(type(value) is type(getattr(Lineup, name)) for name, value in vars(lineup).items())
            if is_sound and self._stamp.items() <= state.items() and all(map(_VERSION.fullmatch, lineup.versions)):
                return lineup
        except FileNotFoundError:
            return Lineup()
        except (ValueError, TypeError, KeyError):
            pass
        raise ValueError(f"{self._state} is damaged, or is for another model or release; remove it to start again")

    def change(self, old: Lineup, new: Lineup) -> bool:
        """Returns False if another worker has come first. A new candidate is taken from `staged`."""
        if not (lock := self.lock("state")):
            return False
        with lock:
            if self.read() != old:
                return False
            if new.candidate not in ("", old.candidate):
                self.staged.rename(self.path / new.candidate)
            try:
                self._write(new)
            except OSError:
                self._prune(old)
                raise
            self._prune(new)
        return True

    def lock(self, name: str) -> BinaryIO | None:
        """None if another worker has it. It is held until the file is closed, or the process ends."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.suppress(PermissionError):
            self.path.chmod(0o700)  # Kubernetes opens a volume's folders to the pod's group
        file = (self.path / f"{name}.lock").open("ab")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            file.close()
            if isinstance(error, BlockingIOError):
                return None
            raise
        return file

    def _write(self, lineup: Lineup) -> None:
        text = json.dumps(self._stamp | {"lineup": asdict(lineup)}, indent=2)
        remove_partials(self._state)  # under the state's lock, any that are there are a killed worker's
        write_whole(self._state, lambda partial: partial.write_text(text))

    def _prune(self, lineup: Lineup) -> None:
        for path in self.path.iterdir():
            if _VERSION.fullmatch(path.name) and path.name not in lineup.versions:
                shutil.rmtree(path, ignore_errors=True)
