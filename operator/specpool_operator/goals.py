"""From a reading to the split to head for: the plan, once it has settled, and probes."""

from dataclasses import replace

from specpool.perf.capacity import Split
from specpool.perf.splits import Bounds, Budget, Plan
from specpool_operator.arrivals import Arrivals
from specpool_operator.decision import Goal
from specpool_operator.estimates import Estimates
from specpool_operator.meter import Reading
from specpool_operator.pods import Pools
from specpool_operator.probing import Prober
from specpool_operator.settings import Policy
from specpool_operator.stabilizer import Stabilizer
from specpool_operator.trend import Trend

_BEST_ACCEPTANCE = 0.95  # a probe is pointless where even this would not bring drafts back
_SLIM_HEADROOM = 0.95  # of each objective. Alone, a pool keeps more to spare than it may while another is short


class Goals:
    def __init__(self, arrivals: Arrivals, estimates: Estimates, prober: Prober) -> None:
        self._arrivals = arrivals
        self._estimates = estimates
        self._prober = prober
        self._stabilizer = Stabilizer()
        self._trend = Trend()

    def hold(self, state: str, cause: str, goal: Split) -> Goal:
        self._stabilizer.reset()
        return Goal(state, f"holding at {goal}: {cause}", goal)

    def decide(self, now_s: float, policy: Policy, pools: Pools, reading: Reading, goal: Split, usable: Budget) -> Goal:
        """`usable` is as much of the policy's budget as it may take now."""
        if not pools.draft.rolling:
            return self._decide(now_s, policy, pools, reading, goal, usable)
        # The drafts keep their replicas, and the targets are planned for those that work.
        budget, working = policy.budget, min(len(pools.draft.ready), goal.drafts)
        devices = budget.devices - budget.cost(Split(goal.drafts - working, 0))
        fixed = Budget(devices, Bounds(working, working, budget.drafts.weight), budget.targets)
        own = self._decide(now_s, replace(policy, budget=fixed), pools, reading, Split(working, goal.targets), fixed)
        split, needed = (Split(goal.drafts, each.targets) for each in (own.split, own.needed or own.split))
        return replace(own, reason=f"{own.reason}; the drafts are rolling out", split=split, needed=needed)

    def _decide(
        self, now_s: float, policy: Policy, pools: Pools, reading: Reading, goal: Split, usable: Budget
    ) -> Goal:
        budget, prober, estimates = policy.budget, self._prober, self._estimates
        estimates.update(reading, probing=bool(prober.split))
        # A reading is half a window old, and the rest is for another pod to drain.
        lead_s = 2 * policy.window_s + policy.scale_up_s + self._arrivals.load_s("target")
        coming = replace(reading, demand=self._trend.ahead(now_s, reading.demand, policy.window_s, lead_s))
        plan = (planner := estimates.planner(coming, policy)).plan(goal)
        if is_rising := coming.demand != reading.demand:
            plan = replace(plan, reason=f"{plan.reason}; that allows for the load, which is rising")
        needed = min(plan.split, (plan.meets and planner.cheapest(_SLIM_HEADROOM)) or plan.split, key=budget.cost)
        if budget.cost(needed) < budget.cost(goal) and estimates.would_fall_short(now_s, needed, reading):
            needed = goal

        def heading(state: str, reason: str, split: Split = goal, next_probe_s: float | None = None) -> Goal:
            return Goal(state, reason, split, plan, needed, next_probe_s)

        if prober.split:
            if reading.acceptance is None and reading.demand.requests:
                return heading("Probing", f"probing with {prober.split}, to measure acceptance")
            prober.finish()
            if plan.split.drafts:  # the draft is loaded now, so waiting for a window would waste it
                return heading("Planned", plan.reason, plan.split)

        # The queue grows for as long as pods load, so only a rate that they could not serve either asks for more.
        grows = budget.cost(plan.split) > budget.cost(goal)
        rate_alone = replace(reading, demand=replace(reading.demand, requests=1))
        awaited = not self._arrivals.stuck and (pools.target.loading or (pools.draft.loading and estimates.draft))
        if policy.acts and grows and awaited and estimates.planner(rate_alone, policy).meets(goal):
            self._stabilizer.reset()
            return heading("Loading", f"waiting for {pools.loading} pods to load, which should be enough")

        if budget.cost(plan.split) < budget.cost(goal) and estimates.would_fall_short(now_s, plan.split, reading):
            self._stabilizer.reset()
            return heading("Planned", f"staying at {goal}, since {plan.split} fell short under this load")

        settled, wait_s = self._stabilizer.settle(now_s, plan.split, goal, policy)
        if wait_s:
            return heading("Stabilizing", f"staying at {goal} until the stabilization window ends; {plan.reason}")
        if grows and reading.steady == goal and plan.meets is not None and not is_rising:
            estimates.fell_short(now_s, goal, reading)
        if settled != plan.split:
            return heading("Planned", f"{settled} is the most cautious recent plan; {plan.reason}", settled)
        if settled != goal or goal.drafts or not (policy.acts and pools.at_rest(goal, stuck=self._arrivals.stuck)):
            return heading("Planned", plan.reason, settled)

        might_pay = self._drafts_might_pay(policy, reading, plan)
        probe_s = prober.wait_s(goal, usable, policy.window_s) if might_pay else None
        if probe_s == 0:
            prober.start(now_s, goal, usable, policy.window_s)
            return heading("Probing", f"probing with {prober.split}, to measure acceptance")
        return heading("Planned", plan.reason, next_probe_s=probe_s)

    def _drafts_might_pay(self, policy: Policy, reading: Reading, plan: Plan) -> bool:
        if reading.fixed_k == 0 or (reading.local_draft and reading.acceptance is not None):  # measured without a probe
            return False
        if not self._estimates.draft:  # with no cost model to go by, only a pool that cannot shrink has nothing to gain
            return plan.split != policy.budget.smallest or (plan.prediction.goodput > 0 and not plan.meets)
        return self._estimates.planner(reading, policy, _BEST_ACCEPTANCE).plan(plan.split).split.drafts > 0
