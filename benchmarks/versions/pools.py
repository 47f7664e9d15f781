"""One version's pool on emulated devices: Redis, a gateway and workers, each a process that can be signalled."""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import specpool
from harness.servers import cpu_s
from specpool.cli import local_redis
from specpool.host.ports import free_port
from versions.devices import LIMITS, FlatDevice
from versions.proxy import Proxy
from versions.trees import Tree

MODEL = "emulated:rtx4090-qwen3-assumed-3ms-draft"
K = 4  # fixed, so that a draft worker is in use at every load, and both versions run the same rounds
EVERY_DRAFT = {"draft-wait": 30}  # a round that gave up on its draft would be another, cheaper kind
_SETTLE_S = 180
_LOG_TAIL_BYTES = 1500


@dataclass(frozen=True)
class Layout:
    targets: int = 1
    drafts: int = 1
    target_flags: Mapping[str, object] = field(default_factory=dict)
    api_keys: Sequence[str] = ()
    has_proxy: bool = False
    device: FlatDevice | None = None  # in place of MODEL


class Process:
    def __init__(self, role: str, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self.role = role
        self._command = command
        self._environment = environment
        self._log = log
        self.start()

    @property
    def pid(self) -> int:
        return self._child.pid

    def start(self) -> None:
        with self._log.open("ab") as log:
            self._child = subprocess.Popen(self._command, env=self._environment, stdout=log, stderr=log)

    def signal(self, number: int) -> None:
        self._child.send_signal(number)

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()

    def cpu_s(self) -> float:
        return cpu_s(self.pid)

    def check_alive(self) -> None:
        if self._child.poll() is not None:
            tail = self._log.read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace")
            raise RuntimeError(f"this ended with status {self._child.returncode}: {' '.join(self._command)}\n{tail}")


class Pool:
    def __init__(self, tree: Tree, layout: Layout, stack: contextlib.AsyncExitStack) -> None:
        """Starts the processes, which `stack` ends."""
        self.tree = tree
        self.processes: list[Process] = []
        self._stack = stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command, url = local_redis.private_server(local_redis.find_server(), self._folder)
        self._start("redis", command)
        self.proxy = Proxy(Path(url.removeprefix("unix://")))
        if layout.has_proxy:
            stack.enter_context(self.proxy.listening(self._folder / "proxy.sock"))
            url = f"unix://{self._folder}/proxy.sock"
        self.redis_url = url
        model, limits = (layout.device.model(self._folder), LIMITS) if layout.device else (MODEL, {})

        def member(role: str, flags: Mapping[str, object], *further: str) -> None:
            flags = {"model": model, "redis-url": url, "log-level": "warning", **flags}
            words = [f"--{name}={value}" for name, value in flags.items()]
            self._start(role, [sys.executable, "-m", "specpool", role, *words, *further])

        self._port = free_port()
        member("gateway", {"grpc-port": self._port, "http-port": 0}, *(f"--api-key={key}" for key in layout.api_keys))
        for _ in range(layout.targets):
            member("target", {"speculation": K if layout.drafts else "off", **limits, **layout.target_flags})
        for _ in range(layout.drafts):
            member("draft", limits)
        self.client = self.connect(layout.api_keys[0] if layout.api_keys else None)

    def connect(self, api_key: str | None) -> specpool.AsyncClient:
        client = specpool.AsyncClient(f"127.0.0.1:{self._port}", api_key=api_key, max_retries=0)
        self._stack.push_async_callback(client.close)
        return client

    def process(self, role: str) -> Process:
        return next(process for process in self.processes if process.role == role)

    async def target(self) -> specpool.WorkerStatus:
        """Of a pool with just one."""
        (target,) = (worker for worker in (await self.client.status()).workers if worker.role == "target")
        return target

    async def settle(self) -> None:
        """Waits until the pool lists exactly the running workers, and holds no request."""
        pids = sorted(process.pid for process in self.processes if process.role in ("target", "draft"))
        deadline_s = time.monotonic() + _SETTLE_S
        while time.monotonic() < deadline_s:
            for process in self.processes:
                process.check_alive()
            with contextlib.suppress(specpool.UnavailableError, specpool.DeadlineExceededError):
                status = await self.client.status()
                is_idle = not status.requests and not any(worker.active_requests for worker in status.workers)
                if status.ready and is_idle and sorted(worker.pid for worker in status.workers) == pids:
                    return
            await asyncio.sleep(0.1)
        raise RuntimeError(f"the pool of {self.tree.name} was not whole and idle within {_SETTLE_S} s")

    def _start(self, role: str, command: Sequence[str]) -> None:
        log = self._folder / f"{len(self.processes)}-{role}.log"
        self.processes.append(process := Process(role, command, os.environ | self.tree.environment, log))
        self._stack.callback(process.kill)


@contextlib.asynccontextmanager
async def running(trees: Sequence[Tree], layout: Layout) -> AsyncIterator[list[Pool]]:
    """A pool of each version, ready and idle."""
    async with contextlib.AsyncExitStack() as stack:
        pools = [Pool(tree, layout, stack) for tree in trees]
        for pool in pools:
            await pool.settle()
        yield pools
