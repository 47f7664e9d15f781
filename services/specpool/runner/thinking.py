"""When a model must close its reasoning. Like the other rules, this is a function of the tokens alone."""

from typing import NamedTuple

from specpool.core.history import Tokens, still_valid
from specpool.v1.common_pb2 import ThinkingBudget

_OTHER_TEXT = b"\xff"  # for a token that is no part of any marker. No UTF-8 has this byte


class _Place(NamedTuple):
    spent: int | None  # tokens of reasoning, or None before it has opened
    tail: bytes = b""  # the last text, in which a marker may have begun
    closed: int = 0  # how many of closing_ids the answer ends with, once the budget is spent


class Thinking:
    """Follows one request's reasoning. It reads markers as text, since a model may tokenize one in several ways."""

    def __init__(self, budget: ThinkingBudget, prompt_length: int) -> None:
        self._most_tokens, self._opening, self._closing = budget.tokens, budget.opening, budget.closing
        self._spellings, self._closing_ids = budget.spellings, list(budget.closing_ids)
        self._prompt_length = prompt_length
        self._answer: list[int] = []  # as far as it has been read, which is never beyond the reasoning
        # Before each of those tokens, and after the last. None is beyond the reasoning.
        self._places: list[_Place | None] = [_Place(0 if budget.has_begun else None)]

    def forced(self, tokens: Tokens) -> int | None:
        """The token that must follow the whole sequence so far, if any."""
        answer, places = self._answer, self._places
        valid = still_valid(answer, tokens, self._prompt_length)
        del answer[valid:], places[valid + 1 :]
        place = places[-1]
        for token in tokens[self._prompt_length + valid :] if place else ():
            if place is None:
                break
            answer.append(token)
            places.append(place := self._after(place, token))
        if place is None or place.spent is None or place.spent < self._most_tokens:
            return None
        return self._closing_ids[place.closed]

    def _after(self, place: _Place, token: int) -> _Place | None:
        text = place.tail + self._spellings.get(token, _OTHER_TEXT)
        if place.spent is None:
            text = text.lstrip()
            if text.startswith(self._opening):
                return _Place(0, text.removeprefix(self._opening))
            return _Place(None, text) if self._opening.startswith(text) else None
        if place.spent >= self._most_tokens and token == self._closing_ids[place.closed]:
            closed = place.closed + 1
            return _Place(place.spent, text, closed) if closed < len(self._closing_ids) else None
        return None if self._closing in text else _Place(place.spent + 1, text[-len(self._closing) :])
