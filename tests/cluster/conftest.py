import contextlib
import json
import os
import secrets

import pytest

from cluster.autoscaled import Pool
from cluster.kube import CHART, Cluster, Load, eventually
from cluster.lab import images, programs
from cluster.lab.node import Node, missing_requirement
from support.programs import conda

ELSEWHERE = (
    "Or name a cluster of yours, and an image that it can pull: make test-cluster CONTEXT=NAME IMAGE=REPOSITORY:TAG"
)
GPUS = 4  # that the private cluster's node claims to have


@pytest.fixture(scope="session")
def cluster():
    """A new namespace at the restricted level, with a client pod. Both go at the end; the CRD stays."""
    namespace = f"specpool-test-{secrets.token_hex(3)}"
    with contextlib.ExitStack() as stack:
        if context := os.environ.get("SPECPOOL_TEST_CONTEXT"):
            if ":" not in (image := os.environ.get("SPECPOOL_TEST_IMAGE", "")):
                pytest.fail("with CONTEXT, set IMAGE to REPOSITORY:TAG, built from this Dockerfile", pytrace=False)
            cluster = Cluster(namespace, image, context=context)
        elif missing := missing_requirement():
            pytest.fail(f"a private cluster needs {missing}. {ELSEWHERE}", pytrace=False)
        else:
            cluster = Cluster(namespace, images.IMAGE, node=Node(stack, conda(*programs.CLIENTS)))
            capacity = json.dumps({"status": {"capacity": {"nvidia.com/gpu": str(GPUS)}}})
            cluster.kubectl("patch", "node", "node1", "--subresource=status", "--type=merge", f"--patch={capacity}")

        cluster.kubectl("create", "namespace", namespace)
        stack.callback(cluster.kubectl, "delete", "namespace", namespace, "--wait=false", check=False)
        levels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
        cluster.kubectl("label", "namespace", namespace, *levels)
        cluster.kubectl("apply", "--server-side", "--force-conflicts", f"--filename={CHART / 'crds'}")
        eventually(lambda: cluster.get("serviceaccount", "default"))
        # Kubernetes gives every pod variables such as REDIS_PORT and SPECPOOL_PORT for these.
        for name in ("redis", "specpool"):
            cluster.apply("Service", name, spec={"ports": [{"port": 1}]})
        cluster.start_pod("client", ["sleep", "infinity"])
        yield cluster


@pytest.fixture(scope="session")
def pool(cluster):
    release = Pool(cluster)
    yield release.wait()
    release.helm("uninstall", "--ignore-not-found")


@pytest.fixture(scope="session")
def load(pool):
    return Load(pool, "load", clients=64, http_clients=8)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and (cluster := item.funcargs.get("cluster")):
        for words in (
            ("get", "pods,speculativeautoscalers", "--output=wide"),
            ("get", "events", "--field-selector=type=Warning"),
            ("logs", "--selector=app.kubernetes.io/name=specpool", "--prefix", "--tail=25", "--ignore-errors"),
        ):
            report.sections.append((" ".join(words[:2]), cluster.kubectl(*words, check=False).stdout))
    return report
