"""Two releases on one budget, which scale to zero, change model and lose devices. Each test goes on from the last."""

import pytest

from cluster.kube import Load, Release, eventually, is_ready

GPU, DEVICES = "specpool.test/shared", 3
MODEL = "emulated:rtx4090-qwen3,slowdown=2"
CALLERS = {"clients": 6, "http_clients": 4, "http_streams": 2, "prompts": 2, "max_tokens": 24}
WORKERS = "app.kubernetes.io/instance in (red,blue),app.kubernetes.io/component in (draft,target)"


def set_budget(cluster, devices, **options):
    return cluster.apply("GPUBudget", "gpus", api="specpool.io/v1alpha1", spec={"devices": devices}, **options)


def budget(cluster):
    """The reason of its condition, and what each member holds."""
    status = cluster.get("gpubudget", "gpus")["status"]
    held = {each["name"].removesuffix("-specpool"): each["held"] for each in status.get("members", [])}
    return status["conditions"][0]["reason"], held


def readiness(release):
    return release.condition("Ready")["reason"]


def serving(release):
    return [pod["metadata"]["name"] for pod in release.pods("target") if is_ready(pod)]


@pytest.fixture(scope="module")
def releases(cluster):
    if cluster.node:
        cluster.set_capacity(GPU, 9)  # so that only the budget holds them back
    set_budget(cluster, DEVICES)
    assert budget(cluster) == ("NoMembers", {})
    autoscaler = {
        "sharedBudget": "gpus",
        "budget": DEVICES,
        "target": {"minReplicas": 0},
        "objectives": {"timePerToken": "10s", "timeToFirstToken": "600s"},  # one target meets these on any machine
        "stabilization": {"scaleUp": "2s", "scaleDown": "3s"},
        "metricsWindow": "2s",
        "args": ["--interval=1", "--lease=60"],
    }
    values = {
        "target": {"model": MODEL, "gpu": {"count": 1 if cluster.node else 0, "resource": GPU}},
        "gateway": {"replicas": 1, "drainDelaySeconds": 3},
        "autoscaler": autoscaler,
        "dryRun": {"enabled": False},
    }
    both = [Release(cluster, name, version, values) for name, version in (("red", 4), ("blue", 3))]
    yield both
    for release in both:
        release.helm("uninstall", "--ignore-not-found")


@pytest.fixture(scope="module")
def load(releases):
    own = Load(releases[0], "red-load", **CALLERS)
    yield own
    own.stop()


def test_a_budget_that_makes_no_sense_is_refused_by_name(cluster):
    assert "spec.devices" in set_budget(cluster, 0, check=False).stderr


def test_idle_pools_scale_to_zero_and_hold_nothing(releases, cluster):
    for release in releases:
        eventually(lambda: readiness(release) == "ScaledToZero" and not release.pods("target"))
        release.wait()
    eventually(lambda: budget(cluster) == ("WithinBudget", {"red": 0, "blue": 0}))


def test_a_request_is_held_until_a_device_has_changed_hands(releases, load, cluster):
    red, blue = releases
    with cluster.placed_pods(WORKERS) as counts:
        red.upgrade({"autoscaler": {"target": {"minReplicas": DEVICES}, "stabilization": {"scaleDown": "1h"}}})
        eventually(lambda: len(serving(red)) == DEVICES)
        caller = Load(blue, "blue-load", clients=1, http_clients=1, http_streams=1, max_tokens=8)
        eventually(lambda: budget(cluster) == ("Oversubscribed", {"red": DEVICES, "blue": 0}))
        eventually(
            lambda: (
                [pod["spec"].get("schedulingGates") for pod in blue.pods("target")]
                == [[{"name": "specpool.io/budget"}]]
            )
        )
        assert (readiness(blue), caller.report()) == ("Starting", {"answers": [0], "errors": []})

        red.upgrade({"autoscaler": {"target": {"minReplicas": 1}}})
        caller.assert_unharmed()
        eventually(lambda: budget(cluster)[0] == "WithinBudget" and readiness(blue) == "Serving")
        load.assert_unharmed()
        caller.stop()
    assert max(counts) == DEVICES


