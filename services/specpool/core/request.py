"""A request as a worker knows it."""

import hashlib
from collections import Counter
from collections.abc import Sequence as Series
from dataclasses import dataclass, field

from specpool.core.prefix import RunningHash, salt_of
from specpool.core.sequence import Sequence
from specpool.core.step import Grammar
from specpool.perf.goodput import DraftKind
from specpool.spec_decode.acceptance import AdapterRecord
from specpool.spec_decode.foreal import Lead
from specpool.spec_decode.ngram import Index
from specpool.spec_decode.proposer import MODEL, Source
from specpool.spec_decode.tree import NO_TREE, Tree
from specpool.v1.common_pb2 import Proposal, TokenLogprobs
from specpool.v1.pool_pb2 import DraftOrder, KvSource, RequestSpec

NO_PROPOSAL = Proposal()
ANY_REMOTE = DraftKind(is_local=False, model_id="")


@dataclass(eq=False, kw_only=True)
class Request(Sequence):
    id: int  # on this worker
    key: str
    peer: str  # the gateway or the target that it is served for
    spec: RequestSpec
    source: KvSource | None = None  # where it has KV
    matcher: Grammar | None = None
    computed_here: int = 0  # tokens
    sent_tokens: int = 0  # that the runner has
    steps: int = 0  # that it is in, and that have yet to end
    is_removed: bool = False
    spoilt_by: str = ""  # the error of a step that it was in
    left_s: float | None = None  # when it last went to the other stage, if it is there now
    absence_s: float | None = None  # how long it stayed there the time before

    def __post_init__(self) -> None:
        spec = self.spec
        # Scoring needs the logits of every prompt token, so it must find nothing in any cache.
        self.salt = hashlib.sha256(f"scores {self.key}".encode()).digest() if spec.scores_prompt else salt_of(spec)
        # These are read several times a round, and a message's fields are slow to reach.
        self.tenant, self.priority, self.prompt_length = spec.tenant, spec.priority, spec.prompt_length
        self.final_length = spec.prompt_length + spec.sampling.max_tokens
        self.awaits_grammar = bool(spec.grammar)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def tokens_left(self) -> int:
        return self.final_length - len(self.tokens)


@dataclass(slots=True)
class Speculating:
    """The draft tokens for a request's next round, and what they are made from."""

    k: int | None  # None leaves it to the controller
    seen: int = 0  # how many of the request's tokens a draft worker has KV for
    kind: DraftKind = ANY_REMOTE  # of that worker
    method: str = MODEL  # of the one that made the proposal
    proposal: Proposal = field(default_factory=lambda: NO_PROPOSAL)  # the latest, however stale
    proposed: list[int] = field(default_factory=list)  # its tokens, up to the first that the target lacks
    proposed_at: int = 0
    is_fresh: bool = True  # the rest has yet to take it in
    is_asked: bool = False  # a draft worker should answer for this round
    promise: float = 0.0  # the tokens that its next draft should gain. Infinite if it will wait for a draft worker
    adapter: AdapterRecord | None = None  # shared by the target's requests with that adapter
    lead: Lead | None = None  # under foreal decoding
    ngrams: Index | None = None
    tree: Tree = NO_TREE
    draft: Series[int] = ()
    sources: Series[Source] = ()  # of those tokens. Empty if they are all a draft model's
    tally: Counter[tuple[str, str]] | None = None  # for its trace: tokens by proposer, "drafted" and "accepted"

    def take(self, proposal: Proposal, vocab_size: int) -> None:
        tokens = proposal.token_ids[:]
        while tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
            tokens.pop()
        self.proposal, self.proposed, self.proposed_at, self.is_fresh = proposal, tokens, proposal.start, True


@dataclass(eq=False, kw_only=True)
class TargetRequest(Request):
    speculating: Speculating
    last_length: int  # at which it ends, by its own limit or the worker's
    is_standby: bool = False
    is_one_round: bool = False  # for Verify
    quarantine_rounds: int = 0
    has_raised: bool = False  # it has been in a step that raised
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.hash = RunningHash(self.tokens)
        sampling = self.spec.sampling
        has_contexts = any(len(each.token_ids) > 1 for each in sampling.sequence_bias)
        # Under any of these rules, the host must know each token before the next step can be planned.
        self.needs_tokens = self.awaits_grammar or has_contexts or sampling.HasField("thinking_budget")

    @property
    def has_slow_grammar(self) -> bool:
        """Then it gets no drafts, and sits out while each mask is worked out."""
        return self.matcher is not None and self.matcher.is_slow


@dataclass(eq=False, kw_only=True)
class DraftRequest(Request):
    order: DraftOrder
    next_order: DraftOrder | None = None  # one that came while it was in a step
    next_gain: float = 0.0  # the chance that its whole draft and one more token are right
    can_grow: bool = False
