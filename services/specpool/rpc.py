"""What every specpool gRPC server has: options, health, reflection, credentials and errors."""

import asyncio
import contextlib
import hmac
import logging
import re
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from specpool.errors import (
    CODE_KEY,
    FINAL_KEY,
    PARAM_KEY,
    PUSHBACK_KEY,
    REQUEST_ID_KEY,
    AbandonedError,
    AuthenticationError,
    OverloadedError,
    SpecpoolError,
    StartupError,
    UnavailableError,
)
from specpool.host.ports import join_address, listen
from specpool.limits import MAX_MESSAGE_BYTES, RETRY_AFTER_S

logger = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
Authorize = Callable[[str], object]  # takes the authorization header, and may raise AuthenticationError

_HEALTH_INTERVAL_S = 0.25
_TRAILER_VALUE = re.compile(r"[!-~]{1,256}")  # a parameter's name may be the caller's text
# gRPC's clients send an UNAVAILABLE call again by themselves, unless it has a negative pushback.
_PUSHBACK_MS = {OverloadedError: str(RETRY_AFTER_S * 1000), AbandonedError: "-1"}
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would share a busy port without complaint
    # gRPC would cancel calls once 1,000 await a handler, or one has for 30 s. Our own limits give a better answer.
    ("grpc.server_max_unrequested_time_in_server", 3600),
    ("grpc.server.max_pending_requests", 1 << 16),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)


class RpcServer:
    """Add the named services to `server`, then start it."""

    def __init__(
        self,
        host: str,
        port: int,
        services: Sequence[str],
        *,
        authorize: Authorize,
        tls: grpc.ServerCredentials | None = None,
        connection_age_s: float | None = None,
        most_bytes: int = MAX_MESSAGE_BYTES,
        flag: str = "--grpc-port",
    ) -> None:
        """`authorize` sees each call before its request is read, but for those to health and reflection.

        At `connection_age_s`, a client is told to connect again. Its calls finish on the old connection.
        """
        ageing = (
            [("grpc.max_connection_age_ms", int(min(connection_age_s * 1000, 1 << 30)))] if connection_age_s else []
        )
        options = [*_OPTIONS, *ageing, ("grpc.max_receive_message_length", most_bytes)]
        self.server = grpc.aio.server(options=options, interceptors=[_Guard(authorize)])
        self._services = [f"specpool.v1.{name}" for name in services]
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        reflection.enable_server_reflection(
            [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server
        )
        self.port = self.listen(host, port, flag, tls)

    def listen(self, host: str, port: int, flag: str, tls: grpc.ServerCredentials | None) -> int:
        """Serves every service on one more port, and returns its number."""
        listen(host, port, flag).close()  # gRPC's own error does not say why a bind failed
        address = join_address(host, port)
        try:
            return self.server.add_secure_port(address, tls) if tls else self.server.add_insecure_port(address)
        except RuntimeError as error:
            raise StartupError(f"cannot listen on {address}") from error

    async def start(self) -> None:
        await self.set_serving(False)
        await self.server.start()

    async def serve_until_signal(
        self,
        is_serving: Callable[[], bool],
        tasks: Sequence[asyncio.Future[Any]],
        drain: Callable[[], Awaitable[None]],
        drain_timeout_s: float,
    ) -> None:
        """Keeps health up to date until SIGINT, until `drain` has run after SIGTERM, or until one of the tasks ends."""
        terminated, interrupted = asyncio.Event(), asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, interrupted.set)

        async def drain_when_told() -> None:
            await terminated.wait()
            if drain_timeout_s:
                try:
                    await asyncio.wait_for(drain(), drain_timeout_s)
                except TimeoutError:
                    logger.warning("leaving with work unfinished after %g s (--drain-timeout)", drain_timeout_s)

        signals = [asyncio.ensure_future(interrupted.wait()), asyncio.ensure_future(drain_when_told())]
        endings, serving = [*signals, *tasks], False
        while not any(ending.done() for ending in endings):
            if serving != is_serving():
                serving = not serving
                await self.set_serving(serving)
            await asyncio.wait(endings, timeout=_HEALTH_INTERVAL_S, return_when=asyncio.FIRST_COMPLETED)
        for waiter in signals:
            waiter.cancel()

    async def stop(self, grace_s: float = 0.5) -> None:
        """Refuses new calls at once. A second stop may shorten the first one's grace."""
        await self.server.stop(grace_s)

    async def set_serving(self, serving: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for service in ("", *self._services):
            await self._health.set(service, states.SERVING if serving else states.NOT_SERVING)


def needing(secret: str | None) -> Authorize:
    def authorize(given: str) -> None:
        if secret and not hmac.compare_digest(given.encode(errors="replace"), f"Bearer {secret}".encode()):
            raise AuthenticationError("a worker needs the pool's secret: SPECPOOL_POOL_SECRET")

    return authorize


class _Guard(grpc.aio.ServerInterceptor):
    def __init__(self, authorize: Authorize) -> None:
        self._authorize = authorize

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        try:
            if details.method.startswith("/specpool."):
                self._authorize(str(dict(details.invocation_metadata).get("authorization", "")))
        except AuthenticationError as error:
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, error))
        return await continuation(details)


async def _refuse(error: SpecpoolError, requests: object, context: Context) -> None:
    async with errors_as_status(context):
        raise error


@contextlib.asynccontextmanager
async def errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except SpecpoolError as error:
        # Longer details would overflow gRPC's metadata, in which a byte may take three.
        await context.abort(error.code, str(error).encode()[:2000].decode(errors="ignore"), _trailers(error))


def _trailers(error: SpecpoolError) -> tuple[tuple[str, str], ...]:
    is_final = isinstance(error, AbandonedError) or not isinstance(error, UnavailableError | OverloadedError)
    trailers = {
        REQUEST_ID_KEY: error.request_id,
        FINAL_KEY: "true" if is_final else None,
        CODE_KEY: error.label,
        PARAM_KEY: error.param,
        PUSHBACK_KEY: next((ms for kind, ms in _PUSHBACK_MS.items() if isinstance(error, kind)), None),
    }
    return tuple((key, value) for key, value in trailers.items() if value and _TRAILER_VALUE.fullmatch(value))
