"""A target's side of speculation: asks the controller, builds each request's draft, and learns from every round."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from specpool.core.node import Clock
from specpool.core.placement import expected_tokens
from specpool.core.proposers import GrammarProposer, ModelProposer, NgramProposer
from specpool.core.request import ANY_REMOTE, NO_PROPOSAL, Speculating, TargetRequest
from specpool.core.scheduler import Slot
from specpool.core.scoreboard import Scoreboard
from specpool.core.step import Verdict
from specpool.limits import FOREAL, MAX_SPECULATION
from specpool.perf.batch_limits import BatchLimits
from specpool.perf.cost import CostModel, Work
from specpool.perf.goodput import DraftKind, Drafts
from specpool.perf.host_cost import HostCost, HostTimer
from specpool.spec_decode import foreal
from specpool.spec_decode.acceptance import HALF_LIFE_S, remembered
from specpool.spec_decode.budget import Cut, net_gain, spend
from specpool.spec_decode.controller import LEAST_PROBE_TOKENS, PROBE_GAP_S, Controller, Decision, Prospect
from specpool.spec_decode.proposer import MODEL, SELF, Proposer
from specpool.spec_decode.speculation import SpeculativeConfig
from specpool.spec_decode.tree import LEAST_SURVIVAL, NO_TREE, TreeBuilder, first_choices
from specpool.v1.common_pb2 import WorkerStatus
from specpool.v1.pool_pb2 import Assignment, DraftOrder

_DECIDE_EVERY_S = 0.2
_DECIDE_AT_CHANGE = 0.1  # in the number of requests
_MOST_LEAF_PRICE = 0.2  # few second choices are likelier, so above it they are not worth listing
_GAIN_RATE = 0.02
# Once the host's time is this share of a step, a tree costs more than it gains, and a proposal is verified as it is.
_HURRY = 0.08
_LIKELY = 0.5  # an n-gram that is worth a tree even then


class Ask(NamedTuple):
    """What a target wants of a draft worker for a request's next round."""

    k: int = 0  # the most tokens
    wait_s: float = 0.0
    terms: DraftOrder | None = None  # the prices, and whether to draft ahead
    catches_up: bool = False  # no tokens, but the draft worker should catch up and test itself


NO_ASK, CATCH_UP = Ask(), Ask(catches_up=True)


class Outlook(NamedTuple):
    cost: CostModel  # this target's
    drafts: Sequence[Drafts]  # of each kind that it has
    others: int  # the requests of the other targets that use its remote drafts


