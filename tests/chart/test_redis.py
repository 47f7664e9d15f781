"""The chart's Redis. A real server runs its pod's command, with the pod's files in a folder."""

import asyncio
import contextlib
import os
import shutil
import socket
import ssl
import subprocess

import pytest
import redis

from specpool.cli.local_redis import fetch_valkey
from specpool.cluster.address import PoolAddress
from specpool.host.ports import free_port
from support import pki
from support.chart import of_kind, pod_specs, rendered, variables
from support.waiting import wait_until

PASSWORD = "p@ss w?rd#$(x)"
TLS, CLIENTS = "redis.tls.secretName=server", "redis.clientCertSecret=client"


class Pods:
    """Redis's and a gateway's. Each Secret is a folder, and so is each pod's /etc."""

    def __init__(self, folder, *settings, args=("--bind", "127.0.0.1")):
        self.folder, self.port = folder, free_port()
        self.specs = pod_specs(*settings, values={"redis": {"args": args}})
        self.container = self.specs["redis"]["containers"][0]
        path = f"{fetch_valkey().parent}:{os.environ['PATH']}"
        self._options = {"cwd": folder, "env": os.environ | {"PATH": path, "SPECPOOL_REDIS_PASSWORD": PASSWORD}}
        pki.authority(folder)
        for secret in ("server", "client"):
            self.issue(secret)

    def issue(self, secret):
        pki.certificate(self.folder, "tls", f"/CN={secret}", ["IP:127.0.0.1"])
        (self.folder / secret).mkdir(exist_ok=True)
        for name in ("ca.crt", "tls.crt", "tls.key"):
            shutil.copy(self.folder / name, self.folder / secret)
        for role in ("redis", "gateway"):
            self._mount(role, secret)

    @contextlib.contextmanager
    def running(self):
        program, *words = (self._local("redis", word) for word in self.container["command"])
        words = [word.replace("$(SPECPOOL_REDIS_PASSWORD)", PASSWORD) for word in words]
        with subprocess.Popen([program, "--port", str(self.port), *words], **self._options) as server:
            try:
                wait_until(lambda: server.poll() is not None or self.passes("readinessProbe"))
                assert server.poll() is None
                yield self
            finally:
                server.kill()

    def dry_run(self):
        command = self.specs["dry-run-redis"]["containers"][0]["command"]
        words = [self._local("redis", word).replace("$(SPECPOOL_REDIS_PASSWORD)", PASSWORD) for word in command]
        return subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **self._options)

    def passes(self, probe):
        command = [self._local("redis", word) for word in self.container[probe]["exec"]["command"]]
        return subprocess.run(command, capture_output=True, **self._options).returncode == 0

    @property
    def url(self):
        url = variables(self.specs["gateway"])["SPECPOOL_REDIS_URL"]
        return self._local("gateway", url).replace("llm-specpool-redis", "127.0.0.1")

    def _local(self, role, text):
        text = text.replace("6379", str(self.port)).replace("/tmp", ".")
        return text.replace("/etc/", f"{self.folder}/{role}/etc/")

    def _mount(self, role, secret):
        sources = {each["name"]: each.get("secret", {}) for each in self.specs[role]["volumes"]}
        for mount in self.specs[role]["containers"][0]["volumeMounts"]:
            if (source := sources[mount["name"]]).get("secretName") == secret:
                (place := self.folder / role / mount["mountPath"].lstrip("/")).mkdir(parents=True, exist_ok=True)
                every = [{"key": each.name, "path": each.name} for each in (self.folder / secret).iterdir()]
                for item in source.get("items", every):
                    shutil.copy(self.folder / secret / item["key"], place / item["path"])


def memory_settings(url, password=PASSWORD):
    async def ask():
        async with PoolAddress(url, password=password).client() as client:
            return await client.config_get("maxmemory", "maxmemory-policy")

    return asyncio.run(ask())


