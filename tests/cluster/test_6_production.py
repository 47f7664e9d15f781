"""One release as a strict cluster would have it: under IDs that the image does not know, and with TLS to its Redis."""

import pytest

from cluster.kube import CHART, Load, Release, eventually, is_ready
from support import pki

USER = 1000650000  # in the range that OpenShift assigns from, where the group is 0
FILES = ("ca.crt", "tls.crt", "tls.key")
# Prints, for each way to connect, whether Redis answers.
KNOCK = """
import pathlib, redis
from redis.backoff import NoBackoff
from redis.retry import Retry
for name, text in files.items():
    pathlib.Path('/tmp', name).write_text(text)
def answers(**options):
    try:
        return redis.Redis(host, password=password, socket_timeout=20, retry=Retry(NoBackoff(), 0), **options).ping()
    except redis.RedisError:
        return False
tls = {'ssl': True, 'ssl_ca_certs': '/tmp/ca.crt'}
print(json.dumps([answers(), answers(**tls), answers(**tls, ssl_certfile='/tmp/tls.crt', ssl_keyfile='/tmp/tls.key')]))
"""


def values(image):
    first = {"name": "first", "image": image, "command": ["sh", "-c", "id -u > /cache/first"]}
    first["volumeMounts"] = [{"name": "cache", "mountPath": "/cache"}]
    target = {"model": "emulated:rtx4090-qwen3", "gpu": {"count": 0}, "initContainers": [first]}
    return {
        "commonLabels": {"team": "red"},
        "target": target | {"envFrom": [{"configMapRef": {"name": "strict-variables"}}]},
        "gateway": {"replicas": 1, "drainDelaySeconds": 0},
        "autoscaler": {"enabled": False},
        "networkPolicy": {"enabled": False},  # or, where it is enforced, the client pod could not reach Redis at all
        "redis": {"tls": {"secretName": "strict-server"}, "clientCertSecret": "strict-client"},
        "podSecurityContext": {"runAsUser": USER, "runAsGroup": 0, "fsGroup": USER},
    }


@pytest.fixture(scope="module")
def strict(cluster, tmp_path_factory):
    pki.authority(folder := tmp_path_factory.mktemp("tls"))
    for side, name in (("server", "strict-specpool-redis"), ("client", "member")):
        pki.certificate(folder, "tls", f"/CN={name}", [f"DNS:{name}"])
        files = {each: (folder / each).read_text() for each in FILES}
        cluster.apply("Secret", f"strict-{side}", type="kubernetes.io/tls", stringData=files)
    cluster.apply("ConfigMap", "strict-variables", data={"TEAM": "red"})
    release = Release(cluster, "strict", 4, values(cluster.image))
    yield release.wait()
    release.helm("uninstall", "--ignore-not-found")


def test_it_serves_under_any_user_with_its_init_container_and_variables(strict, cluster):
    strict.helm("test")
    words = (f"deployment/{strict.fullname}-target", "--container=target", "--", "sh", "-c")
    output = cluster.kubectl("exec", *words, "id -u; cat /cache/first; echo $TEAM").stdout
    assert output.split() == [str(USER), str(USER), "red"]


def test_the_secrets_that_its_job_makes_have_the_common_labels(strict, cluster):
    assert cluster.get("secret", f"{strict.fullname}-pool")["metadata"]["labels"]["team"] == "red"


@pytest.mark.parametrize(
    ("setting", "role", "cause"),
    [
        ("target.args={--max-modle-len=8}", "target", "unrecognized arguments: --max-modle-len"),
        ("target.model=/models/absent", "gateway", "is not a folder"),
        ("redis.args={--io-thraeds,two}", "redis", "io-thraeds"),
        ("redis.external.host=absent,redis.tls.secretName=", "gateway", "cannot use Redis"),
        ("target.envFrom[0].configMapRef.name=absent,dryRun.deadlineSeconds=5", "target", None),
    ],
)
def test_a_wrong_edit_is_refused_before_any_deployment_changes(setting, role, cause, strict, cluster):
    def generations():
        return [strict.deployment(each)["metadata"]["generation"] for each in ("gateway", "target")]

    before, job = generations(), f"job/{strict.fullname}-dry-run-{role}"
    assert strict.helm("upgrade", CHART, "--reuse-values", f"--set={setting}", check=False).returncode
    assert generations() == before
    assert (
        cause in cluster.kubectl("logs", job).stdout if cause else "DeadlineExceeded" in str(cluster.get(job)["status"])
    )


def test_its_redis_answers_only_over_tls_and_to_a_certificate(strict, cluster):
    host = f"{strict.fullname}-redis"
    given = (host, cluster.secret(host)["password"], cluster.secret("strict-client"))
    assert cluster.python(f"host, password, files = {given!r}{KNOCK}") == [False, False, True]


def test_its_redis_is_replaced_with_no_word_from_the_node_and_no_request_fails(strict, cluster):
    load = Load(strict, "strict-load", clients=2, http_clients=1, max_tokens=8)
    try:
        load.assert_unharmed()
        (old,) = strict.pods("redis")
        # As the controller that empties a dead node does. A pod with any grace would stay until its kubelet spoke.
        cluster.kubectl("delete", "pod", old["metadata"]["name"], "--wait=false")
        assert old["metadata"]["uid"] not in [pod["metadata"]["uid"] for pod in strict.pods("redis")]
        eventually(lambda: any(map(is_ready, strict.pods("redis"))))
        load.assert_unharmed()
    finally:
        load.stop()