class Speculator:
    def __init__(self, settings: SpeculativeConfig, status: WorkerStatus, limits: BatchLimits, clock: Clock) -> None:
        self._scoreboard = Scoreboard(status)
        self.depths = self._scoreboard.depths
        self.first_gain = 0.0  # the mean worth, in tokens, of a draft's first token that cost no draft pass
        self._least_promise = 0.0  # for a draft to be worth the overlap that it ends
        self._settings = settings
        self._status = status
        self._clock = clock
        self._host, self._stepped, self._verified = HostTimer(), 0, 0  # the last step's requests and draft tokens
        self._pace = max(status.emulated_slowdown, 1)
        self._controller = Controller(limits, self._pace)
        self._trees = TreeBuilder(leaves=settings.trees)
        self._grammar = GrammarProposer(clock)
        self._model = ModelProposer(status.vocab_size, confidence=settings.confidence)
        self._ngrams = NgramProposer(settings.lookup_history_tokens)
        self._proposers: list[Proposer[TargetRequest]] = [self._grammar, self._model]
        self._proposers += [self._ngrams] * settings.lookup
        self._kinds: Sequence[Drafts] = ()
        self._decision = Decision("no request has run yet", 0.0, 0.0)
        self._decided_s = self._probe_weighed_s = self._faded_s = clock()
        self._decided_for = 0
        self._terms = DraftOrder()
        self._probed: TargetRequest | None = None
        status.speculation_k, status.speculation_is_fixed = settings.k or 0, settings.k is not None

    @property
    def host_cost(self) -> HostCost:
        return self._host.cost

    def report(self, status: WorkerStatus) -> None:
        """Fills in a snapshot."""
        status.speculation_reason = self._decision.reason if self._settings.k is None else "set by --speculation"
        status.host_row_s = self._host.request_s
        self._scoreboard.report(status)

    def begin(self, assignment: Assignment) -> Speculating:
        if assignment.HasField("only_round"):
            own = Speculating(MAX_SPECULATION)
            own.take(assignment.only_round, self._status.vocab_size)
            return own
        params = assignment.spec.sampling
        k = params.speculation if params.HasField("speculation") else self._settings.k
        seen = len(assignment.token_ids) if assignment.draft_id else 0
        own = Speculating(k, seen, adapter=self._scoreboard.adapters.get(assignment.spec.adapter))
        own.tally = Counter() if assignment.spec.trace else None
        if params.decoding == FOREAL and k != 0:
            stop_ids, least = frozenset(params.stop_token_ids), params.lead_tokens or foreal.LEAD_TOKENS
            own.k, own.lead = k or foreal.LEADING_K, foreal.Lead(least, self._settings.sentence_ends, stop_ids)
        return own

    def review(
        self,
        count: int,
        requests: Callable[[], list[TargetRequest]],
        outlook: Callable[[], Outlook],
        *,
        has_drafts: bool,
    ) -> tuple[TargetRequest, DraftKind] | None:
        """Decides afresh if that is due. Comes after each step, and when requests have joined.

        Returns any request on which another kind of draft should test itself.
        """
        if self._settings.k is not None:
            return None
        now_s = self._clock()
        is_stale = (
            now_s - self._decided_s >= _DECIDE_EVERY_S * self._pace
            or abs(count - self._decided_for) > _DECIDE_AT_CHANGE * self._decided_for
            or has_drafts != (self._decision.drafts is not None)
        )
        may_probe = has_drafts and now_s - self._probe_weighed_s >= PROBE_GAP_S * self._pace
        # After a pause the first requests are all too new to test a draft on, and must not use up the turn.
        may_probe = may_probe and any(each.generated >= LEAST_PROBE_TOKENS for each in requests())
        if not (is_stale or may_probe) or not (going := [each for each in requests() if each.tokens_left > 1]):
            return None
        prospects = list(map(self._prospect, going))
        if is_stale:
            self._decide(now_s, prospects, outlook())
            redirected = [self._redirect(each.speculating) for each in going]
            if any(redirected):
                prospects = list(map(self._prospect, going))
            self._decided_for = count
        if may_probe:
            self._probe_weighed_s = now_s
            # No new probe is chosen while the last one waits for its request's next round.
            if not self._probed or self._probed not in going or self._probed.has_slow_grammar:
                index = self._controller.probe(now_s, self._status.busy_s, self._decision, prospects)
                self._probed = None if index is None else going[index]
            if audition := self._controller.audition(self._status.busy_s, self._kinds, prospects):
                self._status.probes += 1
                return going[audition[0]], audition[1].kind
        return None

    def is_worth_drafting(self, request: TargetRequest) -> bool:
        """For one that has just joined."""
        own = request.speculating
        if own.k is not None:
            return own.k > 0 and not request.is_one_round
        self._redirect(own)
        is_worth = self._decision.drafts_for(self._prospect(request))
        # While drafting pays, the draft workers have probably seen what this one found in its prefix cache.
        own.seen = max(own.seen, request.computed * self._decision.pays)
        return is_worth

    def first_ask(self, request: TargetRequest) -> Ask:
        """A draft worker prefills while the target does. On the same device that saves no time, and may be wasted if
        this is the first of a burst, so there it waits for its first order."""
        drafts = self._decision.drafts
        return NO_ASK if request.speculating.k is None and drafts and drafts.shares_device else CATCH_UP

    def next_round(self, request: TargetRequest) -> Ask:
        """What to ask of the drafts. A round adds one token of the target's own, so the last is never drafted."""
        own, most = request.speculating, request.last_length - len(request.tokens) - 1
        own.promise = 0.0
        if own.k == 0 or most <= 0:
            return NO_ASK
        if own.k is not None:
            own.is_fresh = True
            k = foreal.FOLLOWING_K if own.lead and own.lead.is_following else own.k
            return Ask(min(k, most), self._settings.draft_wait_s)
        self._grow(request)
        self._redirect(own)
        decision, gain = self._decision, 0.0
        if chain := own.tree.chain:
            own.promise = net_gain(own.tree.survivals(), itertools.repeat(decision.spare_token_price))
            gain = max(chain[0].chance - decision.spare_token_price, 0) * (own.promise > self._least_promise)
        self.first_gain += _GAIN_RATE * (gain - self.first_gain)
        if request is self._probed:
            self._probed, own.seen = None, len(request.tokens)
            self._status.probes += 1
            return CATCH_UP
        if not (decision.k and decision.drafts_for(prospect := self._prospect(request))):
            return NO_ASK
        if chain and net_gain(own.tree.survivals(), decision.prices.token) >= decision.gain_of(prospect):
            return NO_ASK
        own.seen = own.seen if request.steps else len(request.tokens)
        k = len(decision.prices.token) if self._settings.confidence else decision.k
        wait_s = min(decision.wait_s + decision.catch_up_s(prospect), self._settings.draft_wait_s)
        return Ask(min(k, most), wait_s, self._terms)

    def returned(self, request: TargetRequest, absence_s: float) -> None:
        """A proposal that was waited for has come."""
        own = request.speculating
        if own.k is None and own.proposed_at == len(request.tokens) and (passes_s := own.proposal.passes_s):
            self._controller.observe(absence_s, own.proposal.batch_s, passes_s, self._status.batches)

    def unverified(self, request: TargetRequest) -> list[int]:
        """Draft tokens that foreal decoding lets stand. A head cannot go on without the target's features."""
        own, most = request.speculating, request.last_length - len(request.tokens) - 1
        # On a GPU, a rule that depends on the last tokens holds only for the first of a draft.
        if not (own.lead and own.lead.is_following and own.method in (MODEL, SELF)) or request.needs_tokens:
            return []
        return own.lead.follow(draft.tokens) if (draft := self._model.propose(request, [], most)) else []

    def lookahead(self, request: TargetRequest) -> int:
        """How many draft tokens a ready request wants checked, whatever they cost."""
        own, most = request.speculating, request.last_length - len(request.tokens) - 1
        if own.k == 0 or most <= 0 or request.steps or request.has_slow_grammar:
            own.tree = own.tree if request.steps else NO_TREE
            return 0
        if own.is_fresh:
            own.is_fresh, own.seen = False, max(own.seen, own.proposed_at)
            if own.k is None and not self._is_hurried(request):
                self._grow(request)
            elif request.matcher:
                own.draft, own.sources = first_choices(request, self._proposers[:2], min(own.k or most, most))
            else:
                draft = self._model.propose(request, [], min(own.k or most, most))
                own.draft = draft.tokens if draft else ()
        return 0 if own.k is None and own.sources else len(own.draft)

    def spend(self, cost: CostModel, requests: list[TargetRequest], base: Work, most: int) -> dict[TargetRequest, Cut]:
        """Up to `most` further draft tokens that are worth adding to a pass."""
        promising = (each for each in requests if each.speculating.promise >= self._least_promise and not each.steps)
        trees = {
            each: own.tree
            for each in promising
            if (own := each.speculating).tree.chain and (own.sources or not own.draft)
        }
        cuts = spend(trees, self._host.cost.added_to(cost), base, self._decision.goodput, most) if trees else {}
        for request in cuts:
            own = request.speculating
            _, own.draft, own.sources, *_ = zip(*own.tree.chain, strict=True)
        return cuts

    def learn(self, slot: Slot[TargetRequest], verdict: Verdict) -> None:
        """From a round whose tokens the request has already."""
        request, own = slot.sequence, slot.sequence.speculating
        self._stepped, self._verified = self._stepped + 1, self._verified + slot.lookahead + len(slot.leaves)
        if own.is_asked and own.proposed_at != len(request.tokens) - len(verdict.tokens):
            self._status.late_drafts += 1
        if slot.lookahead:
            self._scoreboard.add(slot, verdict)
        if own.lead:
            own.lead.verified(verdict.tokens, slot.lookahead, verdict.accepted)
        if own.tree.chain:
            self._trees.learn(own.tree, verdict.tokens)
        own.tree, own.draft, own.sources = NO_TREE, (), ()
        if verdict.finish_reason and own.k is None and self._settings.lookup:
            self._ngrams.finished(request)

    def timed(self, host_s: float, overlap_gain: float) -> None:
        """After each step, with the host's time round it, and what a request would gain from an early step."""
        self._least_promise = overlap_gain
        self._host.record(host_s, self._stepped, self._verified)
        self._stepped, self._verified, self._grammar.spent_s = 0, 0, 0.0
        if (half_lives := (self._clock() - self._faded_s) / (HALF_LIFE_S * self._pace)) > 1:
            self._faded_s = self._clock()
            self._scoreboard.fade(half_lives)

    def _decide(self, now_s: float, prospects: list[Prospect], outlook: Outlook) -> None:
        settings, status = self._settings, self._status
        self._trees.fade((now_s - self._decided_s) / (HALF_LIFE_S * self._pace))
        self._kinds = [replace(each, most_k=min(each.most_k, settings.most_k)) for each in outlook.drafts]
        decision = self._controller.decide(now_s, outlook.cost, self._host.cost, self._kinds, prospects, outlook.others)
        self._decision, self._decided_s = decision, now_s
        price = max(decision.spare_token_price, *decision.prices.token[:1], LEAST_SURVIVAL)
        self._ngrams.least_match = self._trees.least_match(max(price, self._least_promise))
        self._model.prior = decision.drafts.acceptance if decision.drafts else 0.0
        self._trees.leaves = settings.trees and price < _MOST_LEAF_PRICE
        self._terms = DraftOrder(ahead=settings.draft_ahead)
        if settings.confidence:
            self._terms.token_prices[:], self._terms.pass_prices[:] = decision.prices.token, decision.prices.whole_pass
        status.speculation_k = decision.k
        status.acceptance, status.predicted_speedup = decision.acceptance, decision.speedup

    def _redirect(self, own: Speculating) -> bool:
        """Points a request at the kind of draft that is in use. Returns whether that is new to it."""
        if own.k is not None or not (drafts := self._decision.drafts) or own.kind == drafts.kind:
            return False
        if own.kind.model_id not in ("", drafts.model_id):
            own.proposal = NO_PROPOSAL
        # A request that has just moved in may have been seen already, by whichever remote draft is in use.
        own.kind, own.seen = drafts.kind, own.seen * (own.kind == ANY_REMOTE and not drafts.is_local)
        return True

    @staticmethod
    def _prospect(request: TargetRequest) -> Prospect:
        length, generated, own = len(request.tokens), request.generated, request.speculating
        expected = expected_tokens(generated, request.last_length - length)
        weight = remembered(max(length - own.proposed_at, 0))
        hits, trials = own.proposal.hits * weight, own.proposal.trials * weight
        is_automatic = own.k is None and not request.has_slow_grammar
        cached = max(min(request.computed, request.prompt_length) - request.computed_here, 0)
        prior = own.adapter.prior if own.adapter else 0.0
        return Prospect(length, generated, expected, is_automatic, own.seen, hits, trials, cached, prior)

    def _is_hurried(self, request: TargetRequest) -> bool:
        own = request.speculating
        has_ngram = own.tree.chain and own.tree.chain[0].chance > _LIKELY
        return own.is_asked and self._least_promise > _HURRY and not (has_ngram or request.matcher)

    def _grow(self, request: TargetRequest) -> None:
        own, depth = request.speculating, min(request.last_length - len(request.tokens) - 1, self._settings.most_k)
        own.tree, own.is_fresh = self._trees.grow(request, self._proposers, depth), False
        own.draft = own.sources = ()
