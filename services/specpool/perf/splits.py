"""The slow loop's planner: the cheapest M and N that meet the objectives, or else those with the highest goodput."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from specpool.perf.capacity import TAIL, Demand, Hardware, Layout, Prediction, Split, predict

_HEADROOM = 0.9  # of each objective, that a split must keep to before it may replace a dearer one
_WORTH_MOVING = 1.03  # a change of split reloads models, so a smaller gain in goodput is left alone
_RATE_TOLERANCE = 0.97  # a saturated pool serves exactly its rate, and noise must not make that look short
_LEAST_STEP, _SATURATED = 1.1, 1.005  # so many more requests must bring at least so much more goodput
_TRIED_IN_TURN = 8  # counts of targets. Higher ones are bisected


@dataclass(frozen=True)
class Bounds:
    least: int
    most: int
    weight: float = 1.0  # what one replica takes of the budget

    def fitting(self, devices: float) -> int:
        return min(max(math.floor(round(devices / self.weight, 6)), 0), self.most)


@dataclass(frozen=True)
class Budget:
    devices: float
    drafts: Bounds
    targets: Bounds

    @property
    def smallest(self) -> Split:
        return Split(self.drafts.least, self.targets.least)

    def cost(self, split: Split) -> float:
        return round(split.drafts * self.drafts.weight + split.targets * self.targets.weight, 9)

    def allows(self, split: Split) -> bool:
        within = all(b.least <= count <= b.most for count, b in zip(split, (self.drafts, self.targets), strict=True))
        return within and self.cost(split) <= self.devices

    def within(self, devices: float) -> "Budget":
        """No larger than that, but for the minimums."""
        return replace(self, devices=min(self.devices, max(devices, self.cost(self.smallest))))

    def most_drafts(self, targets: int) -> int:
        return self.drafts.fitting(self.devices - targets * self.targets.weight)

    def most_targets(self, drafts: int) -> int:
        return self.targets.fitting(self.devices - drafts * self.drafts.weight)

    def nearest(self, split: Split) -> Split:
        """Over the budget, drafts go first: a pool can serve without them."""
        targets = max(min(split.targets, self.most_targets(self.drafts.least)), self.targets.least)
        return Split(max(min(split.drafts, self.most_drafts(targets)), self.drafts.least), targets)


@dataclass(frozen=True)
class Objectives:
    """For about nine requests in ten. With neither, the pool is sized for goodput alone."""

    first_token_s: float | None = None
    token_s: float | None = None

    def allow(self, prediction: Prediction, share: float) -> bool:
        """With no objective for the first token, any standing queue is too long."""
        if self.token_s and prediction.slow_token_s > share * self.token_s:
            return False
        if self.first_token_s:
            return prediction.first_token_s <= share * self.first_token_s
        return bool(self.token_s) and not prediction.queued


@dataclass(frozen=True)
class Plan:
    split: Split
    prediction: Prediction
    meets: bool | None  # None without objectives
    reason: str


class Planner:
    """For one moment's demand."""

    def __init__(self, hardware: Hardware, demand: Demand, objectives: Objectives, budget: Budget) -> None:
        self._hardware = hardware
        self._demand = demand
        self._objectives = objectives
        self._budget = budget
        self._predict = cache(partial(predict, hardware, demand))

    def plan(self, current: Split | None = None) -> Plan:
        """Prefers the `current` split to any that is only a little better."""
        budget = self._budget
        if not (self._demand.requests or self._demand.tokens_per_s):
            met = None if self._objectives == Objectives() else True
            return Plan(budget.smallest, Prediction(), met, "there is no traffic, so the minimum will do")
        if current and not (budget.allows(current) and self._uses_its_drafts(current)):
            current = None
        if current and self.meets(current):
            cheaper = self.cheapest(_HEADROOM)
            return self._explain(cheaper if cheaper and budget.cost(cheaper) < budget.cost(current) else current, True)
        if cheapest := self.cheapest(1):
            return self._explain(cheapest, True)
        best = next(filter(self._uses_its_drafts, self.contenders()))
        if current and budget.cost(best) >= budget.cost(current):
            gain = self._predict(best).goodput / self._predict(current).goodput
            best = best if gain >= _WORTH_MOVING else current
        return self._explain(best, None if self._objectives == Objectives() else False)

    def meets(self, split: Split, share: float = 1.0) -> bool:
        """Whether clients wait for their answers or send at their own rate, which an observer cannot tell."""
        demand, goodput, prediction = self._demand, 0.0, self._predict(split)
        rate = demand.tokens_per_s * _RATE_TOLERANCE / share
        # At a steady rate, a slower pool holds more requests (Little's law), which slows it further.
        while self._objectives.allow(prediction, share) and prediction.goodput >= goodput * _SATURATED:
            if (goodput := prediction.goodput) >= rate:
                peak = replace(demand, requests=demand.requests + TAIL * math.sqrt(demand.requests))
                return self._objectives.allow(predict(self._hardware, peak, split), share)
            demand = replace(demand, requests=max(demand.requests, 1) * max(rate / goodput, _LEAST_STEP))
            prediction = predict(self._hardware, demand, split)
        return False

    def contenders(self) -> list[Split]:
        """For each number of drafts, the split with as many targets as fit and are of use. Most goodput first."""
        budget, useful = self._budget, max(math.ceil(self._demand.requests), self._budget.targets.least)
        splits = (Split(drafts, min(budget.most_targets(drafts), useful)) for drafts in self._draft_counts())
        return sorted(splits, key=lambda split: -self._predict(split).goodput)

    def most_rate(self) -> float:
        """Requests a second, with as many targets as fit all full."""
        requests = self._hardware.target.holds(self._demand.context) * self._budget.most_targets(0)
        full = Planner(self._hardware, replace(self._demand, requests=requests), Objectives(), self._budget)
        return full._predict(full.contenders()[0]).goodput / self._demand.answer_tokens

    def cheapest(self, share: float) -> Split | None:
        """That keeps within this share of each objective, if any does."""
        budget, found = self._budget, list[Split]()
        for drafts in self._draft_counts():
            if found and budget.cost(Split(drafts, budget.targets.least)) > min(map(budget.cost, found)):
                break
            if (split := self._with_fewest_targets(drafts, share)) and self._uses_its_drafts(split):
                found.append(split)
        return min(found, key=lambda split: (budget.cost(split), -self._predict(split).goodput), default=None)

    def _with_fewest_targets(self, drafts: int, share: float) -> Split | None:
        """In a small pool more targets can be slower, since each takes its own turn on a draft worker."""
        budget, meets = self._budget, partial(self.meets, share=share)
        splits = [Split(drafts, n) for n in range(budget.targets.least, budget.most_targets(drafts) + 1)]
        if small := next(filter(meets, splits[:_TRIED_IN_TURN]), None):
            return small
        index = bisect_left(splits, True, lo=_TRIED_IN_TURN, key=meets)
        return splits[index] if index < len(splits) else None

    def _draft_counts(self) -> Iterator[int]:
        """Every small count, and then steps of an eighth."""
        budget, drafts = self._budget, self._budget.drafts.least
        most = budget.most_drafts(budget.targets.least) if self._hardware.draft else drafts
        while drafts <= most:
            yield drafts
            drafts += max(drafts // 8, 1)

    def _uses_its_drafts(self, split: Split) -> bool:
        return split.drafts == self._budget.drafts.least or self._predict(split).layout is Layout.POOLED

    def _explain(self, split: Split, meets: bool | None) -> Plan:
        prediction, hardware = self._predict(split), self._hardware
        if meets:
            why = "is the cheapest split that safely meets the objectives"
        elif meets is False:
            why = "gives the most goodput, as the budget cannot meet the objectives"
        else:
            why = "gives the most goodput"
        if prediction.layout is Layout.CO_LOCATED:
            how = f"the targets' local drafts do best at acceptance {hardware.acceptance:.2f}, with k={prediction.k}"
        elif prediction.k:
            how = f"drafts pay at acceptance {hardware.acceptance:.2f}, with k={prediction.k}"
        elif hardware.local_draft:
            how = f"no draft pays at acceptance {hardware.acceptance:.2f}"
        elif hardware.draft:
            how = f"drafts do not repay their devices at acceptance {hardware.acceptance:.2f}"
        else:
            how = "no draft has been measured"
        if hardware.local_draft and prediction.queued and prediction.layout is not Layout.CO_LOCATED:
            how += "; the targets are full, and their idle local drafts hold memory that could be KV"
        figures = f"{1000 * prediction.token_s:.1f} ms a token for {self._demand.requests:.0f} requests"
        return Plan(split, prediction, meets, f"{split} {why} ({figures}); {how}")
