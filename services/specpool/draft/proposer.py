"""One draft batch: a pass to catch up with the committed tokens, then one more for each further guess."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from specpool.engine.model import Logits, Segment
from specpool.engine.sampling import BadLogitsError, log_normalizer
from specpool.engine.timing import TimedModel
from specpool.pool import updates
from specpool.pool.prefix import Progress
from specpool.pool.replies import Claim
from specpool.scheduling.batching import Slot
from specpool.v1.common_pb2 import Proposal, WorkerStatus
from specpool.worker.job import Job, Situation


@dataclass(frozen=True)
class Declined:
    reason: str


Draft = Proposal | Declined


class Proposer:
    def __init__(self, model: TimedModel, max_length: int) -> None:
        self._model = model
        self._max_length = max_length

    def prepare(self, job: Job, claim: Claim) -> None:
        job.k = claim.k

    def lookahead(self, job: Job) -> int:
        # The last guess never goes through the model.
        return max(min(job.k, self._max_length - len(job.sequence.tokens)) - 1, 0)

    def run(self, batch: Sequence[tuple[Job, Slot]], counters: WorkerStatus) -> dict[Job, Draft]:
        proposals = {job: Proposal(start=len(job.sequence.tokens)) for job, slot in batch if slot.catches_up}
        drafts: dict[Job, Draft] = dict(proposals)
        wanted = {job: slot.lookahead + 1 for job, slot in batch if slot.catches_up and job.k}
        segments = []
        for job, slot in batch:
            start = job.sequence.computed
            segments.append(self._segment(job, job.sequence.tokens[start : start + slot.count], start, job in wanted))
        logits = self._model.forward(segments)
        for job, slot in batch:
            job.sequence.computed += slot.count

        active = list(wanted)
        while True:
            going_on = []
            for job, row in zip(active, logits, strict=True):
                try:
                    token = _guess(job, row, proposals[job])
                except BadLogitsError as error:
                    drafts[job] = Declined(str(error))
                    continue
                if len(proposals[job].token_ids) < wanted[job] and token not in job.spec.sampling.stop_token_ids:
                    job.sequence.guesses.append(token)
                    going_on.append(job)
            if not (active := going_on):
                break
            logits = self._model.forward([self._last_guess(job) for job in active])

        counters.rounds += len(wanted)
        counters.drafted_tokens += sum(len(proposal.token_ids) for proposal in proposals.values())
        return drafts

    def failure(self, message: str) -> Draft:
        return Declined(message)

    def update(
        self, request_id: str, job: Job, progress: Progress, outcome: Draft, situation: Situation
    ) -> updates.Update:
        if isinstance(outcome, Declined):
            return updates.hand_back("decline", request_id, progress.prefix)
        return updates.propose(request_id, progress.prefix, outcome)

    def _last_guess(self, job: Job) -> Segment:
        guesses = job.sequence.guesses
        return self._segment(job, guesses[-1:], len(job.sequence.tokens) + len(guesses) - 1, True)

    def _segment(self, job: Job, tokens: list[int], start: int, needs_logits: bool) -> Segment:
        # The target's embeddings may be padded further than the draft's. Any stand-in will do for a hint.
        known = [token if token < self._model.vocab_size else 0 for token in tokens]
        return Segment(known, start, job.sequence.blocks, int(needs_logits))


def _guess(job: Job, logits: Logits, proposal: Proposal) -> int:
    token = job.sampler.sample(logits, job.sequence.tokens + job.sequence.guesses)
    proposal.token_ids.append(token)
    proposal.confidences.append(math.exp(logits[token] - log_normalizer(logits)))
    return token