@pytest.mark.parametrize("settings", [(), (TLS,), (TLS, CLIENTS)], ids=["plain", "TLS", "client certificates"])
def test_members_and_probes_get_in_and_others_do_not(settings, tmp_path):
    with Pods(tmp_path, "redis.maxMemory=64mb", *settings).running() as pods:
        assert pods.passes("livenessProbe")
        assert memory_settings(pods.url) == {"maxmemory": str(64 << 20), "maxmemory-policy": "noeviction"}
        with pytest.raises(redis.AuthenticationError):
            memory_settings(pods.url, "guess")
        lesser = [f"redis://127.0.0.1:{pods.port}", pods.url.partition("&")[0]]  # without TLS; without a certificate
        for url in lesser[: len(settings)]:
            with pytest.raises(redis.ConnectionError):
                memory_settings(url)
        assert not (tmp_path / "gateway/etc/redis-ca/tls.key").exists()
    assert not pods.passes("livenessProbe")


def test_a_renewed_certificate_is_served_without_a_restart(tmp_path):
    def is_current():
        context = ssl.create_default_context(cafile=tmp_path / "ca.crt")
        with context.wrap_socket(
            socket.create_connection(("127.0.0.1", pods.port)), server_hostname="127.0.0.1"
        ) as tls:
            return tls.getpeercert(True) == ssl.PEM_cert_to_DER_cert((tmp_path / "server/tls.crt").read_text())

    with Pods(tmp_path, TLS).running() as pods:
        assert is_current()
        pods.issue("server")
        assert pods.passes("livenessProbe")
        assert is_current()


@pytest.mark.parametrize(
    ("settings", "args", "status", "says"),
    [
        ((), (), 0, "Ready to accept"),
        ((TLS, CLIENTS), ("--io-threads", "2"), 0, "Ready to accept"),
        ((), ("--io-thraeds", "2"), 1, "io-thraeds"),
        ((TLS,), ("--tls-key-file", "absent"), 1, "private key"),
    ],
)
def test_its_dry_run_ends_and_fails_if_the_server_would(settings, args, status, says, tmp_path):
    result = Pods(tmp_path, *settings, args=("--port", str(free_port()), *args)).dry_run()
    assert (result.returncode, says in result.stdout) == (status, True), result.stdout


def test_an_outside_redis_is_shown_the_client_certificate():
    pods = pod_specs("redis.external.host=far", "redis.external.kind=cluster", CLIENTS)
    files = "ssl_certfile=/etc/redis-client/tls.crt&ssl_keyfile=/etc/redis-client/tls.key"
    for role in ("gateway", "target"):
        assert variables(pods[role])["SPECPOOL_REDIS_URL"] == f"rediss+cluster://far:6379?{files}"
        assert {"name": "redis-client", "secret": {"secretName": "client"}} in pods[role]["volumes"]


def test_it_leaves_a_dead_node_soon_and_holds_no_drain():
    own = {"key": "dedicated", "operator": "Exists"}
    objects = rendered(values={"redis": {"tolerations": [own]}})
    pod = of_kind("StatefulSet", objects)[0]["spec"]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] == 0
    first, *brief = pod["tolerations"]
    assert first == own
    taints = {each["key"] for each in brief if each["effect"] == "NoExecute" and each["tolerationSeconds"] <= 30}
    assert taints == {"node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"}
    budgets = {each["metadata"]["name"]: each["spec"] for each in of_kind("PodDisruptionBudget", objects)}
    assert budgets["llm-specpool-redis"]["maxUnavailable"] == 1


@pytest.mark.parametrize(
    ("settings", "image"),
    [((), "specpool:0.1.0"), (["gateway.image=cpu"], "cpu"), (["gateway.image=cpu", "redis.image=valkey"], "valkey")],
)
def test_its_image_is_one_that_the_release_pulls_anyway_unless_another_is_named(settings, image):
    assert pod_specs(*settings)["redis"]["containers"][0]["image"] == image
