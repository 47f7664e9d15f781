"""A target's end of its streams to draft workers: which one drafts for each request, and what it has been told."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from specpool.core.commands import ReadFeatures
from specpool.core.draft_kinds import as_kinds, is_local, is_of, of_kind
from specpool.core.kv_cache import BLOCK_TOKENS
from specpool.core.node import Clock
from specpool.core.placement import Load, Offer, Policy, can_hold
from specpool.core.request import ANY_REMOTE, TargetRequest
from specpool.core.speculator import NO_ASK, Ask
from specpool.perf.goodput import DraftKind, Drafts
from specpool.v1.common_pb2 import WorkerStatus
from specpool.v1.pool_pb2 import DraftReply, Envelope, KvSource

_BACKOFF_TOKENS = 4  # after an error or an eviction, doubled for each in a row
_MOST_CRASHES = 2  # of draft workers that were working on a request, with no proposal between
# With a head, a token takes kilobytes. Once an envelope has so many, each further order brings only a few.
_ENVELOPE_FEATURES, _FEW_FEATURES = 2048, 64


@dataclass(eq=False)
class _Session:
    """A request's stay on one draft worker."""

    key: str
    request: TargetRequest
    draft_id: str
    sent: int = 0  # tokens
    k: int = 0  # of the last order
    is_partial: bool = False  # that order left out features, for their size
    ordered_s: float | None = None  # while a reply is owed


@dataclass(slots=True)
class _Drafting:
    session: _Session | None = None
    standby: _Session | None = None  # catching up on another worker, to take over
    audition: _Session | None = None  # on a draft of another kind, which only tests itself
    last_id: str = ""  # the worker that probably has its KV, without a session
    ask: Ask = NO_ASK  # for the current round
    is_late: bool = False  # so the target does not wait, until a draft takes less than the wait
    setbacks: int = 0
    resume_length: int = 0
    crashes: int = 0


