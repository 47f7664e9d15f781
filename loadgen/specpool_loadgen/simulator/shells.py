"""The simulator's shells round the cores of gateways and workers."""

from collections.abc import Mapping
from typing import Any, Protocol, cast

from specpool.core.commands import Command, Deliver, FetchKv, Found, Lookup, Poll, SpillKv, Sync
from specpool.core.gateway import GatewayCore
from specpool.core.generation import Generation
from specpool.core.kv_cache import BLOCK_TOKENS
from specpool.core.placement import Offer
from specpool.core.pool_writer import Synced
from specpool.core.registry import LOCAL_DRAFT, SAMPLE, Page
from specpool.core.step import Step, StepOutput
from specpool.core.subset import Listed, Listing
from specpool.core.target import TargetCore
from specpool.core.worker import WorkerCore
from specpool.errors import SpecpoolError
from specpool.runner.drafter import Drafter
from specpool.runner.step_runner import StepRunner, completed
from specpool.runner.timing import TimedModel
from specpool.runner.verifier import Verifier
from specpool.v1.pool_pb2 import Commit, RequestSpec
from specpool_loadgen.simulator.member import Member
from specpool_loadgen.simulator.model import SimulatedModel
from specpool_loadgen.simulator.pool import Pool
from specpool_loadgen.simulator.transfers import Transfers

_MODEL_ID = "simulated"
_RETRY_S = 0.001  # after a step that came to nothing


class Client(Protocol):
    def receive(self, event: Commit | SpecpoolError, time_s: float) -> bool:
        """Returns whether it has read the event. If not, it owes the gateway a call of `read`."""


class Gateway(Member[GatewayCore]):
    def __init__(self, pool: Pool, gateway_id: str, core: GatewayCore) -> None:
        super().__init__(pool, gateway_id, "gateway", core)
        self.generations: dict[Client, Generation] = {}
        self._clients: dict[int, Client] = {}

    def submit(self, client: Client, spec: RequestSpec, tokens: list[int]) -> None:
        self.post(self._costs.gateway_request_s, self._submit, client, spec, tokens)

    def cancel(self, client: Client) -> None:
        self.post(0, self._forget, client)

    def read(self, client: Client) -> None:
        if generation := self.generations.get(client):
            self.post(0, self.core.read, generation)

    def _submit(self, client: Client, spec: RequestSpec, tokens: list[int]) -> None:
        generation = self.core.submit(spec, tokens, _MODEL_ID if len(tokens) > spec.prompt_length else "")
        self.generations[client], self._clients[generation.id] = generation, client

    def _forget(self, client: Client) -> None:
        if generation := self.generations.pop(client, None):
            del self._clients[generation.id]
            self.core.cancel(generation)

    def _carry_out(self, command: Command) -> None:
        if isinstance(command, Deliver):
            self._deliver(command)
        elif isinstance(command, Sync):
            self._pool.call_redis(self, self.home, lambda redis, at_s: redis.sync(at_s, self.id, command), self._synced)
        elif isinstance(command, Lookup):
            self._pool.call_shards(self, "lookup", command.split(len(self._pool.shards)), self._found)
        else:
            super()._carry_out(command)

    def _deliver(self, command: Deliver) -> None:
        if client := self._clients.get(command.request_id):
            event, generation = command.event, self.generations[client]
            if isinstance(event, SpecpoolError) or event.finish_reason:
                self._forget(client)
            if client.receive(event, self.thread.spend(self._costs.gateway_commit_s)):
                self.core.read(generation)

    def _synced(self, outcome: Synced | None) -> None:
        self.core.synced(outcome or Synced.FAILED)

    def _found(self, parts: dict[int, Found | None]) -> None:
        self.core.found(Found.joined(filter(None, parts.values())))

    def _wanted(self) -> Mapping[str, int]:
        return {"target": self.core.subset.sample_size, "draft": SAMPLE, LOCAL_DRAFT: SAMPLE}

    def _discover(self, page: Page[Listed]) -> None:
        listing = Listing(page.samples["target"], page.counts["target"], page.counts["gateway"])
        self.core.discover(listing, {each.id: _MODEL_ID for each in listing.sample})


