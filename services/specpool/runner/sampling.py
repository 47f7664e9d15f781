"""Choosing a token from one row of logits. Drafts and targets use the same rule and the same noise."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specpool.core.history import Tokens
from specpool.runner.noise import gumbel, seed_key
from specpool.runner.penalties import Penalties
from specpool.runner.thinking import Thinking
from specpool.runner.token_rules import Ids, TokenRules
from specpool.v1.common_pb2 import Logprob, SamplingParams, TokenLogprobs

if TYPE_CHECKING:  # the simulator runs without llguidance
    from specpool.models.grammar import GrammarMatcher

Logits = NDArray[np.float32]
Scores = NDArray[np.float64]
Mask = NDArray[np.uint8]  # a bit for each token, lowest first

_PROPOSAL_RANGE = 13.0  # how far below the best a draft looks, in log probability


class Choice(NamedTuple):
    token: int
    confidence: float
    runner_up: int  # -1 if there is none
    runner_up_share: float  # of the probability that `token` leaves


class BadLogitsError(ArithmeticError):
    def __init__(self) -> None:
        super().__init__("the model gave logits that are not finite; with float16, try another --dtype")


class Sampler:
    """Samples for one request. Each call takes the whole history, so rejected drafts and moves leave no trace."""

    def __init__(
        self, params: SamplingParams, prompt_length: int, vocab_size: int, matcher: "GrammarMatcher | None" = None
    ) -> None:
        self.params = params
        self.matcher = matcher
        self.prompt_length = prompt_length
        self.final_length = prompt_length + params.max_tokens
        self.top_logprobs = params.logprobs if params.HasField("logprobs") else None
        self.seed_key = seed_key(params.seed)
        self.stop_ids = frozenset(params.stop_token_ids)
        self.temperature = params.temperature if params.HasField("temperature") else 1.0
        self.top_p = params.top_p if params.HasField("top_p") else 1.0
        self.repetition = params.repetition_penalty or 1.0
        self.rules = rules = TokenRules(params, prompt_length, vocab_size)
        self._vocab_size = vocab_size
        self._thinking = Thinking(params.thinking_budget, prompt_length) if params.HasField("thinking_budget") else None
        # A constant ban is cheapest as a bias. Beside these rules it may have to yield, so then it goes in the mask.
        is_led = bool(matcher or self._thinking or rules.allowed is not None)
        bias = rules.constant_biases | ({} if is_led else dict.fromkeys(rules.constant_bans.tolist(), -math.inf))
        has_mask = rules.allowed is not None or (is_led and len(rules.constant_bans))
        self._constant_mask = self._mask_of(rules.allowed, [rules.constant_bans]) if has_mask else None
        self.bias_ids, self.bias_values = np.array(list(bias), np.int64), np.array(list(bias.values()))
        self.penalizes = bool(self.repetition != 1 or params.presence_penalty or params.frequency_penalty)
        self.adjusts = bool(self.penalizes or bias or rules.has_varying_biases)
        self.masks = is_led or rules.has_varying_bans
        self.is_plain = not (self.adjusts or self.masks or params.top_k > 0 or self.top_p < 1 or params.min_p)
        self._penalties = Penalties(params, prompt_length) if self.penalizes else None

    def sample(self, logits: Logits, tokens: Tokens) -> int:
        """The token that follows `tokens`, which are the whole sequence so far."""
        scores, best = self._scores(logits, tokens)
        if self.temperature == 0:
            return best
        with np.errstate(over="ignore"):
            scaled = np.subtract(scores, scores[best], dtype=np.float64) / self.temperature
        floor = self._floor(scaled)
        ids = np.flatnonzero(scaled >= floor)
        noisy = gumbel(self.params.seed, len(tokens), ids)
        noisy += scaled if len(ids) == len(scaled) else scaled[ids]
        return int(ids[noisy.argmax()])

    def propose(self, logits: Logits, tokens: Tokens, *, masks: bool = True) -> Choice:
        """Samples for a draft as `sample` does, but leaves out a tail that hardly ever wins.

        The target adds the same noise, so what predicts its agreement is the winner's lead with the noise added.
        """
        scores, best = self._scores(logits, tokens, masks=masks)
        ids = np.flatnonzero(scores >= float(scores[best]) - _PROPOSAL_RANGE * min(max(self.temperature, 0.75), 1e6))
        near = np.subtract(scores[ids], scores[best], dtype=np.float64)
        if self.temperature:
            with np.errstate(over="ignore"):
                scaled = near / self.temperature
            kept = scaled >= self._floor(scaled)
            ids = ids[kept]
            near = near[kept] + min(self.temperature, 1e6) * gumbel(self.params.seed, len(tokens), ids)
        first = int(near.argmax())
        weights = np.exp(near - near[first])
        weights[first] = 0
        second, rest = int(weights.argmax()), float(weights.sum())
        if not rest:
            return Choice(int(ids[first]), 1.0, -1, 0.0)
        return Choice(int(ids[first]), 1 / (1 + rest), int(ids[second]), float(weights[second]) / rest)

    def mask(self, tokens: Tokens) -> Mask | None:
        """The tokens that may follow. None allows them all.

        The grammar comes first, then the end of reasoning, then what is always banned, and then what is banned here.
        A rule that would leave no token yields to those before it.
        """
        forced, bans = self._thinking.forced(tokens) if self._thinking else None, self.rules.varying_bans(tokens)
        closing = None if forced is None or forced >= self._vocab_size else self._mask_of(np.array([forced]), [])
        mask = self.matcher.mask(tokens) if self.matcher else None
        for own in (closing, self._constant_mask, self._mask_of(None, bans) if bans else None):
            if own is not None and (both := own if mask is None else mask & own).any():
                mask = both
        return mask

    def _mask_of(self, allowed: Ids | None, bans: list[Ids]) -> Mask:
        is_kept = np.full(self._vocab_size, allowed is None)
        if allowed is not None:
            is_kept[allowed] = True
        if bans:
            is_kept[np.concatenate(bans)] = False
        return np.packbits(is_kept, bitorder="little")

    def _scores(self, logits: Logits, tokens: Tokens, *, masks: bool = True) -> tuple[Logits | Scores, int]:
        """The scores after bias, penalties, bans and the grammar, with the index of the best."""
        scores = self._adjust(logits, tokens) if self.adjusts else logits
        if masks and self.masks and (mask := self.mask(tokens)) is not None:
            allowed = np.unpackbits(mask, count=len(scores), bitorder="little").view(np.bool_)
            scores = np.where(allowed, scores, scores.dtype.type(-math.inf))
        best = int(scores.argmax())  # a NaN wins, so one look finds it
        if not math.isfinite(scores[best]):
            raise BadLogitsError
        return scores, best

    def _adjust(self, logits: Logits, tokens: Tokens) -> Scores:
        scores = logits.astype(np.float64)
        scores[self.bias_ids] += self.bias_values
        for token, bias in self.rules.varying_biases(tokens).items():
            scores[token] += bias
        if self._penalties:
            self._penalties.apply(scores, tokens)
        return scores

    def _floor(self, scaled: Scores) -> float:
        """The lowest score that top-k, top-p and min-p keep, in that order. The best score is 0; ties all stay."""
        floor, kept = -math.inf, scaled
        if 0 < self.params.top_k < len(scaled):
            floor = float(np.partition(scaled, -self.params.top_k)[-self.params.top_k])
            kept = scaled[scaled >= floor]
        if self.top_p < 1:
            total = np.exp(kept).sum()
            # Scores below this cannot hold 1 - top_p between them, so they need no sorting.
            negligible = math.log((1 - self.top_p) / len(kept))
            ranked = np.sort(kept[kept >= negligible])[::-1]
            last = np.searchsorted(np.exp(ranked).cumsum(), self.top_p * total)
            floor = float(ranked[min(last, len(ranked) - 1)])
        return max(floor, math.log(self.params.min_p)) if self.params.min_p else floor


def log_normalizer(logits: Logits) -> float:
    """Subtracting this from a logit gives its log probability."""
    peak = logits.max()
    return float(peak) + math.log(np.exp(logits - peak).sum())


def token_logprobs(logits: Logits, token: int, top: int) -> TokenLogprobs:
    normalizer = log_normalizer(logits)
    top = min(top, len(logits))
    candidates = np.flatnonzero(logits >= np.partition(logits, -top)[-top]) if top else np.empty(0, np.int64)
    likeliest = candidates[np.argsort(-logits[candidates], kind="stable")][:top].tolist()
    chosen, *rest = (Logprob(token_id=i, logprob=float(logits[i]) - normalizer) for i in [token, *likeliest])
    chosen.rank = 1 + int(np.count_nonzero(logits > logits[token]))
    return TokenLogprobs(chosen=chosen, top=rest)
