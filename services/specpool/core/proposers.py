"""A target's proposers: a grammar's forced tokens, a draft model's proposal, and n-grams."""

from specpool.core.history import History
from specpool.core.node import Clock
from specpool.core.request import TargetRequest
from specpool.spec_decode import ngram
from specpool.spec_decode.acceptance import request_acceptance
from specpool.spec_decode.proposer import Draft, Source
from specpool.spec_decode.tree import match_confidence

_MOST_FORCING_S = 0.25  # between two steps. Forced tokens are only hints, and slow grammars must not cost a beat
_EXPLORE_EVERY = 31  # n-gram searches; matches that are too short to pay must still be tested now and then
_CONFIDENCES = [match_confidence(length) for length in range(4 * ngram.LONGEST_MATCH)]


class GrammarProposer:
    def __init__(self, clock: Clock) -> None:
        self.spent_s = 0.0  # since the last step
        self._clock = clock

    def propose(self, request: TargetRequest, path: list[int], most: int) -> Draft | None:
        if not request.matcher or self.spent_s > _MOST_FORCING_S:
            return None
        started_s, tokens = self._clock(), request.matcher.forced(History(request.tokens, path))[:most]
        self.spent_s += self._clock() - started_s
        return Draft(Source.GRAMMAR, tokens, [1.0] * len(tokens)) if tokens else None


class ModelProposer:
    """Reads the latest proposal that `DraftSessions` has fetched, from a draft worker in this process or another."""

    def __init__(self, vocab_size: int, *, confidence: bool) -> None:
        self.prior = 0.0  # the pool's acceptance
        self._vocab_size = vocab_size
        self._confidence = confidence

    def propose(self, request: TargetRequest, path: list[int], most: int) -> Draft | None:
        """A late proposal starts before the request's end, and is of use only if it agrees with the text so far."""
        own = request.speculating
        tokens, first = own.proposed, len(request.tokens) - own.proposed_at + len(path)
        if not len(path) <= first < len(tokens):
            return None
        if first and tokens[:first] != request.tokens[own.proposed_at :] + path:
            return None
        tokens = tokens[first : first + most]
        if own.k is not None:
            return Draft(Source.MODEL, tokens)
        proposal, end = own.proposal, first + len(tokens)
        chances = proposal.chances[first:end]
        if not self._confidence or len(chances) < len(tokens):
            prior = own.adapter.prior if own.adapter else self.prior
            chances = [request_acceptance(proposal.hits, proposal.trials, prior)] * len(tokens)
        seconds = [token if token < self._vocab_size else -1 for token in proposal.runner_up_ids[first:end]]
        shares = proposal.runner_up_shares[first:end]
        return Draft(
            Source.MODEL, tokens, chances, seconds if len(seconds) == len(shares) == len(tokens) else (), shares
        )


class NgramProposer:
    def __init__(self, history_tokens: int) -> None:
        self.least_match = 1  # that pays
        self._answers = ngram.Answers(history_tokens)
        self._rounds = 0

    def propose(self, request: TargetRequest, path: list[int], most: int) -> Draft | None:
        self._rounds += not path
        if (least := self.least_match if self._rounds % _EXPLORE_EVERY else 1) > ngram.LONGEST_MATCH:
            return None
        own, suffix = request.speculating, request.tokens[-ngram.LONGEST_MATCH :] + path
        own.ngrams = own.ngrams or ngram.Index(request.tokens)
        found = own.ngrams.find(suffix, least)
        earlier = self._answers.find(request.salt, suffix, found.length + 1 if found else least)
        if not (match := earlier or found):
            return None
        tokens = match.text[match.end : match.end + most]
        return Draft(Source.EARLIER_ANSWER if earlier else Source.OWN_TEXT, tokens, _CONFIDENCES[match.length :])

    def finished(self, request: TargetRequest) -> None:
        self._answers.add(request.salt, request.tokens, request.prompt_length)
