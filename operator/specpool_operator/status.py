"""A SpeculativeAutoscaler's status."""

from datetime import datetime, timedelta

from specpool.perf.capacity import Split
from specpool_operator.conditions import Condition, conditions_of
from specpool_operator.decision import ScalingDecision
from specpool_operator.kube import Json, timestamp
from specpool_operator.pods import Pools

_UNHEARD_S = 60.0  # a gateway turns ready a little after its first target


def split_of(autoscaler: Json, field: str) -> Split | None:
    split = autoscaler.get("status", {}).get(field)
    return Split(split["drafts"], split["targets"]) if split else None


def readiness(decision: ScalingDecision, pools: Pools, scheduling_timeout_s: float) -> Condition:
    """Whether the pool can serve. GitOps tools take "Starting" for progress, and any other False for a fault."""
    targets = pools.target
    for role, pool in pools._asdict().items():
        if pool.is_stuck(scheduling_timeout_s):
            return Condition(False, "RolloutStuck", f"the new {role} pods do not start, and {len(pool.ready)} serve")
    if decision.unheard_s > _UNHEARD_S:
        return Condition(False, "MetricsMissing", f"the gateway has not answered for over {_UNHEARD_S:g} s")
    if not decision.goal.targets:
        return Condition(True, "ScaledToZero", "the first request will start a target")
    if targets.ready and not decision.unheard_s:
        return Condition(True, "Serving", f"{len(targets.ready)} of {targets.replicas} targets are ready")
    if not targets.placed and targets.unplaced(scheduling_timeout_s):
        return Condition(False, "Unschedulable", "no target has found a node, or room in its quota or shared budget")
    if targets.placed and all(pod.crashing for pod in targets.placed):
        return Condition(False, "PodsFailing", f"no target starts: see the pod {targets.placed[0].name}")
    return Condition(False, "Starting", "waiting for a target and a gateway")


def status_of(autoscaler: Json, decision: ScalingDecision, pools: Pools, ready: Condition, now: datetime) -> Json:
    plan, reading = decision.plan, decision.reading
    at_rest = pools.at_rest(decision.goal)
    status = {
        "current": decision.replicas._asdict(),
        "ready": {"drafts": len(pools.draft.ready), "targets": len(pools.target.ready)},
        "desired": decision.goal._asdict(),
        "wanted": None if decision.wanted == decision.goal else decision.wanted._asdict(),
        "acceptance": None if decision.acceptance is None else round(decision.acceptance, 2),
        "layout": plan and str(plan.prediction.layout),
        "k": reading and reading.k,
        "goodput": reading and round(reading.goodput, 1),
        "expectedGoodput": plan and round(plan.prediction.goodput, 1),
        "requests": reading and round(reading.demand.requests),
        "nextProbeTime": decision.next_probe_s and timestamp(now + timedelta(seconds=decision.next_probe_s)),
        "lastScaleTime": timestamp(now) if decision.replicas != pools.replicas else _last_scale_time(autoscaler),
    }
    settled = "AtDesired" if at_rest else "NotAtDesired"
    conditions = {
        "Ready": ready,
        "Active": Condition(plan is not None, decision.state, decision.reason),
        "Settled": Condition(at_rest, settled, f"{pools.replicas}, for {decision.goal}"),
        "ObjectivesMet": _objectives(decision),
    }
    return _complete(autoscaler, status, decision.reason, conditions, now)


def failure_of(autoscaler: Json, state: str, message: str, now: datetime) -> Json:
    """Keeps the goal, and drops the figures, which are no longer known."""
    status = {name: autoscaler.get("status", {}).get(name) for name in ("desired", "wanted", "lastScaleTime")}
    failed, unknown = Condition(False, state, message), Condition(None, state, message)
    conditions = {"Ready": failed, "Active": failed, "Settled": unknown, "ObjectivesMet": unknown}
    return _complete(autoscaler, status, message, conditions, now)


def _objectives(decision: ScalingDecision) -> Condition:
    if not (plan := decision.plan):
        return Condition(None, "NoPlan", decision.reason)
    reasons = {True: "WithinBudget", False: "MostGoodput", None: "NoObjectives"}
    return Condition(plan.meets, reasons[plan.meets], plan.reason)


def _last_scale_time(autoscaler: Json) -> str | None:
    return autoscaler.get("status", {}).get("lastScaleTime")  # type: ignore[no-any-return]


def _complete(autoscaler: Json, status: Json, reason: str, conditions: dict[str, Condition], now: datetime) -> Json:
    known = {name: value for name, value in status.items() if value is not None}
    rows = conditions_of(autoscaler, conditions, now)
    return known | {"observedGeneration": autoscaler["metadata"]["generation"], "reason": reason, "conditions": rows}
