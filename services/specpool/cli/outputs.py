"""The files that a command writes its results to."""

import json
import os
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path

from specpool.errors import StartupError


def writable(text: str) -> Path:
    """Checked before a long run, so that its result is not lost."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise StartupError(f"cannot write {path}")
    return path


class Outputs:
    """Made before a long run, so that its results are not lost to a wrong path."""

    def __init__(self, args: Namespace, *flags: str) -> None:
        self._as_json = args.json
        self._paths = {flag: writable(text) for flag in ("output", "html", *flags) if (text := getattr(args, flag))}
        profiles = getattr(args, "profile", None) or []
        given = [getattr(args, flag, None) for flag in ("prompts", "measurements")]
        given += [profiles] if isinstance(profiles, str) else profiles
        taken = {Path(text.removeprefix("emulated:")).expanduser().resolve() for text in given if text}
        for path in self._paths.values():
            if path.resolve() in taken:
                raise StartupError(f"{path} is named twice, so it would be overwritten")
            taken.add(path.resolve())

    def report(self, result: Mapping[str, object], text: str) -> None:
        as_json = json.dumps(result, indent=2)
        try:
            self.write("output", lambda: as_json + "\n")
        finally:
            print(as_json if self._as_json else text)

    def write(self, flag: str, content: Callable[[], str]) -> None:
        if path := self._paths.get(flag):
            try:
                path.write_text(content(), encoding="utf-8", errors="replace")
            except OSError as error:
                raise StartupError(f"cannot write {path}: {error.strerror}") from error
