"""Copying whole KV blocks: between the device and host memory, and to and from a transfer's buffer."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from specpool.core.kv_tiers import Place
from specpool.runner.ranks import Later

_SLAB_BYTES = 256 << 20  # torch rounds each allocation of pinned memory up to a power of two


class KvStore:
    """Any thread may call these, for blocks that no pass is writing. Each returns once its bytes are in place."""

    def __init__(
        self,
        parts: Sequence[torch.Tensor],
        host_blocks: int,
        states: torch.Tensor | None = None,
        features: torch.Tensor | None = None,
    ) -> None:
        """A block is its slice of every part. Each part is [anything, blocks, anything], and views the model's KV.

        The numbers after the last block stand for the rows of `states`, each of which is as large as a block. A head's
        `features` are [blocks, tokens, size], and go wherever their blocks go.
        """
        self._blocks, self._states, self._features = parts[0].shape[1], states, features
        parts = [*parts, *([] if features is None else [features.view(1, self._blocks, -1)])]
        self._parts = [part.view(torch.uint8) for part in parts]
        self._sizes = [part.shape[0] * part.shape[2] for part in self._parts]
        self.device = parts[0].device
        self.block_bytes = sum(self._sizes)
        step, pinned = max(_SLAB_BYTES // self.block_bytes, 1), self.device.type == "cuda"
        counts = (min(step, host_blocks - first) for first in range(0, host_blocks, step))
        slabs = (torch.empty(count, self.block_bytes, dtype=torch.uint8, pin_memory=pinned) for count in counts)
        self._host = [row for slab in slabs for row in slab]
        self._thread = threading.local()

    def buffer(self, blocks: int) -> torch.Tensor:
        # Memory from the model's stream might still be in use by kernels that are queued there.
        with self.side_stream():
            return torch.empty(blocks, sum(self._sizes), dtype=torch.uint8, device=self.device)

    def later(self, method: str, *args: object) -> Later:
        """For Ranks: a copy talks to no other rank, so it needs no place in their order."""
        return Later(partial(getattr(self, method), *args))

    def features(self, slots: Sequence[int]) -> memoryview:
        """Reads the features at these slots. A slot is a block's number times its tokens, plus a place in it.

        A pass may be writing later places meanwhile.
        """
        assert self._features is not None
        with self.side_stream():
            found = self._features.flatten(0, 1).index_select(0, torch.tensor(slots, device=self.device)).cpu()
        return found.view(torch.uint8).flatten().numpy().data

    def gather(self, places: Sequence[Place], buffer: torch.Tensor) -> None:
        with self.side_stream():
            for (index, on_host), row in zip(places, buffer, strict=True):
                if on_host:
                    row.copy_(self._host[index], non_blocking=True)
                else:
                    self._read(index, row)

    def scatter(self, buffer: torch.Tensor, blocks: Sequence[int]) -> None:
        with self.side_stream():
            for block, row in zip(blocks, buffer, strict=True):
                self._write(block, row)

    def write_out(self, blocks: Sequence[int], slots: Sequence[int]) -> None:
        with self.side_stream():
            for block, slot in zip(blocks, slots, strict=True):
                self._read(block, self._host[slot])

    def bring_back(self, slots: Sequence[int], blocks: Sequence[int]) -> None:
        with self.side_stream():
            for slot, block in zip(slots, blocks, strict=True):
                self._write(block, self._host[slot])

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        """On CUDA, runs the body beside the model's stream, and waits for it.

        The model's stream need not be waited for: a block is named, or freed, only after its last pass has ended.
        """
        if self.device.type != "cuda":
            yield
            return
        if not hasattr(self._thread, "stream"):
            torch.cuda.set_device(self.device)  # or leaving the stream would make a context on GPU 0
            self._thread.stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        with torch.cuda.stream(self._thread.stream):
            yield
        done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]  # so the thread sleeps, not spins
        done.record(self._thread.stream)
        done.synchronize()

    def _read(self, block: int, row: torch.Tensor) -> None:
        if self._states is not None and block >= self._blocks:
            row.copy_(self._states[block - self._blocks], non_blocking=True)
            return
        for part, piece in zip(self._parts, torch.split(row, self._sizes), strict=True):
            piece.view(len(part), -1).copy_(part[:, block], non_blocking=True)

    def _write(self, block: int, row: torch.Tensor) -> None:
        if self._states is not None and block >= self._blocks:
            self._states[block - self._blocks].copy_(row, non_blocking=True)
            return
        for part, piece in zip(self._parts, torch.split(row, self._sizes), strict=True):
            part[:, block].copy_(piece.view(len(part), -1), non_blocking=True)


def copy_on_one_core() -> None:
    """For a thread that copies: torch would spread each copy over the cores that the model is using."""
    default = torch.get_num_threads()
    torch.set_num_threads(1)
    # That also changed the default for threads that have not used torch yet, which another thread can set back.
    restorer = threading.Thread(target=torch.set_num_threads, args=(default,))
    restorer.start()
    restorer.join()
