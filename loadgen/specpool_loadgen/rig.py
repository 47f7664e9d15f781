"""A pool on this machine for experiments: a private Redis, a gateway, and workers under any policy."""

import contextlib
import sys
import time
from collections.abc import Callable, Mapping
from typing import Self

import specpool
from specpool.cli import local_redis
from specpool.cli.supervisor import Supervisor
from specpool.errors import SpecpoolError, StartupError
from specpool.host.ports import free_port
from specpool.pool.scripts import PoolAddress, check_redis

_START_S = 600


class Rig:
    def __init__(self, model: str) -> None:
        self._model = model
        self._supervisor = Supervisor()
        self._workers = 0
        self._port = free_port()
        self.address = f"127.0.0.1:{self._port}"
        self.client = specpool.Client(self.address)
        command, self.redis_url = local_redis.private_server(local_redis.find_server(), self._supervisor.folder)
        self._supervisor.start("Redis server", command)

    def add(self, role: str, policy: str = "pooled", **flags: object) -> None:
        """Starts a worker, with the rig's model unless `flags` names another."""
        self._start(role, ["-m", "specpool_loadgen.baselines", policy, role], flags)
        self._workers += 1

    def workers(self, role: str) -> list[specpool.WorkerStatus]:
        """Waits until every worker has joined."""
        self._wait(lambda: len(self.client.status().workers) == self._workers)
        return [worker for worker in self.client.status().workers if worker.role == role]

    def __enter__(self) -> Self:
        self._wait(self._redis_answers)
        flags = {"grpc_port": self._port, "http_port": 0, "max_requests": 100_000}
        self._start("gateway", ["-m", "specpool", "gateway"], flags)
        return self

    def __exit__(self, *exception: object) -> None:
        self.client.close()
        self._supervisor.__exit__()

    def _redis_answers(self) -> bool:
        check_redis(PoolAddress(self.redis_url))
        return True

    def _start(self, name: str, words: list[str], flags: Mapping[str, object]) -> None:
        flags = {"model": self._model, "redis_url": self.redis_url, **flags}
        options = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items() if value is not None]
        self._supervisor.start(name, [sys.executable, *words, *options])

    def _wait(self, condition: Callable[[], bool]) -> None:
        deadline_s = time.monotonic() + _START_S
        while time.monotonic() < deadline_s:
            self._supervisor.require_all_running()
            with contextlib.suppress(SpecpoolError):
                if condition():
                    return
            time.sleep(0.1)
        raise StartupError(f"the rig did not start within {_START_S} s")
