"""The gateway process."""

import asyncio
import logging
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from opentelemetry.trace import Tracer

from specpool.cluster.address import PoolAddress
from specpool.cluster.identity import Identity, secret_id
from specpool.cluster.request_pool import Member, RequestPool
from specpool.gateway.access import Keys
from specpool.gateway.dispatch import Dispatcher
from specpool.gateway.frontend import Frontend, Terms
from specpool.gateway.http.connections import Connections
from specpool.gateway.http.origins import Origins
from specpool.gateway.http.routes import build_app
from specpool.gateway.offload import Offload
from specpool.gateway.readiness import Readiness
from specpool.gateway.relay import Relay
from specpool.gateway.roster import Roster
from specpool.gateway.rpc import GatewayService
from specpool.gateway.siblings import Siblings
from specpool.gateway.tls import Tls
from specpool.host.credentials import PoolCredentials
from specpool.host.ports import join_address, listen
from specpool.models.fingerprint import ExpectedModel
from specpool.rpc import RpcServer, needing
from specpool.telemetry.endpoint import Endpoint
from specpool.telemetry.pulse import Pulse

logger = logging.getLogger(__name__)

_LAST_WORDS_S = 1.0  # to tell clients why their requests have failed
_CHORES_S = 1.0
_BACKLOG = 4096  # connections that a burst may open at once


@dataclass(frozen=True)
class GatewaySettings:
    pool: PoolAddress
    secret: str = field(repr=False)
    model: ExpectedModel
    host: str
    http_port: int
    grpc_port: int
    stream_port: int  # these two are for a pool with a service
    advertised_host: str
    terms: Terms
    keys: Keys
    origins: Origins
    tls: Tls | None
    outage_s: float
    awaited: Mapping[str, int]
    metrics_port: int
    connection_age_s: float
    sse_keep_alive_s: float
    drain_delay_s: float
    drain_timeout_s: float
    stall_timeout_s: float


class GatewayServer:
    """Made on the event loop."""

    def __init__(self, offload: Offload, settings: GatewaySettings, tracer: Tracer | None) -> None:
        self._settings = settings
        self._http_socket = listen(settings.host, settings.http_port, "--http-port")
        self._rpc = RpcServer(
            settings.host,
            settings.grpc_port,
            ["Gateway"],
            authorize=lambda authorization: self._frontend.authorize(authorization),
            tls=settings.tls.for_grpc if settings.tls else None,
            connection_age_s=settings.connection_age_s,
        )
        self._endpoint = Endpoint(settings.host, settings.metrics_port)
        identity = Identity(secret_id(settings.secret, settings.pool.name))
        credentials = PoolCredentials(settings.secret)
        pool = RequestPool(settings.pool, Member(f"gateway-{secrets.token_hex(4)}", "gateway", identity))
        roster = Roster(identity.secret_id, credentials, offload.admission.tokenizer, settings.model)
        self._dispatcher = Dispatcher(pool, credentials, roster, settings.outage_s, may_idle=not settings.awaited)
        self._readiness = readiness = Readiness(self._dispatcher, settings.awaited)
        self._servers, self._siblings = [self._rpc], None
        if settings.pool.service:
            self._servers.append(relayed := _relay_server(settings, credentials))
            address, names = join_address(settings.advertised_host, relayed.port), offload.admission.names
            self._siblings = Siblings(pool, self._dispatcher, readiness, Relay(credentials), address, names)
        self._frontend = Frontend(
            self._dispatcher, offload, readiness, self._siblings, settings.keys, settings.terms, tracer
        )
        for each in self._servers:
            GatewayService(self._frontend, is_relayed=each is not self._rpc).add_to(each.server)
        self._connections = Connections(settings.connection_age_s)
        app = build_app(self._frontend, self._endpoint, self._connections, settings.origins, settings.sse_keep_alive_s)
        # Cancelling a handler when its client hangs up is what cancels the request.
        self._http = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=None)
        self._pulse = Pulse("the event loop", settings.stall_timeout_s)
        self._chores_s = 0.0
        self._closing: asyncio.Future[Any] | None = None

    async def serve(self) -> None:
        """Runs until SIGINT, or until it has drained after SIGTERM."""
        host, tls = self._settings.host, self._settings.tls
        tasks = [asyncio.create_task(self._dispatcher.run()), asyncio.create_task(self._frontend.offload.watch())]
        tasks += [asyncio.create_task(self._siblings.run())] if self._siblings else []
        await self._http.setup()
        try:
            await web.SockSite(
                self._http, self._http_socket, ssl_context=tls.for_http if tls else None, backlog=_BACKLOG
            ).start()
            for server in self._servers:
                await server.start()
            ports = (self._http_socket.getsockname()[1], self._rpc.port)
            logger.info(
                "listening on %s://%s and, for gRPC, %s",
                "https" if tls else "http",
                *(join_address(host, port) for port in ports),
            )
            self._endpoint.started(self._frontend.metrics, self._pulse, self._obstacle)
            await self._rpc.serve_until_signal(self._is_serving, tasks, self._drain, self._settings.drain_timeout_s)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self._dispatcher.leave()
            await asyncio.wait([self._close()], timeout=_LAST_WORDS_S)
            await asyncio.gather(*(server.stop() for server in self._servers))
        for task in tasks:
            if not task.cancelled():
                task.result()

    def _is_serving(self) -> bool:
        self._pulse.beat()
        self._dispatcher.give_up_on_the_hopeless()
        if time.monotonic() > self._chores_s:
            self._chores_s = time.monotonic() + _CHORES_S
            self._frontend.drop_stalled_readers()
            self._settings.keys.refresh()
            if self._settings.tls:
                self._settings.tls.refresh()
        return not self._obstacle()

    def _obstacle(self) -> str | None:
        """Why it is unready. /readyz, /health and gRPC's health all go by this."""
        if self._connections.draining:
            return "draining"
        return self._readiness.refusal() or (self._siblings.holdup if self._siblings else None)

    async def _drain(self) -> None:
        """Load balancers learn of the end late, so new requests are taken for a while yet."""
        logger.info("draining, with %d requests", sum(self._dispatcher.counts()))
        self._connections.draining = True
        if self._siblings:
            self._siblings.is_draining = True
        await asyncio.sleep(self._settings.drain_delay_s)
        await asyncio.shield(self._close())

    def _close(self) -> asyncio.Future[Any]:
        """Stops listening. The future is done when every call has ended."""
        if not self._closing:
            grace_s = self._settings.drain_timeout_s + _LAST_WORDS_S
            stops = (server.stop(grace_s) for server in self._servers)
            self._closing = asyncio.gather(*stops, self._http.cleanup(), return_exceptions=True)
        return self._closing


def _relay_server(settings: GatewaySettings, credentials: PoolCredentials) -> RpcServer:
    place, guard = (settings.host, settings.stream_port), needing(settings.secret)
    return RpcServer(*place, ["Gateway"], authorize=guard, tls=credentials.for_server, flag="--stream-port")


async def serve_gateway(offload: Offload, settings: GatewaySettings, tracer: Tracer | None) -> None:
    await GatewayServer(offload, settings, tracer).serve()
