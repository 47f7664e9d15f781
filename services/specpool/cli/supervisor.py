"""The child processes of `specpool serve`."""

import contextlib
import logging
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from specpool.cli import janitor, local_redis
from specpool.cli.watchdog import Health, Liveness, Watchdog
from specpool.cluster.address import PoolAddress, check_redis
from specpool.errors import SpecpoolError, StartupError

logger = logging.getLogger(__name__)

_REDIS, _REDIS_START_S = "Redis server", 30
_CHECK_S, _PROGRESS_S = 0.1, 15
_STOP_GRACE_S = 3.0
_MOST_FALSE_STARTS = 4  # restarts in a row that never serve
# Restarts in a row that serve for less than _SOUND_S. One fatal request can cause three.
_MOST_CRASHES, _SOUND_S = 20, 5.0
_LONGEST_TEMP_PATH = 70  # a Unix socket's whole path must fit in about 100 bytes


@dataclass
class _Child:
    name: str
    command: list[str]
    environment: Mapping[str, str] | None
    process: subprocess.Popen[bytes]
    is_serving: Callable[[], bool]
    liveness: Liveness | None
    watchdog: Watchdog | None = None
    crashes: int = 0
    false_starts: int = 0
    serving_since_s: float | None = None

    def watch(self) -> None:
        self.watchdog = Watchdog(self.process, self.liveness) if self.liveness else None

    def has_ended(self) -> bool:
        """Kills it if it has stalled. It may take a while yet to end, and to give up its ports and memory."""
        if self.watchdog and self.watchdog.stall:
            self.process.kill()
        return self.process.poll() is not None

    def ending(self) -> str:
        code = self.process.returncode
        if self.watchdog and self.watchdog.stall:
            return f"the {self.name} (pid {self.process.pid}) stalled ({self.watchdog.stall}) and was killed"
        if code >= 0:
            return f"the {self.name} (pid {self.process.pid}) exited with status {code}"
        hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
        return f"the {self.name} (pid {self.process.pid}) was ended by signal {-code}{hint}"


class Supervisor:
    """Children run in the janitor's process group, so a Ctrl-C reaches only serve, which stops them in order."""

    def __init__(self) -> None:
        parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH else "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="specpool-", dir=parent))  # only its owner can open it
        command = [sys.executable, "-I", "-S", janitor.__file__, str(self.folder)]
        self._janitor = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
        self._children: list[_Child] = []

    def start(
        self,
        name: str,
        command: list[str],
        environment: Mapping[str, str] | None = None,
        is_serving: Callable[[], bool] = lambda: True,
        liveness: Liveness | None = None,
    ) -> None:
        child = _Child(name, command, environment, self._spawn(command, environment), is_serving, liveness)
        self._children.append(child)
        child.watch()

    def start_redis(self, program: str, stall_timeout_s: float | None = None) -> str:
        """Returns its URL once it answers."""
        command, url = local_redis.private_server(program, self.folder)

        def ask(timeout_s: float) -> Health | None:
            with contextlib.suppress(SpecpoolError):
                check_redis(PoolAddress(f"{url}?socket_timeout={timeout_s}"))
                return Health()
            return None

        self.start(_REDIS, command, liveness=Liveness(ask, stall_timeout_s) if stall_timeout_s else None)
        self.wait_for("Redis", _REDIS_START_S, lambda: ask(_REDIS_START_S) is not None)
        return url

    def wait_for(self, what: str, timeout_s: float, is_ready: Callable[[], bool]) -> None:
        started_s = reported_s = time.monotonic()
        while time.monotonic() - started_s < timeout_s:
            self._require_all_running()
            with contextlib.suppress(SpecpoolError):
                if is_ready():
                    return
            if time.monotonic() - reported_s > _PROGRESS_S:
                reported_s = time.monotonic()
                logger.info("waiting for %s (%.0f s)", what, reported_s - started_s)
            time.sleep(_CHECK_S)
        raise StartupError(f"gave up waiting for {what} after {timeout_s} s")

    def _require_all_running(self) -> None:
        for child in self._children:
            if child.has_ended():
                raise StartupError(f"{child.ending()} while starting; any message of its own is above")

    def restart_the_failed(self) -> None:
        for child in self._children:
            if child.has_ended():
                child.crashes, child.serving_since_s = child.crashes + 1, None
                if child.crashes > _MOST_CRASHES or child.false_starts == _MOST_FALSE_STARTS:
                    loop = f"{child.crashes - 1} restarts have not kept it up, so giving up"
                    raise StartupError(f"{child.ending()}; {loop}; any message of its own is above")
                child.false_starts += 1
                logger.warning("%s; starting it again", child.ending())
                child.process = self._spawn(child.command, child.environment)
                child.watch()
            elif child.false_starts:
                if child.is_serving():
                    child.false_starts, child.serving_since_s = 0, time.monotonic()
            elif child.serving_since_s and time.monotonic() - child.serving_since_s > _SOUND_S:
                child.crashes, child.serving_since_s = 0, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # Redis goes last, so that the others can leave the pool.
        for last in (False, True):
            processes = [child.process for child in self._children if (child.name == _REDIS) == last]
            deadline_s = time.monotonic() + _STOP_GRACE_S
            for process in processes:
                process.terminate()
            for process in processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline_s - time.monotonic(), 0))
                process.kill()
                process.wait()
        self._janitor.communicate(b"stopped")

    def _spawn(self, command: list[str], environment: Mapping[str, str] | None) -> subprocess.Popen[bytes]:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, process_group=self._janitor.pid)
