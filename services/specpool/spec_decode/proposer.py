"""What every source of draft tokens offers a target."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol, TypeVar

Request_contra = TypeVar("Request_contra", contravariant=True)

# As status and the metrics name the proposers. A head goes by its method.
MODEL, SELF, LOOKUP, GRAMMAR = "model", "self", "lookup", "grammar"


class Source(IntEnum):
    """Each is calibrated on its own."""

    MODEL = 0
    RUNNER_UP = 1
    OWN_TEXT = 2
    EARLIER_ANSWER = 3
    GRAMMAR = 4  # which is never wrong, but for how the text is cut into tokens

    @property
    def proposer(self) -> str:
        return (MODEL, MODEL, LOOKUP, LOOKUP, GRAMMAR)[self]


class Draft(NamedTuple):
    """Tokens in a row. Only `auto` needs more than those."""

    source: Source
    tokens: Sequence[int]
    confidences: Sequence[float] = ()  # each given that those before it are right
    runners_up: Sequence[int] = ()  # second choices, or -1
    runner_up_shares: Sequence[float] = ()  # of the chance that the first is wrong


class Proposer(Protocol[Request_contra]):
    def propose(self, request: Request_contra, path: list[int], most: int) -> Draft | None:
        """From 1 to `most` tokens to follow the request's own and then `path`, or None. It answers at once, from what
        it has at hand: a proposer that needs a device has been given its order beforehand."""
