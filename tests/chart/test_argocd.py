"""The health checks, as Argo CD's own program runs them, and the manual's Application."""

import json
import re

import pytest
import yaml

from support.chart import CHART, ROOT, of_kind, rendered
from support.programs import conda, run

PATCH = yaml.safe_load((ROOT / "helm/argocd-health.yaml").read_text())
AUTOSCALER, BUDGET = "SpeculativeAutoscaler", "GPUBudget"
GENERATION = 2
WAITING = ("Progressing", "Waiting for the operator")


@pytest.fixture(scope="module")
def argocd():
    return conda("argocd-cli=3.4") / "argocd"


@pytest.fixture
def health(argocd, tmp_path):
    """Gives the health and the message that Argo CD shows for a resource with this status."""
    settings, resource = tmp_path / "argocd-cm.json", tmp_path / "resource.json"
    settings.write_text(json.dumps({"metadata": {"name": "argocd-cm"}} | PATCH))

    def assess(kind, status):
        head = {"apiVersion": "specpool.io/v1alpha1", "kind": kind, "metadata": {"name": "a", "generation": GENERATION}}
        resource.write_text(json.dumps(head | ({} if status is None else {"status": status})))
        text = run(argocd, "admin", "settings", "resource-overrides", "health", resource, "--argocd-cm-path", settings)
        return tuple(re.findall(r"^(?:STATUS|MESSAGE): (.*)", text, re.M))

    return assess


def condition(status, reason, type="Ready"):
    return {"type": type, "status": status, "reason": reason, "message": "100% of the cause"}


@pytest.mark.parametrize(
    ("kind", "ready", "reason", "expected"),
    [
        (AUTOSCALER, "True", "Serving", "Healthy"),
        (AUTOSCALER, "True", "ScaledToZero", "Healthy"),
        (AUTOSCALER, "False", "Starting", "Progressing"),
        (AUTOSCALER, "False", "Unschedulable", "Degraded"),
        (AUTOSCALER, "False", "PodsFailing", "Degraded"),
        (AUTOSCALER, "False", "RolloutStuck", "Degraded"),
        (AUTOSCALER, "False", "MetricsMissing", "Degraded"),
        (AUTOSCALER, "False", "DeploymentUnreadable", "Degraded"),
        (AUTOSCALER, "False", "Duplicate", "Degraded"),
        (AUTOSCALER, "False", "BudgetUnreadable", "Degraded"),
        (AUTOSCALER, "False", "FromALaterRelease", "Degraded"),
        (AUTOSCALER, "Unknown", "FromALaterRelease", "Progressing"),
        (BUDGET, "True", "NoMembers", "Healthy"),
        (BUDGET, "True", "WithinBudget", "Healthy"),
        (BUDGET, "False", "Shrinking", "Progressing"),
        (BUDGET, "False", "Oversubscribed", "Degraded"),
    ],
)
def test_health_follows_the_ready_condition_and_no_other(health, kind, ready, reason, expected):
    status = {
        "conditions": [condition("False", "No", "Before"), condition(ready, reason), condition("True", "Yes", "After")]
    }
    if kind == AUTOSCALER:
        status["observedGeneration"] = GENERATION
    assert health(kind, status) == (expected, f"{reason}: 100% of the cause")


@pytest.mark.parametrize("kind", [AUTOSCALER, BUDGET])
@pytest.mark.parametrize("status", [None, {"observedGeneration": GENERATION}], ids=["no status", "no conditions"])
def test_a_resource_without_the_condition_is_progressing(health, kind, status):
    assert health(kind, status) == WAITING


@pytest.mark.parametrize(("ready", "reason"), [("True", "Serving"), ("False", "PodsFailing")])
def test_an_autoscalers_status_from_before_an_edit_does_not_count(health, ready, reason):
    status = {"observedGeneration": GENERATION - 1, "conditions": [condition(ready, reason)]}
    assert health(AUTOSCALER, status) == WAITING


def test_every_kind_of_the_chart_has_a_check(health):
    kinds = [yaml.safe_load(path.read_text())["spec"]["names"]["kind"] for path in (CHART / "crds").iterdir()]
    assert {health(kind, None) for kind in kinds} == {WAITING}


def test_the_manuals_application_leaves_the_workers_replicas_to_the_operator():
    page = (ROOT / "docs/kubernetes-gitops.md").read_text()
    application = yaml.safe_load(re.search(r"^```yaml\n(.*?)^```", page, re.M | re.S)[1])
    source = application["spec"]["source"]
    objects = rendered(values=source["helm"]["valuesObject"], chart=ROOT / source["path"])
    unsized = {each["metadata"]["name"] for each in of_kind("Deployment", objects) if "replicas" not in each["spec"]}
    [autoscaler] = of_kind(AUTOSCALER, objects)
    assert unsized == {autoscaler["spec"][role]["deployment"] for role in ("target", "draft")}
