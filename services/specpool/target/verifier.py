"""One target pass: prefill chunks, plain steps and draft checks together."""

from collections.abc import Sequence

from specpool.engine.model import Logits, Segment
from specpool.engine.sampling import BadLogitsError, Sampler, token_logprobs
from specpool.engine.timing import TimedModel
from specpool.pool import updates
from specpool.pool.prefix import Progress
from specpool.pool.replies import Claim
from specpool.scheduling.batching import Slot
from specpool.scheduling.speculation import choose_k, usable_draft
from specpool.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, WorkerStatus
from specpool.v1.pool_pb2 import Commit
from specpool.worker.job import Job, Situation


class Verifier:
    def __init__(self, model: TimedModel, max_length: int, pool_k: int, draft_wait_s: float) -> None:
        self._model = model
        self._max_length = max_length
        self._pool_k = pool_k
        self._draft_wait_s = draft_wait_s

    def prepare(self, job: Job, claim: Claim) -> None:
        proposal = claim.proposal
        job.draft = usable_draft(job.sequence.tokens, proposal.start, proposal.token_ids, self._model.vocab_size)

    def lookahead(self, job: Job) -> int:
        return min(len(job.draft), self._tokens_left(job) - 1)

    def run(self, batch: Sequence[tuple[Job, Slot]], counters: WorkerStatus) -> dict[Job, Commit]:
        segments = []
        for job, slot in batch:
            sequence, start = job.sequence, job.sequence.computed
            tokens = sequence.tokens[start : start + slot.count] + job.draft[: slot.lookahead]
            segments.append(Segment(tokens, start, sequence.blocks, 1 + slot.lookahead if slot.catches_up else 0))
        logits = self._model.forward(segments)

        commits, row = {}, 0
        for (job, slot), segment in zip(batch, segments, strict=True):
            job.sequence.computed += slot.count
            if segment.logit_rows:
                job.sequence.guesses = job.draft[: slot.lookahead]
                commit = commits[job] = self._verify(job, logits[row : row + segment.logit_rows])
                job.sequence.commit(commit.token_ids)
                row += segment.logit_rows
                counters.rounds += 1
                counters.drafted_tokens += commit.drafted_tokens
                counters.accepted_tokens += commit.accepted_tokens
        return commits

    def failure(self, message: str) -> Commit:
        return Commit(error=message)

    def update(
        self, request_id: str, job: Job, progress: Progress, outcome: Commit, situation: Situation
    ) -> updates.Update:
        before = progress.prefix
        progress.extend(outcome.token_ids)
        params = job.spec.sampling
        requested = params.speculation if params.HasField("speculation") else None
        k = choose_k(requested, self._pool_k, self._tokens_left(job))
        # With no draft to wait for, the next pass need not wait for the pool either. If this commit is refused, the
        # worker hears of it during that pass, and discards the result.
        ended = bool(outcome.finish_reason or outcome.error)
        job.draft, goes_on = [], situation.keeps and not ended and not (k and situation.drafts_live)
        return updates.commit(
            request_id, before, progress.prefix, outcome, k=k, draft_wait_s=self._draft_wait_s, goes_on=goes_on
        )

    def _verify(self, job: Job, logits: Logits) -> Commit:
        """Row i of `logits` follows the sequence and its first i guesses."""
        params, guesses, left = job.spec.sampling, job.sequence.guesses, self._tokens_left(job)
        commit, tokens = Commit(drafted_tokens=len(guesses)), job.sequence.tokens.copy()
        for row, guess in zip(logits, [*guesses, None], strict=True):
            try:
                token = next_token(job.sampler, row, tokens, guess)
            except BadLogitsError as error:
                return self.failure(str(error))
            tokens.append(token)
            commit.token_ids.append(token)
            commit.accepted_tokens += token == guess
            if params.HasField("logprobs"):
                commit.logprobs.append(token_logprobs(row, token, params.logprobs))
            if token in params.stop_token_ids:
                commit.finish_reason = FINISH_REASON_STOP
            elif len(commit.token_ids) == left:
                commit.finish_reason = FINISH_REASON_LENGTH
            if commit.finish_reason or token != guess:
                break
        return commit

    def _tokens_left(self, job: Job) -> int:
        return min(job.tokens_left, self._max_length - len(job.sequence.tokens))


def next_token(sampler: Sampler, logits: Logits, tokens: list[int], guess: int | None) -> int:
    """The acceptance rule: the guess has no say, and stands only if the target's own sample equals it."""
    return sampler.sample(logits, tokens)
