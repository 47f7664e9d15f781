"""Lets workers that start together on one machine time themselves while none of the others is loading."""

import contextlib
import fcntl
import time
from collections.abc import Iterator

from specpool.host.cache import cache_folder

_LONGEST_WAIT_S = 300  # after that, live timings have to correct a disturbed profile


@contextlib.contextmanager
def using_the_cores(*, alone: bool) -> Iterator[None]:
    with (cache_folder("locks") / "cores").open("a") as file:
        deadline_s = time.monotonic() + _LONGEST_WAIT_S
        while time.monotonic() < deadline_s:
            try:
                fcntl.flock(file, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.05)
            except OSError:  # a file system without locks
                break
            else:
                break
        yield
