"""A pool on this machine for experiments: a private Redis, a gateway, and workers under any policy."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import specpool
from specpool.cli import local_redis
from specpool.cli.supervisor import Supervisor
from specpool.host.ports import free_port

_START_S = 600
_LAUNCHER = (str(Path(__file__).with_name("launcher.py")),)


class Rig:
    def __init__(
        self,
        model: str,
        launcher: Sequence[str] | None = None,
        gateway_launcher: Sequence[str] = ("-m", "specpool"),
        **gateway_flags: object,
    ) -> None:
        self._gateway = [*gateway_launcher, "gateway"]
        self._gateway_flags = gateway_flags
        self._model = model
        self._launcher = launcher or _LAUNCHER
        self._supervisor = Supervisor()
        self._workers = 0
        self._port = free_port()
        self.address = f"127.0.0.1:{self._port}"
        self.client = specpool.Client(self.address, max_retries=0)
        self.redis_url = self._supervisor.start_redis(local_redis.find_server())

    def add(self, role: str, policy: str = "pooled", **flags: object) -> None:
        """Starts a worker, with the rig's model unless `flags` names another."""
        self._start_worker(role, [policy, role, *self._options(flags)])
        self._workers += 1

    def workers(self, role: str, local_drafts: int = 0) -> list[specpool.WorkerStatus]:
        """Waits until every worker has joined."""
        count = self._workers + local_drafts
        self._supervisor.wait_for("the workers", _START_S, lambda: self._count_joined() == count)
        return [worker for worker in self.client.status().workers if worker.role == role]

    def __enter__(self) -> Self:
        flags = {"grpc_port": self._port, "http_port": 0, "max_requests": 100_000, "log_level": "warning"}
        self._supervisor.start("gateway", [sys.executable, *self._gateway, *self._options(flags | self._gateway_flags)])
        return self

    def __exit__(self, *exception: object) -> None:
        self.client.close()
        self._supervisor.__exit__()

    def _start_worker(self, role: str, words: list[str]) -> None:
        self._supervisor.start(role, [sys.executable, *self._launcher, *words])

    def _count_joined(self) -> int:
        return len(self.client.status().workers)

    def _options(self, flags: Mapping[str, object]) -> list[str]:
        """A flag that is None keeps the command's own default."""
        flags = {"model": self._model, "redis_url": self.redis_url, "drain_timeout": 0, **flags}
        return [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items() if value is not None]
