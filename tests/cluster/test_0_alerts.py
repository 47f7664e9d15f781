"""The chart's alert rules. They need no cluster, but only Debian has promtool."""

import json

import pytest
import yaml

from cluster.lab import programs
from support.chart import monitored_release
from support.programs import run

POOL = 'namespace="ns",release="llm"'

# For each alert: the series, with their values when all is well and when it should fire.
RISING, FAST, STILL, ONE = "0+60x90", "0+6000x90", "0+0x90", "1+0x90"
CASES = {
    "CannotServe": [("specpool_pool_targets{", "2+0x90", STILL)],
    "RedisUnreachable": [("specpool_registered{", "1+0x90", STILL)],
    "RequestsFailing": [
        ('specpool_errors_total{error_type="internal",', "0+1x90", "0+100x90"),
        ('specpool_errors_total{error_type="invalid_argument",', FAST, STILL),
        ("gen_ai_server_request_duration_seconds_count{", FAST, FAST),
        ('gen_ai_server_request_duration_seconds_count{error_type="resource_exhausted",', STILL, "0+600000x90"),
    ],
    "Overloaded": [('specpool_errors_total{error_type="resource_exhausted",', "0 0 0 9+0x87", RISING)],
    "SlowFirstTokens": [
        ('gen_ai_server_time_to_first_token_seconds_bucket{le="10.0",', "0+59x90", "0+30x90"),
        *(
            (f'gen_ai_server_time_to_first_token_seconds_bucket{{le="{edge}",', RISING, RISING)
            for edge in ("60.0", "+Inf")
        ),
    ],
    "OutOfKv": [
        ('specpool_preemptions_total{role="target",', "0+1x90", "0+9x90"),
        ("specpool_answers_total{", RISING, RISING),
    ],
    "KvCannotMove": [("specpool_failed_pulls_total{", "0+0x70 1+0x19", "0+1x90")],
    "DraftsUseless": [
        ("specpool_right_guesses_total{", "0+40x90", "0+6x90"),
        ("specpool_tested_guesses_total{", RISING, RISING),
    ],
    "BudgetTooSmall": [("specpool_autoscaler_objectives_met{", "1+0x90", STILL)],
    "AutoscalerHolding": [("specpool_autoscaler_holding{", "0+0x70 1+0x19", "1+0x90")],
    "NoOperator": [("specpool_autoscaler_leader{", "1+0x90", STILL)],
}


@pytest.fixture(scope="module")
def promtool(tmp_path_factory):
    return programs.promtool(tmp_path_factory.mktemp("promtool"))


def check(promtool, folder, cases, *settings):
    """Each case has an alert, the series, and whether it fires after 80 minutes."""
    spec = monitored_release(*settings)["PrometheusRule"]["spec"]
    rules = {rule["alert"].removeprefix("Specpool"): rule for rule in spec["groups"][0]["rules"]}
    assert rules.keys() == CASES.keys()

    def test(name, series, fires):
        labels = rules[name]["labels"] | {"namespace": "ns", "release": "llm"}
        alert = {"exp_labels": labels, "exp_annotations": rules[name]["annotations"]}
        expected = {"eval_time": "80m", "alertname": rules[name]["alert"], "exp_alerts": [alert] * fires}
        inputs = [{"series": name, "values": values} for name, values in series.items()]
        return {"interval": "1m", "input_series": inputs, "alert_rule_test": [expected]}

    (folder / "rules.yml").write_text(yaml.safe_dump(spec))
    (folder / "tests.yml").write_text(
        json.dumps({"rule_files": ["rules.yml"], "tests": [test(*each) for each in cases]})
    )
    assert "SUCCESS" in run(promtool, "test", "rules", folder / "tests.yml")


def ours(series):
    return {f"specpool_{start}{POOL}}}": values for start, values in series.items()}


def test_each_alert_fires_when_it_should_and_only_then(promtool, tmp_path):
    cases = [("CannotServe", {}, True), ("NoOperator", {}, True)]
    for name, rows in CASES.items():
        for fires in (False, True):
            own = {f"{start}{POOL}}}": values[fires] for start, *values in rows}
            others = {f'{start}namespace="ns",release="b"}}': values[not fires] for start, *values in rows}
            cases.append((name, own | others, fires))
    check(promtool, tmp_path, cases)


@pytest.mark.parametrize(
    ("setting", "may_sleep"),
    [
        ("autoscaler.target.minReplicas=1", False),
        ("autoscaler.target.minReplicas=0", True),
        ("autoscaler.enabled=false,target.replicas=0", True),
        ("gateway.args={--ready-without-targets}", True),
    ],
)
def test_a_pool_that_may_scale_to_zero_needs_no_target_until_a_request_waits(setting, may_sleep, promtool, tmp_path):
    series = {"pool_targets{": STILL, "autoscaler_holding{": ONE, "autoscaler_objectives_met{": STILL}
    cases = [
        (name, ours(series | {"outstanding_requests{": requests}), fires)
        for name in ("CannotServe", "BudgetTooSmall", "AutoscalerHolding")
        for requests, fires in ((STILL, not may_sleep), (ONE, True))
    ]
    impatient = ours(series | {"outstanding_requests{": "1 0 " * 44 + "1"})
    check(promtool, tmp_path, [*cases, ("CannotServe", impatient, True), ("CannotServe", {}, True)], setting)


def test_a_long_rollout_raises_no_alert_while_it_moves(promtool, tmp_path):
    stuck = {'pool_targets{pod="old",': ONE, 'pool_targets{pod="new",': STILL, "autoscaler_holding{": ONE}
    stuck['registered{role="target",pod="old",'] = ONE
    moving = stuck | {'registered{role="target",pod="new",': "_x40 1+0x49"}
    cases = [("CannotServe", stuck, False), ("AutoscalerHolding", moving, False), ("AutoscalerHolding", stuck, True)]
    check(promtool, tmp_path, [(name, ours(series), fires) for name, series, fires in cases])
