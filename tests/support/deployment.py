"""Real Redis servers, gateways and workers, each a process of its own."""

import asyncio
import contextlib
import multiprocessing
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import redis

import specpool
from specpool.cli import local_redis
from specpool.cli.main import main
from specpool.host.ports import free_port

# Importing torch and transformers takes seconds, so processes are forked from one that has done only that.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [
        "specpool.cli.workers",
        "specpool.cli.gateway",
        "specpool.engine.plain.model",
        "support.deployment",
        "support.patches",
    ]
)
_IDLE_KEYS = {"member", "role", "leases", "device", "turn", "bell"}


def wait_until(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "the condition never came true"
        time.sleep(0.02)
    return value


class RedisServer:
    def __init__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="specpool-test-"))
        self._command, self.url = local_redis.private_server(local_redis.find_server(), self._folder)
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command)
        wait_until(self._answers)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self.kill()
        shutil.rmtree(self._folder)

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()


class Command:
    """One `specpool` command. `patch` runs in the new process first."""

    def __init__(self, folder, *words, patch=None):
        self._log = folder / f"{words[0]}-{secrets.token_hex(4)}.log"
        self._log.touch()
        self.process = _PROCESSES.Process(target=_run, args=([str(word) for word in words], self._log, patch))
        self.process.start()
        self.pid = self.process.pid

    @property
    def log(self):
        return self._log.read_text()

    def wait(self):
        self.process.join(60)
        return self.process.exitcode

    def kill(self):
        self.process.kill()
        self.process.join()


def _run(argv, log, patch):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if patch:
        patch()
    sys.exit(main(argv))


class Deployment:
    """A pool with a gateway, to which a test adds workers."""

    def __init__(self, redis_server, folder, model, *gateway_flags):
        self.redis, self.name, self.model = redis_server, secrets.token_hex(4), model
        self._folder = folder
        self._commands, self._starting = [], []
        self.address, http_port = f"127.0.0.1:{(grpc_port := free_port())}", free_port()
        self.url = f"http://127.0.0.1:{http_port}"
        ports = (f"--grpc-port={grpc_port}", f"--http-port={http_port}")
        self.gateway = self.start("gateway", model, "--served-model-name=tiny", *ports, *gateway_flags)
        self.client = specpool.Client(self.address)

    def start(self, role, model, *flags, patch=None):
        pool = (f"--redis-url={self.redis.url}", f"--pool={self.name}")
        self._commands.append(Command(self._folder, role, f"--model={model}", *pool, *flags, patch=patch))
        return self._commands[-1]

    def add_target(self, *flags, model=None, patch=None):
        # Tests count on drafts being used, though they cannot pay for a tiny model and may be slow on a busy machine.
        return self._add("target", model or self.model, "--speculation=4", "--draft-wait=20", *flags, patch=patch)

    def add_draft(self, model, *flags, patch=None):
        return self._add("draft", model, *flags, patch=patch)

    def _add(self, role, model, *flags, patch):
        kv = [] if str(model).startswith("emulated:") else ["--kv-cache-size=256MiB"]
        self._starting.append(self.start(role, model, "--threads=1", *kv, *flags, patch=patch))
        return self._starting[-1]

    def ready(self):
        def all_joined():
            for command in (self.gateway, *self._starting):
                assert command.process.is_alive(), command.log
            return {command.pid for command in self._starting} <= {worker.pid for worker in self.workers()}

        wait_until(lambda: "listening" in self.gateway.log or not self.gateway.process.is_alive())
        wait_until(all_joined, 240)
        self._starting = []
        return self

    def workers(self, role=None):
        return [worker for worker in self.client.status().workers if role in (None, worker.role)]

    def total(self, counter, role=None):
        return sum(getattr(worker, counter) for worker in self.workers(role))

    def command_of(self, worker):
        return next(command for command in self._commands if command.pid == worker.pid)

    def together(self, requests):
        """Sends (prompt, options) pairs all at once."""

        async def send():
            async with specpool.AsyncClient(self.address) as client:
                return await asyncio.gather(*(client.generate(prompt, **options) for prompt, options in requests))

        return asyncio.run(send())

    def is_idle(self):
        """Whether no request has left anything behind, in Redis or on a worker."""
        kinds = {key.decode().split(":")[2] for key in self.redis.client.keys(f"specpool:{{{self.name}}}:*")}
        return kinds <= _IDLE_KEYS and self.total("kv_blocks_in_use") == self.total("active_requests") == 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        for command in self._commands:
            command.kill()
            print(command.log)
