"""A target's counts of drafted and accepted tokens, for its status, its metrics and its traces."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from specpool.core.request import Speculating, TargetRequest
from specpool.core.scheduler import Slot
from specpool.core.step import Verdict
from specpool.spec_decode.acceptance import AcceptanceRecord, AdapterRecord
from specpool.spec_decode.proposer import GRAMMAR, LOOKUP, MODEL, Source
from specpool.v1.common_pb2 import WorkerStatus


@dataclass(slots=True)
class _Score:
    """Of the tokens from one proposer that a target has verified."""

    drafted: int = 0
    accepted: int = 0
    record: AcceptanceRecord = field(default_factory=AcceptanceRecord)

    def add(self, drafted: int, tested: int, accepted: int) -> None:
        self.drafted, self.accepted = self.drafted + drafted, self.accepted + accepted
        self.record.trials += tested
        self.record.hits += accepted


class Scoreboard:
    def __init__(self, status: WorkerStatus) -> None:
        """It counts leaves in `status` as they come, and adds the rest to each snapshot."""
        self.depths = Counter[tuple[int, int]]()  # rounds, by their draft's length and their accepted tokens
        self.adapters = {each.name: AdapterRecord() for each in status.adapters}
        self._status = status
        self._scores = defaultdict(_Score, {name: _Score() for name in (MODEL, LOOKUP, GRAMMAR)})

    def add(self, slot: Slot[TargetRequest], verdict: Verdict) -> None:
        """For a round that had draft tokens."""
        own, scores, took_leaf = slot.sequence.speculating, self._scores, verdict.leaf is not None
        self.depths[slot.lookahead, verdict.accepted] += 1
        if own.adapter:
            own.adapter.drafted += slot.lookahead + len(slot.leaves)
            own.adapter.accepted += verdict.accepted
        # These two are of the chain. Where a leaf was accepted, the chain's own token was tested, and was wrong.
        right = verdict.accepted - took_leaf
        tested = min(max(len(verdict.tokens) - took_leaf, verdict.accepted), slot.lookahead)
        if not any(own.sources):  # they are all the model's
            scores[own.method].add(slot.lookahead, tested, right)
        else:
            for depth, source in enumerate(own.sources[: slot.lookahead]):
                scores[_proposer(source, own)].add(1, depth < tested, depth < right)
        for index, depth in enumerate(slot.leaves):  # a second choice says nothing of a proposer's acceptance
            score = scores[_proposer(own.tree.leaves[depth].source, own)]
            score.drafted, score.accepted = score.drafted + 1, score.accepted + (index == verdict.leaf)
            self._status.leaf_tokens += 1
            self._status.accepted_leaf_tokens += index == verdict.leaf
        if own.tally is not None:
            sources = own.sources[: slot.lookahead] or [Source.MODEL] * slot.lookahead
            tokens = [(source, depth < right) for depth, source in enumerate(sources)]
            tokens += [(own.tree.leaves[at].source, index == verdict.leaf) for index, at in enumerate(slot.leaves)]
            for source, is_accepted in tokens:
                own.tally[_proposer(source, own), "drafted"] += 1
                own.tally[_proposer(source, own), "accepted"] += is_accepted

    def fade(self, half_lives: float) -> None:
        for score in self._scores.values():
            score.record.fade(half_lives)

    def report(self, snapshot: WorkerStatus) -> None:
        for name, score in self._scores.items():
            counts = {"drafted_tokens": score.drafted, "accepted_tokens": score.accepted}
            snapshot.proposers.add(name=name, acceptance=score.record.hits / (score.record.trials or 1), **counts)
            snapshot.drafted_tokens += score.drafted
            snapshot.accepted_tokens += score.accepted
        ngrams, grammar = self._scores[LOOKUP], self._scores[GRAMMAR]
        snapshot.lookup_tokens, snapshot.accepted_lookup_tokens = ngrams.drafted, ngrams.accepted
        snapshot.forced_tokens, snapshot.accepted_forced_tokens = grammar.drafted, grammar.accepted
        for adapter, record in zip(snapshot.adapters, self.adapters.values(), strict=True):
            adapter.acceptance = record.acceptance
            adapter.drafted_tokens, adapter.accepted_tokens = record.drafted, record.accepted


def _proposer(source: Source, own: Speculating) -> str:
    return own.method if source.proposer == MODEL else source.proposer
