"""Reads what the sampling kernels have written, once it has come to the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specpool.runner.backends.cuda import layout
from specpool.runner.sampling import BadLogitsError, Choice
from specpool.v1.common_pb2 import Logprob, TokenLogprobs


class Sampled(NamedTuple):
    """What one run of the output head has sampled, by row."""

    words: NDArray[np.int32]  # [rows, OUTPUT_WORDS]
    # If any request wants them: the log probabilities of the drawn token, of the one that follows among the row's own
    # and of the likeliest ones, and those last tokens.
    logprob_values: NDArray[Any] | None = None
    logprob_ids: NDArray[Any] | None = None
    ranks: NDArray[Any] | None = None  # of the drawn token, and of the one that follows


class DeviceSamplerOutput:
    def __init__(self, runs: Sequence[Sampled]) -> None:
        """All the runs but the last have equally many rows."""
        self._runs = runs
        self._tokens: list[int] = [token for run in runs for token in run.words[:, layout.TOKEN].tolist()]

    def token(self, index: int) -> int:
        if (token := self._tokens[index]) < 0:
            raise BadLogitsError
        return token

    def choice(self, index: int) -> Choice:
        run, row = self._find(index)
        if not (found := choices(run.words[row : row + 1])):
            raise BadLogitsError
        return found[0]

    def logprobs(self, index: int, token: int, top: int) -> TokenLogprobs:
        (_, logprob_values, logprob_ids, ranks), row = self._find(index)
        assert logprob_values is not None and logprob_ids is not None and ranks is not None
        drawn, following, *values = logprob_values[row].tolist()
        chosen, rank = (drawn, ranks[row, 0]) if token == self._tokens[index] else (following, ranks[row, 1])
        ranked = sorted(zip(logprob_ids[row].tolist(), values, strict=True), key=lambda pair: (-pair[1], pair[0]))
        likeliest = [Logprob(token_id=token_id, logprob=value) for token_id, value in ranked[:top]]
        return TokenLogprobs(chosen=Logprob(token_id=token, logprob=chosen, rank=int(rank)), top=likeliest)

    def _find(self, index: int) -> tuple[Sampled, int]:
        run, row = divmod(index, len(self._runs[0].words))
        return self._runs[run], row


def choices(words: NDArray[np.int32]) -> list[Choice]:
    """One request's draft tokens, up to the first row that was spoilt."""
    found = []
    for whole, reals in zip(words.tolist(), words.view(np.float32).tolist(), strict=True):
        if whole[layout.TOKEN] < 0:
            break
        second = whole[layout.RUNNER_UP], reals[layout.RUNNER_UP_SHARE]
        found.append(Choice(whole[layout.TOKEN], reals[layout.CONFIDENCE], *second))
    return found
