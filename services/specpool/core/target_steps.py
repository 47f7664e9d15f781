"""What follows from the slots of a target's step alone: its work, its items, and who can be in the next."""

import math

from specpool.core.request import TargetRequest
from specpool.core.scheduler import Slot
from specpool.core.step import Leaf, StepItem
from specpool.perf.cost import Work


def expected_work(slots: list[Slot[TargetRequest]], context: int) -> tuple[int, Work]:
    """The step's mean k, and its work if every request had `context` tokens."""
    lookahead = sum([slot.lookahead + len(slot.leaves) for slot in slots])
    tokens = sum([slot.count for slot in slots]) + lookahead
    return round(lookahead / len(slots)), Work(tokens, len(slots) + lookahead, len(slots) * context, tokens * context)


def items_of(slots: list[Slot[TargetRequest]]) -> list[StepItem]:
    items = []
    for slot in slots:
        each, own = slot.sequence, slot.sequence.speculating
        draft, leaves = own.draft[: slot.lookahead], _leaves(slot) if slot.leaves else ()
        items.append(StepItem(each.id, each.computed + each.launched, slot.count, slot.lookahead, draft, leaves))
    return items


def successors_of(slots: list[Slot[TargetRequest]], gain: float, *, keeps: bool) -> tuple[list[TargetRequest], int]:
    """Those that can be in the next step too, if it is planned now, and how many others would miss it."""
    successors, waiting = [], 0
    for slot in slots:
        request, promise = slot.sequence, slot.sequence.speculating.promise
        if request.is_removed or request.spoilt_by or request.is_one_round:
            continue
        if not slot.draws:
            successors.append(request)
        elif promise == math.inf or len(request.tokens) + 1 >= request.last_length:
            pass  # it will not be ready when this step ends
        elif slot.lookahead or promise > gain or request.needs_tokens:
            waiting += 1
        elif keeps:
            successors.append(request)
    return successors, waiting


def _leaves(slot: Slot[TargetRequest]) -> list[Leaf]:
    nodes, blocks = slot.sequence.speculating.tree.leaves, slot.sequence.forks
    return [Leaf(depth, nodes[depth].token, block) for depth, block in zip(slot.leaves, blocks, strict=True)]
