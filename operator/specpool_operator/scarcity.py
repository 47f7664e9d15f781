"""What the cluster has had room for. Replicas that stay Pending block drains and rollouts, so they are given back."""

import math
from dataclasses import replace

from specpool.perf.capacity import Split
from specpool.perf.splits import Bounds, Budget
from specpool_operator.pods import Pools

_RETRY_TIMEOUTS = 2  # between giving replicas back and asking for them again


class Scarcity:
    def __init__(self) -> None:
        self._devices = self._until_s = math.inf
        self._most: list[int | None] = [None, None]  # by role
        self._freed_s = -math.inf  # when a pod was last seen ending, whose device another may be waiting for

    def narrow(self, budget: Budget) -> Budget:
        """The minimums stand, even if they have no room."""
        drafts, targets = map(_capped, (budget.drafts, budget.targets), self._most)
        return replace(budget.within(self._devices), drafts=drafts, targets=targets)

    def watch(self, now_s: float, pools: Pools, budget: Budget, timeout_s: float) -> Split | None:
        """Returns the replicas that have found room, at the moment when it gives up on the others."""
        running = Split(*(min(len(pool.placed), pool.replicas) for pool in pools))
        if now_s > self._until_s or budget.cost(running) > self._devices or any(map(_exceeds, running, self._most)):
            self._devices, self._until_s, self._most = math.inf, math.inf, [None, None]
        if any(pod.terminating for pool in pools for pod in pool.pods):
            self._freed_s = now_s
        placed = Split(*(pool.replicas - min(pool.unplaced(timeout_s), pool.replicas) for pool in pools))
        is_known = not self.narrow(budget).allows(pools.replicas)
        if placed == pools.replicas or is_known or now_s - self._freed_s < timeout_s:
            return None
        # Where both roles use one kind of device, another split may do better with as many. If that finds no room
        # either, then it is the role that has none.
        if pools.draft.device == pools.target.device and self._devices == math.inf:
            self._devices = budget.cost(placed)
        else:
            by_role = zip(self._most, placed, pools.replicas, strict=True)
            self._most = [count if count < asked else most for most, count, asked in by_role]
        self._until_s = now_s + _RETRY_TIMEOUTS * timeout_s
        return placed


def _capped(bounds: Bounds, most: int | None) -> Bounds:
    return bounds if most is None else replace(bounds, most=max(min(bounds.most, most), bounds.least))


def _exceeds(count: int, most: int | None) -> bool:
    return most is not None and count > most
