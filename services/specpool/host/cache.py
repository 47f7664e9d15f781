"""Where specpool keeps what it builds or fetches once. Pods on many machines may share it, and die at any moment."""

import contextlib
import fcntl
import glob
import math
import os
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from specpool.errors import StartupError

_VARIABLE = "SPECPOOL_CACHE_DIR"
_MAKING_WAIT_S = 1800  # for another process that is making the same file
_ABANDONED_S = 300  # after its last write. A lock does not tell, since some file systems keep it to one machine


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get(_VARIABLE) or _users_cache()).absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"cannot create {folder} ({error.strerror}); set {_VARIABLE}") from error
    return folder


def share_with_triton() -> None:
    """Triton would use the home folder. It names each kernel by its source and its GPU, and writes it atomically."""
    if os.environ.get(_VARIABLE) and not os.environ.get("TRITON_CACHE_DIR"):
        os.environ["TRITON_CACHE_DIR"] = str(cache_folder("triton"))


def make_once(path: Path, make: Callable[[Path], object]) -> Path:
    """Unless the file is there, has `make` write it. The lock only saves work: the file is whole without it too."""
    if not path.exists():
        with locked(path.with_name(f"{path.name}.lock"), _MAKING_WAIT_S):
            remove_partials(path, written_before_s=time.time() - _ABANDONED_S)
            try:
                if not path.exists():
                    write_whole(path, make, replaces=False)  # on NFS, replacing a file breaks its readers
            except OSError:
                if not path.exists():  # or another process has finished first, and has removed this one's work
                    raise
            remove_partials(path)
    return path


def write_whole(path: Path, write: Callable[[Path], object], *, replaces: bool = True) -> None:
    """Has `write` fill another file, which then takes this one's place."""
    partial = path.with_name(f"{path.name}.{secrets.token_hex(8)}.partial")  # process ids repeat among containers
    try:
        write(partial)
        flush_to_disk(partial)
        if replaces or not path.exists():
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Comes before a rename, or a machine that loses power may leave the name without the content."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def partials_of(path: Path) -> list[Path]:
    """The files that `write_whole` is filling for this one, and those that a killed process has left."""
    return list(path.parent.glob(f"{glob.escape(path.name)}.*.partial"))


def remove_partials(path: Path, written_before_s: float = math.inf) -> None:
    for partial in partials_of(path):
        with contextlib.suppress(OSError):  # it has gone, or is another user's
            if partial.stat().st_mtime < written_before_s:
                partial.unlink()


@contextlib.contextmanager
def locked(path: Path, wait_s: float, *, is_shared: bool = False) -> Iterator[None]:
    """It goes on without the lock after `wait_s`, and where none is to be had."""
    with contextlib.ExitStack() as stack:
        is_held, deadline_s = False, time.monotonic() + wait_s
        with contextlib.suppress(OSError):
            file = stack.enter_context(path.open("a+"))
            while not is_held and time.monotonic() < deadline_s:
                try:
                    fcntl.flock(file, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                    is_held = True
                except BlockingIOError:
                    time.sleep(0.05)
        yield


def _users_cache() -> Path:
    from platformdirs import user_cache_path  # here, so that the GPU tests load on a host that lacks it

    with contextlib.suppress(RuntimeError):  # which newer releases raise, where older ones leave a ~ in the path
        if (path := user_cache_path("specpool")).is_absolute():
            return path
    raise StartupError(f"user {os.getuid()} has no home folder to keep a cache in; set {_VARIABLE}")
