"""A simulated request's text is known beforehand: what the target will say, and what the draft will propose."""

import itertools
import random
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from specpool.core.history import shared_length
from specpool.runner.sampling import Choice
from specpool_loadgen.workloads import DEFAULT_MAX_TOKENS, Request

_BYTES_PER_TOKEN = 4  # about right for English
END = _VOCAB_SIZE = 0x10FFFF  # so large that unrelated texts share no n-gram. The last token ends an answer
_RIGHT, _WRONG = (Choice(0, 0.62, -1, 0.0), Choice(1, 0.62, -1, 0.0))  # as sure as an emulated draft is


@dataclass(frozen=True)
class Script:
    prompt: list[int]
    answer: list[int]
    proposed: list[Choice]  # for each token of the answer, given those before it; behind a wrong one, none counts
    max_tokens: int


def estimated_tokens(request: Request) -> list[int]:
    """Without a tokenizer. Equal beginnings still give equal tokens, for the prefix cache."""
    if isinstance(request.prompt, list):
        return request.prompt
    text = request.prompt or "".join(f"{each['role']}: {each['content']}\n" for each in request.messages or ())
    raw = text.encode(errors="replace")
    return [zlib.crc32(raw[i : i + _BYTES_PER_TOKEN]) % _VOCAB_SIZE for i in range(0, len(raw), _BYTES_PER_TOKEN)]


def invented(requests: Iterator[Request], acceptance: float, seed: int) -> Iterator[Script]:
    """Every answer runs to its max_tokens, and each draft token is right by chance."""
    chance = random.Random(seed)
    for request in requests:
        length = request.options.get("max_tokens", DEFAULT_MAX_TOKENS)
        proposed = [_RIGHT if chance.random() < acceptance else _WRONG for _ in range(length)]
        yield Script(estimated_tokens(request), [_RIGHT.token] * length, proposed, length)


def afresh(sample: Sequence[Script], seed: int) -> Iterator[Script]:
    """Endless requests like those of a sample. Each time round they get other tokens, but for the beginning that all
    share, or the prefix cache and n-grams would have seen every one before."""
    chance, yielded = random.Random(seed), list(sample)
    shared = min(shared_length(sample[0].prompt, script.prompt) for script in sample) if len(sample) > 1 else 0
    while True:
        yield from yielded
        shift = chance.randrange(1, _VOCAB_SIZE)
        yielded = [_shifted(script, shared, shift) for script in chance.sample(sample, len(sample))]


def staggered(scripts: Iterator[Script], clients: int) -> Iterator[Script]:
    """Cuts the first answers short by even steps, so that a closed loop does not move in waves."""
    for index, script in enumerate(itertools.islice(scripts, clients), 1):
        length = -(-len(script.answer) * index // clients)
        yield replace(script, answer=script.answer[:length], proposed=script.proposed[:length])
    yield from scripts


def _shifted(script: Script, kept: int, shift: int) -> Script:
    def moved(token: int) -> int:
        return token if token < 0 else (token + shift) % _VOCAB_SIZE

    return Script(
        [*script.prompt[:kept], *map(moved, script.prompt[kept:])],
        list(map(moved, script.answer)),
        [Choice(moved(token), sure, moved(second), share) for token, sure, second, share in script.proposed],
        script.max_tokens,
    )
