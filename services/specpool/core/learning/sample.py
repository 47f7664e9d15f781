"""The finished answers that a target keeps for draft workers to learn from."""

from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice

from specpool.limits import FOREAL
from specpool.v1.pool_pb2 import KeptAnswer, RequestSpec

# A trainer's memory and the length of its steps grow with these.
PROMPT_TOKENS, ANSWER_TOKENS = 768, 256
_PIECE_TOKENS = 4096  # in one envelope


def gets_versions(spec: RequestSpec) -> bool:
    """Under foreal decoding a draft writes text, which must not change. An adapter's text is another model's."""
    return spec.allows_learning and not (spec.adapter or spec.sampling.decoding == FOREAL)


def teaches(spec: RequestSpec) -> bool:
    """A cache_salt asks that nobody else profit from the request, and a logit_bias can dictate any answer."""
    return gets_versions(spec) and not (spec.cache_salt or spec.scores_prompt or spec.sampling.logit_bias)


class Sample:
    """The latest answers that fit."""

    def __init__(self, most_tokens: int) -> None:
        self.tokens = 0
        self._most_tokens = most_tokens
        self._answers = deque[tuple[int, "array[int]"]]()  # each with its prompt's length
        self._dropped = 0

    def add(self, tokens: Sequence[int], prompt_length: int) -> None:
        if len(tokens) < prompt_length + 2:  # an answer's first token is never drafted
            return
        start = max(prompt_length - PROMPT_TOKENS, 0)
        self._answers.append((prompt_length - start, kept := array("i", tokens[start : prompt_length + ANSWER_TOKENS])))
        self.tokens += len(kept)
        while self.tokens > self._most_tokens:
            self.tokens -= len(self._answers.popleft()[1])
            self._dropped += 1

    def after(self, number: int) -> Iterator[KeptAnswer]:
        """As many as one envelope should carry."""
        skipped, room = max(number - self._dropped, 0), _PIECE_TOKENS
        first = self._dropped + skipped + 1
        for own, (prompt_length, tokens) in enumerate(islice(self._answers, skipped, None), first):
            if (room := room - len(tokens)) < 0:
                return
            yield KeptAnswer(number=own, prompt_length=prompt_length, token_ids=tokens)
