"""A `specpool serve` that only the process that starts it can use, and that ends with that process."""

import contextlib
import http.client
import logging
import os
import secrets
import subprocess
import sys
import threading
import time
import weakref
from argparse import ArgumentParser
from collections import deque
from collections.abc import Sequence
from http import HTTPStatus
from typing import IO

from specpool.errors import StartupError
from specpool.host.ports import free_port
from specpool.offline import keeper

logger = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_CHECK_S, _ASK_S, _LAST_WORDS_S = 0.1, 5.0, 2.0
_ERROR_MARK = ": error: "  # in the last line of a command that fails
_MOST_ERROR_LINES = 20
# Those of serve's flags that say where a pool is, and who may use it.
_ACCESS_FLAGS = (
    *("host", "port", "http-port", "grpc-port", "pool", "api-key", "api-key-dir", "allow-anonymous"),
    *("allowed-origins", "allowed-hosts", "tls-cert", "tls-key", "ssl-certfile", "ssl-keyfile"),
)


class PrivatePool:
    def __init__(self, flags: Sequence[str]) -> None:
        """`flags` are serve's, with hyphens, and name the model with --target.

        Returns once the pool is ready. serve has the deadlines for that, and ends when it misses one.
        """
        self.key = secrets.token_urlsafe(32)
        self._http_port, grpc_port = free_port(), free_port()
        self.url, self.address = f"http://{_HOST}:{self._http_port}", f"{_HOST}:{grpc_port}"
        own = {"host": _HOST, "http-port": self._http_port, "grpc-port": grpc_port, "pool": secrets.token_hex(8)}
        serve = [sys.executable, "-P", "-m", "specpool", "serve", "--log-level=warning"]
        serve += [f"--{name}={value}" for name, value in own.items()]
        hidden = {"SPECPOOL_API_KEYS": self.key}  # other users can read a command line
        for word in _without_access_flags(flags):
            if word.startswith("--redis-url="):  # which may have a password
                hidden["SPECPOOL_REDIS_URL"] = word.partition("=")[2]
            else:
                serve.append(word)
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", keeper.__file__, str(os.getpid()), *serve],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | hidden,
            start_new_session=True,  # a Ctrl-C in an interactive Python must not end the pool
        )
        self._stop = weakref.finalize(self, _stop, self._process, os.getpid())
        self._errors = deque[str](maxlen=_MOST_ERROR_LINES)
        self._relay = threading.Thread(target=_relay, args=(self._process.stdout, self._errors), daemon=True)
        self._relay.start()
        try:
            while not self._is_ready():
                self.check()
                time.sleep(_CHECK_S)
        except BaseException:
            self.close()
            raise

    def check(self) -> None:
        """Raises if the pool has ended, with serve's own reason."""
        if not self._stop.alive:
            raise StartupError("the pool has been closed")
        if (status := self._process.poll()) is not None:
            self._relay.join(_LAST_WORDS_S)
            cause = "\n  ".join(list(self._errors)) or f"its status is {status}, and any message of its own is above"
            raise StartupError(f"the pool has stopped: {cause}")

    def close(self) -> None:
        self._stop()

    def _is_ready(self) -> bool:
        connection = http.client.HTTPConnection(_HOST, self._http_port, timeout=_ASK_S)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            connection.request("GET", "/health")
            return connection.getresponse().status == HTTPStatus.OK
        return False


def _without_access_flags(flags: Sequence[str]) -> list[str]:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    for name in _ACCESS_FLAGS:
        parser.add_argument(f"--{name}", dest=name, nargs="*")
    given, others = parser.parse_known_args(flags)
    if names := [f"--{name}" for name, value in vars(given).items() if value is not None]:
        logger.warning("this pool is private, so it does without %s", ", ".join(names))
    return others


def _relay(log: IO[bytes], errors: deque[str]) -> None:
    """Copies the log to `sys.stderr`, which a notebook or a progress bar may have replaced."""
    is_in_error = False
    with log:
        for line in (raw.decode(errors="replace") for raw in log):
            if line.startswith("specpool") and _ERROR_MARK in line:
                is_in_error = True
                errors.append(line.partition(_ERROR_MARK)[2].strip())
            elif is_in_error := is_in_error and line.startswith(" "):
                errors.append(line.strip())
            with contextlib.suppress(OSError, ValueError):  # the pool would block if nobody read on
                sys.stderr.write(line)


def _stop(process: subprocess.Popen[bytes], owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a fork's exit leaves the pool alone
        process.terminate()
        process.wait()
