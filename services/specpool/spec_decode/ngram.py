"""Drafts that need no model: what followed the same tokens before. No search grows with the text."""

import random
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

LONGEST_MATCH = 32  # a longer one is no better a sign

_INDEXED = (1, 2, 4, 8, 16, LONGEST_MATCH)  # the lengths of a request's own n-grams that can be looked up
_KEY_LENGTHS = (5, 2)  # and of earlier answers'
_SLOTS_PER_TOKEN = 24  # at least. With fewer, old n-grams would often be lost to collisions
_MANY = 48  # tokens, for which numpy is quicker than a loop
_MASK = (1 << 32) - 1
_WEIGHTS = random.Random(0).sample(range(1, _MASK, 2), LONGEST_MATCH)  # in a hash, by distance from the n-gram's end


class Match(NamedTuple):
    length: int  # of the suffix that was found
    text: list[int]
    end: int  # where in `text` the draft begins


class Index:
    """Where each n-gram of one text last ended. The text may only grow.

    It is a hash table without keys. A collision loses an n-gram, and a search compares the tokens themselves.
    """

    def __init__(self, text: list[int]) -> None:
        self._text = text
        self._indexed = self._capacity = self._shift = 0  # n-grams that end up to the first are in the table
        self._table = np.zeros(0, np.int32)
        self._ends = self._table.data

    def find(self, suffix: list[int], least: int) -> Match | None:
        """An earlier place where the text ends as `suffix` does, in `least` tokens or more: the latest of the longest,
        as far as the indexed lengths tell."""
        self._catch_up()
        text, ends, slots = self._text, self._ends, self._slots(suffix, len(suffix))
        for size, slot in zip(_INDEXED[len(slots) - 1 :: -1], reversed(slots), strict=False):
            if (end := ends[slot]) >= size and text[end - size : end] == suffix[-size:]:
                length = _shared_suffix(suffix, text, end, size)
                return Match(length, text, end) if length >= least else None
            if size <= least:
                break
        return None

    def _catch_up(self) -> None:
        """An n-gram counts once a token follows it."""
        text, last = self._text, len(self._text) - 1
        if last >= self._capacity:
            bits = (_SLOTS_PER_TOKEN * max(last, _MANY)).bit_length()
            self._table, self._shift = np.zeros(1 << bits, np.int32), 32 - bits
            self._ends, self._indexed, self._capacity = self._table.data, 0, (1 << bits) // _SLOTS_PER_TOKEN + 1
        if last - self._indexed < _MANY:
            for end in range(self._indexed + 1, last + 1):
                for slot in self._slots(text, end):
                    self._ends[slot] = end
        else:
            first = max(self._indexed + 1 - LONGEST_MATCH, 0)
            tokens = np.array(text[first:last], np.uint32)
            sums = np.zeros_like(tokens)  # over the n-grams of `size` tokens, in order
            for size, weight in enumerate(_WEIGHTS, 1):
                sums = sums[size > 1 :] + tokens[: len(tokens) - size + 1] * np.uint32(weight)
                if size in _INDEXED:
                    slots = (sums + np.uint32(weight)) >> np.uint32(self._shift)
                    self._table[slots] = np.arange(first + size, last + 1)  # the last of equal slots stays
        self._indexed = last

    def _slots(self, tokens: list[int], end: int) -> list[int]:
        """For each indexed length that fits before `end`."""
        sums = list(accumulate(map(mul, reversed(tokens[max(end - LONGEST_MATCH, 0) : end]), _WEIGHTS)))
        return [(sums[size - 1] + _WEIGHTS[size - 1] & _MASK) >> self._shift for size in _INDEXED if size <= end]


class Answers:
    """The latest answers that a worker has finished, up to a number of tokens. Each is kept under its salt."""

    def __init__(self, most_tokens: int) -> None:
        self.tokens = 0
        self._most_tokens = most_tokens
        self._answers: deque[tuple[bytes, list[int]]] = deque()
        self._latest: dict[tuple[bytes | int, ...], tuple[list[int], int]] = {}

    def add(self, salt: bytes, text: list[int], prompt_length: int) -> None:
        """Keeps just enough of the prompt's end to find the answer's beginning."""
        answer = text[max(prompt_length - max(_KEY_LENGTHS), len(text) - self._most_tokens, 0) :]
        if not answer:
            return
        self._answers.append((salt, answer))
        self.tokens += len(answer)
        for key, end in _keys(salt, answer):
            self._latest[key] = (answer, end)
        while self.tokens > self._most_tokens:
            self._forget(*self._answers.popleft())

    def find(self, salt: bytes, suffix: list[int], least: int) -> Match | None:
        for length in _KEY_LENGTHS:
            if found := self._latest.get((salt, *suffix[-length:])):
                shared = _shared_suffix(suffix, *found, min(length, len(suffix)))
                return Match(shared, *found) if shared >= least else None
            if length <= least:
                break
        return None

    def _forget(self, salt: bytes, answer: list[int]) -> None:
        self.tokens -= len(answer)
        for key, _ in _keys(salt, answer):
            if self._latest.get(key, (None,))[0] is answer:
                del self._latest[key]


def _keys(salt: bytes, answer: list[int]) -> Iterable[tuple[tuple[bytes | int, ...], int]]:
    return (((salt, *answer[end - size : end]), end) for size in _KEY_LENGTHS for end in range(size, len(answer)))


def _shared_suffix(suffix: Sequence[int], text: Sequence[int], end: int, known: int) -> int:
    """How many tokens at the end of `suffix` equal those before `end` in `text`, given that `known` do."""
    most = min(LONGEST_MATCH, end, len(suffix))
    while known < most and suffix[-1 - known] == text[end - 1 - known]:
        known += 1
    return known
