"""The gateway process."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

from aiohttp import web

from specpool.gateway.dispatch import Dispatcher
from specpool.gateway.frontend import Frontend
from specpool.gateway.http.routes import build_app
from specpool.host.ports import join_address, listen
from specpool.models.checkpoint import Checkpoint
from specpool.models.tokenizer import Tokenizer
from specpool.pool.gateway_side import GatewayPool
from specpool.pool.scripts import PoolAddress
from specpool.rpc import Context, RpcServer, errors_as_status
from specpool.v1.gateway_pb2 import GenerateRequest, GenerateResponse, GetPoolStatusRequest, PoolStatus
from specpool.v1.gateway_pb2_grpc import GatewayServicer, add_GatewayServicer_to_server

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GatewaySettings:
    pool: PoolAddress
    host: str
    http_port: int
    grpc_port: int
    max_requests: int
    outage_s: float
    awaited: Mapping[str, int]


class GatewayService(GatewayServicer):
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    async def Generate(self, request: GenerateRequest, context: Context) -> AsyncIterator[GenerateResponse]:
        async with errors_as_status(context):
            admitted = await self._frontend.admit(request)
            async with contextlib.aclosing(self._frontend.generate(admitted)) as responses:
                async for response in responses:
                    yield response

    async def GetPoolStatus(self, request: GetPoolStatusRequest, context: Context) -> PoolStatus:
        return await self._frontend.status()


async def serve_gateway(checkpoint: Checkpoint, settings: GatewaySettings) -> None:
    """Runs until SIGTERM or SIGINT."""
    http_socket = listen(settings.host, settings.http_port, "--http-port")
    rpc = RpcServer(settings.host, settings.grpc_port, ["Gateway"])
    pool = GatewayPool(settings.pool, f"gateway-{secrets.token_hex(4)}")
    dispatcher = Dispatcher(pool, settings.max_requests, settings.outage_s)
    frontend = Frontend(dispatcher, Tokenizer(checkpoint), checkpoint.eos_ids, settings.awaited)
    add_GatewayServicer_to_server(GatewayService(frontend), rpc.server)
    # Cancelling a handler when its client hangs up is what cancels the request.
    http = web.AppRunner(build_app(frontend), handler_cancellation=True, access_log=None, shutdown_timeout=1)

    dispatching = asyncio.create_task(dispatcher.run())
    await http.setup()
    try:
        await web.SockSite(http, http_socket).start()
        await rpc.start()
        http_address = join_address(settings.host, http_socket.getsockname()[1])
        logger.info("listening on http://%s and, for gRPC, %s", http_address, join_address(settings.host, rpc.port))
        await rpc.serve_until_signal(lambda: frontend.obstacle() is None, [dispatching])
    finally:
        dispatching.cancel()
        await asyncio.wait([dispatching])
        await asyncio.gather(rpc.stop(), http.cleanup())
    if not dispatching.cancelled():
        dispatching.result()
