"""A rig for emulated devices, whose workers are forked from one process and so do not each import torch."""

import multiprocessing
from multiprocessing.process import BaseProcess

from harness.launcher import run_forked
from harness.rig import Rig

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["specpool.cli.main", "specpool.cli.workers", "specpool.runner.backends.reference.model"])


class ForkedRig(Rig):
    """The workers share their pages, so it is not for measuring memory."""

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self.processes: list[BaseProcess] = []

    def __exit__(self, *exception: object) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        super().__exit__(*exception)

    def _start_worker(self, role: str, words: list[str]) -> None:
        process = _FORKS.Process(target=run_forked, args=([*words, "--threads=1", "--log-level=warning"],))
        process.start()
        self.processes.append(process)

    def _count_joined(self) -> int:
        if not all(process.is_alive() for process in self.processes):
            raise SystemExit("a worker has ended while starting; any message of its own is above")
        return super()._count_joined()
