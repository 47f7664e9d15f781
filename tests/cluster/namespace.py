"""Where the cluster's tests and benchmarks run: a private cluster, or the one that the environment names."""

import contextlib
import os
import secrets

from cluster.kube import CHART, Cluster, eventually
from cluster.lab import images, programs
from cluster.lab.node import Node, missing_requirement
from support.programs import conda

ELSEWHERE = (
    "Or name a cluster of yours, and an image that it can pull: make test-cluster CONTEXT=NAME IMAGE=REPOSITORY:TAG"
)
GPUS = 4  # that the private cluster's node claims to have


@contextlib.contextmanager
def new_namespace():
    """A new namespace at the restricted level, with a client pod. Both go at the end; the CRDs stay."""
    namespace = f"specpool-test-{secrets.token_hex(3)}"
    with contextlib.ExitStack() as stack:
        if context := os.environ.get("SPECPOOL_TEST_CONTEXT"):
            if ":" not in (image := os.environ.get("SPECPOOL_TEST_IMAGE", "")):
                raise RuntimeError("with CONTEXT, set IMAGE to REPOSITORY:TAG, built from this Dockerfile")
            cluster = Cluster(namespace, image, context=context)
        elif missing := missing_requirement():
            raise RuntimeError(f"a private cluster needs {missing}. {ELSEWHERE}")
        else:
            cluster = Cluster(namespace, images.IMAGE, node=Node(stack, conda(*programs.CLIENTS)))
            cluster.set_capacity("nvidia.com/gpu", GPUS)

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
