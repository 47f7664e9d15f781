"""Which draft tokens are worth their time: in a target's pass, and in a draft's next one."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

from specpool.perf.cost import CostModel, Work
from specpool.spec_decode.tree import LEAST_SURVIVAL, Tree

Key = TypeVar("Key")

_MOST_TRIES = 24


class Cut(NamedTuple):
    """The part of a tree that goes into a pass."""

    depth: int = 0
    leaves: tuple[int, ...] = ()  # their depths, likeliest first


_NOTHING = Cut()


def spend(trees: Mapping[Key, Tree], cost: CostModel, base: Work, goodput: float, most: int) -> dict[Key, Cut]:
    """Adds up to `most` draft tokens to a pass, those likeliest to survive first, whichever request they belong to.

    It stops where expected tokens, less those that the extra time would have yielded at `goodput`, are highest.
    """
    nodes: list[tuple[float, int, bool, int]] = []
    for number, (chain, leaves) in enumerate(trees.values()):
        reach = 1.0
        for depth, node in enumerate(chain):
            if (survival := reach * node.chance) < LEAST_SURVIVAL:
                break
            nodes.append((-survival, depth, False, number))
            if depth in leaves and (chance := reach * leaves[depth].chance) >= LEAST_SURVIVAL:
                nodes.append((-min(chance, survival), depth, True, number))
            reach = survival
    nodes.sort()  # so no node comes before one that it hangs on
    del nodes[most:]

    losses = [0.0, *accumulate(node[0] for node in nodes)]
    context = base.context_tokens // max(base.logit_rows, 1)

    def value(taken: int) -> float:
        tokens, rows, read, pairs = base
        return -losses[taken] - goodput * cost.pass_s(Work(tokens + taken, rows + taken, read, pairs + taken * context))

    # The value changes slowly between the cost curve's points, so a large pass need not try every count.
    bends = (tokens - base.tokens for tokens in cost.tokens if 0 < tokens - base.tokens < len(nodes))
    evenly = range(0, len(nodes), len(nodes) // _MOST_TRIES + 1)
    count, keys = max(sorted({*evenly, *bends, len(nodes)}), key=value), list(trees)

    cuts: dict[Key, Cut] = {}
    for _, depth, is_leaf, number in nodes[:count]:
        cut = cuts.get(key := keys[number], _NOTHING)
        cuts[key] = Cut(cut.depth, (*cut.leaves, depth)) if is_leaf else Cut(depth + 1, cut.leaves)
    return cuts


class Prices(NamedTuple):
    """What it costs to take one request's draft to each depth, in tokens that the same time would have yielded."""

    token: tuple[float, ...] = ()  # saved if this request stops short
    whole_pass: tuple[float, ...] = ()  # its share of what is saved only if the whole batch does


class Bid(NamedTuple):
    """A draft that could be made one token longer."""

    depth: int  # its length so far
    gain: float  # the chance that the next token would be accepted
    prices: Prices


def worth_another_pass(bids: Mapping[Key, Bid], batch: Sequence[Prices], *, runs_anyway: bool) -> list[Key]:
    """The drafts to extend. All of `batch` waits for the pass, so together they have to pay for all of it."""
    margins = {key: bid.gain - bid.prices.token[bid.depth] for key, bid in bids.items()}
    keen = [key for key, margin in margins.items() if margin > 0]
    if runs_anyway or not keen:
        return keen
    depth = min(bids[key].depth for key in keen)
    price = sum(prices.whole_pass[min(depth, len(prices.whole_pass) - 1)] for prices in batch)
    return keen if sum(margins[key] for key in keen) > price else []


def net_gain(survivals: Sequence[float], prices: Iterable[float]) -> float:
    """What a chain is worth, in tokens, if it is cut where that is highest."""
    total = best = 0.0
    for survival, price in zip(survivals, prices, strict=False):
        total += survival - price
        best = max(best, total)
    return best
