"""What one pass of an autoscaler comes to."""

from dataclasses import dataclass

from specpool.perf.capacity import Split
from specpool.perf.splits import Plan
from specpool_operator.meter import Reading
from specpool_operator.shares import Claim


@dataclass(frozen=True)
class Goal:
    state: str  # a word for conditions and Events
    reason: str
    split: Split
    plan: Plan | None = None  # None while it holds
    needed: Split | None = None  # by the present load. It is less than `split` while that waits to shrink
    next_probe_s: float | None = None


@dataclass(frozen=True)
class ScalingDecision:
    state: str
    reason: str
    goal: Split
    wanted: Split  # the goal, but for its share of a budget
    replicas: Split  # to set now
    claim: Claim  # on a shared budget
    plan: Plan | None = None
    reading: Reading | None = None
    acceptance: float | None = None
    next_probe_s: float | None = None
    unheard_s: float = 0.0  # since the gateway last answered, or last had no target to answer for
