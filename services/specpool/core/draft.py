"""A draft worker's core. It builds each step from whatever its targets have ordered."""

from dataclasses import replace

from specpool.core.node import LOCAL, Loss
from specpool.core.request import DraftRequest
from specpool.core.scheduler import SchedulerOutput, Slot
from specpool.core.step import Drafted, Step, StepItem, StepOutput
from specpool.core.worker import Running, WorkerCore
from specpool.limits import MAX_SPECULATION
from specpool.perf.cost import Work, round_s
from specpool.spec_decode.proposer import MODEL
from specpool.v1.pool_pb2 import DraftOrder, Envelope

_LEAST_CHANCE_AHEAD = 0.02


class DraftCore(WorkerCore[DraftRequest, Drafted]):
    _score = (0.0, 0.0)  # its recent hits and trials
    _passes = 1  # of the last step

    def drain(self) -> None:
        super().drain()
        for peer in self.peers:
            self._greet(peer)

    def wants_step(self) -> bool:
        return super().wants_step() or bool(self._ahead())

    def schedule(self) -> Step | None:
        if not (ahead := self._ahead()):
            return super().schedule()
        for request in ahead:
            length = len(request.tokens) + len(request.speculated) + 1
            request.can_grow = self.scheduler.blocks.grow_ahead(request, length)
        if not (slots := [Slot(each, 0, False, len(each.speculated) + 1) for each in ahead if each.can_grow]):
            return None
        return self._launch(slots, round_s(self.cost, "draft", len(slots), 1, self._context), is_ahead=True)

    def _ahead(self) -> list[DraftRequest]:
        """Requests for a pass that nobody has ordered, if it would end before any of them comes back.

        The next step is spared its passes only if all of this one was right, so this ends by itself under load.
        """
        if self._ready or self._running or self._waiting or self._settings.device or not self._away:
            return []
        now_s, pass_s = self._clock(), round_s(self.cost, "draft", len(self._away), 1, self._context)
        chance, requests = 1.0, []
        for request, when_s in self._away.items():
            if when_s > now_s - pass_s:  # or it is not coming: its target has stopped asking
                chance *= request.next_gain
                if when_s < now_s + pass_s or chance < _LEAST_CHANCE_AHEAD:
                    return []
                if request.can_grow:
                    requests.append(request)
        return requests

    def _advance(self, now_s: float) -> None:
        """Room comes only as requests end, and a target that waited here for it could be keeping them from ending."""
        super()._advance(now_s)
        if self._waiting and not self.scheduler.room().holds(len(next(iter(self._waiting)).tokens)):
            for request in [each for each in self._waiting if each.peer != LOCAL]:
                self._give_back(request)

    def _greet(self, peer: str) -> None:
        others = sum(request.peer != peer for request in self._requests.values())
        status = self.status
        self._to(peer).load = replace(
            self._load(self._room(), others, self._score),
            model_id=status.model_id,
            method=status.method or MODEL,
            reads_features=bool(status.features_id),
            block_tokens=status.block_tokens,
            most_k=status.most_draft_tokens or MAX_SPECULATION,
        ).pack()

    def _lost(self, peer: str, loss: Loss, *, was_open: bool) -> None:
        self._forget(peer)

    def _received(self, peer: str, envelope: Envelope) -> None:
        now_s = self._clock()
        for order in envelope.orders:
            if request := self._requests.get(order.key):
                request.absence_s, request.left_s = max(now_s - (request.left_s or now_s), 0.001), None
                request.next_order = order
                self._away.pop(request, None)
                if not request.steps:
                    self._take_order(request)
            elif order.HasField("spec"):
                self.status.requests_moved_in += order.is_standby
                self._add(self._new_request(peer, order))
        self._cancel(envelope.cancels)

    def _new_request(self, peer: str, order: DraftOrder) -> DraftRequest:
        return DraftRequest(
            order.token_ids[:],
            self._now_ms() - int(order.age_s * 1000),
            id=next(self._ids),
            key=order.key,
            peer=peer,
            spec=order.spec,
            source=order.source if order.HasField("source") else None,
            order=order,
        )

    def _take_order(self, request: DraftRequest) -> None:
        if order := request.next_order:
            request.order, request.next_order = order, None
            request.commit(order.token_ids[:])
            self._make_ready(request)

    def _admitted(self, request: DraftRequest) -> None:
        self.kv.fetch(request, request.source, self.cost)
        self._make_ready(request)

    def _plan(self, ready: list[DraftRequest]) -> SchedulerOutput[DraftRequest]:
        longest, block = self.status.max_model_len, self.status.block_tokens
        if block:
            wanted = {each: block * (len(each.tokens) + block <= longest) for each in ready}
        else:  # the last draft token never goes through the model
            wanted = {each: max(min(each.order.k, longest - len(each.tokens)) - 1, 0) for each in ready}
        return self.scheduler.plan(wanted, may_preempt=not self._running)

    def _expected_s(self, slots: list[Slot[DraftRequest]]) -> float:
        if block := self.status.block_tokens:
            self._k, rows = 1, block * len(slots)
            return self.cost.pass_s(Work(rows + sum(slot.count for slot in slots), rows))
        self._k = min(1 + max(slot.lookahead for slot in slots), max(self._passes, self._k // 2) + 1)
        tokens, context = sum(slot.count for slot in slots), self._context
        first_s = self.cost.pass_s(Work(tokens, len(slots), len(slots) * context, tokens * context))
        return first_s + (self._k - 1) * round_s(self.cost, "draft", len(slots), 1, context)

    def _items(self, slots: list[Slot[DraftRequest]]) -> list[StepItem]:
        return [
            StepItem((each := slot.sequence).id, each.computed, slot.count, slot.lookahead, (), (), each.order)
            for slot in slots
        ]

    def _settle(
        self,
        running: Running[DraftRequest],
        results: list[tuple[Slot[DraftRequest], Drafted]],
        output: StepOutput[Drafted],
    ) -> None:
        status, score, now_s = self.status, output.score, self._clock()
        self._score, status.acceptance = (score.hits, score.trials), score.hits / score.trials if score.trials else 0
        status.tested_guesses, status.right_guesses, status.reused_guesses = score.tested, score.right, score.reused
        for slot, result in results:
            request = slot.sequence
            request.computed += slot.count
            request.computed_here += slot.count
            request.speculated, _, _, request.next_gain, request.can_grow = result
            self.scheduler.blocks.cache_full_blocks(request)
        if running.step.is_ahead:  # a pass on a device that would otherwise idle does not count as busy
            for slot, _ in results:
                self._take_order(slot.sequence)
            return
        outcomes = ((s.sequence, None if r.proposal is None else len(r.proposal.token_ids), 0) for s, r in results)
        self._observer.stepped(running.started_s, len(running.slots), outcomes)
        rounds = drafted = 0
        for slot, (_, proposal, error, _, _) in results:
            request = slot.sequence
            if error:
                self._fail(request, error)
            elif proposal is None:
                self._make_ready(request)
            else:
                rounds, drafted = rounds + bool(request.order.k), drafted + len(proposal.token_ids)
                self._to(request.peer).replies.add(key=request.key, proposal=proposal)
                self._send_away(request, now_s)
                if request.peer == LOCAL:
                    self._remove(request)
        status.batches, status.busy_s, self._passes = status.batches + 1, status.busy_s + output.busy_s, output.passes
        status.rounds, status.drafted_tokens = status.rounds + rounds, status.drafted_tokens + drafted

    def _recover(self, requests: list[DraftRequest]) -> None:
        for request in requests:
            self._fail(request, request.spoilt_by)

    def _give_back(self, request: DraftRequest, suspicion: str = "") -> None:
        self._to(request.peer).replies.add(key=request.key, error=suspicion)
        self._remove(request)

    def _fail(self, request: DraftRequest, cause: str, *, is_invalid: bool = False) -> None:
        self._give_back(request, cause)
