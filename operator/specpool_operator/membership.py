"""An autoscaler as a member of a shared budget: what it claims, and what it runs on less than its goal."""

from collections import deque
from dataclasses import replace

from specpool.perf.capacity import Split
from specpool.perf.splits import Budget, Objectives
from specpool_operator.decision import Goal
from specpool_operator.estimates import Estimates
from specpool_operator.meter import Reading
from specpool_operator.pods import Pools
from specpool_operator.settings import Policy
from specpool_operator.shares import Claim


class Membership:
    def __init__(self, estimates: Estimates) -> None:
        self._estimates = estimates
        self._needs: deque[tuple[float, Split]] = deque()  # with the time of each
        self._made_do: tuple[Split, float, Split] | None = None  # for this goal, on so many devices

    def needed(self, now_s: float, policy: Policy, goal: Goal) -> Split:
        """The dearest of the recent plans. What none has needed for as long as it takes to ask for more is spare."""
        needs, cost = self._needs, policy.budget.cost
        needs.append((now_s, goal.needed or (needs[-1][1] if needs else goal.split)))
        while needs[0][0] < now_s - policy.scale_up_s:
            needs.popleft()
        return min(goal.split, max((split for _, split in needs), key=cost), key=cost)

    def make_do(self, policy: Policy, pools: Pools, reading: Reading | None, goal: Goal, usable: Budget) -> Goal:
        """The most goodput that `usable` gives. It stands until that or the goal changes, so that it cannot flap."""
        if reading and (self._made_do is None or self._made_do[:2] != (goal.split, usable.devices)):
            planner = self._estimates.planner(reading, replace(policy, budget=usable, objectives=Objectives()))
            self._made_do = goal.split, usable.devices, planner.plan().split
        split = usable.nearest(self._made_do[2] if self._made_do else pools.replicas)
        drafts, targets = (
            replace(each, least=n, most=n) for each, n in zip((usable.drafts, usable.targets), split, strict=True)
        )
        only = replace(policy, budget=Budget(usable.devices, drafts, targets))
        plan = self._estimates.planner(reading, only).plan() if reading else None
        reason = f"{split} is the best within its share, {usable.devices:g} devices; {goal.reason}"
        return replace(goal, reason=reason, split=split, plan=plan)

    def has_enough(self) -> None:
        self._made_do = None


def claim_of(policy: Policy, pools: Pools, goal: Split, needed: Split, probe: Split | None) -> Claim:
    budget = policy.budget
    held, step = pools.held(budget), budget.targets.weight
    if not policy.acts:
        return Claim("", held, held, held, held, step)
    least = budget.cost(pools.kept(budget.smallest if goal.targets else goal))
    wants = max(budget.cost(goal), budget.cost(probe or goal), least)
    return Claim("", held, least, max(budget.cost(needed), least), wants, step)
