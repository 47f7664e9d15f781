"""All that crosses between a worker's core and its runner. The runner keeps its own copy of each request, so a step
brings only what has changed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Generic, NamedTuple, Protocol, TypeVar

from specpool.core.history import Tokens
from specpool.perf.cost import CostModel
from specpool.v1.common_pb2 import FINISH_REASON_UNSPECIFIED, FinishReason, Proposal, TokenLogprobs
from specpool.v1.pool_pb2 import DraftOrder, RequestSpec


class Grammar(Protocol):
    """What the core needs of a request's grammar matcher. It leaves that alone while the request is in a step."""

    @property
    def is_slow(self) -> bool: ...

    def forced(self, tokens: Tokens) -> list[int]: ...

    def mask(self, tokens: Tokens) -> object:
        """It keeps the last one."""


class NewRequest(NamedTuple):
    id: int
    spec: RequestSpec
    matcher: Grammar | None
    # For a draft worker that learns: its model's adapter, and whether that is a rival of the promoted version.
    version_slot: int = 0
    is_rival: bool = False


class Update(NamedTuple):
    """What the runner lacks of one request. A target's runner has the tokens that it has drawn itself."""

    id: int
    tokens: list[int]  # to append
    first_block: int
    blocks: list[int]  # the block table from there on


class Leaf(NamedTuple):
    """A second draft token for one position, which runs in a private copy of that position's block."""

    depth: int
    token: int
    block: int


class StepItem(NamedTuple):
    """One request's part of a step. Its last token may be one that the step before has yet to draw."""

    id: int
    start: int  # how many of its tokens have KV by then
    length: int  # how many more of them to compute
    lookahead: int = 0  # the draft tokens that there is KV room for after those
    draft: Sequence[int] = ()  # for targets: `lookahead` tokens to check
    leaves: Sequence[Leaf] = ()
    order: DraftOrder | None = None  # for draft workers


@dataclass(frozen=True, slots=True)
class Step:
    finished: list[int]  # requests that the runner may forget
    new_requests: list[NewRequest]
    updates: list[Update]
    items: list[StepItem]
    expected_s: float = 0.0
    is_ahead: bool = False  # nobody has ordered it: each draft grows by one token while its target verifies


class Verdict(NamedTuple):
    """A target's result for one item. It has no tokens while it is prefilling, or if it has failed."""

    tokens: list[int]
    accepted: int = 0
    finish_reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED
    leaf: int | None = None  # the index of the one that was accepted
    logprobs: Sequence[TokenLogprobs] = ()
    prompt_logprobs: Sequence[TokenLogprobs] = ()
    error: str = ""
    is_invalid: bool = False  # the error is the request's own fault


class Drafted(NamedTuple):
    """A draft worker's result for one item."""

    speculated: list[int]  # the draft tokens that have KV now
    proposal: Proposal | None = None  # None while it is prefilling
    error: str = ""
    next_gain: float = 0.0  # the chance that the whole draft and one more token are right
    can_grow: bool = False


class DraftScore(NamedTuple):
    """How a draft worker's tokens have fared."""

    hits: float = 0.0  # hits and trials fade with time
    trials: float = 0.0
    right: int = 0  # the rest are totals
    tested: int = 0
    reused: int = 0


class Damage(Enum):
    """What a step that raised has left of the worker."""

    NONE = auto()
    DEVICE_LOST = auto()  # perhaps through one of the step's requests
    UNSOUND = auto()  # even a harmless pass fails, so no request is to blame


Result = TypeVar("Result", Verdict, Drafted)


@dataclass(slots=True)
class StepOutput(Generic[Result]):
    results: list[Result]  # one for each item, unless there is an error
    cost: CostModel  # corrected by this step's passes
    busy_s: float
    host_s: float = 0.0  # of a core, outside the passes
    gap_s: float = 0.0  # the part of that which a pass could hide. A CPU's passes share a thread with the runner
    passes: int = 1
    score: DraftScore = field(default_factory=DraftScore)
    error: str = ""
    damage: Damage = Damage.NONE
