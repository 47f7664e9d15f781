"""The API key and the other Secrets, however the release came to be."""

import shutil
import subprocess

from cluster.kube import CHART, Release, eventually

TARGET = {"model": "emulated:rtx4090-qwen3", "gpu": {"count": 0}}
GATEWAY = {"replicas": 1, "drainDelaySeconds": 0}
# Release 0.1.0 had its Secrets in the manifest.
RENDERED_SECRETS = """
{{- range $role, $key := dict "pool" "secret" "redis" "password" }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "specpool.metadata" (dict "root" $ "role" $role) | nindent 2 }}
data: { {{ $key }}: {{ randAlphaNum 32 | b64enc }} }
{{- end }}
"""


def statuses(cluster, name, *keys):
    """Of a completion over HTTP, with each key."""
    return cluster.python(
        "import http.client\n"
        "def ask(key):\n"
        f"  connection = http.client.HTTPConnection('{name}', 8000)\n"
        "  body = json.dumps({'prompt': 'a', 'max_tokens': 1})\n"
        "  connection.request('POST', '/v1/completions', body, {'Authorization': f'Bearer {key}'} if key else {})\n"
        "  return connection.getresponse().status\n"
        f"print(json.dumps([ask(key) for key in {keys!r}]))"
    )


def test_a_default_install_needs_the_key_that_its_notes_lead_to(pool, cluster):
    notes = cluster.helm(4, "get", "notes", pool.name).stdout
    (words,) = (line.partition("$(")[2].removesuffix(")") for line in notes.splitlines() if "export " in line)
    kubectl, _, decode = words.replace("'", "").partition(" | ")
    encoded = cluster.kubectl(*kubectl.split()[1:]).stdout
    key = subprocess.run(decode.split(), input=encoded, capture_output=True, text=True, check=True).stdout
    assert statuses(cluster, pool.fullname, None, "guess", key) == [401, 401, 200]


def test_the_job_may_touch_only_its_own_secrets(pool, cluster):
    account = f"--as=system:serviceaccount:{cluster.namespace}:{pool.fullname}-secrets"

    def may(*words):
        return cluster.kubectl("auth", "can-i", *words, account, check=False).stdout.startswith("yes")

    assert may("get", f"secrets/{pool.fullname}-pool")
    assert not any(may(verb, what) for verb in ("get", "list", "create") for what in ("secrets", "secrets/other"))


def test_rendering_and_applying_again_as_argo_cd_does_keeps_the_secrets(cluster):
    repository, _, tag = cluster.image.rpartition(":")
    small = {"replicas": 0, "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}}}
    values = {"image": {"repository": repository, "tag": tag}, "autoscaler": {"enabled": False}}
    values |= {"target": TARGET | small, "gateway": small, "redis": {"resources": small["resources"]}}
    selector = "--selector=app.kubernetes.io/instance=synced"

    def sync(*flags):
        words = ("template", "synced", CHART, "--kube-version=1.34.0", "--skip-tests", *flags)
        cluster.kubectl("apply", "--filename=-", input=(manifests := cluster.helm(4, *words, values=values).stdout))
        cluster.kubectl("wait", "jobs", selector, "--for=condition=Complete", "--timeout=180s")
        return manifests, [cluster.secret(f"synced-specpool-{name}") for name in ("api-keys", "pool", "redis")]

    _, first = sync()
    manifests, second = sync("--set=image.pullPolicy=Never")
    assert len(cluster.get("jobs", selector)["items"]) == 8  # of each sync: the Secrets', and three dry runs
    assert first == second
    cluster.kubectl("delete", "--filename=-", input=manifests)
    cluster.kubectl("delete", "jobs", selector)
    eventually(lambda: not cluster.get("secrets", selector)["items"])


def test_an_open_release_whose_secrets_are_helms_keeps_them_and_gains_a_key(cluster, tmp_path):
    earlier = shutil.copytree(CHART, tmp_path / "chart")
    (earlier / "templates/secrets.yaml").write_text(RENDERED_SECRETS)
    values = {"target": TARGET, "gateway": GATEWAY | {"allowAnonymous": True}, "autoscaler": {"enabled": False}}
    release = Release(cluster, "earlier", 3, values, chart=earlier).wait()

    def secrets():
        return [cluster.secret(f"{release.fullname}-{name}") for name in ("pool", "redis")]

    try:
        before = secrets()
        assert statuses(cluster, release.fullname, None) == [200]
        for _ in range(2):
            release.upgrade({"gateway": {"allowAnonymous": False}})
        assert statuses(cluster, release.wait().fullname, None, release.key) == [401, 200]
        assert secrets() == before
        release.helm("test")
        release.helm("rollback", "1")
        eventually(lambda: not any("-api-keys" in name or "-secrets" in name for name in release.leftovers()))
        assert secrets() == before
    finally:
        release.helm("uninstall")
    eventually(lambda: not release.leftovers())
