"""Two models whose loads cross, on one GPUBudget, and at the same time two with half of it each.

docs/performance.md gives the method.
"""

import argparse
import itertools
import time
from typing import Any

from cluster.kube import Release, eventually
from cluster.namespace import new_namespace
from production.traffic import GPU, SLOWDOWN, TARGET, Answer, Traffic

DEVICES = 6
HIGH, LOW = 10.0, 0.5  # requests a second. A target serves 3 at most, and about 2.4 within the objectives
FIRST_TOKEN_S, TOKEN_S = 0.2 * SLOWDOWN, 0.03 * SLOWDOWN
INTERVAL_S, WARM_UP_S, STEADY_S = 10, 30, 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crossing", type=int, default=300, metavar="SECONDS", help="for the loads to change places")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    autoscaler = {
        "sharedBudget": "gpus",
        "budget": DEVICES,
        "objectives": {"timeToFirstToken": f"{FIRST_TOKEN_S:g}s", "timePerToken": f"{TOKEN_S:g}s"},
        "stabilization": {"scaleUp": "4s"},
        "metricsWindow": "15s",
        "args": ["--interval=2"],
    }
    layouts: dict[str, dict[str, Any]] = {
        "shared": {"target": TARGET, "autoscaler": autoscaler},
        "fixed": {"target": TARGET | {"replicas": DEVICES // 2}, "autoscaler": {"enabled": False}},
    }
    loads = {"falling": (HIGH, LOW), "rising": (LOW, HIGH)}

    with new_namespace() as cluster:
        cluster.set_capacity(GPU, 4 * DEVICES)  # so that only the budget holds them back
        cluster.apply("GPUBudget", "gpus", api="specpool.io/v1alpha1", spec={"devices": DEVICES})
        releases = {
            (layout, load): Release(cluster, f"{layout}-{load}", 4, values | {"gateway": {"replicas": 1}})
            for (layout, values), load in itertools.product(layouts.items(), loads)
        }
        first = releases["shared", "falling"]  # its load starts high, and a cold start is not what is measured
        eventually(lambda: first.wait().status())
        cluster.kubectl("scale", f"deployment/{first.fullname}-target", f"--replicas={DEVICES - 1}")
        for release in releases.values():
            release.wait()
        start_s = time.time() + WARM_UP_S
        crossing_s = start_s + STEADY_S, start_s + STEADY_S + args.crossing
        end_s = crossing_s[1] + STEADY_S
        sharing = "app.kubernetes.io/instance in (shared-falling,shared-rising),app.kubernetes.io/component=target"
        with cluster.placed_pods(sharing) as counts:
            traffic = {
                (layout, load): Traffic(
                    release, list(zip(crossing_s, loads[load], strict=True)), args.seed + (load == "rising")
                )
                for (layout, load), release in releases.items()
            }
            while time.time() < end_s:
                members = cluster.get("gpubudget", "gpus")["status"]["members"]
                print(
                    f"{time.time() - start_s:4.0f} s:",
                    *(f"{m['name']} needs {m['needs']:g} and holds {m['held']:g};" for m in members),
                    flush=True,
                )
                time.sleep(INTERVAL_S)
        answers = {key: each.end() for key, each in traffic.items()}

    print(f"at most {max(counts)} of the {DEVICES} shared devices were held")
    for key, own in answers.items():
        intervals = [meets(own, start_s + at_s) for at_s in range(0, round(end_s - start_s), INTERVAL_S)]
        faults = f"{sum(bool(each.error) for each in own)} failed and {sum(each.is_changed for each in own)} changed"
        marks = "".join(".x"[not each] for each in intervals)
        print(f"{', '.join(key)}: {sum(intervals)} of {len(intervals)} intervals ({marks}); of {len(own)}, {faults}")


def meets(answers: list[Answer], start_s: float) -> bool:
    """Whether nine in ten of the requests that came in this interval met both objectives."""
    own = [each for each in answers if start_s <= each.started_s < start_s + INTERVAL_S]
    return sum(each.first_token_s <= FIRST_TOKEN_S and each.token_s <= TOKEN_S for each in own) >= 0.9 * len(own)
