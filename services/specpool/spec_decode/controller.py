"""The fast loop: whether a target asks for drafts, of which kind, for which requests, how long, and when it probes."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from specpool.limits import MAX_SPECULATION
from specpool.perf.batch_limits import BatchLimits
from specpool.perf.cost import CostModel, Work
from specpool.perf.goodput import Drafts, Scene
from specpool.perf.host_cost import HostCost
from specpool.perf.rounds import START_GAIN, tokens_per_round
from specpool.spec_decode.acceptance import request_acceptance
from specpool.spec_decode.budget import Prices, net_gain
from specpool.spec_decode.pricing import prices_at, spare_token_s
from specpool.spec_decode.proposer import MODEL

PROBE_TOKENS = 32  # a probe has the draft predict this many tokens that are already known
PROBE_GAP_S = 0.25

_STAY_GAIN = 1.01  # below START_GAIN, to stop flapping
# A change of kind has every request catch up, so it must gain this much, and comes no sooner than this after the last.
_SWITCH_GAIN, _SWITCH_GAP_S = 1.03, 2.0
# On a shared device a catch-up surely stops the target, while a small gain may be noise in the timings. The doubt is so
# many times the largest recent change in those, and at most this share.
_DOUBT_CHANGES, _MOST_DOUBT, _DOUBT_KEPT, _DOUBT_STEP_S = 5, 0.1, 0.85, 0.2
_PROBE_SHARE = 0.01  # of the target's busy time, on a shared device
_IDLE_PROBE_SHARE = 0.1
LEAST_PROBE_TOKENS = 8
_DELAY_RATE, _MOST_DELAY_STEP, _LEAST_LATENESS = 0.15, 1.6, 0.05
_DELAY_HALF_LIFE_S = 20.0


class Prospect(NamedTuple):
    """A running request."""

    length: int
    generated: int
    expected_tokens: int  # still to come
    automatic: bool = True  # whether the controller decides for it
    seen: int = 0  # how many of its tokens a draft worker has KV for
    hits: float = 0.0
    trials: float = 0.0
    cached: int = 0  # of its prompt's tokens, which this target did not have to compute
    prior: float = 0.0  # its adapter's acceptance. 0 stands for the base model's, which the drafts have


@dataclass(frozen=True)
class Decision:
    reason: str
    goodput: float  # at `k`: the exchange rate between this target's time and tokens
    spare_token_price: float  # the least chance at which a draft token earns a place in a plain pass
    k: int = 0
    speedup: float = 1.0  # of the best k above 0, whether or not it was chosen
    acceptance: float = 0.0
    prices: Prices = field(default_factory=Prices)
    saving_s: float = 0.0  # for each token of a request that gets drafts
    sure_saving_s: float = 0.0  # the part of it that a catch-up may count on
    catch_up_share: float = 1.0  # less where several drafts serve each target, since they catch up side by side
    wait_s: float = 0.0
    delay_s: float = 0.0  # as predicted for a trip, before any correction
    drafts: Drafts | None = None
    least_prior: float = 0.0  # an adapter with a lower acceptance gets no drafts, and nor does such a base model

    @property
    def pays(self) -> bool:
        """Whether drafting would be chosen, if the drafts had no catching up to do."""
        return self.k > 0 or self.speedup >= START_GAIN

    def leaves_out(self, request: Prospect) -> bool:
        return self.drafts is not None and (request.prior or self.drafts.acceptance) < self.least_prior

    def drafts_for(self, request: Prospect) -> bool:
        if self.least_prior and self.leaves_out(request):
            return False
        if not (self.k and request.automatic) or self._acceptance_of(request) <= self.prices.token[0]:
            return False
        is_behind = request.length - request.seen > MAX_SPECULATION + 1
        saving_s = self.sure_saving_s if is_behind else self.saving_s
        return (request.expected_tokens - 1) * saving_s > self.catch_up_share * self.catch_up_s(request)

    def gain_of(self, request: Prospect) -> float:
        """What a fresh draft is worth, in tokens, once its passes and its verification are paid for."""
        acceptance, prices = self._acceptance_of(request), self.prices
        survivals = [acceptance**depth for depth in range(1, len(prices.token) + 1)]
        return net_gain(survivals, [sum(both) for both in zip(prices.token, prices.whole_pass, strict=True)])

    def catch_up_s(self, request: Prospect) -> float:
        return self.drafts.cost.prefill_s(request.seen, request.length) if self.drafts else 0.0

    def _acceptance_of(self, request: Prospect) -> float:
        if not self.drafts:
            return 0.0
        return request_acceptance(request.hits, request.trials, request.prior or self.drafts.acceptance)


@dataclass
class _Delays:
    """How much longer than predicted the trips to one kind of draft take."""

    stretch: float = 1.0
    lateness: float = 1.0


class Controller:
    """Reads no clock. Its times are real seconds, and `pace` is how many of those an emulated second takes."""

    def __init__(self, limits: BatchLimits, pace: float = 1.0) -> None:
        self._limits = limits
        self._pace = pace
        self._decision = Decision("", 0.0, 0.0)
        self._delays = {False: _Delays(), True: _Delays()}  # by whether the draft is local
        self._doubt, self._pass_s = _MOST_DOUBT, 0.0
        self._observed_batch = -1
        self._slowest: tuple[float, float, float] | None = None
        self._decided_s = self._switched_s = self._probed_s = -math.inf
        self._probed_busy_s = self._auditioned_busy_s = 0.0
        self._auditions = 0

    def decide(
        self,
        now_s: float,
        cost: CostModel,
        host: HostCost,
        kinds: Sequence[Drafts],
        requests: Sequence[Prospect],
        others: int = 0,
    ) -> Decision:
        """`others` is how many requests the other targets of its remote drafts hold."""
        self._age((now_s - self._decided_s) / self._pace, cost)
        count, length = len(requests), sum(request.length for request in requests)
        generated = sum(request.generated for request in requests)
        answer = max((generated + sum(request.expected_tokens for request in requests)) / count, 1)
        shape = length // count, (length - generated - sum(request.cached for request in requests)) / count, answer
        scene = Scene(cost, self._limits, host, count, *shape, pool_share=count / (count + others))
        drafts, last = self._kind(now_s, scene, kinds, requests), self._decision.drafts
        if drafts and last and drafts.kind != last.kind:
            self._switched_s, requests = now_s, _new_to(drafts, last, requests)
        self._decision, self._decided_s = self._choose(scene, drafts, requests), now_s
        return self._decision

    def observe(self, absence_s: float, batch_s: float, passes_s: float, batch: int) -> None:
        """A draft was away for `absence_s`, with its Proposal's times. Of each of our batches, the slowest counts."""
        drafts, delay_s = self._decision.drafts, self._decision.delay_s
        if batch != self._observed_batch and (slowest := self._slowest):
            self._slowest = None
            if drafts and delay_s:
                delays, (away_s, drafting_s, busy_s) = self._delays[drafts.is_local], slowest
                delays.stretch = _towards(delays.stretch, drafting_s / busy_s)
                delays.lateness = _towards(delays.lateness, max((away_s - drafting_s) / delay_s, _LEAST_LATENESS))
        self._observed_batch, self._slowest = batch, max(self._slowest or (0, 0, 0), (absence_s, batch_s, passes_s))

    def probe(self, now_s: float, busy_s: float, decision: Decision, requests: Sequence[Prospect]) -> int | None:
        """The index of a request to show to a draft worker, if one is due."""
        drafts = decision.drafts
        if (decision.k and not decision.least_prior) or not drafts:
            self._probed_busy_s = busy_s
            return None
        if now_s - self._probed_s < PROBE_GAP_S * self._pace:
            return None
        undrafted = (pair for pair in enumerate(requests) if not decision.k or decision.leaves_out(pair[1]))
        if (index := _cheapest_probe(drafts, undrafted, busy_s - self._probed_busy_s)) is not None:
            self._probed_s, self._probed_busy_s = now_s, busy_s
        return index

    def audition(
        self, busy_s: float, kinds: Sequence[Drafts], requests: Sequence[Prospect]
    ) -> tuple[int, Drafts] | None:
        """A probe for a draft with other weights than the one in use. They take turns, on a budget of their own."""
        used = self._decision.drafts
        if not (others := [each for each in kinds if used and each.model_id != used.model_id]):
            self._auditioned_busy_s = busy_s
            return None
        drafts, unseen = others[self._auditions % len(others)], (each._replace(seen=0) for each in requests)
        if (index := _cheapest_probe(drafts, enumerate(unseen), busy_s - self._auditioned_busy_s)) is None:
            return None
        self._auditions, self._auditioned_busy_s = self._auditions + 1, busy_s
        return index, drafts

    def _age(self, elapsed_s: float, cost: CostModel) -> None:
        last, pass_s = self._decision, cost.pass_s(Work(1, 1))
        for is_local, delays in self._delays.items():
            if not (last.k and last.drafts and last.drafts.is_local == is_local):
                kept = 0.5 ** (elapsed_s / _DELAY_HALF_LIFE_S)  # nothing measures them now, and a queue may be gone
                delays.stretch, delays.lateness = delays.stretch**kept, delays.lateness**kept
        if self._pass_s:
            kept = self._doubt * _DOUBT_KEPT ** min(elapsed_s / _DOUBT_STEP_S, 1)
            self._doubt = min(max(kept, _DOUBT_CHANGES * abs(pass_s / self._pass_s - 1)), _MOST_DOUBT)
        self._pass_s = pass_s

    def _kind(self, now_s: float, plain: Scene, kinds: Sequence[Drafts], requests: Sequence[Prospect]) -> Drafts | None:
        """The one that would serve best once it had caught up, whether or not it beats plain decoding."""
        if len(kinds) < 2:
            return next(iter(kinds), None)
        last = self._decision.drafts
        current = next((each for each in kinds if last and each.kind == last.kind), None)
        if current and now_s - self._switched_s < _SWITCH_GAP_S * self._pace:
            return current

        def worth(drafts: Drafts) -> float:
            scene = self._with(plain, drafts, _new_to(drafts, last, requests) if last else requests)
            return scene.sustained(scene.best_k()) * (_SWITCH_GAIN if drafts is current else 1)

        return max(kinds, key=worth)

    def _choose(self, scene: Scene, drafts: Drafts | None, requests: Sequence[Prospect]) -> Decision:
        goodput = scene.goodput(0)
        plain = Decision("no draft worker is live", goodput, goodput * spare_token_s(scene), drafts=drafts)
        if not drafts:
            return plain
        candidates = [request for request in requests if request.automatic]
        if not candidates:
            return replace(plain, reason="every request sets its own speculation")
        if least_prior := self._least_prior(scene, drafts, candidates, plain):
            plain = replace(plain, least_prior=least_prior)
            candidates = [request for request in candidates if not plain.leaves_out(request)]
        decision = self._weigh(self._with(scene, drafts, candidates), plain)
        chosen = [request for request in candidates if decision.drafts_for(request)]
        if not decision.k or len(chosen) == len(candidates):
            return decision
        if chosen:  # fewer requests have to carry the fixed cost of each draft pass
            return self._weigh(self._with(scene, drafts, chosen), plain)
        reason = "no request has enough tokens left to repay the draft's catching up"
        return replace(plain, reason=reason, speedup=decision.speedup, acceptance=decision.acceptance)

    def _least_prior(self, scene: Scene, drafts: Drafts, requests: Sequence[Prospect], plain: Decision) -> float:
        """Parts the adapters that would get drafts if the whole batch were theirs from those that would not.

        In one mean, a badly predicted adapter would either turn drafting off for all or ride along for nothing.
        """
        priors = sorted({request.prior or drafts.acceptance for request in requests})
        if len(priors) < 2:
            return 0.0
        whole = self._with(scene, drafts, requests)
        first = bisect_left(priors, True, key=lambda prior: self._weigh(replace(whole, acceptance=prior), plain).pays)
        # Estimates move between two decisions, so the line is drawn well clear of both sides.
        return (priors[first - 1] + priors[first]) / 2 if 0 < first < len(priors) else 0.0

    def _with(self, plain: Scene, drafts: Drafts, requests: Sequence[Prospect]) -> Scene:
        acceptance = fmean(request_acceptance(r.hits, r.trials, r.prior or drafts.acceptance) for r in requests)
        drafted, delays = min(len(requests), drafts.holds), self._delays[drafts.is_local]
        return replace(plain, drafts=drafts, drafted=drafted, acceptance=acceptance, **vars(delays))

    def _weigh(self, scene: Scene, plain: Decision) -> Decision:
        drafts, acceptance = scene.drafts, scene.acceptance
        assert drafts
        k = scene.best_k()
        goodput = scene.goodput(k)
        speedup = goodput / plain.goodput
        kind = "drafts" if drafts.method in ("", MODEL) else f"{drafts.method} drafts"
        facts = (
            f"k={k} predicts {speedup:.2f} times plain speed, at acceptance {acceptance:.2f}, "
            f"for {scene.drafted:.0f} of {scene.requests} requests, "
            f"with {kind} on {'this device' if drafts.shares_device else 'other devices'}"
        )
        if speedup < (_STAY_GAIN if self._decision.k else START_GAIN):
            return replace(plain, reason=f"drafting would not pay: {facts}", speedup=speedup, acceptance=acceptance)
        # Time already waited is spent either way, so a target gives up once a draft is overdue by what it is worth.
        worth_s = (tokens_per_round(acceptance, k) - 1) * scene.requests / plain.goodput
        prices, share = prices_at(scene, k), scene.requests / scene.drafted
        doubt = 1 + self._doubt * drafts.shares_device
        return replace(
            plain,
            reason=facts,
            goodput=goodput,
            k=k,
            speedup=speedup,
            acceptance=acceptance,
            prices=prices,
            saving_s=(1 / plain.goodput - 1 / goodput) * share,
            sure_saving_s=(1 / plain.goodput - doubt / goodput) * share,
            catch_up_share=1 if drafts.shares_device else min(1 / scene.own_workers, 1),
            wait_s=scene.absence_s(len(prices.token)) + worth_s,
            delay_s=scene.trip(scene.groups(k), k, k).delay_s,
        )


