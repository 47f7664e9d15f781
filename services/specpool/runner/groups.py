"""torch.distributed groups that need no global state: NCCL on CUDA, and Gloo elsewhere."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

_distributed: Any = torch.distributed
NCCL_SETUP_S = 30
# On NVLink, NCCL would open 32 channels for a link, and its users report 500 MB of buffers for those.
_LINK_CHANNELS = 4


@dataclass(frozen=True)
class Meeting:
    """Where a group's members find each other. The one that has the listening socket is the host."""

    host: str
    port: int
    listener: socket.socket | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Meeting, (self.host, self.port)  # a worker's other ranks are guests

    def attend(self, prefix: str, timeout_s: float) -> Any:
        store = _distributed.TCPStore(
            self.host,
            self.port,
            is_master=self.listener is not None,
            timeout=timedelta(seconds=timeout_s),
            wait_for_workers=False,
            master_listen_fd=self.listener and self.listener.detach(),
        )
        return _distributed.PrefixStore(prefix, store)


def make_group(
    store: Any, rank: int, size: int, device: torch.device, host: str, timeout_s: float, *, expendable: bool
) -> Any:
    """An `expendable` group's failure is raised by `wait`, and the process lives on. It cannot be in a CUDA graph."""
    if device.type != "cuda":
        options = _distributed.ProcessGroupGloo._Options()
        options._timeout, options._threads = timedelta(seconds=timeout_s), 1
        options._devices = [_distributed.ProcessGroupGloo.create_device(hostname=host)]
        return _distributed.ProcessGroupGloo(store, rank, size, options)
    # A group reads these as it is made. By default, NCCL's watchdog answers a failure by ending the process.
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1" if expendable else "0"
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0" if expendable else "1"
    options = _distributed.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=timeout_s)
    # This one is read once, at the process's first NCCL call of any kind. Its default is half an hour.
    os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(NCCL_SETUP_S))
    if expendable:
        options.config.blocking = 0  # so that meeting a dead peer times out too
        options.config.min_ctas, options.config.max_ctas = 1, _LINK_CHANNELS
    return _distributed.ProcessGroupNCCL(store, rank, size, options)
