"""What an upgrade to a new pool rests on. tests/cluster has the upgrade itself."""

from datetime import UTC, datetime

import pytest

from specpool.cli.parser import build_parser
from specpool_operator.changeover import may_hold_requests
from support.chart import arguments, deployments, of_kind, rendered, templates, upgraded

DRAFT, BY_HAND = "draft.model=a/draft", "autoscaler.enabled=false"
HOLDS = {"paused", "minReadySeconds"}


def flags(objects, role):
    return build_parser().parse_args([*arguments(objects, role), "--redis-url=r"])


def running(targets, *, is_released):
    """The targets' Deployment and a gateway's pod. Those of 0.1.0 had only the labels that select them."""
    found = deployments(rendered())
    gateways = found["gateway"]["spec"]
    labels = gateways["selector"]["matchLabels"] if is_released else gateways["template"]["metadata"]["labels"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a", "labels": labels}}
    found["target"]["spec"]["replicas"], found["target"]["metadata"]["uid"] = targets, "1"
    return [found["target"], pod | {"status": {"phase": "Running"}}]


def test_the_pools_of_one_release_share_a_service_and_no_other_release_does():
    def names(*settings, **options):
        objects = rendered(DRAFT, *settings, **options)
        (both,) = {(own.service, own.pool) for own in (flags(objects, role) for role in ("gateway", "draft", "target"))}
        return both

    services, pools = zip(names(), names("target.model=a/other"), names(release="other"), strict=True)
    assert services == ("ns.llm-specpool", "ns.llm-specpool", "ns.other-specpool")
    assert len(set(pools)) == 3


def test_all_new_gateways_start_beside_the_old_and_no_service_leads_to_their_stream_port():
    objects = rendered()
    step = deployments(objects)["gateway"]["spec"]["strategy"]["rollingUpdate"]
    assert step == {"maxSurge": "100%", "maxUnavailable": 0}
    assert flags(objects, "gateway").advertise_host == "$(POD_IP)"
    ports = {port["targetPort"] for each in of_kind("Service", objects) for port in each["spec"]["ports"]}
    assert ports == {"http", "grpc", "redis"}


@pytest.mark.parametrize(
    ("settings", "targets"),
    [
        (["autoscaler.budget=12,target.tensorParallel=2,autoscaler.draft.minReplicas=2"], 5),
        (["autoscaler.budget=12,autoscaler.target.maxReplicas=3"], 3),
        ([BY_HAND, "target.replicas=100"], 100),
        ([BY_HAND], 64),
    ],
)
def test_gateways_and_drafts_may_stay_unready_while_every_target_is_replaced(settings, targets):
    found = deployments(rendered(DRAFT, "target.loadSeconds=9000,target.drainSeconds=1000", *settings))
    assert [found[role]["spec"]["progressDeadlineSeconds"] // 10_000 for role in ("gateway", "draft")] == [targets] * 2


def test_a_new_model_needs_no_hold():
    objects = upgraded(running(4, is_released=False), "target.model=a/other")
    assert not deployments(objects)["target"]["spec"].keys() & HOLDS
    assert "changeover" not in templates(objects)


@pytest.mark.parametrize(
    ("targets", "setting", "hold", "unavailable", "awaited"),
    [
        (1, "autoscaler.budget=1", "paused", 1, 0),
        (3, "autoscaler.target.minReplicas=0", "minReadySeconds", 1, 1),
        (5, "autoscaler.budget=5", "minReadySeconds", 2, 2),
        (8, "autoscaler.budget=8,target.rollingUpdate.maxUnavailable=75%", "minReadySeconds", 6, 6),
        (8, "autoscaler.budget=3", "minReadySeconds", 4, 3),
    ],
)
def test_gateways_of_the_first_release_keep_a_target_until_enough_new_ones_serve(
    targets, setting, hold, unavailable, awaited
):
    objects = upgraded(running(targets, is_released=True), setting)
    spec, gateway = deployments(objects)["target"]["spec"], flags(objects, "gateway")
    assert (spec.keys() & HOLDS, spec["strategy"]["rollingUpdate"]["maxUnavailable"]) == ({hold}, unavailable)
    assert (gateway.wait_for_targets, gateway.ready_without_targets) == (awaited, not awaited)
    assert of_kind("SpeculativeAutoscaler", objects)[0]["spec"]["target"]["minReplicas"] == max(awaited, 1)

    lacking, *needed = arguments(objects, "changeover")[1].split(",")
    labels = templates(objects)["gateway"]["metadata"]["labels"]
    assert lacking in [f"!{name}" for name in labels]
    assert set(needed) < {f"{name}={value}" for name, value in labels.items()}


@pytest.mark.parametrize(
    ("phase", "killed", "holds"),
    [
        ("Running", None, True),
        ("Pending", None, True),
        ("Running", "2030-01-01T12:00:01Z", True),
        ("Running", "2030-01-01T11:59:59Z", False),
        ("Succeeded", "2030-01-01T12:00:01Z", False),
        ("Failed", None, False),
    ],
)
def test_an_old_gateway_is_awaited_until_it_ends_or_its_grace_does(phase, killed, holds):
    pod = {"metadata": {"deletionTimestamp": killed} if killed else {}, "status": {"phase": phase}}
    assert may_hold_requests(pod, datetime(2030, 1, 1, 12, tzinfo=UTC)) == holds