class DraftSessions:
    def __init__(
        self,
        status: WorkerStatus,
        policy: Policy,
        clock: Clock,
        to: Callable[[str], Envelope],
        command: Callable[[ReadFeatures], None],
    ) -> None:
        self._target_id, self._vocab_size = status.id, status.vocab_size
        self._policy = policy
        self._clock = clock
        self._to, self._command = to, command
        self._stride = max(len(status.kv_windows), 1) + bool(status.kv_state_size)  # of a block table
        self._features = Counter[str]()  # in the next envelope to each head
        self._loads: dict[str, Load] = {}  # as their workers sent them, without this target's requests
        self._counts = Counter[str]()  # this target's, by where they are or are going
        self._drafting: dict[TargetRequest, _Drafting] = {}
        self._sessions: dict[str, _Session] = {}
        self._numbers = itertools.count()
        self._tested_local: set[str] = set()  # the KV ids whose score a local draft has changed last

    @property
    def is_live(self) -> bool:
        return bool(self._loads)

    def outlook(self, device: str) -> list[Drafts]:
        return as_kinds(self._current_loads(), self._tested_local, device)

    def draft_id(self, request: TargetRequest) -> str:
        drafting = self._drafting[request]
        return drafting.session.draft_id if drafting.session else drafting.last_id

    def device_of(self, request: TargetRequest) -> str:
        session = self._drafting[request].session
        return self._loads[session.draft_id].device if session else ""

    def heard(self, load: Load) -> None:
        if load.partner not in ("", self._target_id):
            return
        if load.score != (last.score if (last := self._loads.get(load.id)) else (0, 0)):
            if is_local(load):
                self._tested_local.add(load.kv_id)
            else:
                self._tested_local.discard(load.kv_id)
        self._loads[load.id] = load

    def add(self, request: TargetRequest, draft_id: str) -> None:
        self._drafting[request] = _Drafting(last_id=draft_id)

    def remove(self, request: TargetRequest) -> None:
        if drafting := self._drafting.pop(request, None):
            self._end(drafting.audition, drafting)
            self._end(drafting.standby, drafting)
            self._end(drafting.session, drafting)

    def audition(self, request: TargetRequest, kind: DraftKind) -> None:
        drafting, offer = self._drafting[request], self._offer(request, "")
        if (session := drafting.audition) and is_of(load := self._loads[session.draft_id], kind):
            if session.ordered_s is None and len(request.tokens) < load.max_length:
                self._order(session, NO_ASK)
            return
        self._end(session, drafting)
        loads = [load for load in self._current_loads() if is_of(load, kind) and can_hold(load, offer)]
        if loads and _can_order(loads[0], request):
            drafting.audition = self._begin(request, loads[0].id, "", NO_ASK)

    def ask(self, request: TargetRequest, ask: Ask) -> bool:
        """For the request's next round. Returns whether to wait for a proposal."""
        drafting, length = self._drafting[request], len(request.tokens)
        drafting.ask = ask
        if not (ask.k or ask.catches_up) or length < drafting.resume_length or drafting.crashes >= _MOST_CRASHES:
            return False
        session = drafting.session
        if session and session.ordered_s is None:
            if self._stays(self._loads[session.draft_id], request):
                self._order(session, ask)
            else:
                self._end(drafting.standby, drafting)
                self._end(session, drafting)
        if not drafting.session:
            offer = self._offer(request, drafting.last_id)
            has_room = any(can_hold(load, offer) for load in _usable(self._loads.values(), request))
            if not (has_room and (chosen := self._policy.place(_usable(self._current_loads(), request), offer))):
                return False
            if not _can_order(chosen, request):
                return False
            drafting.session = self._begin(request, chosen.id, drafting.last_id, ask)
        return bool(ask.k) and not drafting.is_late

    def gave_up(self, request: TargetRequest) -> None:
        self._drafting[request].is_late = True

    def replied(self, reply: DraftReply) -> TargetRequest | None:
        """Returns the request, if there is no more to wait for in its current round."""
        if not (session := self._sessions.get(reply.key)):
            return None
        request, now_s = session.request, self._clock()
        drafting, took_s, session.ordered_s = self._drafting[request], now_s - (session.ordered_s or now_s), None
        if session is drafting.audition:
            if not reply.HasField("proposal"):
                self._end(session, drafting)
            elif session.is_partial:
                self._order(session, NO_ASK)
            return None
        is_standby, load = session is drafting.standby, self._loads[session.draft_id]
        if not reply.HasField("proposal"):
            self._end(session, drafting)
            if not is_standby:
                drafting.resume_length = len(request.tokens) + (_BACKOFF_TOKENS << min(drafting.setbacks, 20))
                drafting.setbacks += 1
            return None if is_standby else request
        if (adapter := request.speculating.adapter) and not request.speculating.lead:  # a probe's reply has this too
            adapter.acceptance = reply.proposal.adapter_acceptance
        if is_standby:
            self._end(drafting.session, drafting)
        elif (proposal := reply.proposal).token_ids:
            request.speculating.take(proposal, self._vocab_size)
            request.speculating.method = load.method
            drafting.setbacks = drafting.crashes = 0
        drafting.is_late &= took_s > drafting.ask.wait_s
        is_outdated = session.sent < len(request.tokens) or not session.k
        wants_more = session.is_partial or (drafting.ask.k and is_outdated and _can_order(load, request))
        if wants_more and self._suits(load, request):
            self._order(session, drafting.ask)
            return None
        return request

    def lost(self, draft_id: str, *, has_crashed: bool) -> list[TargetRequest]:
        """Returns the requests that were drafted for there."""
        self._loads.pop(draft_id, None)
        requests = []
        for session in [each for each in self._sessions.values() if each.draft_id == draft_id]:
            drafting = self._drafting[session.request]
            drafting.crashes += has_crashed and session.ordered_s is not None
            if session is drafting.session:
                requests.append(session.request)
            self._end(session, drafting)
        del self._counts[draft_id], self._features[draft_id]
        return requests

    def rebalance(self) -> None:
        """Moves this target's part of the requests of any draft worker that is draining, or busier than its peers."""
        if len(self._loads) < 2 or any(drafting.standby for drafting in self._drafting.values()):
            return
        offers: dict[str, list[Offer]] = {}
        for key, session in self._sessions.items():
            if session is self._drafting[session.request].session and not is_local(self._loads[session.draft_id]):
                offers.setdefault(session.draft_id, []).append(self._offer(session.request, session.draft_id, key))
        for draft_id, own in offers.items():
            remote = [load for load in self._current_loads() if not is_local(load)]
            # Another model takes over only from one that is leaving. Otherwise the controller chooses between them.
            kind = ANY_REMOTE if (holder := self._loads[draft_id]).draining else DraftKind(False, holder.model_id)
            loads = {load.id: load for load in remote if is_of(load, kind)}
            for key, heir in self._policy.shed(loads.pop(draft_id), list(loads.values()), own):
                request = self._sessions[key].request
                self._counts[draft_id] -= 1
                self._drafting[request].standby = self._begin(request, heir.id, draft_id, NO_ASK, is_standby=True)

    def _stays(self, load: Load, request: TargetRequest) -> bool:
        return (self._policy.keeps or len(self._loads) < 2) and self._suits(load, request)

    def _suits(self, load: Load, request: TargetRequest) -> bool:
        if len(request.tokens) >= load.max_length:
            return False
        if is_of(load, request.speculating.kind) and not (load.draining or request.speculating.lead):
            return True
        return any(each is load for each in _usable(self._loads.values(), request))

    def _current_loads(self) -> list[Load]:
        counts = self._counts
        return [replace(each, requests=each.requests + counts[id], own=counts[id]) for id, each in self._loads.items()]

    @staticmethod
    def _offer(request: TargetRequest, holder: str, key: str = "") -> Offer:
        length = len(request.tokens)
        return Offer(key, length, request.generated, request.tokens_left, {holder: length}, last_holder=holder)

    def _begin(
        self, request: TargetRequest, draft_id: str, last_id: str, ask: Ask, *, is_standby: bool = False
    ) -> _Session:
        session = _Session(f"{request.key}#{next(self._numbers)}", request, draft_id)
        self._sessions[session.key] = session
        self._counts[draft_id] += 1
        self._order(session, ask)
        order = self._to(draft_id).orders[-1]
        order.spec.CopyFrom(request.spec)
        order.age_s, order.is_standby = self._clock() - request.arrived_ms / 1000, is_standby
        last = self._loads.get(last_id)
        # No link is kept open between a target's pod and a draft's, so a change of kind computes the KV again.
        if last and last_id != draft_id and is_local(last) == is_local(self._loads[draft_id]):
            order.source.CopyFrom(KvSource(id=last.id, address=last.address, kv_id=last.kv_id))
        return session

    def _order(self, session: _Session, ask: Ask) -> None:
        request, envelope, start = session.request, self._to(session.draft_id), session.sent
        end = len(tokens := request.tokens)
        if reads_features := self._loads[session.draft_id].reads_features:
            spent = self._features[session.draft_id] if envelope.orders else 0
            known = max(min(end, request.computed + 1), start)
            end = min(known, start + max(_ENVELOPE_FEATURES - spent, _FEW_FEATURES))
            self._features[session.draft_id], session.is_partial = spent + end - start, end < known
        k = ask.k if end == len(tokens) else 0
        order = envelope.orders.add(key=session.key, token_ids=tokens[start:end], k=k)
        if ask.terms:
            order.MergeFrom(ask.terms)
        if reads_features and (positions := range(max(start - 1, 0), end - 1)):
            blocks, stride, size = request.blocks, self._stride, BLOCK_TOKENS
            self._command(ReadFeatures(order, [blocks[at // size * stride] * size + at % size for at in positions]))
        session.sent, session.k, session.ordered_s = end, k, self._clock()

    def _end(self, session: _Session | None, drafting: _Drafting) -> None:
        """A standby takes the place of a session that ends."""
        if not session:
            return
        del self._sessions[session.key]
        self._to(session.draft_id).cancels.append(session.key)
        if session is drafting.audition:
            self._counts[session.draft_id] -= 1
            drafting.audition = None
            return
        if session is drafting.standby:
            self._counts[session.draft_id] -= 1
            if drafting.session:
                self._counts[drafting.session.draft_id] += 1
        else:
            self._counts[session.draft_id] -= not drafting.standby
            drafting.session, drafting.last_id = drafting.standby, session.draft_id
        drafting.standby = None


def _usable(loads: Collection[Load], request: TargetRequest) -> list[Load]:
    """Under foreal decoding only a model can write on its own."""
    models = [each for each in loads if not each.reads_features] if request.speculating.lead else ()
    return of_kind(models or loads, request.speculating.kind)


def _can_order(load: Load, request: TargetRequest) -> bool:
    """A head must wait until the target has computed the features."""
    return not load.reads_features or request.pending == 1
