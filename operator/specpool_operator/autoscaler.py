"""One autoscaler's decisions. It reads no clock and does no I/O."""

import math
from dataclasses import replace

from specpool.perf.capacity import Split
from specpool.perf.splits import Budget
from specpool.v1.gateway_pb2 import PoolStatus
from specpool_operator.arrivals import Arrivals
from specpool_operator.decision import Goal, ScalingDecision
from specpool_operator.estimates import Estimates
from specpool_operator.goals import Goals
from specpool_operator.idleness import Idleness
from specpool_operator.membership import Membership, claim_of
from specpool_operator.meter import Meter, Reading
from specpool_operator.pods import Pools, next_step
from specpool_operator.probing import Prober
from specpool_operator.scarcity import Scarcity
from specpool_operator.settings import Policy


class Autoscaler:
    def __init__(self, goal: Split | None = None) -> None:
        """`goal` is the split that an earlier leader wanted."""
        self._arrivals, self._estimates = Arrivals(), Estimates()
        self.prober = Prober(self._arrivals)
        self._goals = Goals(self._arrivals, self._estimates, self.prober)
        self._membership = Membership(self._estimates)
        self._meter, self._scarcity, self._idleness = Meter(), Scarcity(), Idleness()
        self._goal = goal  # whatever its share of a budget is
        self._expected: list[Split] = []  # the replicas as last seen, and as last set
        self._stepped_s: float | None = None
        self._unheard_s = 0.0

    def step(
        self, now_s: float, policy: Policy, pools: Pools, status: PoolStatus | str, allowance: float = math.inf
    ) -> ScalingDecision:
        """`status` is the gateway's, or why there is none. `allowance` is what a shared budget leaves it."""
        elapsed_s, self._stepped_s = 0 if self._stepped_s is None else now_s - self._stepped_s, now_s
        is_unheard = isinstance(status, str) and (pools.target.ready or not pools.target.replicas)
        self._unheard_s = self._unheard_s + elapsed_s if is_unheard else 0
        self._arrivals.watch(now_s, pools)
        earlier = self._goal_after_edits(pools.replicas)
        if placed := self._scarcity.watch(now_s, pools, policy.budget, policy.scheduling_timeout_s):
            earlier = Split(*map(min, earlier, placed))
        asked, policy = policy.budget, replace(policy, budget=self._scarcity.narrow(policy.budget))
        usable = policy.budget.within(allowance)

        goal, reading = self._next_goal(now_s, elapsed_s, policy, pools, status, earlier, usable)
        needed = self._membership.needed(now_s, policy, goal)
        if usable.cost(goal.split) > usable.devices and usable.allows(needed):
            goal = replace(goal, split=needed, reason=f"others need its spare devices; {goal.reason}")
        self._goal = wanted = goal.split
        claim = claim_of(policy, pools, wanted, needed, self.prober.split)
        if usable.cost(goal.split) > usable.devices:
            goal = self._membership.make_do(policy, pools, reading, goal, usable)
        else:
            self._membership.has_enough()

        replicas = pools.replicas
        if policy.acts:
            replicas = next_step(pools, self.prober.split or goal.split, usable, stuck=self._arrivals.stuck)
        self._expected = [pools.replicas, replicas]
        reason = goal.reason + f"; {pools.loading} of the pods will not start" * self._arrivals.stuck
        reason += "; the cluster has had no room for more" * (policy.budget != asked)
        figures = goal.plan, reading, self._estimates.acceptance, goal.next_probe_s, self._unheard_s
        return ScalingDecision(goal.state, reason, goal.split, wanted, replicas, claim, *figures)

    def _next_goal(
        self,
        now_s: float,
        elapsed_s: float,
        policy: Policy,
        pools: Pools,
        status: PoolStatus | str,
        earlier: Split,
        usable: Budget,
    ) -> tuple[Goal, Reading | None]:
        prober, goal = self.prober, policy.budget.nearest(earlier)
        is_idle = self._is_idle(now_s, policy, pools, status, was_idle=not earlier.targets)
        prober.account(elapsed_s, pools, goal, usable)
        if prober.split and (is_idle or prober.is_overdue(now_s) or not (policy.acts and usable.allows(prober.split))):
            prober.finish()
        reading = self._read(now_s, policy, pools, status)
        if is_idle:
            none = Split(policy.budget.drafts.least, 0)
            return self._goals.hold("Idle", "there are no requests, and the first will start a target", none), None
        if not isinstance(reading, Reading):
            return self._goals.hold(*reading, goal), None
        return self._goals.decide(now_s, policy, pools, reading, goal, usable), reading

    def _goal_after_edits(self, replicas: Split) -> Split:
        """Someone who scales a Deployment by hand sets the goal, as with an HPA, until a plan changes it."""
        if not self._goal:
            return replicas
        by_role = zip(self._goal, replicas, *self._expected, strict=True)
        return Split(*(count if expected and count not in expected else goal for goal, count, *expected in by_role))

    def _is_idle(self, now_s: float, policy: Policy, pools: Pools, status: PoolStatus | str, *, was_idle: bool) -> bool:
        """A target that is loading gets to finish, or a caller who gives up sooner could never wake the pool."""
        known = None if isinstance(status, str) else status
        is_loading = any(not pod.ready for pod in pools.target.placed) and not self._arrivals.stuck
        is_blind = bool(pools.target.ready) and not (known and known.ready)  # without Redis, it reports no request
        is_unsure = is_blind or is_loading or pools.target.rolling or pools.draft.rolling
        idle_s = self._idleness.seconds(now_s, None if is_unsure else known)
        is_idle = not (known and known.requests) if was_idle else idle_s > policy.scale_down_s
        return is_idle and policy.scales_to_zero

    def _read(self, now_s: float, policy: Policy, pools: Pools, status: PoolStatus | str) -> Reading | tuple[str, str]:
        if isinstance(status, str) or not status.ready:
            self._meter = Meter()
            if isinstance(status, str):
                return "MetricsMissing", status
            if policy.scales_to_zero and not pools.target.ready:
                return "Waking", f"{status.requests} requests wait for a target"
            return "MetricsMissing", "the gateway sees no live target"
        self._meter.add(now_s, status, policy.window_s)
        if pools.target.rolling and not pools.target.is_stuck(policy.scheduling_timeout_s):
            return "RollingOut", "a rollout is under way"
        if not self._meter.is_full(policy.window_s):
            return "Measuring", f"measuring for {policy.window_s:g} s"
        reading = self._meter.reading(policy.window_s)
        # In a rollout that is stuck, the new pods may be in a pool that the gateway does not report on.
        awaited = (pod.name for pool in pools if not pool.rolling for pod in pool.ready)
        silent = [name for name in awaited if not reading or name not in reading.work]
        if silent or not reading:
            return "MetricsStale", f"no fresh metrics from {', '.join(silent) or 'any target'}"
        return reading
