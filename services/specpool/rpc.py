"""What every specpool gRPC server has: options, health, reflection and errors."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from specpool.errors import SpecpoolError, StartupError
from specpool.host.ports import join_address, listen
from specpool.limits import MAX_MESSAGE_BYTES

Context = grpc.aio.ServicerContext[Any, Any]

_HEALTH_INTERVAL_S = 0.25
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would share a busy port without complaint
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # gRPC would cancel calls once 1,000 await a handler; the services' own limits give a better answer.
    ("grpc.server.max_pending_requests", 1 << 16),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)


class RpcServer:
    """Add the named services to `server`, then start it."""

    def __init__(self, host: str, port: int, services: Sequence[str]) -> None:
        self.server = grpc.aio.server(options=_OPTIONS)
        self._services = [f"specpool.v1.{name}" for name in services]
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        reflection.enable_server_reflection(
            [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server
        )
        listen(host, port, "--grpc-port").close()  # gRPC's own error does not say why a bind failed
        try:
            self.port = self.server.add_insecure_port(join_address(host, port))
        except RuntimeError as error:
            raise StartupError(f"cannot listen on {join_address(host, port)}") from error

    async def start(self) -> None:
        await self._set_serving(False)
        await self.server.start()

    async def serve_until_signal(self, is_serving: Callable[[], bool], tasks: Sequence[asyncio.Future[Any]]) -> None:
        """Keeps health up to date until SIGTERM or SIGINT, or until one of the tasks ends."""
        signalled = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        endings = [asyncio.ensure_future(signalled.wait()), *tasks]
        serving = False
        while not any(ending.done() for ending in endings):
            if serving != is_serving():
                serving = not serving
                await self._set_serving(serving)
            await asyncio.wait(endings, timeout=_HEALTH_INTERVAL_S, return_when=asyncio.FIRST_COMPLETED)
        endings[0].cancel()

    async def stop(self) -> None:
        await self.server.stop(grace=0.5)

    async def _set_serving(self, serving: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for service in ("", *self._services):
            await self._health.set(service, states.SERVING if serving else states.NOT_SERVING)


@contextlib.asynccontextmanager
async def errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except SpecpoolError as error:
        await context.abort(error.code, str(error)[:2000])  # longer details would overflow gRPC's metadata
