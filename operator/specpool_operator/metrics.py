"""The operator's Prometheus metrics. Only the leader has figures for an autoscaler."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from specpool_operator.reconciler import Reconciler

_GAUGES = {
    "leader": "1 if this operator holds the lease",
    "holding": "1 while it makes no plans, as when metrics are missing",
    "objectives_met": "1 if the plan is predicted to meet the objectives",
    "acceptance": "As last measured",
    "queue_depth": "Requests that no target has taken",
    "requests": "Requests in the pool, queued ones too",
    "goodput": "Committed tokens a second",
    "expected_goodput": "Predicted for the plan",
}
_ROLE_GAUGES = {
    "desired_replicas": "The split that it is heading for",
    "busy_share": "The mean over the pool's workers",
}
_COUNTERS = {"scalings": "Changes to a Deployment's replicas", "probe_device_seconds": "Device time spent on probes"}


class OperatorMetrics:
    def __init__(self, reconcilers: Callable[[], Mapping[str, Reconciler]], failures: Callable[[], int]) -> None:
        self._reconcilers = reconcilers
        self._failures = failures

    def collect(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for kind, meanings, labels in (
            (GaugeMetricFamily, _GAUGES, ["autoscaler"]),
            (GaugeMetricFamily, _ROLE_GAUGES, ["autoscaler", "pool"]),
            (CounterMetricFamily, _COUNTERS, ["autoscaler"]),
        ):
            families |= {
                name: kind(f"specpool_autoscaler_{name}", text, labels=labels) for name, text in meanings.items()
            }
        for autoscaler, reconciler in self._reconcilers().items():
            for name, value, *pool in _samples(reconciler):
                families[name].add_metric([autoscaler, *pool], value)
        yield from families.values()
        yield CounterMetricFamily("specpool_operator_failures", "Passes that ended in an error", self._failures())


def _samples(reconciler: Reconciler) -> Iterator[tuple[str, float] | tuple[str, float, str]]:
    autoscaler, decision = reconciler.autoscaler, reconciler.decision
    yield "leader", reconciler.lease.is_held
    yield "scalings", reconciler.scalings
    if not (autoscaler and reconciler.lease.is_held):
        return
    yield "probe_device_seconds", autoscaler.prober.spent
    yield "holding", not (decision and decision.plan)
    if not decision:
        return
    yield "desired_replicas", decision.goal.drafts, "draft"
    yield "desired_replicas", decision.goal.targets, "target"
    yield "acceptance", float("nan") if decision.acceptance is None else decision.acceptance
    if decision.plan and (reading := decision.reading):
        yield "objectives_met", float("nan") if decision.plan.meets is None else decision.plan.meets
        yield "expected_goodput", decision.plan.prediction.goodput
        yield "goodput", reading.goodput
        yield "requests", reading.demand.requests
        yield "queue_depth", reading.waiting
        for role, share in reading.busy.items():
            yield "busy_share", share, role
