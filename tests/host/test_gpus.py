"""Machines whose GPUs cannot be used, or are shared. tests/rehearsal tries the first with a CUDA build of torch."""

import contextlib
import re
import secrets
import subprocess
import sys

import pytest

from support.driver import with_driver


@pytest.mark.parametrize(
    ("version", "status", "torch_cuda", "stops", "words"),
    [
        (12040, 0, "13.0", True, r"too old: it runs CUDA 12\.4.*driver 580.*for CUDA 12; --device cpu"),
        (11080, 0, "12.6", True, r"too old: it runs CUDA 11\.8.*driver 525 or later; --device cpu"),
        (13000, 802, "13.0", True, r"has a GPU.*CUDA_ERROR_SYSTEM_NOT_READY \(802\)"),
        (13000, 0, None, False, "build of torch is for CPUs only"),
        (12040, 100, "13.0", False, "^$"),  # every GPU is hidden
    ],
)
def test_a_gpu_is_never_passed_over_in_silence(version, status, torch_cuda, stops, words, tmp_path):
    code = f"from specpool.host import gpus; gpus.refuse_unusable_gpus({torch_cuda!r})"
    environment = with_driver(tmp_path, version, status)
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert (result.returncode, bool(re.search(words, result.stderr))) == (stops, True), result.stderr


def test_a_driver_that_does_not_answer_is_named(tmp_path):
    code = "from specpool.host import gpus; gpus._TIMEOUT_S = 0; gpus.free_gpu_bytes()"
    environment = with_driver(tmp_path, 13000, 0)
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert "StartupError: NVIDIA's driver has not answered" in result.stderr


def test_only_workers_that_would_meet_on_one_gpu_pass_for_other_machines():
    first, second = secrets.token_hex(8), secrets.token_hex(8)
    with contextlib.ExitStack() as stack:

        def start(role, *gpus):
            code = f"import os, sys; from specpool.host.gpus import claim_gpus; claim_gpus({role!r}, {gpus!r})\n"
            code += "print(os.environ.get('NCCL_HOSTID', ''), flush=True); sys.stdin.read()"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            worker = stack.enter_context(subprocess.Popen([sys.executable, "-c", code], **pipes))
            return worker, worker.stdout.readline()

        holder, own = start("target", first)
        assert own == start("draft", first)[1] == start("target", second)[1] == "\n"
        assert len({own, start("target", first)[1], start("target", secrets.token_hex(8), first)[1]}) == 3
        holder.kill()
        holder.wait()
        assert start("target", first)[1] == "\n"
