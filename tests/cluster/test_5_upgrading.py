"""From release 0.1.0, whose members speak another protocol, under load and with no spare GPU."""

import functools
import json

import pytest
import yaml

from cluster.kube import CHART, Load, Release, eventually, merged
from cluster.released import CURRENT_CODE, released_chart, released_code

GPU = "specpool.test/gpu"
MODEL = "emulated:rtx4090-qwen3,slowdown=4"
ONE = {"minReplicas": 1, "maxReplicas": 1}


@pytest.mark.parametrize(
    ("helm_version", "values"),
    [
        pytest.param(4, {"draft": {"model": MODEL}, "autoscaler": {"target": ONE, "draft": ONE}}, id="one target"),
        pytest.param(3, {"target": {"replicas": 2}, "autoscaler": {"enabled": False}}, id="two targets"),
    ],
)
def test_an_upgrade_from_the_last_release_fails_and_changes_no_request(helm_version, values, cluster, tmp_path):
    name, has_two_targets = f"upgraded-{helm_version}", "target" in values
    chart, code = released_chart(tmp_path), released_code(cluster)
    if cluster.node:
        cluster.set_capacity(GPU, 2)
    gpu = {"gpu": {"count": 1 if cluster.node else 0, "resource": GPU}}
    # The changelog's step for a release without keys: callers have theirs before it is asked for.
    cluster.apply("Secret", f"{name}-specpool-api-keys", stringData={"default": "given-out-beforehand"})
    values = functools.reduce(merged, (values, code, {"target": gpu | {"model": MODEL}, "draft": gpu}))
    release = Release(cluster, name, helm_version, values, chart=chart)
    loads = []
    try:
        old = release.wait().pods("gateway", "draft", "target")
        # Each kind of caller repeats one prompt, so every later answer is compared with one from the old pool.
        # The longer answers outlast a gateway's drain delay.
        callers = {"clients": 6, "http_clients": 4, "http_streams": 2, "prompts": 1}
        loads += [Load(release, f"{name}-{tokens}", max_tokens=tokens, **callers) for tokens in (16, 300)]
        for load in loads:
            load.assert_unharmed()
        assert protocols(release) == {2}

        release.upgrade(CURRENT_CODE)
        if has_two_targets:  # one serves throughout, so no gateway takes a request that it would have to hold
            assert "--ready-without-targets" not in json.dumps(release.deployment("gateway"))
        eventually(lambda: has_left(old, release) or any(load.report()["errors"] for load in loads), 600, every_s=2)
        for load in loads:
            load.assert_unharmed()
        assert 2 not in protocols(release.wait())

        release.upgrade({})
        assert not release.deployment("target")["spec"].keys() & {"paused", "minReadySeconds"}
        assert not [each for each in release.leftovers() if each.startswith(f"Role/{release.fullname}-change")]
    finally:
        for load in loads:
            load.stop()
        release.helm("uninstall")
        selector = f"--selector=app.kubernetes.io/instance={name}"
        cluster.kubectl("delete", "pods", selector, "--now")  # the next case needs their GPUs


@pytest.fixture(scope="module")
def earlier(cluster):
    """What the chart looks up of the release "earlier-pool": four targets, and a gateway. None of them can start."""
    labels = {"app.kubernetes.io/name": "specpool", "app.kubernetes.io/instance": "earlier-pool"}
    spec = {"nodeSelector": {"no": "node"}}
    for role, replicas in (("target", 4), ("gateway", 1)):
        own = labels | {"app.kubernetes.io/component": role}
        template = {"metadata": {"labels": own}, "spec": spec | {"containers": [cluster.container(["true"])]}}
        deployment = {"replicas": replicas, "selector": {"matchLabels": own}, "template": template}
        cluster.apply("Deployment", f"earlier-pool-specpool-{role}", api="apps/v1", spec=deployment)
    eventually(lambda: len(cluster.get("pods", "--selector=app.kubernetes.io/instance=earlier-pool")["items"]) == 5)
    yield "earlier-pool"
    cluster.kubectl("delete", "deployments", "earlier-pool-specpool-target", "earlier-pool-specpool-gateway")


@pytest.mark.parametrize(
    ("replicas", "surge", "unavailable", "hold"),
    [
        (None, 0, 3, "minReadySeconds"),
        (None, 0, 4, "paused"),
        (None, 0, "99%", "minReadySeconds"),
        (None, 1, "100%", "paused"),
        (1, 0, 1, "paused"),
        (1, 1, 0, "minReadySeconds"),
        (1, "25%", "25%", "minReadySeconds"),
        (1, "0%", "25%", "paused"),
    ],
)
def test_targets_come_first_only_if_an_old_one_would_stay(replicas, surge, unavailable, hold, earlier, cluster):
    step = {"maxSurge": surge, "maxUnavailable": unavailable}
    values = {"target": {"model": "a/b", "rollingUpdate": step}, "autoscaler": {"enabled": False}}
    values["target"] |= {"replicas": replicas} if replicas else {}
    only = [f"--show-only=templates/{name}.yaml" for name in ("workers", "gateway")]
    text = cluster.helm(
        3, "template", earlier, CHART, "--dry-run=server", "--kube-version=1.34.0", *only, values=values
    ).stdout
    target = next(each for each in yaml.safe_load_all(text) if each["metadata"]["name"].endswith("-target"))
    assert target["spec"].keys() & {"paused", "minReadySeconds"} == {hold}
    assert ("--ready-without-targets" in text) == (hold == "paused")


def has_left(old, release):
    return not {pod["metadata"]["uid"] for pod in old} & {pod["metadata"]["uid"] for pod in release.pods()}


def protocols(release):
    code = "from specpool.limits import PROTOCOL; print(PROTOCOL)"
    names = [pod["metadata"]["name"] for pod in release.pods("gateway", "target")]
    return {int(release.cluster.kubectl("exec", name, "--", "python", "-c", code).stdout) for name in names}
