"""What both benchmarks run: small emulated targets, and callers in a pod."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cluster.kube import Release, eventually

GPU = "specpool.test/benchmark"
SLOWDOWN = 10
TARGET = {
    "model": f"emulated:rtx4090-qwen3,slowdown={SLOWDOWN}",
    "args": ["--max-active-requests=32", "--lookup=off"],  # so that two cores can fill one
    "gpu": {"count": 1, "resource": GPU},
}


class Answer(NamedTuple):
    started_s: float
    first_token_s: float = math.inf
    token_s: float = math.inf
    is_changed: bool = False
    error: str = ""


class Traffic:
    def __init__(self, release: Release, rates: Sequence[tuple[float, float]], seed: int = 0) -> None:
        """`rates` has times, and the requests a second then. In between, they change evenly."""
        self._cluster, self._pod = release.cluster, f"{release.name}-traffic"
        settings = json.dumps({"host": release.fullname, "key": release.key, "seed": seed, "rates": rates})
        code = Path(__file__).with_name("sender.py").read_text()
        self._cluster.start_pod(self._pod, ["python", "-c", code, settings])

    def end(self) -> list[Answer]:
        """Sends no more, and waits for every request that it has sent."""
        self._cluster.kubectl("exec", self._pod, "--", "touch", "/tmp/end")
        eventually(lambda: self._cluster.get("pod", self._pod)["status"]["phase"] == "Succeeded")
        return [Answer(**json.loads(line)) for line in self._cluster.kubectl("logs", self._pod).stdout.splitlines()]