class Worker(Member[WorkerCore[Any, Any]]):
    """A step's passes all run when it is launched, and the core hears of them when the device would have finished."""

    def __init__(
        self, pool: Pool, core: WorkerCore[Any, Any], model: SimulatedModel, transfers: Transfers, *, shares: bool
    ) -> None:
        super().__init__(pool, core.status.id, core.status.role, core, core.partner)
        self.model = model
        self._transfers = transfers
        self._shares_device, self._awaits_turn = shares, False
        timed, longest = (cast(TimedModel, model), core.status.max_model_len)  # it has all that a runner uses of one
        self._runner: StepRunner[Any] = (
            Verifier(timed, longest) if self.role == "target" else Drafter(timed, longest, lambda: model.now_s)
        )

    def house(self, draft: "Worker") -> None:
        """Makes it this target's local draft, on the same event loop and the same device."""
        self.housemate, draft.housemate, draft.thread = draft, self, self.thread

    def _act(self) -> None:
        start_s = self.thread.free_s  # envelopes leave while the step runs
        super()._act()
        if not self._awaits_turn and self.core.wants_step():
            if self._shares_device:
                self._awaits_turn = True
                self._pool.turns.append(self)
                self._offer_turn(len(self._pool.turns) == 1)
            else:
                self._start_step(start_s)
        super()._act()

    def _carry_out(self, command: Command) -> None:
        if isinstance(command, Poll):
            self._pool.call_shards(self, "poll", command.split(len(self._pool.shards)), self._polled)
        elif isinstance(command, FetchKv):
            self._transfers.fetch(self, command)
        elif isinstance(command, SpillKv):
            self._transfers.spill(self, command.spill)
        else:
            super()._carry_out(command)

    def _polled(self, parts: dict[int, list[Offer] | None]) -> None:
        cast(TargetCore, self.core).polled([offer for part in parts.values() for offer in part or ()])

    def _listed(self) -> Listed:
        return Listed(self.id, self.core.callers, len(self.core.scheduler.resident))

    def _wanted(self) -> Mapping[str, int]:
        return {"draft": self.core.subset.sample_size} if isinstance(self.core, TargetCore) else {"target": 1}

    def _discover(self, page: Page[Listed]) -> None:
        if isinstance(self.core, TargetCore):
            listing = Listing(page.samples["draft"], page.counts["draft"], page.counts["target"])
            self.core.discover(listing, self._partners)

    def _start_step(self, start_s: float) -> None:
        if not (step := self.core.schedule()):
            self._end_turn()
            self._clock.after(_RETRY_S, self.post, 0, lambda: None)
            return
        on_device = cast(Worker, self.housemate or self).model
        self.model.now_s = start_s = max(start_s, self.model.now_s, on_device.now_s)
        output, costs = self._run_step(step), self._costs
        output.host_s = output.gap_s = costs.host_step_s + len(step.items) * costs.host_request_s
        self._clock.at(self.model.now_s, self.post, output.host_s, self._finish, step, output)
        if (trace := self._pool.trace) and trace.covers(start_s, self.model.now_s) and not step.is_ahead:
            drafted = sum(item.lookahead + len(item.leaves) for item in step.items)
            k = round(drafted / len(step.items)) if self.role == "target" else output.passes
            prompts = sum(item.length for item in step.items if item.length > BLOCK_TOKENS)
            note = f"{len(step.items)} requests, k={k}" + f", {prompts} tokens of prompts" * bool(prompts)
            trace.add(self.id, "prefill" if prompts else "pass", start_s, self.model.now_s, note)

    def _run_step(self, step: Step) -> StepOutput[Any]:
        return completed(self._runner.run(step))

    def _finish(self, step: Step, output: StepOutput[Any]) -> None:
        self.core.finish(output)
        self._end_turn()

    def _end_turn(self) -> None:
        if self._shares_device:
            self._awaits_turn = False
            self._pool.turns.popleft()
            self._offer_turn(bool(self._pool.turns))

    def _offer_turn(self, is_free: bool) -> None:
        if is_free:
            first = cast(Worker, self._pool.turns[0])
            first.post(0, first._take_turn)

    def _take_turn(self) -> None:
        super()._act()
        if self.core.wants_step():
            self._start_step(self.thread.free_s)
        else:
            self._end_turn()
