"""A GPUBudget. Its status is a ledger that its members' operators all write, each only if nobody has since its read."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from datetime import datetime

from specpool_operator.conditions import Condition, conditions_of, reason_of
from specpool_operator.deployments import live_pods
from specpool_operator.kube import Json, Kube
from specpool_operator.shares import Claim, allowance, room, shares


class SharedBudget:
    """As it was when it was read."""

    def __init__(self, kube: Kube, name: str) -> None:
        self._kube = kube
        self._object = kube.budget(name)
        self._devices: float = self._object["spec"]["devices"]
        entries = self._object.get("status", {}).get("members", [])
        self._selectors: dict[str, Sequence[str]] = {each["name"]: each["selectors"] for each in entries}
        # Listed after the budget was read, or a member that had just joined would seem to have left.
        autoscalers = {each["metadata"]["name"]: each for each in kube.autoscalers()}
        self._claims: dict[str, Claim] = {}
        for claim in map(_claim, entries):
            if not (autoscaler := autoscalers.get(claim.name)):
                if any(live_pods(kube, each) for each in self._selectors[claim.name]):
                    self._claims[claim.name] = Claim(claim.name, claim.held)
            elif autoscaler["spec"].get("sharedBudget") == name:
                self._claims[claim.name] = claim
            elif _is_between_budgets(autoscaler):
                self._claims[claim.name] = replace(claim, least=claim.held, needs=claim.held, wants=claim.held)

    def allowance(self, member: str, running: float) -> float:
        """By its claim as last recorded, or else by what it runs."""
        own = self._claims.get(member, Claim(member, running, needs=running, wants=running))
        return allowance(self._devices, self._with(own), member)

    def room(self, own: Claim, selectors: Sequence[str]) -> float:
        return room(self._devices, self._with(own), own.name) - self._left_behind(own, selectors)[0]

    def record(self, own: Claim, selectors: Sequence[str], now: datetime) -> None:
        """Raises if the budget has changed since it was read, and then no gate may be lifted."""
        devices, earlier = self._left_behind(own, selectors)
        claims = self._with(replace(own, held=own.held + devices))
        selecting = self._selectors | {own.name: [*selectors, *earlier]}
        given, held = shares(self._devices, claims), round(sum(claim.held for claim in claims), 6)
        members = [asdict(each) | {"share": given[each.name], "selectors": selecting[each.name]} for each in claims]
        conditions = conditions_of(self._object, {"Ready": self._readiness(claims, given, held)}, now)
        status = {"held": held, "members": members, "conditions": conditions}
        if status != self._object.get("status"):
            self._kube.write_status(self._object, status)

    def _left_behind(self, own: Claim, selectors: Sequence[str]) -> tuple[float, list[str]]:
        """What the pods of Deployments that it no longer names hold, each taken for a target; and their selectors."""
        counts = {
            each: len(live_pods(self._kube, each))
            for each in self._selectors.get(own.name, ())
            if each not in selectors
        }
        return sum(counts.values()) * own.step, [each for each, count in counts.items() if count]

    def _with(self, own: Claim) -> list[Claim]:
        """Nobody gains from asking for more than there is."""
        needs, wants = min(own.needs, self._devices), min(own.wants, self._devices)
        capped = replace(own, needs=needs, wants=wants, share=self._claims.get(own.name, own).share)
        return sorted((self._claims | {own.name: capped}).values(), key=lambda claim: claim.name)

    def _readiness(self, claims: Sequence[Claim], given: Mapping[str, float], held: float) -> Condition:
        if short := [claim.name for claim in claims if given[claim.name] < claim.least]:
            return Condition(False, "Oversubscribed", f"there is no room for the minimums of {', '.join(short)}")
        parts = ", ".join(f"{name} {share:g}" for name, share in given.items())
        message = f"{held:g} of {self._devices:g} devices are held; the shares are {parts}"
        return Condition(held <= self._devices, "WithinBudget" if held <= self._devices else "Shrinking", message)


def _is_between_budgets(autoscaler: Json) -> bool:
    """Whether it names a budget that it has not yet read, as after a typo. Its pods stay meanwhile."""
    status = autoscaler.get("status", {})
    is_new = status.get("observedGeneration") != autoscaler["metadata"]["generation"]
    return bool(autoscaler["spec"].get("sharedBudget")) and (is_new or reason_of(status, "Ready") == "BudgetUnreadable")


def _claim(entry: Json) -> Claim:
    return Claim(**{each.name: entry[each.name] for each in fields(Claim)})
