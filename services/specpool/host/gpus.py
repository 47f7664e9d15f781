"""What this machine has of GPUs. Nothing here imports torch."""

import ctypes
import errno
import json
import logging
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterable

from specpool.errors import StartupError

logger = logging.getLogger(__name__)

_ASK = """
import json, torch
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
print(json.dumps([torch.version.cuda, [torch.cuda.mem_get_info(index)[0] for index in range(count)]]))
"""
_TIMEOUT_S = 300
_NO_GPU = {34, 100}  # CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE, which CUDA_VISIBLE_DEVICES can cause too
_LEAST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
_ON_THE_CPU = "--device cpu does without GPUs"

_claims: list[socket.socket] = []  # held until the process ends


def free_gpu_bytes() -> list[int]:
    """Each GPU's free memory. Only torch knows whether it can use them, so it is asked if there is a driver."""
    if not _driver():
        return []
    try:
        result = subprocess.run([sys.executable, "-P", "-c", _ASK], capture_output=True, text=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise StartupError(f"NVIDIA's driver has not answered in {_TIMEOUT_S} s; {_ON_THE_CPU}") from None
    if result.returncode:
        cause = result.stderr.strip().splitlines()[-1:]
        raise StartupError(f"cannot use the GPUs ({''.join(cause)}); {_ON_THE_CPU}")
    torch_cuda, free_bytes = json.loads(result.stdout.splitlines()[-1])
    if not free_bytes:
        refuse_unusable_gpus(torch_cuda)
    return list(free_bytes)


def refuse_unusable_gpus(torch_cuda: str | None) -> None:
    """For when torch, built for this version of CUDA or for none, finds no GPU. Returns if the CPU was meant."""
    if not (driver := _driver()) or (status := driver.cuInit(0)) in _NO_GPU:
        return
    if not torch_cuda:
        logger.warning("this machine has a GPU, but this build of torch is for CPUs only")
        return
    version, name = ctypes.c_int(), ctypes.c_char_p()
    driver.cuDriverGetVersion(ctypes.byref(version))
    has, needs = version.value // 1000, int(torch_cuda.partition(".")[0])
    if 0 < has < needs:
        least = f"driver {_LEAST_DRIVERS[needs]} or later" if needs in _LEAST_DRIVERS else "a newer one"
        other = f", or use a build of torch or of the image for CUDA {has}" if has in _LEAST_DRIVERS else ""
        raise StartupError(
            f"NVIDIA's driver is too old: it runs CUDA {has}.{version.value % 1000 // 10}, and this torch is built for "
            f"CUDA {torch_cuda}. Install {least}{other}; {_ON_THE_CPU}"
        )
    driver.cuGetErrorName(status, ctypes.byref(name))
    cause = f"the driver fails with {(name.value or b'error').decode()} ({status})" if status else "torch cannot use it"
    raise StartupError(f"this machine has a GPU, but {cause}; {_ON_THE_CPU}")


def claim_gpus(role: str, uuids: Iterable[str]) -> None:
    """Lets workers of one role link although they share a GPU. It must come before any use of NCCL.

    NCCL refuses two ranks on one GPU of one machine. So a worker that finds a GPU claimed passes for another machine,
    and its links take the network transport. The first keeps NVLink. A worker's other ranks inherit the choice.
    """
    for uuid in uuids:
        _claims.append(claim := socket.socket(socket.AF_UNIX))
        try:
            claim.bind(f"\0specpool-{role}-{uuid}")  # an abstract name, which is freed however the process ends
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            os.environ["NCCL_HOSTID"] = f"specpool-{secrets.token_hex(8)}"


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
