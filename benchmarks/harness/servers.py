"""Running a server for the length of a measurement."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence

from harness.models import DRAFT, TARGET
from specpool.host.ports import free_port

START_TIMEOUT_S, STOP_TIMEOUT_S = 900, 10  # starting may include a download
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # urlopen would obey http_proxy on loopback too
_LOG_TAIL_BYTES = 1500


class ServerError(Exception):
    pass


@contextlib.contextmanager
def server(
    command: Sequence[str], port: int, environment: Mapping[str, str], *, shows_output: bool = False
) -> Iterator[None]:
    """Enters once /health answers on loopback. Leaves no process behind, to take cores from the next server."""
    with tempfile.TemporaryFile() as log:
        output, environment = None if shows_output else log, {**os.environ, **environment}
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, process_group=0)
        try:
            deadline_s = time.monotonic() + START_TIMEOUT_S
            while not _healthy(port):
                if process.poll() is not None or time.monotonic() > deadline_s:
                    log.seek(0)
                    tail = log.read()[-_LOG_TAIL_BYTES:].decode(errors="replace")
                    raise ServerError(f"this did not start: {' '.join(command)}\n{tail}")
                time.sleep(0.2)
            yield
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(STOP_TIMEOUT_S)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextlib.contextmanager
def serving(*flags: str, environment: Mapping[str, str] | None = None) -> Iterator[str]:
    """Runs `specpool serve` with the demo's models, and gives its gRPC address."""
    http_port, grpc_port = free_port(), free_port()
    command = [sys.executable, "-m", "specpool", "serve", "--target", TARGET, "--draft", DRAFT, *flags]
    with server([*command, f"--http-port={http_port}", f"--grpc-port={grpc_port}"], http_port, environment or {}):
        yield f"127.0.0.1:{grpc_port}"


def cpu_s(pid: int) -> float:
    """Of all its threads, from the clock that Linux keeps for each process. psutil counts only hundredths."""
    return time.clock_gettime(~pid << 3 | 2)


def _healthy(port: int) -> bool:
    try:
        with DIRECT.open(f"http://127.0.0.1:{port}/health", timeout=5):
            return True
    except OSError:
        return False
