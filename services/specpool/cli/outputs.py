"""The files that a command writes its results to."""

import contextlib
import hashlib
import json
import os
import secrets
import stat
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path

from specpool.errors import StartupError
from specpool.host.cache import cache_folder


class OutputFile:
    """Made before a long run, so that neither the run's result nor a file of the user's is lost to a wrong path.

    Without --force it replaces a file only if the same command and flag wrote it, and nobody has changed it since. A
    mark inside the file would survive an edit, so a digest of what was written is kept in the cache folder.
    """

    def __init__(self, args: Namespace, flag: str) -> None:
        self.path = path = Path(getattr(args, flag)).expanduser()
        self._writer, self._force = f"{args.command} --{flag}", args.force
        if not _is_writable(path):
            raise StartupError(f"cannot write {path}")
        if not _is_standard_stream(path) and self._is_foreign():
            raise StartupError(
                f"{path} exists, and is not as `specpool {self._writer}` wrote it; "
                "name another file, or replace it with --force"
            )

    def write(self, text: str, *, private: bool = False) -> None:
        """Only its owner can read a `private` file."""
        content, mode = text.encode(errors="replace"), 0o600 if private else 0o666
        try:
            if _is_standard_stream(self.path):
                sys.stdout.flush()
                with self.path.open("ab") as stream:
                    stream.write(content)
                return
            if self._is_foreign():
                spare = self.path.with_name(f"{self.path.stem}.{secrets.token_hex(3)}{self.path.suffix}")
                _create(spare, content, mode)
                raise StartupError(f"{self.path} was changed during the run, so the result is in {spare}")
            if self.path.exists():
                self._replace(content, mode)
            else:
                _create(self.path.resolve(), content, mode)
        except OSError as error:
            raise StartupError(f"cannot write {self.path}: {error.strerror}") from error
        with contextlib.suppress(OSError, StartupError):  # without the record, the next run asks for --force
            self._record().write_text(self._digest(content))

    def _replace(self, content: bytes, most_mode: int) -> None:
        """In one step where that is possible, since the disk may be full, and an emulated device may be reading."""
        old, real = self.path.stat(), self.path.resolve()
        mode = stat.S_IMODE(old.st_mode) & most_mode
        if stat.S_ISREG(old.st_mode) and old.st_size and os.access(real.parent, os.W_OK):
            partial = real.with_name(f".specpool-{secrets.token_hex(4)}")
            try:
                _create(partial, content, mode)
                with contextlib.suppress(OSError):  # a file that is mounted by itself cannot be renamed over
                    partial.replace(real)
                    return
            finally:
                partial.unlink(missing_ok=True)
        if stat.S_ISREG(old.st_mode):
            with contextlib.suppress(PermissionError):  # it is another user's
                real.chmod(mode)
        self.path.write_bytes(content)

    def _is_foreign(self) -> bool:
        """An empty file, a pipe and a device have nothing to lose."""
        if self._force or not (self.path.is_file() and self.path.stat().st_size):
            return False
        try:
            return self._record().read_text() != self._digest(self.path.read_bytes())
        except (OSError, StartupError):
            return True

    def _record(self) -> Path:
        return cache_folder("written") / hashlib.sha256(bytes(self.path.resolve())).hexdigest()

    def _digest(self, content: bytes) -> str:
        return f"{self._writer} {hashlib.sha256(content).hexdigest()}"


class Outputs:
    """The files of `bench`, `simulate` or `advise`. Not even --force lets one replace an input, or another output."""

    def __init__(self, args: Namespace, *flags: str) -> None:
        self._as_json = args.json
        wanted = [flag for flag in ("output", "html", *flags) if getattr(args, flag)]
        profiles = getattr(args, "profile", None) or []
        given = [getattr(args, flag, None) for flag in ("prompts", "measurements")]
        given += [profiles] if isinstance(profiles, str) else profiles
        taken = {os.path.realpath(Path(text.removeprefix("emulated:")).expanduser()) for text in given if text}
        for path in (Path(getattr(args, flag)).expanduser() for flag in wanted):
            if os.path.realpath(path) in taken:
                raise StartupError(f"{path} is named twice, so it would be overwritten")
            taken.add(os.path.realpath(path))
        self._files = {flag: OutputFile(args, flag) for flag in wanted}
        self._failures: list[str] = []

    def report(self, result: Mapping[str, object], text: str) -> None:
        as_json = json.dumps(result, indent=2)
        self.write("output", lambda: as_json + "\n")
        print(as_json if self._as_json else text)

    def write(self, flag: str, content: Callable[[], str], *, private: bool = False) -> None:
        """A failure waits for `finish`, so that it does not cost the other results too."""
        try:
            if file := self._files.get(flag):
                file.write(content(), private=private)
        except StartupError as error:
            self._failures.append(str(error))

    def finish(self) -> None:
        if self._failures:
            raise StartupError("; ".join(self._failures))


def _is_writable(path: Path) -> bool:
    try:
        if path.exists():
            return not path.is_dir() and os.access(path, os.W_OK)
        return (folder := path.resolve().parent).is_dir() and os.access(folder, os.W_OK)
    except (OSError, RuntimeError):  # such as a name that is too long, or a loop of links
        return False


def _is_standard_stream(path: Path) -> bool:
    """The shell may have led it into a file, which has what the command has printed so far."""
    return str(path) in ("/dev/stdout", "/dev/stderr")


def _create(path: Path, content: bytes, mode: int) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
