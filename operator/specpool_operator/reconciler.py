"""Looks at one SpeculativeAutoscaler's pool, asks the autoscaler, and applies what it says."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from opentelemetry.trace import get_current_span

from specpool.client.sync import Client
from specpool.errors import SpecpoolError
from specpool.host.secret import caller_key
from specpool.v1.gateway_pb2 import PoolStatus
from specpool_operator.autoscaler import Autoscaler
from specpool_operator.conditions import Condition, reason_of
from specpool_operator.decision import ScalingDecision
from specpool_operator.deployments import Deployment
from specpool_operator.kube import TIMEOUT_S, Json, Kube, KubeError
from specpool_operator.lease import Lease
from specpool_operator.pods import Pool, Pools, next_to_start
from specpool_operator.settings import Settings, read_spec
from specpool_operator.shared_budget import SharedBudget
from specpool_operator.status import failure_of, readiness, split_of, status_of

logger = logging.getLogger(__name__)

# Reasons that get a warning when a condition takes them on.
_TROUBLES = {
    "Active": ("MetricsMissing", "MetricsStale", "DeploymentUnreadable", "Duplicate"),
    "Ready": ("BudgetUnreadable", "PodsFailing", "RolloutStuck", "Unschedulable"),
}


class Reconciler:
    def __init__(self, kube: Kube, lease: Lease) -> None:
        self.lease = lease
        self.autoscaler: Autoscaler | None = None  # only while it leads
        self.decision: ScalingDecision | None = None
        self.scalings = 0
        self._kube = kube
        self._held = 0.0  # by its pods, as of the last time that nothing kept it from its budget

    def reconcile(self, resource: Json, duplicates: Sequence[Json]) -> None:
        """`duplicates` are younger resources that name the same target Deployment."""
        name = resource["metadata"]["name"]
        if not self.lease.renew(resource):
            self.autoscaler = self.decision = None  # they will be out of date by the time that it leads again
            return
        if not self.autoscaler:
            logger.info("%s: holding the lease %s", name, self.lease.name)
            self.autoscaler = Autoscaler(split_of(resource, "wanted") or split_of(resource, "desired"))
            self._held = 0.0
        for other in duplicates:
            self._report(other, failure_of(other, "Duplicate", f"{name} already scales this Deployment", _now()))

        settings = read_spec(resource["spec"])
        try:
            deployments = {role: Deployment(self._kube, each) for role, each in settings.deployments.items()}
        except KubeError as error:
            if error.status not in (403, 404):
                raise
            self.decision = None
            self._report(resource, failure_of(resource, "DeploymentUnreadable", str(error), _now()))
            return
        pools = Pools(*(deployments[role].pool if role in deployments else Pool() for role in Pools._fields))
        self._scale(resource, settings, deployments, pools)

    def _scale(self, resource: Json, settings: Settings, deployments: Mapping[str, Deployment], pools: Pools) -> None:
        assert self.autoscaler
        name, policy, status = resource["metadata"]["name"], settings.policy, _pool_status(settings)
        # The budget is read last, so that another member has the least time to write before this one does.
        shared, trouble = self._shared_budget(settings)
        self._held = max(pools.held(policy.budget), self._held if trouble else 0)
        running = policy.budget.cost(pools.replicas)
        allowance, room = (running, min(running, self._held)) if trouble else (math.inf, math.inf)
        allowance = shared.allowance(name, running) if shared else allowance
        decision = self.decision = self.autoscaler.step(time.monotonic(), policy, pools, status, allowance)
        _trace(decision, pools)

        if not self.lease.is_held:
            return
        if decision.goal != (split_of(resource, "desired") or pools.replicas):
            self._event(resource, "Planned" if policy.acts else "Recommended", decision.reason)
        # The goal is saved before it is acted on, so that the next leader does not take half a changeover for it.
        ready = trouble or readiness(decision, pools, policy.scheduling_timeout_s)
        self._report(resource, status_of(resource, decision, pools, ready, _now()))
        for role, replicas in zip(Pools._fields, decision.replicas, strict=True):
            if (deployment := deployments.get(role)) and replicas != deployment.pool.replicas and self.lease.is_held:
                deployment.scale(replicas, decision.reading.work if decision.reading else {})
                self.scalings += 1
                self._event(resource, "Scaled", f"{deployment.name}: {deployment.pool.replicas} to {replicas} replicas")

        claim, selectors = replace(decision.claim, name=name), [each.selector for each in deployments.values()]
        room = shared.room(claim, selectors) if shared else room
        starting, held = next_to_start(pools, decision.replicas, policy.budget, room if policy.acts else 0)
        if shared:
            shared.record(replace(claim, held=held), selectors, _now())
        for role, pod in starting:
            if self.lease.is_held:
                deployments[role].lift_gate(pod)

    def _shared_budget(self, settings: Settings) -> tuple[SharedBudget | None, Condition | None]:
        """The budget, or why it cannot be had. Without it the pool keeps the devices that it has, and gets no more."""
        try:
            return SharedBudget(self._kube, name) if (name := settings.shared_budget) else None, None
        except KubeError as error:
            if error.status not in (403, 404):
                raise
            return None, Condition(False, "BudgetUnreadable", f"cannot read the GPUBudget {name!r}: {error}")

    def _report(self, resource: Json, status: Json) -> None:
        old = resource.get("status", {})
        if status == old:
            return
        self._kube.write_status(resource, status)
        for row in (row for row in status["conditions"] if row["reason"] != reason_of(old, row["type"])):
            is_trouble = row["reason"] in _TROUBLES.get(row["type"], ())
            if is_trouble or row["reason"] == "Probing":
                self._event(resource, row["reason"], row["message"], warning=is_trouble)

    def _event(self, resource: Json, reason: str, message: str, *, warning: bool = False) -> None:
        logger.info("%s: %s", resource["metadata"]["name"], message)
        get_current_span().add_event(reason, {"message": message})
        with contextlib.suppress(KubeError):
            self._kube.record_event(resource, reason, message, warning=warning)


def _trace(decision: ScalingDecision, pools: Pools) -> None:
    """What the decision rested on, and what it came to."""
    facts: dict[str, str | float | None] = {"reason": decision.reason, "acceptance": decision.acceptance}
    for name, split in {"replicas": pools.replicas, "goal": decision.goal, "next": decision.replicas}.items():
        facts |= {f"{name}.drafts": split.drafts, f"{name}.targets": split.targets}
    if reading := decision.reading:
        facts |= {"requests": reading.demand.requests, "queue_depth": reading.waiting, "goodput": reading.goodput}
    if plan := decision.plan:
        facts |= {"k": plan.prediction.k, "expected_goodput": plan.prediction.goodput, "objectives_met": plan.meets}
    get_current_span().set_attributes({f"specpool.{key}": value for key, value in facts.items() if value is not None})


def _pool_status(settings: Settings) -> PoolStatus | str:
    """A new connection each time, so that a gateway that has gone is never asked twice."""
    try:
        with Client(settings.gateway_address, api_key=os.environ.get("SPECPOOL_API_KEY") or caller_key()) as client:
            return client.status(timeout_s=TIMEOUT_S)
    except SpecpoolError as error:
        return f"no metrics from the gateway at {settings.gateway_address} ({error.code.name})"


def _now() -> datetime:
    return datetime.now(UTC)
