"""kubectl and Helm, in one namespace of any cluster."""

import base64
import contextlib
import functools
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from cluster.lab import programs
from support.programs import HELM_3, conda

CHART = Path(__file__).parents[2] / "helm/specpool"
_SCRIPTS = Path(__file__).parent / "pods"


def eventually(condition, timeout_s=300, every_s=1):
    """An assertion that fails in `condition` counts as "not yet", and the last is the one reported."""
    deadline_s = time.monotonic() + timeout_s
    while True:
        try:
            value = condition()
            assert value is None or value, f"still {value!r} after {timeout_s} s"
            return value
        except (AssertionError, KeyError):
            if time.monotonic() > deadline_s:
                raise
        time.sleep(every_s)


def is_ready(pod):
    ready = any(each["type"] == "Ready" and each["status"] == "True" for each in pod["status"].get("conditions", []))
    return ready and "deletionTimestamp" not in pod["metadata"]


class Cluster:
    def __init__(self, namespace, image, *, node=None, context=None):
        self.namespace, self.image, self.node = namespace, image, node
        self._context = context
        self._programs = {4: conda(*programs.CLIENTS), 3: conda(*HELM_3)}
        self._kubectl = [self._programs[4] / "kubectl", *([f"--context={context}"] if context else [])]

    def kubectl(self, *words, check=True, input=None):
        return self._run(self._kubectl, words, check, input)

    def helm(self, version, *words, check=True, values=None):
        context = [f"--kube-context={self._context}"] if self._context else []
        words = [*words, "--values=-"] if values is not None else words
        return self._run([self._programs[version] / "helm", *context], words, check, json.dumps(values))

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json").stdout)

    def apply(self, kind, name, *, api="v1", check=True, flags=(), **fields):
        manifest = {"apiVersion": api, "kind": kind, "metadata": {"name": name}, **fields}
        return self.kubectl("apply", "--filename=-", *flags, check=check, input=json.dumps(manifest))

    def set_capacity(self, resource, count):
        """Has the private cluster's node claim so many."""
        patch = json.dumps({"status": {kind: {resource: str(count)} for kind in ("capacity", "allocatable")}})
        self.kubectl("patch", "node", "node1", "--subresource=status", "--type=merge", f"--patch={patch}")

    def evict(self, pod):
        """As a drain does. Returns whether its disruption budget has allowed it."""
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}})
        path = f"--raw=/api/v1/namespaces/{self.namespace}/pods/{pod}/eviction"
        result = self.kubectl("create", path, "--filename=-", input=eviction, check=False)
        assert not result.returncode or "disruption budget" in result.stderr, result.stderr
        return not result.returncode

    @contextlib.contextmanager
    def watching(self, *words, columns):
        """Yields a list, which at the end has these columns of every change to the objects."""
        output = f'--output=jsonpath={columns}{{"\\n"}}'
        command, environment = self._command(self._kubectl, ("get", *words, "--watch", "--output-watch-events", output))
        rows = []
        with tempfile.TemporaryFile("w+") as events, subprocess.Popen(command, env=environment, stdout=events) as watch:
            try:
                yield rows
                assert watch.poll() is None, "the watch has ended early"
            finally:
                watch.terminate()
            events.seek(0)
            rows += map(str.split, events)

    @contextlib.contextmanager
    def placed_pods(self, selector):
        """Yields a list, which at the end has the number of these pods on a node, after every change to any."""
        columns = "{.type} {.object.metadata.name} {.object.status.phase} {.object.spec.nodeName}"
        counts, placed = [], set()
        with self.watching("pods", f"--selector={selector}", columns=columns) as rows:
            yield counts
        for kind, name, phase, *node in rows:
            is_placed = node and kind != "DELETED" and phase not in ("Succeeded", "Failed")
            (placed.add if is_placed else placed.discard)(name)
            counts.append(len(placed))

    def secret(self, name):
        return {key: base64.b64decode(value).decode() for key, value in self.get("secret", name)["data"].items()}

    def container(self, command):
        """From the project's image, at the restricted level."""
        security = {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        return {"name": "main", "image": self.image, "command": ["tini", "--", *command], "securityContext": security}

    def start_pod(self, name, command, *, labels=None, secret=None):
        """`secret` is mounted at /secret."""
        container = self.container(command)
        spec = {"containers": [container], "restartPolicy": "Never", "enableServiceLinks": False}
        if secret:
            container["volumeMounts"] = [{"name": "secret", "mountPath": "/secret"}]
            spec["volumes"] = [{"name": "secret", "secret": {"secretName": secret}}]
        self.apply("Pod", name, metadata={"name": name, "labels": labels or {}}, spec=spec)
        eventually(lambda: is_ready(self.get("pod", name)), every_s=0.5)

    def python(self, code):
        """Runs in the client pod, and returns the JSON that it prints."""
        return json.loads(self.kubectl("exec", "client", "--", "python", "-c", f"import json\n{code}").stdout)

    def metrics(self, pod):
        url = f"http://{pod['status']['podIP']}:9400/metrics"
        text = self.python(f"from urllib.request import urlopen; print(json.dumps(urlopen({url!r}).read().decode()))")
        samples = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
        return {name.partition("{")[0]: float(value) for name, _, value in samples}

    def _command(self, program, words):
        command = [*(self.node.enter if self.node else ()), *program, f"--namespace={self.namespace}", *words]
        return list(map(str, command)), os.environ | ({"KUBECONFIG": str(self.node.kubeconfig)} if self.node else {})

    def _run(self, program, words, check, input):
        command, environment = self._command(program, words)
        options = {"input": input or "", "env": environment, "capture_output": True, "text": True, "timeout": 600}
        result = subprocess.run(command, **options)
        assert not (check and result.returncode), f"{' '.join(map(str, words))[:200]}:\n{result.stdout}{result.stderr}"
        return result


class Release:
    def __init__(self, cluster, name, helm_version, values, *files, chart=CHART):
        self.cluster, self.name, self.fullname = cluster, name, f"{name}-specpool"
        self.address = f"{self.fullname}:50051"
        self._version, self._files = helm_version, [f"--values={file}" for file in files]
        repository, _, tag = cluster.image.rpartition(":")
        small = {"resources": {"requests": {"cpu": "10m", "memory": "64Mi"}}}
        self._values = dict.fromkeys(("target", "draft", "gateway", "autoscaler", "redis"), small)
        self._values["image"] = {"repository": repository, "tag": tag}
        self.upgrade(values, chart=chart)

    @functools.cached_property
    def key(self):
        return eventually(lambda: self.cluster.secret(f"{self.fullname}-api-keys")["default"])

    def helm(self, verb, *flags, **options):
        return self.cluster.helm(self._version, verb, self.name, *flags, **options)

    def upgrade(self, changes, *flags, chart=CHART):
        self._values = merged(self._values, changes)
        self.helm("upgrade", chart, "--install", *self._files, *flags, values=self._values)

    def pods(self, *roles):
        selector = f"app.kubernetes.io/instance={self.name}"
        selector += f",app.kubernetes.io/component in ({','.join(roles)})" if roles else ""
        return self.cluster.get("pods", f"--selector={selector}")["items"]

    def deployment(self, role):
        return self.cluster.get("deployment", f"{self.fullname}-{role}")

    def wait(self):
        """Until every pod is of the current version and ready, the old ones have gone, and the Service has routes."""

        def is_settled():
            selector = f"--selector=app.kubernetes.io/instance={self.name}"
            found = self.cluster.get("deployments,jobs,pods", selector)["items"]
            for each in found:
                name, status = each["metadata"]["name"], each["status"]
                role = each["metadata"]["labels"]["app.kubernetes.io/component"]
                if role.startswith("dry-run"):  # Helm has waited for it, and one that failed stays
                    continue
                if each["kind"] == "Job":
                    assert role == "test" or status.get("succeeded"), name
                elif each["kind"] == "Deployment":
                    assert status["observedGeneration"] == each["metadata"]["generation"], name
                    counts = {status.get(field, 0) for field in ("replicas", "updatedReplicas", "readyReplicas")}
                    assert counts == {each["spec"]["replicas"]}, name
                elif role not in ("changeover", "secrets", "test"):
                    assert is_ready(each), name

        eventually(is_settled, 400)
        connect = f"import socket; socket.create_connection(({self.fullname!r}, 8000), 5).close(); print('true')"
        eventually(lambda: self.cluster.python(connect))
        return self

    def status(self):
        """Of its autoscaler, once that has seen the latest edit."""
        resource = self.cluster.get("speculativeautoscaler", self.fullname)
        assert resource["status"]["observedGeneration"] == resource["metadata"]["generation"]
        return resource["status"]

    def condition(self, kind):
        return next(each for each in self.status()["conditions"] if each["type"] == kind)

    def workers(self, role):
        flags = ("--json", f"--address={self.address}", f"--api-key={self.key}")
        output = self.cluster.kubectl("exec", "client", "--", "specpool", "status", *flags)
        return [worker for worker in json.loads(output.stdout)["workers"] if worker["role"] == role]

    def leftovers(self):
        kinds = self.cluster.kubectl("api-resources", "--namespaced", "--verbs=list,delete", "--output=name").stdout
        found = self.cluster.get(",".join(kind for kind in kinds.split() if not kind.startswith("events")))["items"]
        names = (f"{each['kind']}/{each['metadata']['name']}" for each in found)
        return [name for name in names if self.fullname in name or f".{self.name}.v" in name]


class Load:
    """Closed-loop clients in a pod of their own, so that they outlive a restart of the API server."""

    def __init__(self, release, name, **settings):
        self._cluster, self._name = release.cluster, name
        arguments = json.dumps({"host": release.fullname, "key": release.key} | settings)
        self._cluster.start_pod(name, ["python", "-c", (_SCRIPTS / "load.py").read_text(), arguments])

    def report(self):
        lines = self._cluster.kubectl("logs", self._name, "--tail=1").stdout
        assert lines.startswith("{"), lines
        return json.loads(lines)

    def assert_unharmed(self):
        """Waits for every client to finish another request, so that one that hangs is not overlooked."""
        before = eventually(self.report)["answers"]
        eventually(lambda: all(map(int.__gt__, self.report()["answers"], before)) or self.report()["errors"])
        assert not (errors := self.report()["errors"]), errors

    def stop(self):
        self._cluster.kubectl("delete", "pod", self._name, "--now")


def merged(base, changes):
    both = isinstance(base, dict) and isinstance(changes, dict)
    return base | {key: merged(base.get(key), value) for key, value in changes.items()} if both else changes
