"""How far to speculate, and how much of a draft is still of use."""

from collections.abc import Sequence

DEFAULT_K = 4


def choose_k(requested: int | None, pool_k: int, tokens_left: int) -> int:
    """A round adds one token of the target's own, so drafting the last one would be wasted."""
    return max(min(pool_k if requested is None else requested, tokens_left - 1), 0)


def usable_draft(tokens: Sequence[int], start: int, draft: Sequence[int], vocab_size: int) -> list[int]:
    """The part of a draft that continues `tokens`, up to the first id that the target lacks.

    A late draft starts before their end, and is of use only if it agrees with them so far.
    """
    overlap = len(tokens) - start
    if start < 0 or overlap < 0 or list(draft[:overlap]) != list(tokens[start:]):
        return []
    rest = list(draft[overlap:])
    return rest[: next((i for i, token in enumerate(rest) if not 0 <= token < vocab_size), len(rest))]
