"""A SpeculativeAutoscaler's spec, which the API server has validated and given its defaults."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from specpool.perf.splits import Bounds, Budget, Objectives

_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class Policy:
    budget: Budget
    objectives: Objectives
    window_s: float  # over which rates are measured
    scale_up_s: float
    scale_down_s: float
    acts: bool = True  # or only recommends
    scales_to_zero: bool = False  # while it is idle. The budget's minimum is for a pool that has requests
    scheduling_timeout_s: float = 300.0


@dataclass(frozen=True)
class Settings:
    gateway_address: str
    deployments: Mapping[str, str]  # by role; a pool may have no drafts
    policy: Policy
    shared_budget: str | None


def read_spec(spec: Mapping[str, Any]) -> Settings:
    def bounds(role: str, least: int) -> Bounds:
        pool = spec.get(role)
        return (
            Bounds(max(pool["minReplicas"], least), pool["maxReplicas"], pool["costWeight"]) if pool else Bounds(0, 0)
        )

    limits = (spec.get("objectives", {}).get(name) for name in ("timeToFirstToken", "timePerToken"))
    policy = Policy(
        budget=Budget(spec["budget"], bounds("draft", 0), bounds("target", 1)),
        objectives=Objectives(*(_seconds(limit) if limit else None for limit in limits)),
        window_s=_seconds(spec["metricsWindow"]),
        scale_up_s=_seconds(spec["stabilization"]["scaleUp"]),
        scale_down_s=_seconds(spec["stabilization"]["scaleDown"]),
        acts=spec["mode"] == "Auto",
        scales_to_zero=not spec["target"]["minReplicas"],
    )
    if timeout := spec.get("schedulingTimeout"):  # Helm does not upgrade a CRD, so an earlier one may be in use
        policy = replace(policy, scheduling_timeout_s=_seconds(timeout))
    deployments = {role: spec[role]["deployment"] for role in ("draft", "target") if role in spec}
    return Settings(spec["gatewayAddress"], deployments, policy, spec.get("sharedBudget"))


def _seconds(duration: str) -> float:
    return sum(float(number) * _UNITS_S[unit] for number, unit in re.findall(r"([0-9.]+)(ms|s|m|h)", duration))
