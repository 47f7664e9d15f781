"""A release on emulated devices, under the operator."""

import contextlib
import json
import threading
import time
from importlib.resources import files

from cluster.kube import Release, is_ready

SLOWDOWN = 4  # or two cores would be what is measured. The objective is 14 emulated milliseconds a token
DEVICE = f"emulated:/models/profile.json,slowdown={SLOWDOWN}"
PROFILE = json.loads(files("specpool.models").joinpath("profiles/rtx4090-qwen3-assumed-3ms-draft.json").read_text())
BUDGET = 4


class Pool(Release):
    def __init__(self, cluster):
        self.cluster, self.name = cluster, "auto"
        self.edit_profile(acceptance=0.85)
        worker = {"model": DEVICE, "stallSeconds": 10, "gpu": {"count": 1 if cluster.node else 0}}
        autoscaler = {
            "budget": BUDGET,
            "objectives": {"timePerToken": f"{14 * SLOWDOWN}ms", "timeToFirstToken": "5s"},
            # A leader learns a draft's cost from a running one, so the first stays until the second leader has begun.
            "stabilization": {"scaleUp": "4s", "scaleDown": "3600s"},
            "metricsWindow": "4s",
            "replicas": 2,
            # The lease outlasts the API server's restart. A new leader might put the next probe off for 20 minutes.
            "args": ["--interval=1", "--lease=60"],
        }
        # The load repeats its prompts, so n-grams from earlier answers would leave the drafts nothing to do.
        values = {"target": worker | {"args": ["--lookup=off"]}, "draft": worker, "autoscaler": autoscaler}
        values |= {
            "gateway": {"replicas": 1, "drainDelaySeconds": 3},
            "models": {"volume": {"configMap": {"name": "profile"}}},
        }
        super().__init__(cluster, "auto", 4, values)

    def edit_profile(self, **changes):
        self.cluster.apply("ConfigMap", "profile", data={"profile.json": json.dumps(PROFILE | changes)})
        # Any change to a pod has the kubelet refresh its volumes now, rather than within a minute.
        selector = f"--selector=app.kubernetes.io/instance={self.name}"
        self.cluster.kubectl("annotate", "pods", selector, "--overwrite", f"refreshed={time.time()}", check=False)

    def split(self):
        """Once the pods are as the operator wants them."""
        status = self.status()
        assert status["desired"] == status["current"] == status["ready"], status["reason"]
        assert len(self.pods("draft", "target")) == sum(status["desired"].values())
        return status["desired"]["drafts"], status["desired"]["targets"]

    def events(self, reason):
        found = self.cluster.get("events", f"--field-selector=involvedObject.name={self.fullname},reason={reason}")
        return [event["message"] for event in found["items"]]

    def leaders(self):
        pods = filter(is_ready, self.pods("operator"))
        return [pod["metadata"]["name"] for pod in pods if self.cluster.metrics(pod)["specpool_autoscaler_leader"]]

    def restarts(self):
        return sum(each["restartCount"] for pod in self.pods() for each in pod["status"].get("containerStatuses", []))

    @contextlib.contextmanager
    def within_budget(self):
        """Counts every worker pod: loading, serving or terminating."""
        counts, stop = [], threading.Event()

        def count():
            while not counts or not stop.wait(1):
                pods = self.pods("draft", "target")
                counts.append(sum(pod["status"]["phase"] in ("Pending", "Running") for pod in pods))

        (counter := threading.Thread(target=count)).start()
        try:
            yield
        finally:
            stop.set()
            counter.join()
        assert max(counts) <= BUDGET
