"""Scaling to zero, giving back what cannot be scheduled, and sharing a budget."""

import pytest

from support.chart import arguments, of_kind, rendered, templates

ZERO, RECOMMEND = "autoscaler.target.minReplicas=0", "autoscaler.mode=Recommend"


def spec(*settings):
    return of_kind("SpeculativeAutoscaler", rendered(*settings))[0]["spec"]


@pytest.mark.parametrize(("settings", "sleeps"), [([], False), ([ZERO], True), ([ZERO, RECOMMEND], False)])
def test_gateways_and_helm_test_wait_for_a_pool_that_the_operator_scales_to_zero(settings, sleeps):
    objects = rendered("gateway.outageSeconds=700", *settings)
    assert ("--ready-without-targets" in arguments(objects, "gateway")) == sleeps
    assert ("--timeout=700" in arguments(objects, "test")) == sleeps
    assert of_kind("SpeculativeAutoscaler", objects)[0]["spec"]["target"]["minReplicas"] == (ZERO not in settings)


def test_fields_that_the_first_crd_lacks_are_written_only_when_they_are_set():
    new = {"schedulingTimeout": "90s", "sharedBudget": "gpus"}
    assert new.items() <= spec(*(f"autoscaler.{name}={value}" for name, value in new.items())).items()
    assert not new.keys() & (spec() | spec("autoscaler.schedulingTimeout="))


@pytest.mark.parametrize(
    ("settings", "has_rights", "is_gated"),
    [
        ([], False, False),
        (["autoscaler.sharedBudget=7"], True, True),
        (["autoscaler.sharedBudget=7", RECOMMEND], True, False),
    ],
)
def test_workers_wait_at_a_shared_budgets_gate_only_if_the_operator_lifts_it(settings, has_rights, is_gated):
    objects = rendered("draft.model=a/draft", flags=[f"--set-string={each}" for each in settings])
    gates = {role: each["spec"].get("schedulingGates") for role, each in templates(objects).items()}
    expected = {role: [{"name": "specpool.io/budget"}] for role in ("draft", "target") if is_gated}
    assert {role: own for role, own in gates.items() if own} == expected

    rules = [rule for each in of_kind("Role", objects) for rule in each["rules"]]
    rights = [(*rule["verbs"], *rule["resources"], *rule.get("resourceNames", ())) for rule in rules]
    needed = [("get", "gpubudgets", "7"), ("update", "gpubudgets/status", "7")]
    assert [each for each in rights if "gpubudgets" in each[1]] == needed * has_rights
    assert ("patch", "pods") in rights or not is_gated
