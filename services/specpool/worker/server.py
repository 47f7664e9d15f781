"""A worker process: puts a role's core, its runner and its servers together, and drains on SIGTERM."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from opentelemetry.trace import Tracer

from specpool.cluster.address import PoolAddress
from specpool.cluster.identity import Identity, secret_id
from specpool.cluster.request_pool import Member, RequestPool
from specpool.cluster.shell import clock
from specpool.core.draft import DraftCore
from specpool.core.learning.draft import LearningDraftCore
from specpool.core.learning.target import TeachingTargetCore
from specpool.core.target import TargetCore
from specpool.core.worker import WorkerCore, WorkerSettings
from specpool.errors import SpecpoolError, UnavailableError
from specpool.host.credentials import PoolCredentials
from specpool.host.ports import join_address
from specpool.kv_transfer.copier import Copier
from specpool.models.emulated import pace_of
from specpool.models.fingerprint import Fingerprint
from specpool.models.identity import file_digests
from specpool.rpc import RpcServer, needing
from specpool.runner.head_drafter import drafter_for
from specpool.runner.learning_drafter import learning_drafter_for
from specpool.runner.model_thread import ModelThread
from specpool.runner.ranks import give_up
from specpool.runner.step_runner import StepRunner
from specpool.runner.verifier import Verifier
from specpool.spec_decode.speculation import SpeculativeConfig
from specpool.telemetry.endpoint import Endpoint
from specpool.v1 import pool_pb2_grpc, transfer_pb2_grpc, worker_pb2_grpc
from specpool.worker.device_turn import DeviceTurn
from specpool.worker.learning.learner import Learner
from specpool.worker.learning.trainer import TrainerProcess
from specpool.worker.metrics import WorkerMetrics
from specpool.worker.rollout import Rollout
from specpool.worker.service import WorkerService
from specpool.worker.setup import Engine
from specpool.worker.shell import WorkerFailedError, WorkerShell
from specpool.worker.spans import Spans

logger = logging.getLogger(__name__)

_DRAIN_CHECK_S = 0.1
_MOST_ENVELOPE_BYTES = 1 << 30  # one may assign many long requests
_UNUSED_S = 1.0
_LAST_PULL_S = 0.3  # an heir comes back once, for the blocks that filled up during its first pull


@dataclass(frozen=True)
class Site:
    """Where a worker stands in its pool."""

    pool: PoolAddress
    host: str
    port: int
    stream_port: int
    advertised_host: str  # what its peers connect to
    instance: str
    endpoint: Endpoint
    drain_timeout_s: float
    tracer: Tracer | None
    secret: str = field(repr=False)


class WorkerServer:
    """Made on the event loop. Only a target has a `speculation`. Workers of one process share a `model_thread`."""

    def __init__(
        self,
        engine: Engine,
        site: Site,
        settings: WorkerSettings,
        speculation: SpeculativeConfig | None,
        model_thread: ModelThread,
    ) -> None:
        status, model, credentials = engine.status, engine.model, PoolCredentials(site.secret)
        self._site, self._model_thread, self._pulse = site, model_thread, model_thread.pulse
        self._rpc = RpcServer(
            site.host,
            site.port,
            ["Worker", status.role.title()],
            authorize=needing(site.secret),
            most_bytes=_MOST_ENVELOPE_BYTES,
        )
        stream_port = self._rpc.listen(site.host, site.stream_port, "--stream-port", credentials.for_server)
        status.address, status.stream_address, status.metrics_address = (
            join_address(site.advertised_host, port) for port in (self._rpc.port, stream_port, site.endpoint.port)
        )
        status.instance = site.instance

        self._metrics = WorkerMetrics(status.role, Spans(site.tracer, status))
        core: WorkerCore[Any, Any]
        runner: StepRunner[Any]
        self._learner: Learner | None = None
        if speculation:
            kind = TeachingTargetCore if settings.sample_tokens else TargetCore
            core = kind(status, model.cost, settings, speculation, clock, self._metrics)
            runner = Verifier(model, status.max_model_len, [each.name for each in status.adapters])
            fingerprint = Fingerprint.of(engine.checkpoint, file_digests(engine.checkpoint))
        elif engine.learning:
            core = LearningDraftCore(status, model.cost, settings, clock, self._metrics, trainer := TrainerProcess())
            self._learner, fingerprint = Learner(engine.learning, core, trainer), Fingerprint()
            runner = learning_drafter_for(model)(model, status.max_model_len, clock, pace_of(status))
        else:
            core, fingerprint = DraftCore(status, model.cost, settings, clock, self._metrics), Fingerprint()
            runner = drafter_for(model)(model, status.max_model_len, clock, pace_of(status))

        identity = Identity(secret_id(site.secret, site.pool.name), fingerprint)
        pool = RequestPool(site.pool, Member(status.id, status.role, identity, status.model_id, core.partner))
        self._pool, self._rollout = pool, Rollout(pool) if site.pool.service and not core.partner else None
        turn = DeviceTurn(f"{site.pool.name}/{settings.device}") if settings.takes_turns else None
        self._shell = shell = WorkerShell(core, runner, pool, credentials, engine.grammars, turn, self._model_thread)
        self._metrics.follow(core, lambda: shell.complaint)
        shell.copier = Copier(
            status.id, core.kv, engine.ranks, site.advertised_host, credentials, settings.transfer_timeout_s, shell.post
        )
        service, server = WorkerService(shell, engine.eos_ids), self._rpc.server
        shell.answer_local = service.answered
        if status.features_id:
            shell.store = engine.ranks.own.parts["store"]
        pool_pb2_grpc.add_StreamsServicer_to_server(shell.streams, server)
        transfer_pb2_grpc.add_KvTransferServicer_to_server(shell.copier.sender, server)
        worker_pb2_grpc.add_WorkerServicer_to_server(service, server)
        if speculation:
            worker_pb2_grpc.add_TargetServicer_to_server(service, server)
        else:
            worker_pb2_grpc.add_DraftServicer_to_server(service, server)

    async def serve(self, local_drafts: Sequence["WorkerServer"] = ()) -> None:
        """Runs until SIGINT or until it has drained after SIGTERM, or raises what stopped a shell.

        A target's local drafts start and end with it.
        """
        servers = [self, *local_drafts]
        for local_draft in local_drafts:
            self._shell.streams.join(local_draft._shell.streams)
        if local_drafts:
            self._metrics.local_learning = local_drafts[0]._shell.core.status.learning
        learners = [server._learner for server in servers if server._learner]
        for learner in learners:  # so that the first request has the promoted version
            await learner.catch_up()
        shells = [await server._start() for server in servers] + [asyncio.create_task(each.run()) for each in learners]
        turn = [asyncio.create_task(self._rollout.await_turn())] if self._rollout else []
        try:
            for local_draft in local_drafts:
                await local_draft._rpc.set_serving(True)
            await self._rpc.serve_until_signal(
                lambda: not self._obstacle(), shells, self._drain, self._site.drain_timeout_s
            )
        finally:
            for task in shells + turn:
                task.cancel()
            await asyncio.wait(shells + turn)
            errors = [error for shell in shells if not shell.cancelled() and (error := shell.exception())]
            if errors and not isinstance(errors[0], SpecpoolError):
                # A request may have caused this, and its gateway counts only a stream that breaks.
                logger.error("the worker's own code has failed", exc_info=errors[0])
                give_up(repr(errors[0]))
            for server in servers:
                await server._shell.leave()
                await server._rpc.stop()
        while self._model_thread.steps:
            if stall := self._pulse.stall():
                give_up(stall)
            await asyncio.sleep(_DRAIN_CHECK_S / 10)
        for error in errors:
            if isinstance(error, WorkerFailedError):
                give_up(str(error))
            raise error

    async def _start(self) -> asyncio.Task[None]:
        await self._rpc.start()
        self._site.endpoint.started(self._metrics, self._pulse, self._obstacle)
        return asyncio.create_task(self._shell.run())

    def _obstacle(self) -> str | None:
        """Losing Redis is none: streams go on without it, and a disruption budget protects only pods that are ready."""
        if self._shell.core.status.leaving:
            return "draining"
        if not self._shell.has_joined:
            return "not in the pool yet: Redis is out of reach"
        return self._pulse.stall() or (self._rollout.holdup if self._rollout else None)

    async def _drain(self) -> None:
        """Its requests move to peers that have room. The rest are finished here."""
        core, sender = self._shell.core, self._shell.copier.sender
        status, pace = core.status, pace_of(core.status)
        logger.info("draining, with %d requests", core.snapshot().active_requests)
        status.leaving = True
        if self._rollout and status.role == "target" and not self._shell.complaint:
            with contextlib.suppress(UnavailableError):
                await self._pool.renew(core.snapshot(), core.cost)  # first, so that of two that leave, one stays on
                await self._rollout.await_last_requests()
        self._shell.post(core.drain)
        rounds, used_s, held_s = status.rounds, time.monotonic(), -_LAST_PULL_S * pace
        while not self._pulse.stall():
            await asyncio.sleep(_DRAIN_CHECK_S)
            now_s = time.monotonic()
            if status.rounds != rounds:
                rounds, used_s = status.rounds, now_s
            # A draft worker also holds requests that nobody wants drafts for. They are no reason to keep a device.
            if not (core.is_idle or (status.role == "draft" and now_s - used_s > _UNUSED_S * pace)):
                held_s = now_s
            elif not sender.is_busy and now_s - max(sender.asked_s, held_s) > _LAST_PULL_S * pace:
                return
