"""A request as a worker knows it, and what each role does with one."""

from collections.abc import Sequence as Series
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from specpool.engine.sampling import Sampler
from specpool.pool.prefix import Progress
from specpool.pool.replies import Claim
from specpool.pool.updates import Update
from specpool.scheduling.batching import Slot
from specpool.scheduling.sequence import Sequence
from specpool.v1.common_pb2 import WorkerStatus
from specpool.v1.pool_pb2 import RequestSpec

Outcome = TypeVar("Outcome")


@dataclass(eq=False)
class Job:
    spec: RequestSpec
    sequence: Sequence
    sampler: Sampler
    k: int = 0  # for drafts: how many tokens to propose
    draft: list[int] = field(default_factory=list)  # for targets: the tokens to check

    @classmethod
    def of(cls, spec: RequestSpec, tokens: list[int], arrived_ms: int, vocab_size: int) -> "Job":
        return cls(spec, Sequence(tokens, arrived_ms), Sampler(spec.sampling, spec.prompt_length, vocab_size))

    @property
    def tokens_left(self) -> int:
        return self.spec.prompt_length + self.spec.sampling.max_tokens - len(self.sequence.tokens)


@dataclass(frozen=True)
class Situation:
    """What the last visit to the pool showed."""

    now_ms: int = 0
    drafts_live: bool = False
    keeps: bool = True  # whether this worker goes on holding a request after its round


class Stage(Protocol[Outcome]):
    """The half of a worker that differs between drafts and targets."""

    def prepare(self, job: Job, claim: Claim) -> None:
        """Reads this round's instructions from the claim."""

    def lookahead(self, job: Job) -> int:
        """How many guesses the job would like to put through the model."""

    def run(self, batch: Series[tuple[Job, Slot]], counters: WorkerStatus) -> dict[Job, Outcome]:
        """Advances every job's sequence. A job that is still prefilling has no outcome."""

    def failure(self, message: str) -> Outcome:
        """The outcome for a job that this worker cannot serve."""

    def update(self, request_id: str, job: Job, progress: Progress, outcome: Outcome, situation: Situation) -> Update:
        """What to tell the pool. Extends `progress` by any tokens that the outcome commits."""