def test_a_member_that_misnames_its_budget_keeps_its_devices_and_gets_no_more(releases, cluster):
    red, blue = releases
    blue.upgrade({"autoscaler": {"target": {"minReplicas": 1}}})
    eventually(lambda: readiness(blue) == "Serving" and budget(cluster)[1]["blue"] == 1)
    with cluster.placed_pods(WORKERS) as counts:
        blue.upgrade({"autoscaler": {"sharedBudget": "gpsu", "target": {"minReplicas": 2}}})
        red.upgrade({"autoscaler": {"target": {"minReplicas": DEVICES}}})
        eventually(lambda: readiness(blue) == "BudgetUnreadable" and len(blue.pods("target")) == 2)
        eventually(lambda: budget(cluster) == ("Oversubscribed", {"red": DEVICES - 1, "blue": 1}))
        (before,) = serving(blue)
        blue.upgrade({"autoscaler": {"target": {"minReplicas": 1}}})
        cluster.kubectl("delete", "pod", before)
        eventually(lambda: len(blue.pods("target")) == 1 and serving(blue))
        blue.upgrade({"autoscaler": {"sharedBudget": "gpus"}})
        eventually(lambda: readiness(blue) == "Serving")
    assert max(counts) == DEVICES


def test_a_release_that_is_uninstalled_leaves_its_devices_to_the_other(releases, cluster):
    red, blue = releases
    with cluster.placed_pods(WORKERS) as counts:
        red.upgrade({"autoscaler": {"target": {"minReplicas": DEVICES}}})
        blue.helm("uninstall")
        eventually(lambda: budget(cluster) == ("WithinBudget", {"red": DEVICES}) and len(serving(red)) == DEVICES)
    assert max(counts) == DEVICES


def test_a_member_keeps_its_pods_while_its_budget_is_gone(releases, cluster):
    red, _ = releases
    before = serving(red)
    cluster.kubectl("delete", "gpubudget", "gpus")
    eventually(lambda: readiness(red) == "BudgetUnreadable")
    set_budget(cluster, DEVICES)
    eventually(lambda: readiness(red) == "Serving" and budget(cluster) == ("WithinBudget", {"red": DEVICES}))
    assert serving(red) == before


def test_a_member_shrinks_to_a_lowered_budget_which_says_so_meanwhile(releases, load, cluster):
    red, _ = releases
    with cluster.watching("gpubudget", "gpus", columns="{.object.status.conditions[0].reason}") as reasons:
        red.upgrade({"autoscaler": {"target": {"minReplicas": 1}}})
        set_budget(cluster, 1)
        eventually(lambda: budget(cluster) == ("WithinBudget", {"red": 1}))
    assert ["Shrinking"] in reasons
    load.assert_unharmed()
    set_budget(cluster, DEVICES)
    red.upgrade({"autoscaler": {"target": {"minReplicas": DEVICES}}})
    eventually(lambda: len(serving(red)) == DEVICES)


def test_a_new_model_takes_requests_as_its_targets_come_and_none_fails(releases, load, cluster):
    red, _ = releases
    (old,) = red.pods("gateway")
    with cluster.placed_pods(WORKERS) as counts:
        red.upgrade({"models": {"version": "next"}})
        eventually(lambda: cluster.metrics(old)["specpool_relayed_requests_total"] > 0, every_s=0.2)
        assert old["metadata"]["uid"] not in [pod["metadata"]["uid"] for pod in red.wait().pods()]
    assert max(counts) == DEVICES
    load.assert_unharmed()


def test_a_wrong_edit_that_gets_past_the_dry_run_costs_one_pod_and_says_so(releases, load):
    red, _ = releases
    red.upgrade(
        {"autoscaler": {"target": {"minReplicas": 1}}},
        "--set=autoscaler.schedulingTimeout=5s,target.nodeSelector.no=node",
    )
    eventually(lambda: readiness(red) == "RolloutStuck" and red.condition("Active")["status"] == "True")
    load.assert_unharmed()
    assert (len(serving(red)), red.deployment("target")["spec"]["replicas"]) == (DEVICES - 1, DEVICES)
    red.upgrade({})
    eventually(lambda: readiness(red) == "Serving" and len(serving(red)) == DEVICES)


def test_replicas_that_find_no_room_are_given_back_so_that_a_drain_can_end(releases, load, cluster):
    red, _ = releases
    first, second, last = serving(red)
    if cluster.node:
        cluster.set_capacity(GPU, 1)
    else:  # a cluster of the user's keeps its nodes, and has a quota instead
        count = sum(pod["status"]["phase"] == "Running" for pod in cluster.get("pods")["items"])
        cluster.apply("ResourceQuota", "pods", spec={"hard": {"pods": str(count - 2)}})
    eventually(lambda: cluster.evict(first))
    eventually(lambda: first not in [pod["metadata"]["name"] for pod in red.pods("target")])
    assert not cluster.evict(second)
    red.upgrade({"autoscaler": {"schedulingTimeout": "5s"}})
    eventually(lambda: cluster.evict(second))
    eventually(lambda: [pod["metadata"]["name"] for pod in red.pods("target")] == [last])
    assert red.status()["desired"]["targets"] == 1
    load.assert_unharmed()
