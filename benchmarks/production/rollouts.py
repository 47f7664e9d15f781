"""One release under steady streams, with no spare device: a new model under release 0.1.0, the upgrade from that, a new
model today, and the loss of half its devices. docs/performance.md gives the method."""

import argparse
import contextlib
import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cluster.kube import CHART, Release, eventually, merged
from cluster.namespace import new_namespace
from cluster.released import CURRENT_CODE, released_chart, released_code
from production.traffic import GPU, TARGET, Answer, Traffic

TARGETS, RATE = 4, 6.0  # requests a second, of which one target serves 3 at most
STEADY_S, RECOVERY_S = 40, 25


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    phases: dict[str, tuple[float, float]] = {}

    @contextlib.contextmanager
    def phase(name: str) -> Iterator[None]:
        started_s = time.time()
        yield
        phases[name] = started_s, time.time()

    with new_namespace() as cluster, tempfile.TemporaryDirectory() as folder:
        cluster.set_capacity(GPU, TARGETS)
        cluster.apply("Secret", "llm-specpool-api-keys", stringData={"default": "given-out-beforehand"})
        autoscaler = {"budget": TARGETS, "target": {"minReplicas": TARGETS}, "stabilization": {"scaleDown": "1h"}}
        values = merged(released_code(cluster), {"target": TARGET, "autoscaler": autoscaler})
        release = Release(cluster, "llm", 4, values, chart=(old_chart := released_chart(Path(folder))))
        eventually(lambda: len(release.pods("target")) == TARGETS)
        traffic = Traffic(release.wait(), [(0, RATE)])
        upgrade = functools.partial(release.helm, "upgrade", CHART, "--reuse-values")

        with phase("0.1.0, steady"):
            time.sleep(STEADY_S)
        with phase("0.1.0, a new model"):
            release.upgrade({"models": {"version": "second"}}, chart=old_chart)
            release.wait()
        time.sleep(RECOVERY_S)
        with phase("the upgrade from 0.1.0"):
            upgrade(values=CURRENT_CODE)
            release.wait()
        upgrade("--set=autoscaler.schedulingTimeout=10s")
        release.wait()
        with phase("steady"):
            time.sleep(STEADY_S)
        with phase("a new model"):
            upgrade("--set=models.version=third")
            release.wait()
        upgrade("--set=autoscaler.target.minReplicas=1")
        with phase("half the devices withdrawn"):
            cluster.set_capacity(GPU, TARGETS // 2)
            for pod in release.pods("target")[TARGETS // 2 :]:
                eventually(functools.partial(cluster.evict, pod["metadata"]["name"]))
            eventually(lambda: len(release.pods("target")) == TARGETS // 2)
        answers = traffic.end()
    report(phases, answers)


def report(phases: dict[str, tuple[float, float]], answers: list[Answer]) -> None:
    print("| Phase | s | Requests | Failed | Changed | First token, median s | 99th percentile |\n" + "|---" * 7 + "|")
    for name, (start_s, end_s) in (phases | {"all": (min(answers).started_s, max(answers).started_s + 1)}).items():
        own = [each for each in answers if start_s <= each.started_s < end_s]
        median_s, slow_s = np.percentile([each.first_token_s for each in own if not each.error], [50, 99])
        counts = len(own), sum(bool(each.error) for each in own), sum(each.is_changed for each in own)
        print(f"| {name} | {end_s - start_s:.0f} | {' | '.join(map(str, counts))} | {median_s:.2f} | {slow_s:.2f} |")
    print(*sorted({each.error for each in answers if each.error}), sep="\n")