def _new_to(drafts: Drafts, last: Drafts, requests: Sequence[Prospect]) -> list[Prospect]:
    """How one set of weights has fared says nothing of another."""
    forgotten = {} if drafts.model_id == last.model_id else {"hits": 0, "trials": 0}
    return [request._replace(seen=0, **forgotten) for request in requests]  # type: ignore[arg-type]


def _cheapest_probe(drafts: Drafts, requests: Iterable[tuple[int, Prospect]], busy_s: float) -> int | None:
    """The request on which a probe tests the most tokens for its cost, if so much of the target's time pays for it."""
    probes = []
    for index, request in requests:
        rows, tokens = min(request.generated, request.length - request.seen, PROBE_TOKENS), request.length
        if request.automatic and rows >= LEAST_PROBE_TOKENS:
            work = Work(tokens - request.seen, rows, request.seen, (tokens**2 - request.seen**2) // 2)
            cost_s = drafts.cost.pass_s(work) + HostCost().message_s
            probes.append((cost_s / rows, cost_s, index))
    share = _PROBE_SHARE if drafts.shares_device else _IDLE_PROBE_SHARE
    return min(probes)[2] if probes and min(probes)[1] <= share * busy_s else None


def _towards(value: float, seen: float) -> float:
    """Steps are bounded, so this follows the median, and a stall or a prefill hardly moves it."""
    return float(value * min(max(seen / value, 1 / _MOST_DELAY_STEP), _MOST_DELAY_STEP) ** _DELAY_RATE)
