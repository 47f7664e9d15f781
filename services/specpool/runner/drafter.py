"""One draft step: a pass to catch up with the committed tokens, then one more for as long as draft tokens pay."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass, field

from specpool.core.adapters import adapter_key
from specpool.core.history import History
from specpool.core.node import Clock
from specpool.core.step import Drafted, DraftScore, NewRequest, Step, StepItem
from specpool.limits import FOREAL, MAX_SPECULATION
from specpool.runner.chain import Chain, Scorer
from specpool.runner.input_batch import Row, Segment
from specpool.runner.sampler_output import SamplerOutput
from specpool.runner.sampling import BadLogitsError
from specpool.runner.step_runner import Running, StepRunner
from specpool.runner.timing import TimedModel
from specpool.spec_decode.acceptance import HALF_LIFE_S
from specpool.spec_decode.budget import Bid, Prices, worth_another_pass
from specpool.spec_decode.controller import PROBE_TOKENS


@dataclass(eq=False, slots=True)
class Drafting:
    """One request on a draft worker. All but its first three fields are set anew for each step."""

    row: Row
    scorer: Scorer
    chain: Chain = field(default_factory=Chain)
    catches_up: bool = False  # the step reaches its last committed token
    k: int = 0  # the most tokens to propose
    prices: Prices | None = None  # None asks for exactly k
    most: int = 0  # the longest that its chain may get in this step
    error: str = ""

    @property
    def history(self) -> History:
        return History(self.row.tokens, self.chain.tokens)


class Drafter(StepRunner[Drafted]):
    def __init__(self, model: TimedModel, max_length: int, clock: Clock, pace: float = 1.0) -> None:
        super().__init__(model)
        self._max_length = max_length
        self._clock = clock
        self._half_life_s = HALF_LIFE_S * pace
        self._base_scorer = Scorer(clock(), self._half_life_s)
        self._scorers = {"": self._base_scorer}  # by adapter
        self._drafting: dict[int, Drafting] = {}
        self._ended_s = clock()
        self._reused = 0

    def _add(self, request: NewRequest) -> None:
        super()._add(request)
        if (key := adapter_key(request.spec.adapter, request.spec.adapter_digest)) not in self._scorers:
            self._scorers[key] = Scorer(self._clock(), self._half_life_s)
        # Tokens that stand unchecked would all count as right, so no other request shares that score.
        is_relaxed = request.spec.sampling.decoding == FOREAL
        scorer = Scorer(self._clock(), self._half_life_s) if is_relaxed else self._scorers[key]
        self._drafting[request.id] = Drafting(self.rows[request.id], scorer)

    def _forget(self, request_id: int) -> None:
        super()._forget(request_id)
        self._drafting.pop(request_id, None)

    def _run(self, step: Step) -> Running[list[Drafted]]:
        started_s, batch = self._clock(), list(map(self._take_order, step.items))
        if step.is_ahead:
            yield from self._pass({each: self._last_token(each) for each in batch})
            return [self._result(each, item, None) for each, item in zip(batch, step.items, strict=True)]

        catching_up = {}
        for each, item in zip(batch, step.items, strict=True):
            self._advance(each)
            if each.chain.tokens:  # the pending token was a draft token, and has KV
                self._reused += min(len(each.chain.tokens), each.k)
            else:
                self._add_forced(each, each.most - 1)
                catching_up[each] = self._catch_up(each, item)
        yield from self._draft([each for each in batch if each.catches_up], catching_up)
        yield from self._take_turn()  # it may have needed no pass

        now_s = self._clock()
        times_s, self._ended_s = (now_s - max(started_s, self._ended_s), self._busy_s), now_s
        for scorer in {each.scorer for each in batch}:
            scorer.fade(now_s)
        record, scorers = self._base_scorer.record, self._scorers.values()
        right, tested = sum([each.right for each in scorers]), sum([each.tested for each in scorers])
        self._score = DraftScore(record.hits, record.trials, right, tested, self._reused)
        return [self._result(each, item, times_s) for each, item in zip(batch, step.items, strict=True)]

    def _take_order(self, item: StepItem) -> Drafting:
        own, order = self._drafting[item.id], item.order
        assert order is not None
        own.catches_up, own.k = item.start + item.length == len(own.row.tokens), order.k
        own.prices = Prices(tuple(prices), tuple(order.pass_prices)) if (prices := order.token_prices) else None
        own.most = item.lookahead + 1 if own.k and own.catches_up else 0
        return own

    def _advance(self, own: Drafting) -> None:
        own.scorer.advance(own.chain, own.row.tokens)

    def _result(self, own: Drafting, item: StepItem, times_s: tuple[float, float] | None) -> Drafted:
        chain = own.chain
        speculated = chain.tokens[: len(chain.tokens) - chain.unseen]
        if own.error or not own.catches_up:
            return Drafted(speculated, error=own.error)
        proposal = chain.proposal(own.k, *times_s) if times_s else None
        if proposal and own.scorer is not self._base_scorer:
            proposal.adapter_acceptance = own.scorer.prior
        if not (item.order and item.order.ahead):
            return Drafted(speculated, proposal)
        left = own.row.sampler.final_length - len(own.row.tokens) - 1
        most = min(2 * MAX_SPECULATION, left, self._max_length - chain.start)
        return Drafted(speculated, proposal, "", own.scorer.next_gain(chain), chain.unseen == 1 and can_grow(own, most))

    def _draft(self, batch: list[Drafting], catching_up: dict[Drafting, Segment]) -> Running[None]:
        """Runs the segments, and lengthens the chains of `batch`."""
        active = [each for each in batch if each not in catching_up]
        while (active := self._to_extend(active, batch, runs_anyway=bool(catching_up))) or catching_up:
            segments = catching_up | {each: self._last_token(each) for each in active}
            yield from self._pass(segments, probing={each for each in catching_up if not each.k})
            catching_up, active = {}, [each for each in segments if each.most and not each.error]
            for each in active:
                self._add_forced(each, each.most)

    def _add_forced(self, own: Drafting, most: int) -> None:
        """Lengthens the chain, up to `most`, with tokens that need no pass of their own."""
        if (matcher := own.row.sampler.matcher) and (room := most - len(own.chain.tokens)) > 0:
            for token in matcher.forced(own.history)[:room]:
                own.chain.force(token)

    def _to_extend(self, active: list[Drafting], batch: list[Drafting], *, runs_anyway: bool) -> list[Drafting]:
        active = [each for each in active if can_grow(each, each.most)]
        fixed = [each for each in active if not each.prices]
        bids = {
            own: Bid(len(own.chain.tokens), own.scorer.next_gain(own.chain), own.prices) for own in active if own.prices
        }
        waiting = [each.prices for each in batch if each.k and each.prices] if bids else []
        return fixed + worth_another_pass(bids, waiting, runs_anyway=runs_anyway or bool(fixed))

    def _pass(self, segments: dict[Drafting, Segment], probing: Collection[Drafting] = ()) -> Running[None]:
        """Adds a token to each chain that has logits."""
        output, end = (yield from self._sample(list(segments.values()))), 0
        for own, segment in segments.items():
            first, end = end, end + segment.logit_rows
            if own in probing:
                self._probe(own, output, range(first, end))
            elif segment.logit_rows:
                try:
                    own.scorer.extend(own.chain, output.choice(first))
                except BadLogitsError as error:
                    own.error = str(error)

    def _probe(self, own: Drafting, output: SamplerOutput, indices: range) -> None:
        """Scores what the model would have proposed for the last few committed tokens."""
        tokens = own.row.tokens
        with contextlib.suppress(BadLogitsError):
            for position, index in enumerate(indices[:-1], len(tokens) - len(indices) + 1):
                own.scorer.probe(own.chain, output.choice(index), tokens[position])

    def _catch_up(self, own: Drafting, item: StepItem) -> Segment:
        tokens, logit_rows = own.row.tokens, int(own.catches_up)
        if logit_rows and not own.k:
            known = min(item.length - 1, max(len(tokens) - own.row.sampler.prompt_length, 0), PROBE_TOKENS)
            logit_rows = known + bool(known)
        fresh = tokens[item.start : item.start + item.length] + own.chain.tokens
        return self._segment(own, fresh, item.start, logit_rows)

    def _last_token(self, own: Drafting) -> Segment:
        chain = own.chain
        return self._segment(own, chain.tokens[-chain.unseen :], chain.start + len(chain.tokens) - chain.unseen, 1)

    def _segment(self, own: Drafting, tokens: list[int], start: int, logit_rows: int) -> Segment:
        # The target's embeddings may be padded further than the draft's. Any stand-in will do for a draft.
        if max(tokens) >= (size := self._model.vocab_size):
            tokens = [token if token < size else 0 for token in tokens]
        return Segment(tokens, start, own.row, logit_rows, own.chain.tokens)


def can_grow(own: Drafting, most: int) -> bool:
    tokens, sampler = own.chain.tokens, own.row.sampler
    if not 0 < len(tokens) < most or tokens[-1] in sampler.stop_ids:
        return False
    return not (sampler.matcher and sampler.matcher.has_ended(own.history))
