"""What the GPU path asks of CUDA itself. On a CPU each has a plain counterpart, so the code above runs there too."""

import contextlib
import gc
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from specpool.host.resources import free_memory_bytes

Body = Callable[[], None]


class Event(Protocol):
    """A point in a stream's work."""

    def is_reached(self) -> bool: ...

    def wait(self) -> None: ...

    def seconds_since(self, earlier: Any) -> float:
        """By the device's clock, once both are reached."""


class _CudaEvent:
    def __init__(self) -> None:
        # A blocking event lets the thread sleep, where it would otherwise spin on a core.
        self._event: Any = torch.cuda.Event(enable_timing=True, blocking=True)  # type: ignore[no-untyped-call]
        self._event.record()

    def is_reached(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> None:
        self._event.synchronize()

    def seconds_since(self, earlier: "_CudaEvent") -> float:
        return float(earlier._event.elapsed_time(self._event)) / 1000


class _HostEvent:
    """A CPU has done its work already. It says so only when asked again, so that passes overlap as on a GPU."""

    def __init__(self) -> None:
        self._reached_s = time.perf_counter()
        self._is_known = False

    def is_reached(self) -> bool:
        is_known, self._is_known = self._is_known, True
        return is_known

    def wait(self) -> None:
        self._is_known = True

    def seconds_since(self, earlier: "_HostEvent") -> float:
        return self._reached_s - earlier._reached_s


class Stream:
    """A device's default stream. Only `wait`, its own or an event's, makes the host wait for it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._is_cuda = device.type == "cuda"
        self._pool: Any = None
        self._capturing: Any = None

    def current(self) -> AbstractContextManager[Any]:
        """Triton launches on the calling thread's device."""
        return torch.cuda.device(self.device) if self._is_cuda else contextlib.nullcontext()

    def upload(self, array: NDArray[np.generic], into: torch.Tensor | None = None) -> torch.Tensor:
        """torch's cache of pinned memory does not reuse a buffer until its copy is over."""
        source = torch.from_numpy(array).pin_memory() if self._is_cuda else torch.from_numpy(array)
        into = torch.empty_like(source, device=self.device) if into is None else into[: len(source)]
        return into.copy_(source, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> NDArray[Any]:
        """The array is the caller's own, and is filled by the time that a later event is reached."""
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self._is_cuda)
        return pinned.copy_(tensor, non_blocking=True).numpy()

    def record(self) -> Event:
        """An event that follows all the work so far. The stream must be current."""
        return _CudaEvent() if self._is_cuda else _HostEvent()

    def wait(self) -> None:
        if self._is_cuda:
            torch.cuda.default_stream(self.device).synchronize()

    def capture(self, body: Body) -> Body:
        """`body` must leave its results in buffers that outlive it: all graphs share their temporary memory."""
        if not self._is_cuda:
            return body
        body()  # compiles kernels and connects ranks, neither of which may happen in a capture
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        # Dropping a graph frees the cuBLAS workspace of the stream that captured it, so models must not share one.
        self._capturing = self._capturing or torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread queries events meanwhile, which the default mode would take for an error.
        with torch.cuda.graph(graph, pool=self._pool, stream=self._capturing, capture_error_mode="thread_local"):
            body()
        return graph.replay

    def release(self) -> None:
        """Frees the graphs' memory, once they have been dropped."""
        if self._is_cuda:
            self._pool = None
            gc.collect()  # now, since a graph that died during a capture would spoil it
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()


def free_bytes(device: str | torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if torch.device(device).type == "cuda" else free_memory_bytes()
