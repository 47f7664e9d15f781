"""Telling a child of `specpool serve` that has stalled from one that is loading or busy."""

import contextlib
import http.client
import os
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

_INTERVAL_S = 1.0
_MOST_MISSES = 3  # in a row. A process that wakes from a pause may fail one probe before its loop beats again


@dataclass(frozen=True)
class Health:
    has_loaded: bool = True
    fault: str | None = None


@dataclass(frozen=True)
class Liveness:
    ask: Callable[[float], Health | None]  # takes a timeout in seconds, and returns None if no answer comes
    stall_timeout_s: float


class Watchdog:
    """Probes one process, on a thread of its own, until it ends or `stall` is set."""

    def __init__(self, process: subprocess.Popen[bytes], liveness: Liveness) -> None:
        self.stall: str | None = None
        self._process = process
        self._liveness = liveness
        self._has_loaded = False
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def _watch(self) -> None:
        # Probes are counted rather than seconds, so that a pause of serve itself is not held against its children.
        misses = 0
        while self._process.returncode is None:
            fault = self._probe()
            misses = misses + 1 if fault else 0
            if misses == _MOST_MISSES:
                self.stall = fault
                return
            time.sleep(_INTERVAL_S)

    def _probe(self) -> str | None:
        timeout_s = self._liveness.stall_timeout_s / _MOST_MISSES
        deadline_s = time.monotonic() + timeout_s
        if health := self._liveness.ask(timeout_s):
            self._has_loaded |= health.has_loaded
            return health.fault
        # Imports, downloads and native code can keep a loading process from answering for any length of time.
        if not (self._has_loaded or self._is_stopped()):
            return None
        time.sleep(max(deadline_s - time.monotonic(), 0))  # a refused connection fails at once
        return f"it has answered nothing for {self._liveness.stall_timeout_s:g} s"

    def _is_stopped(self) -> bool:
        if hasattr(os, "waitid"):  # macOS has it from Python 3.13
            with contextlib.suppress(ChildProcessError):  # it has ended
                return os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        return False


def ask_probes(host: str, port: int, timeout_s: float) -> Health | None:
    """Asks a gateway or a worker, at its --metrics-port."""
    with contextlib.suppress(OSError, http.client.HTTPException):
        return Health(not _fault(host, port, "/startupz", timeout_s), _fault(host, port, "/livez", timeout_s))
    return None


def is_ready(host: str, port: int) -> bool:
    with contextlib.suppress(OSError, http.client.HTTPException):
        return not _fault(host, port, "/readyz", 1)
    return False


def _fault(host: str, port: int, path: str, timeout_s: float) -> str | None:
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=timeout_s)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return None if response.status == HTTPStatus.OK else response.read().decode().strip()
