"""The processes of one worker: itself, and under tensor parallelism a follower for each further device.

Rank 0 decides everything. It hands each step to the followers and begins its own under one lock, and a follower
begins steps in the order that they come. Collectives and transfers are thus issued in one order on every rank, so no
rank can be in one while its neighbour waits in another. Their ends are awaited outside the lock, so they overlap.
"""

import contextlib
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from specpool.errors import StartupError

logger = logging.getLogger(__name__)

# The part whose steps have collectives. If one fails on a rank, the others may never finish it.
COLLECTIVE = "shard"

_MOST_UNFINISHED = 6  # two passes and one that tests for damage, two chunks of a transfer, and a copy to the host


class Later(NamedTuple):
    """What a step returns if it has only begun."""

    finish: Callable[[], Any]


@dataclass
class Rank:
    index: int = 0
    count: int = 1
    parts: dict[str, Any] = field(default_factory=dict)

    def begin(self, part: str, method: str, args: tuple[Any, ...]) -> Any:
        if method == "__init__":  # from Ranks.build, with the factory first
            self.parts[part] = args[0](self, *args[1:])
            return None
        return getattr(self.parts[part], method)(*args)


class Ranks:
    """Any thread may call these. Results come as a list, with rank 0's first."""

    def __init__(self, count: int = 1) -> None:
        self.own = Rank(0, count)
        self._followers = [_Follower(index, count) for index in range(1, count)]
        self._order = threading.Lock() if self._followers else contextlib.nullcontext()

    def build(self, part: str, factory: Callable[..., Any], *args: Any) -> Any:
        """Makes `factory(rank, *args)` on every rank, and returns this one's."""
        self.call(part, "__init__", factory, *args)
        return self.own.parts[part]

    def call(self, part: str, method: str, *args: Any) -> list[Any]:
        return self.issue(part, method, *args)()

    def issue(self, part: str, method: str, *args: Any) -> Callable[[], list[Any]]:
        """Returns what to call for the results."""
        with self._order:
            futures = [follower.send(part, method, args) for follower in self._followers]
            try:
                begun = self.own.begin(part, method, args)
            except Exception as error:
                if part == COLLECTIVE:
                    raise
                begun = Later(partial(_raise, error))

        def finish() -> list[Any]:
            try:
                own = begun.finish() if isinstance(begun, Later) else begun
            finally:
                wait(futures)  # the caller's blocks must stay pinned until no rank uses them
            return [own, *(future.result() for future in futures)]

        return finish


def give_up(cause: str) -> NoReturn:
    """A worker whose device or ranks have failed cannot serve. Its lease runs out, and its requests go on elsewhere."""
    logger.critical("%s; the worker ends", cause)
    os._exit(1)


class _Follower:
    def __init__(self, index: int, count: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            entry = "from specpool.runner.ranks import follow; follow()"
            command = [sys.executable, "-P", "-c", entry, str(index), str(count), str(theirs.fileno())]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self._index = index
        self._connection = Connection(ours.detach())  # private to the two processes, so pickles are safe
        self._tickets = itertools.count()
        self._unanswered: dict[int, Future[Any]] = {}
        threading.Thread(target=self._listen, name=f"rank-{index}", daemon=True).start()

    def send(self, part: str, method: str, args: tuple[Any, ...]) -> Future[Any]:
        future = self._unanswered[ticket := next(self._tickets)] = Future()
        with contextlib.suppress(OSError):  # the listener ends the worker
            self._connection.send((ticket, part, method, args))
        return future

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                ticket, result, error = self._connection.recv()
                future = self._unanswered.pop(ticket)
                future.set_exception(error) if error else future.set_result(result)
        give_up(f"rank {self._index} (pid {self._process.pid}) has ended with status {self._process.wait()}")


def follow() -> NoReturn:
    """A follower's whole life. It ends when rank 0 does, and not for a signal: rank 0 may still be draining."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    index, count, descriptor = map(int, sys.argv[1:])
    logging.basicConfig(format=f"%(asctime)s rank {index}: %(message)s", datefmt="%H:%M:%S")
    rank, connection, sending = Rank(index, count), Connection(descriptor), threading.Lock()
    finishers = ThreadPoolExecutor(_MOST_UNFINISHED)

    def answer(ticket: int, outcome: Callable[[], Any]) -> None:
        message: tuple[int, Any, Exception | None]
        try:
            message = ticket, outcome(), None
        except Exception as error:
            message = ticket, None, RuntimeError(f"rank {index}: {error}")
        with sending:
            connection.send(message)

    with contextlib.suppress(EOFError, OSError):
        while True:
            ticket, part, method, args = connection.recv()
            try:
                begun = rank.begin(part, method, args)
            except Exception as error:
                if part == COLLECTIVE:
                    give_up(str(error) if isinstance(error, StartupError) else repr(error))
                begun = Later(partial(_raise, error))
            finishers.submit(answer, ticket, begun.finish if isinstance(begun, Later) else partial(_same, begun))
    os._exit(0)


def _raise(error: Exception) -> NoReturn:
    raise error


def _same(value: Any) -> Any:
    return value
