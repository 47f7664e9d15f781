"""What the SDK returns."""

from dataclasses import dataclass
from typing import Literal

from specpool.errors import UnavailableError
from specpool.params import FINISH_REASONS
from specpool.v1 import common_pb2
from specpool.v1.gateway_pb2 import GenerateResponse, Summary


@dataclass(frozen=True)
class Logprob:
    token_id: int
    token: bytes  # may be part of a character
    logprob: float


@dataclass(frozen=True)
class TokenLogprobs:
    chosen: Logprob
    top: tuple[Logprob, ...]  # likeliest first


@dataclass(frozen=True)
class Chunk:
    """One round's tokens. The text can lag behind them, while it may still become a character or a stop string."""

    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprobs, ...]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Speculation:
    rounds: int  # target passes that gave tokens
    drafted_tokens: int
    accepted_tokens: int


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprobs, ...]
    finish_reason: Literal["stop", "length"]
    usage: Usage
    speculation: Speculation
    seed: int  # passing it again gives the same answer

    @property
    def tokens_per_round(self) -> float:
        """1 without speculation."""
        return self.usage.completion_tokens / self.speculation.rounds


class Transcript:
    """Gathers a stream's responses."""

    def __init__(self) -> None:
        self._chunks: list[Chunk] = []
        self._summary: Summary | None = None

    def add(self, response: GenerateResponse) -> Chunk:
        logprobs = (TokenLogprobs(_logprob(e.chosen), tuple(map(_logprob, e.top))) for e in response.logprobs)
        self._chunks.append(Chunk(response.text, tuple(response.token_ids), tuple(logprobs)))
        if response.HasField("summary"):
            self._summary = response.summary
        return self._chunks[-1]

    def completion(self) -> Completion:
        if self._summary is None:
            raise UnavailableError("the stream ended before the answer did")
        summary, stats = self._summary, self._summary.speculation
        return Completion(
            text="".join(chunk.text for chunk in self._chunks),
            token_ids=tuple(token for chunk in self._chunks for token in chunk.token_ids),
            logprobs=tuple(entry for chunk in self._chunks for entry in chunk.logprobs),
            finish_reason=FINISH_REASONS[summary.finish_reason],
            usage=Usage(summary.prompt_tokens, summary.completion_tokens),
            speculation=Speculation(stats.rounds, stats.drafted_tokens, stats.accepted_tokens),
            seed=summary.seed,
        )


def _logprob(message: common_pb2.Logprob) -> Logprob:
    return Logprob(message.token_id, message.token, message.logprob)
