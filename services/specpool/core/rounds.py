"""A target's requests between two steps: each asks for its draft or its mask, and waits until it is ready."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from specpool.core.commands import ComputeMask
from specpool.core.commits import Commits
from specpool.core.draft_sessions import DraftSessions
from specpool.core.node import Clock
from specpool.core.observer import Observer
from specpool.core.request import TargetRequest
from specpool.core.scheduler import is_prefilling
from specpool.core.speculator import NO_ASK, Speculator
from specpool.core.waits import Cause
from specpool.v1.pool_pb2 import DraftReply


class Batching(NamedTuple):
    """How the core learns which requests it may put in a step, and which will soon be back."""

    make_ready: Callable[[TargetRequest], None]
    send_away: Callable[[TargetRequest, float], None]
    away: dict[TargetRequest, float]


class Rounds:
    def __init__(
        self,
        speculator: Speculator,
        drafts: DraftSessions,
        commits: Commits,
        batching: Batching,
        clock: Clock,
        observer: Observer,
        command: Callable[[ComputeMask], None],
    ) -> None:
        self.due_s: dict[TargetRequest, float] = {}  # until when each waits for its proposal
        self.wake_s = math.inf  # none of those is earlier
        self._speculator, self._drafts, self._commits = speculator, drafts, commits
        self._make_ready, self._send_away, self._away = batching
        self._clock, self._observer, self._command = clock, observer, command

    def first(self, request: TargetRequest) -> None:
        """Starts a request's first round on this target."""
        if request.generated and not (is_prefilling(request) or request.is_one_round or request.awaits_grammar):
            self.next(request)
            return
        if self._speculator.is_worth_drafting(request):
            self._drafts.ask(request, self._speculator.first_ask(request))
            request.speculating.promise = math.inf if self._drafts.is_live else 0.0
        self._make_ready(request)

    def next(self, request: TargetRequest) -> None:
        """A request that is in the next step already can only be kept out of the one after."""
        own, matcher = request.speculating, request.matcher
        if matcher and matcher.is_slow:
            request.awaits_grammar, own.is_asked, own.promise = True, False, math.inf
            self._drafts.ask(request, NO_ASK)
            self._command(ComputeMask(request.key, matcher, request.tokens))
            self._make_ready(request)
            return
        ask = self._speculator.next_round(request)
        wants_draft = ask.k > 0 and self._drafts.is_live
        own.is_asked, own.promise = wants_draft and not request.steps, own.promise + wants_draft
        if self._drafts.ask(request, NO_ASK if ask.k and request.steps else ask):
            self._send_away(request, now_s := self._clock())
            self.due_s[request], own.promise = now_s + ask.wait_s, math.inf
            self.wake_s = min(self.wake_s, now_s + ask.wait_s)
        elif not request.steps:
            self._make_ready(request)

    def replied(self, replies: Iterable[DraftReply]) -> None:
        now_s = self._clock()
        for reply in replies:
            if request := self._drafts.replied(reply):
                if request.left_s:
                    request.absence_s = max(now_s - request.left_s, 0.001)
                    self._speculator.returned(request, request.absence_s)
                self._stop_waiting(request, Cause.DRAFT)

    def lost(self, draft_id: str, *, has_crashed: bool) -> None:
        for request in self._drafts.lost(draft_id, has_crashed=has_crashed):
            self._stop_waiting(request, Cause.LOST_DRAFT)

    def advance(self, now_s: float) -> None:
        """Those whose proposals are late go on without them."""
        if not self.due_s:
            self.wake_s = math.inf
        elif now_s >= self.wake_s:
            for request in [each for each, due_s in self.due_s.items() if due_s <= now_s]:
                self._drafts.gave_up(request)
                self._stop_waiting(request, Cause.LATE_DRAFT)
            self.wake_s = min(self.due_s.values(), default=math.inf)

    def remove(self, request: TargetRequest) -> None:
        self._end_wait(request, Cause.DRAFT)
        self._drafts.remove(request)

    def _end_wait(self, request: TargetRequest, cause: Cause) -> bool:
        """Returns whether there was one."""
        if self.due_s.pop(request, None) is None:
            return False
        self._observer.waited(request, cause, request.left_s or self._clock(), self._drafts.draft_id(request))
        return True

    def _stop_waiting(self, request: TargetRequest, cause: Cause) -> None:
        if self._end_wait(request, cause):
            request.left_s = None
            self._away.pop(request, None)
            if request.speculating.lead and (tokens := self._speculator.unverified(request)):
                self._follow(request, tokens)
            else:
                self._make_ready(request)

    def _follow(self, request: TargetRequest, tokens: list[int]) -> None:
        """Commits a draft model's tokens with no step. Their KV is computed in the request's next one."""
        self._commits.unverified(request, tokens)
        request.commit(tokens)
        request.hash.extend(tokens)
        self.next(request)
