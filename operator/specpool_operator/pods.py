"""The two Deployments as the operator sees them, and the next step towards a split."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from specpool.perf.capacity import Split
from specpool.perf.splits import Budget


@dataclass(frozen=True)
class Pod:
    name: str
    ready: bool = True
    terminating: bool = False
    unschedulable: bool = False
    crashing: bool = False
    age_s: float = 0.0
    gated: bool = False  # it waits for its part of a shared budget, and so can have no device
    needs: str = ""  # equal for pods that ask the same of a node
    size: float = 1.0  # in devices, over that of a new pod. They differ while tensor parallelism changes

    @property
    def is_pending(self) -> bool:
        return (self.unschedulable or self.gated) and not self.terminating


@dataclass(frozen=True)
class Pool:
    replicas: int = 0
    pods: tuple[Pod, ...] = ()
    rolling: bool = False
    is_overdue: bool = False  # its rollout has passed the Deployment's deadline
    refused_s: float = 0.0  # for how long the API server has refused its pods, as for a quota
    device: str = ""  # equal for pools that draw on the same devices

    @property
    def ready(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.ready and not pod.terminating]

    @property
    def loading(self) -> int:
        """Counts replicas that have no pod yet."""
        return max(self.replicas - len(self.ready), 0)

    @property
    def leaving(self) -> int:
        """Pods that hold a device beyond the replicas: terminating, or about to be."""
        terminating = sum(pod.terminating for pod in self.pods)
        return terminating + max(len(self.pods) - terminating - self.replicas, 0)

    @property
    def placed(self) -> list[Pod]:
        return [pod for pod in self.pods if not (pod.is_pending or pod.terminating)]

    def unplaced(self, timeout_s: float) -> int:
        """Replicas for which the cluster has had no room for so long.

        In a rollout, a pod that asks for something new may be the result of a wrong edit. It does not count, since
        Kubernetes would end one more old pod for each replica that is given back.
        """
        pending = [pod for pod in self.pods if pod.is_pending and pod.age_s > timeout_s]
        if self.rolling:
            return sum(pod.needs in {each.needs for each in self.placed} for pod in pending)
        unmade = self.replicas - sum(not pod.terminating for pod in self.pods)
        return len(pending) + (max(unmade, 0) if self.refused_s > timeout_s else 0)

    def is_stuck(self, timeout_s: float) -> bool:
        """Whether it has a rollout that will not end by itself."""
        unready = [pod for pod in self.pods if not (pod.ready or pod.terminating)]
        is_last_word = not any(pod.terminating for pod in self.pods)  # or a device is about to be free
        is_failing = all(pod.crashing or (pod.is_pending and pod.age_s > timeout_s and is_last_word) for pod in unready)
        return self.rolling and (self.is_overdue or self.refused_s > timeout_s or (bool(unready) and is_failing))

    def least_busy(self, count: int, work: Mapping[str, tuple[int, float]]) -> list[str]:
        """Pods that are not ready come first, as they do for Kubernetes."""
        staying = (pod for pod in self.pods if not pod.terminating)
        return [pod.name for pod in sorted(staying, key=lambda pod: (pod.ready, work.get(pod.name, (0, 0))))[:count]]


class Pools(NamedTuple):
    draft: Pool
    target: Pool

    @property
    def replicas(self) -> Split:
        return Split(self.draft.replicas, self.target.replicas)

    @property
    def occupied(self) -> Split:
        return Split(*(pool.replicas + pool.leaving for pool in self))

    def held(self, budget: Budget) -> float:
        """By the pods that have a device, or could get one at any moment."""
        drafts, targets = (sum(pod.size for pod in pool.pods if not pod.gated) for pool in self)
        return round(drafts * budget.drafts.weight + targets * budget.targets.weight, 6)

    def kept(self, split: Split) -> Split:
        """No fewer than a rollout has: with fewer replicas it would end old pods, whether or not the new ones work."""
        return Split(*(max(count, pool.replicas * pool.rolling) for pool, count in zip(self, split, strict=True)))

    @property
    def loading(self) -> int:
        return self.draft.loading + self.target.loading

    def at_rest(self, split: Split, *, stuck: bool = False) -> bool:
        """`stuck` says that the pods that are not ready are not coming."""
        return self.occupied == self.replicas == split and (stuck or not self.loading)


def next_step(pools: Pools, goal: Split, budget: Budget, *, stuck: bool = False) -> Split:
    """The replicas to set now. A device is given out only once the pod that had it has gone."""
    replicas = pools.replicas
    goal = goal if pools.kept(goal) == goal else budget.nearest(pools.kept(goal))
    # With room for both, the old pods serve until the new ones do, unless the cluster has no place for those.
    both = Split(*map(max, replicas, goal))
    arriving = [pool for pool, count in zip(pools, goal, strict=True) if pool.replicas <= count > len(pool.ready)]
    stuck = stuck or any(pod.unschedulable for pool in arriving for pod in pool.pods)
    wanted = both if arriving and not stuck and budget.allows(both) else goal

    free = budget.devices - budget.cost(pools.occupied)
    targets = min(wanted.targets, replicas.targets + budget.targets.fitting(free))
    free -= max(targets - replicas.targets, 0) * budget.targets.weight
    return Split(min(wanted.drafts, replicas.drafts + budget.drafts.fitting(free)), targets)


def next_to_start(pools: Pools, replicas: Split, budget: Budget, room: float) -> tuple[list[tuple[str, str]], float]:
    """The roles and names of the gated pods that fit in `room`, targets first, and what all would then hold.

    Those of a pool that is shrinking are left, since Kubernetes is about to remove them.
    """
    starting, held = [], pools.held(budget)
    for role, pool, count, bounds in (
        ("target", pools.target, replicas.targets, budget.targets),
        ("draft", pools.draft, replicas.drafts, budget.drafts),
    ):
        for pod in (pod for pod in pool.pods if pod.gated and not pod.terminating and count >= pool.replicas):
            if (more := round(held + pod.size * bounds.weight, 6)) <= room:
                starting.append((role, pod.name))
                held = more
    return starting, held
