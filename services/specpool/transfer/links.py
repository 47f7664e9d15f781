"""Two-rank torch.distributed groups, made on demand: NCCL on CUDA and Gloo elsewhere.

NCCL has no tags and matches calls in order, with equal sizes. Gloo is held to the same rules, so that what passes
on it holds on NCCL: one thread, one transfer at a time, one direction, and sizes that both ends know beforehand.
"""

import os
import socket
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from specpool.engine.kv import KvStore
from specpool.scheduling.tiers import Place

_CHUNK_BYTES = 16 << 20
_MOST_LINKS = 8  # an NCCL communicator takes up to 100 MB of the device
_distributed: Any = torch.distributed


@dataclass(frozen=True)
class Meeting:
    """Where two workers make a new link. The one that has the listening socket becomes rank 0."""

    host: str
    port: int
    listener: socket.socket | None = None


@dataclass(frozen=True)
class _Link:
    id: str
    group: Any
    peer_rank: int


class Links:
    """All but `id_of` belongs to the transfer thread. After any error, drop the link: its state is unknown."""

    def __init__(self, store: KvStore, host: str, timeout_s: float) -> None:
        self._store = store
        self._host = host
        self._timeout_s = timeout_s
        self._chunk_blocks = max(_CHUNK_BYTES // store.block_bytes, 1)
        self._buffer: torch.Tensor | None = None
        self._links: OrderedDict[str, _Link] = OrderedDict()  # by peer, least recently used first

    def id_of(self, peer: str) -> str:
        link = self._links.get(peer)
        return link.id if link else ""

    def connect(self, peer: str, link_id: str, meeting: Meeting) -> None:
        self.drop(peer)
        if len(self._links) >= _MOST_LINKS:
            self.drop(next(iter(self._links)))
        rank, timeout = int(meeting.listener is None), timedelta(seconds=self._timeout_s)
        rendezvous = _distributed.TCPStore(
            meeting.host,
            meeting.port,
            is_master=rank == 0,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=meeting.listener and meeting.listener.detach(),
        )
        self._links[peer] = _Link(link_id, self._group(rendezvous, rank, timeout), 1 - rank)

    def send(self, peer: str, places: Sequence[Place], deadline_s: float) -> None:
        link = self._use(peer)
        for part, buffer in self._chunks(len(places)):
            self._store.gather(places[part], buffer)
            with self._store.side_stream():
                link.group.send([buffer], link.peer_rank, 0).wait(self._patience(deadline_s))

    def receive(self, peer: str, blocks: Sequence[int], deadline_s: float) -> Iterator[int]:
        """Yields how many blocks have landed so far. Bytes reach them only whole, and never after an error."""
        link = self._use(peer)
        for part, buffer in self._chunks(len(blocks)):
            with self._store.side_stream():
                link.group.recv([buffer], link.peer_rank, 0).wait(self._patience(deadline_s))
            self._store.scatter(buffer, blocks[part])
            yield part.stop

    def drop(self, peer: str) -> None:
        if link := self._links.pop(peer, None):
            link.group.abort()
            self._buffer = None  # a receive that timed out may still write to it

    def _use(self, peer: str) -> _Link:
        self._links.move_to_end(peer)
        return self._links[peer]

    def _chunks(self, count: int) -> Iterator[tuple[slice, torch.Tensor]]:
        if self._buffer is None:
            self._buffer = self._store.buffer(self._chunk_blocks)
        for first in range(0, count, self._chunk_blocks):
            end = min(first + self._chunk_blocks, count)
            yield slice(first, end), self._buffer[: end - first]

    def _patience(self, deadline_s: float) -> timedelta:
        left_s = min(deadline_s - time.monotonic(), self._timeout_s)
        if left_s < 0.001:  # torch reads a timeout of 0 as none
            raise TimeoutError("the transfer's deadline has passed")
        return timedelta(seconds=left_s)

    def _group(self, rendezvous: Any, rank: int, timeout: timedelta) -> Any:
        if self._store.device.type == "cuda":
            # Or NCCL's watchdog would answer a failed link by ending the process.
            os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
            options = _distributed.ProcessGroupNCCL.Options()
            options._timeout, options.config.blocking = timeout, 0  # so that meeting a dead peer times out too
            return _distributed.ProcessGroupNCCL(rendezvous, rank, 2, options)
        options = _distributed.ProcessGroupGloo._Options()
        options._timeout, options._threads = timeout, 1
        options._devices = [_distributed.ProcessGroupGloo.create_device(hostname=self._host)]
        return _distributed.ProcessGroupGloo(rendezvous, rank, 2, options)
