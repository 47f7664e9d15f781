"""A target's core. It takes requests, gets drafts for them, and commits what each step has decided."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from specpool.core.adapters import adapter_key, served_keys
from specpool.core.commits import Commits
from specpool.core.draft_sessions import DraftSessions
from specpool.core.gain import GainMeter
from specpool.core.gateway import gateway_of
from specpool.core.intake import Intake
from specpool.core.kv_cache import BLOCK_TOKENS
from specpool.core.load_reports import LoadReport
from specpool.core.node import LOCAL, Clock, Loss
from specpool.core.observer import Observer
from specpool.core.placement import Load, Offer
from specpool.core.quarantine import Quarantine
from specpool.core.request import TargetRequest
from specpool.core.rounds import Batching, Rounds
from specpool.core.scheduler import NO_ROOM, Room, SchedulerOutput, Slot
from specpool.core.speculator import Outlook, Speculator
from specpool.core.step import StepItem, StepOutput, Verdict
from specpool.core.subset import Listing, Subset
from specpool.core.target_steps import expected_work, items_of, successors_of
from specpool.core.worker import Running, WorkerCore, WorkerSettings
from specpool.perf.cost import CostModel
from specpool.spec_decode.speculation import SpeculativeConfig
from specpool.v1.common_pb2 import WorkerStatus
from specpool.v1.pool_pb2 import Assignment, Envelope

_RETRY_ROUNDS = 2  # that each request of a step that raised runs alone
_LEAST_DRAFTS = 2


class TargetCore(WorkerCore[TargetRequest, Verdict]):
    def __init__(
        self,
        status: WorkerStatus,
        cost: CostModel,
        settings: WorkerSettings,
        speculation: SpeculativeConfig,
        clock: Clock,
        observer: Observer,
    ) -> None:
        super().__init__(status, cost, settings, clock, observer)
        self.speculator = Speculator(speculation, status, self.scheduler.limits, clock)
        self.gain = GainMeter(self.scheduler.limits)
        self._drafts = DraftSessions(status, settings.policy, clock, self._to, self._commands.append)
        self._commits = commits = Commits(status, self._drafts, self._to)
        batching = Batching(self._make_ready, self._send_away, self._away)
        self._rounds = Rounds(self.speculator, self._drafts, commits, batching, clock, observer, self._commands.append)
        keys = served_keys(status.adapters)
        self._intake = Intake(self.scheduler.places, self.scheduler.runs, status.max_model_len, keys)
        self.subset = Subset(status.id, _LEAST_DRAFTS)
        self._partners: Sequence[str] = ()
        self._gateways: dict[str, LoadReport] = {}
        self._quarantine = Quarantine(clock, self._pace, self._to, self._gateways)
        self._has_changed = False  # its load, since its gateways were last told
        self._standbys: dict[TargetRequest, None] = {}  # whose KV has yet to land
        self._joining: list[TargetRequest] = []  # admitted, and yet to be given their first round

    @property
    def wake_s(self) -> float:
        return min(super().wake_s, self._intake.wake_s, self._quarantine.wake_s, self._rounds.wake_s)

    @property
    def is_idle(self) -> bool:
        return super().is_idle and not self._intake.claims

    def snapshot(self) -> WorkerStatus:
        status = super().snapshot()
        self.speculator.report(status)
        return status

    def drain(self) -> None:
        super().drain()
        self._changed()

    def evacuate(self, cause: str = "") -> None:
        super().evacuate(cause)
        self._changed()

    def resume(self) -> None:
        super().resume()
        self._changed()

    def discover(self, listing: Listing, partners: Sequence[str] = ()) -> None:
        """Takes the pool's draft workers, and those that serve only this target."""
        self.subset.update(listing)
        self._partners = list(dict.fromkeys([*partners, *filter(self._is_open, self._partners)]))
        self.keep_dialing([*self._partners, *self.subset.chosen])

    def polled(self, offers: Sequence[Offer]) -> None:
        """Takes the heads of the queues: none, if Redis is out of reach."""
        room, had_backlog = self._room(), self._intake.has_backlog
        for key in self._intake.polled(offers, None if room is NO_ROOM else room, self._staying()):
            self._to(gateway_of(key)).claims.append(key)
        self._has_changed |= had_backlog and not self._intake.has_backlog

    def wants_step(self) -> bool:
        if not super().wants_step():
            return False
        # The device is then a draft worker's, and its proposals would just miss the step.
        device, has_room = self._settings.device, len(self._next) < self.scheduler.limits.batch_size
        if device and has_room and any(self._drafts.device_of(request) == device for request in self._rounds.due_s):
            return False
        if self._running:  # a suspect has the device to itself
            return not (self._quarantine.alone or any(request.quarantine_rounds for request in self._next))
        return self._quarantine.may_run(self._next)

    def _opened(self, peer: str) -> None:
        if not self._streams[peer].is_dialed:
            self._gateways[peer] = LoadReport()
            self._greet(peer)

    def _greet(self, peer: str) -> None:
        envelope = self._to(peer)
        if report := self._gateways.get(peer):
            report.write(envelope, self._own_load())

    def _lost(self, peer: str, loss: Loss, *, was_open: bool) -> None:
        if self._gateways.pop(peer, None):
            self._intake.lost(peer)
            self._forget(peer)
            self._changed()
        else:
            self.subset.lost(peer)
            self._rounds.lost(peer, has_crashed=loss is Loss.BROKEN)

    def _received(self, peer: str, envelope: Envelope) -> None:
        # Refused claims are settled first, since an assignment in this envelope may need the room that one held.
        for key in envelope.cancels if self._intake.claims else ():
            if self._intake.answered(key):
                self._changed()
        if envelope.HasField("digest"):
            had_backlog = self._intake.has_backlog
            self._intake.heard(peer, envelope.digest, self._clock())
            self._has_changed |= had_backlog != self._intake.has_backlog
        for assignment in envelope.assignments:
            if assignment.HasField("spec"):
                self._assigned(peer, assignment)
            elif request := self._requests.get(assignment.key):
                self._promote(request, assignment)
        self._quarantine.acknowledged(envelope.knows_alone)
        if replies := envelope.replies:
            self._rounds.replied(replies)
        if envelope.load:
            self.subset.heard(load := Load.unpack(envelope.load))
            self._drafts.heard(replace(load, room=NO_ROOM, draining=True) if self._is_retired(peer) else load)
        self._cancel(envelope.cancels)

    def _is_retired(self, draft_id: str) -> bool:
        """It has left the subset, so its requests move as if it were draining."""
        return draft_id not in self.subset.chosen and draft_id not in self._partners

    def _changed(self) -> None:
        self._has_changed = True
        self._intake.changed()

    def _advance(self, now_s: float) -> None:
        super()._advance(now_s)
        if self._joining:
            self._start_rounds()
        for request in [each for each in self._standbys if not each.awaited]:
            del self._standbys[request]
            self._to(request.peer).landed.append(request.key)
        if self._rounds.wake_s < math.inf:
            self._rounds.advance(now_s)
        if self._intake.may_poll(now_s) and (poll := self._intake.poll(now_s, self._room())):
            self._commands.append(poll)
        if self._has_changed:
            self._has_changed, load = False, self._own_load()
            for gateway, report in self._gateways.items():
                if gateway in self._outbox or report.is_news(load):
                    report.write(self._to(gateway), load)
                    self._streams[gateway].owes_greeting = False
                else:
                    self._streams[gateway].owes_greeting = True

    def _beat(self) -> None:
        super()._beat()
        self._drafts.rebalance()
        for peer in [each for each in self.peers if each not in self._gateways and self._is_retired(each)]:
            if all(self._drafts.draft_id(request) != peer for request in self._requests.values()):
                self._hang_up(peer)

    def _assigned(self, peer: str, assignment: Assignment) -> None:
        claim, spec = self._intake.answered(assignment.key), assignment.spec
        self._changed()
        if report := self._gateways.get(peer):
            report.assigned()
        needs_room = assignment.needs_room or assignment.is_standby
        lacks_adapter = adapter_key(spec.adapter, spec.adapter_digest) not in self._intake.adapter_keys
        if lacks_adapter or (needs_room and not (claim or self._has_room(assignment))):
            self._to(peer).releases.add(key=assignment.key, is_refusal=True)
            return
        request = TargetRequest(
            assignment.token_ids[:],
            self._now_ms() - int(assignment.age_s * 1000),
            id=next(self._ids),
            key=assignment.key,
            peer=peer,
            spec=spec,
            source=assignment.source if assignment.HasField("source") else None,
            speculating=self.speculator.begin(assignment),
            last_length=min(spec.prompt_length + spec.sampling.max_tokens, self.status.max_model_len),
            is_standby=assignment.is_standby,
            is_one_round=assignment.HasField("only_round"),
            quarantine_rounds=assignment.quarantine_rounds,
        )
        self._drafts.add(request, assignment.draft_id)
        if claim and claim.preempts:
            for victim in self._intake.fair_share.victims(claim.offer, self._staying(), self._room()) or ():
                self._preempt(victim, is_for_fair_share=True)
        self.status.requests_moved_in += request.is_standby
        self._add(request, has_room=bool(claim) or needs_room)

    def _has_room(self, assignment: Assignment) -> bool:
        return self._room().holds(min(len(assignment.token_ids), self.status.max_model_len))

    def _admitted(self, request: TargetRequest) -> None:
        self.kv.fetch(request, request.source, self.cost, at_any_cost=request.is_one_round)
        if request.is_standby:
            self._standbys[request] = None
        else:
            self._joining.append(request)

    def _promote(self, request: TargetRequest, assignment: Assignment) -> None:
        """A standby takes over. The last holder has the blocks that filled up while the others were being pulled."""
        tokens = list(assignment.token_ids)
        request.commit(tokens)
        request.hash.extend(tokens)
        request.is_standby, request.quarantine_rounds = False, assignment.quarantine_rounds
        self._standbys.pop(request, None)
        self._drafts.add(request, assignment.draft_id)
        request.speculating.seen = len(request.tokens) if assignment.draft_id else 0
        self._admitted(request)

    def _start_rounds(self) -> None:
        joining, self._joining = ([each for each in self._joining if each.key in self._requests], [])
        self._review()
        for request in joining:
            self._rounds.first(request)

    def _successors(self, gain: float) -> tuple[list[TargetRequest], float]:
        successors, waiting = successors_of(self._running[0].slots, gain, keeps=self._settings.policy.keeps)
        return successors, waiting + len(successors) * self.speculator.first_gain

    def _will_leave(self, request: TargetRequest) -> bool:
        return request.speculating.is_asked and not request.is_removed

    def _plan(self, ready: list[TargetRequest]) -> SchedulerOutput[TargetRequest]:
        speculator = self.speculator
        wanted = {request: speculator.lookahead(request) for request in self._quarantine.select(ready)}
        output = self.scheduler.plan(wanted, partial(speculator.spend, self.cost), may_preempt=not self._running)
        if not output.slots:
            self._quarantine.step_ended()
        return output

    def _expected_s(self, slots: list[Slot[TargetRequest]]) -> float:
        self._k, work = expected_work(slots, self._context)
        return self.cost.pass_s(work)

    def _items(self, slots: list[Slot[TargetRequest]]) -> list[StepItem]:
        return items_of(slots)

    def _settle(
        self,
        running: Running[TargetRequest],
        results: list[tuple[Slot[TargetRequest], Verdict]],
        output: StepOutput[Verdict],
    ) -> None:
        status, policy = self.status, self._settings.policy
        self._quarantine.step_ended()
        rounds = [(slot.sequence, verdict) for slot, verdict in results if self._apply(slot, verdict)]
        outcomes = ((s.sequence, s.lookahead + len(s.leaves) if s.draws else None, v.accepted) for s, v in results)
        serving = max(len(self._requests) - len(self._standbys), 1)
        self.gain.estimate(self.cost, self.speculator.host_cost, serving, self._context)
        self._observer.stepped(running.started_s, len(running.slots), outcomes, self.gain.plain_round_s)
        status.batches, status.busy_s = status.batches + 1, status.busy_s + output.busy_s
        status.rounds += len(rounds)
        status.generated_tokens += sum([len(verdict.tokens) for _, verdict in rounds])
        self.gain.stepped(self._clock(), running.slots, status.generated_tokens)
        self.speculator.timed(output.host_s, self._overlap.gain(running.step.expected_s))
        self._review()
        for request, verdict in rounds:
            if verdict.error:
                self._fail(request, verdict.error, is_invalid=verdict.is_invalid)
            elif verdict.finish_reason or request.is_one_round:
                self._remove(request)
            elif not policy.keeps and request.peer != LOCAL:
                self._to(request.peer).releases.add(key=request.key, moves_on=True)
                self._remove(request)
            else:
                self._rounds.next(request)

    def _apply(self, slot: Slot[TargetRequest], verdict: Verdict) -> bool:
        """Advances a request by its part of the step. Returns whether that was a round, rather than only prefill."""
        request = slot.sequence
        if verdict.prompt_logprobs:
            request.prompt_logprobs[request.computed :] = verdict.prompt_logprobs
        request.computed += slot.count
        request.computed_here += slot.count
        if slot.count > 1:
            self.status.prefill_tokens += slot.count
            if slot.count > BLOCK_TOKENS:
                self._changed()
        if tokens := verdict.tokens:
            self._commits.verified(slot, verdict)
            request.speculated = request.speculating.draft[: slot.lookahead]
            if verdict.leaf is not None:
                depth = slot.leaves[verdict.leaf]
                request.graft(verdict.leaf, depth, tokens[depth], BLOCK_TOKENS)
            request.commit(tokens)
            request.hash.extend(tokens)
            request.sent_tokens += len(tokens)
            request.quarantine_rounds -= request.quarantine_rounds > 0
            self.speculator.learn(slot, verdict)
        elif not (slot.draws or request.steps):
            self._make_ready(request)
        self.scheduler.blocks.cache_full_blocks(request)
        return slot.draws

    def _recover(self, requests: list[TargetRequest]) -> None:
        """Nobody can tell which request made a step fail, so each runs alone, and only one that fails then is lost."""
        for request in requests:
            if request is self._quarantine.alone and request.has_raised:
                self._fail(request, request.spoilt_by)
            else:
                request.quarantine_rounds, request.has_raised = _RETRY_ROUNDS, True
                request.spoilt_by, request.speculating.is_fresh = "", True
                self._forget_row(request)
                self.scheduler.remove(request)
                self.scheduler.admit(request)
                self._make_ready(request)
        self._quarantine.step_ended()

    def _preempt(self, request: TargetRequest, *, is_for_fair_share: bool = False) -> None:
        self.status.preemptions += 1
        self._to(request.peer).releases.add(key=request.key, is_preempted=True, is_for_fair_share=is_for_fair_share)
        self._remove(request)

    def _give_back(self, request: TargetRequest, suspicion: str = "") -> None:
        if suspicion and request is self._quarantine.alone and request.peer == LOCAL:  # others have a gateway to judge
            self._fail(request, suspicion)
        else:
            self._to(request.peer).releases.add(key=request.key, suspicion=suspicion)
            self._remove(request)

    def _fail(self, request: TargetRequest, cause: str, *, is_invalid: bool = False) -> None:
        if not is_invalid:
            self._observer.failed(request, cause)
        if request.is_standby:
            self._give_back(request)
        else:
            self._commits.failed(request, cause, is_invalid=is_invalid)
            self._remove(request)

    def _remove(self, request: TargetRequest) -> None:
        self._rounds.remove(request)
        self._standbys.pop(request, None)
        if not request.steps:
            self._quarantine.removed(request)
        self._changed()
        super()._remove(request)

    def _free(self, request: TargetRequest) -> None:
        super()._free(request)
        self._changed()

    def _staying(self) -> list[TargetRequest]:
        return [request for request in self._requests.values() if request not in self._waiting]

    def _serving(self) -> list[TargetRequest]:
        return [request for request in self._staying() if not request.is_standby]

    def _room(self) -> Room:
        if self._waiting or (room := super()._room()) is NO_ROOM:
            return NO_ROOM
        freed = sum(self.scheduler.blocks.runs_held(request) + 1 for request in self._orphans)
        return self._intake.room(Room(room.requests + len(self._orphans), room.kv_blocks + freed, room.prefill_tokens))

    def _own_load(self) -> Load:
        """While requests wait in a queue, any room is theirs."""
        load = self._load(self._room(), len(self._requests) + len(self._intake.claims))
        return replace(load, room=NO_ROOM, queue_room=load.room) if self._intake.has_backlog else load

    def _review(self) -> None:
        count, has_drafts = len(self._requests), self._drafts.is_live
        if audition := self.speculator.review(count, self._serving, self._outlook, has_drafts=has_drafts):
            self._drafts.audition(*audition)

    def _outlook(self) -> Outlook:
        callers = [load.callers for load in self.subset.chosen.values() if load] or [1]
        peer_requests = [digest.peer_requests for digest in self._intake.digests.values()] or [0]
        others = round(max(fmean(callers) - 1, 0) * fmean(peer_requests))
        return Outlook(self.cost, self._drafts.outlook(self._settings.device), others)
