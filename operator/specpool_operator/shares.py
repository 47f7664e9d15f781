"""How autoscalers divide one budget. It has no I/O, and every operator gets the same result from the same claims."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

_DIGITS = 6


@dataclass(frozen=True)
class Claim:
    """One autoscaler's, in devices."""

    name: str
    held: float = 0.0  # by pods that may be on a node, terminating ones too
    least: float = 0.0  # for its minimums, which are nothing while it has scaled to zero
    needs: float = 0.0  # for its objectives, at its present load and acceptance
    wants: float = 0.0  # that it would keep if nobody needed them, as until its stabilization window ends
    step: float = 1.0  # for one target
    share: float = 0.0  # as last recorded


def shares(devices: float, claims: Sequence[Claim]) -> dict[str, float]:
    """Minimums come first, then needs up to an equal part, then further needs in proportion, and then wants.

    So a pool whose objectives are out of reach, and which therefore needs everything, cannot starve another.
    """
    given = dict.fromkeys((claim.name for claim in claims), 0.0)

    def fill(aim: Callable[[Claim], float]) -> None:
        while True:
            left = round(devices - sum(given.values()), _DIGITS)
            steps = {claim: round(min(claim.step, aim(claim) - given[claim.name]), _DIGITS) for claim in claims}
            # Sainte-Laguë's order. In a tie the devices stay where they are.
            turns = [
                (
                    round((given[claim.name] + step / 2) / aim(claim), _DIGITS),
                    -claim.share,
                    -claim.held,
                    claim.name,
                    step,
                )
                for claim, step in steps.items()
                if 0 < step <= left
            ]
            if not turns:
                return
            *_, name, step = min(turns)
            given[name] = round(given[name] + step, _DIGITS)

    equal_part = devices / max(sum(claim.needs > 0 for claim in claims), 1)
    fill(lambda claim: min(claim.least, max(claim.share, claim.held)))
    fill(lambda claim: claim.least)
    fill(lambda claim: claim.needs if claim.needs <= equal_part else equal_part // claim.step * claim.step)
    fill(lambda claim: claim.needs)
    fill(lambda claim: claim.wants)
    return given


def allowance(devices: float, claims: Sequence[Claim], name: str) -> float:
    """What one autoscaler may plan with: its share, and whatever is nobody's."""
    return round(devices - sum(share for each, share in shares(devices, claims).items() if each != name), _DIGITS)


def room(devices: float, claims: Sequence[Claim], name: str) -> float:
    """What its pods may hold now. A device changes hands only once its last holder has said that it is free."""
    given = shares(devices, claims)
    return round(devices - sum(max(each.held, given[each.name]) for each in claims if each.name != name), _DIGITS)
