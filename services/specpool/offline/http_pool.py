"""A pool's HTTP API as a batch sees it: every reply is an answer, the line's fault, or the pool's."""

import asyncio
import contextlib
import json
import os
import socket
import ssl
import time
from http import HTTPStatus
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

import aiohttp

from specpool.client.connection import CHALLENGE, bearer
from specpool.errors import (
    REQUEST_ID_KEY,
    AuthenticationError,
    OverloadedError,
    SlowBodyError,
    StartupError,
    UnavailableError,
)
from specpool.offline.batch_input import Fault, Request
from specpool.offline.batch_output import Outcome

_CONNECT_S, _LISTING_S, _QUIET_S, _KEEPALIVE_S = 10.0, 30.0, 5.0, 60
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND, HTTPStatus.UNPROCESSABLE_ENTITY)


class Address(NamedTuple):
    url: str
    key: str | None = None
    ca_file: str | None = None


class _Reply(NamedTuple):
    status: int
    request_id: str
    body: Any  # None unless it is JSON
    is_specpools_challenge: bool

    @property
    def error(self) -> dict[str, Any]:
        """Empty unless it has the API's shape, which a proxy's own errors lack."""
        error = self.body.get("error") if isinstance(self.body, dict) else None
        return error if isinstance(error, dict) else {}

    @property
    def cause(self) -> str:
        return f"HTTP {self.status}" + (f", {message!s:.300}" if (message := self.error.get("message")) else "")


class HttpPool:
    def __init__(self, address: Address) -> None:
        self.models: list[str] = []  # as first listed: the model, and then its adapters
        self._base = _base(address.url)
        self._headers = {"Content-Type": "application/json", **dict(bearer(address.key) if address.key else ())}
        self._heard_s = time.monotonic()
        ca_file = address.ca_file or os.environ.get("SPECPOOL_CA_FILE")
        try:
            self._trust: ssl.SSLContext | bool = ssl.create_default_context(cafile=ca_file) if ca_file else True
        except OSError as error:
            raise StartupError(f"cannot use the authority {ca_file}: {error.strerror}") from error

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._trust, socket_factory=_probing_socket),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),
        )
        try:
            self.models = await self._list_models()
        except BaseException:
            await self._session.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def send(self, request: Request) -> Outcome:
        """Raises OverloadedError or UnavailableError if the same request may yet be answered."""
        reply = await self._call(request.route, request.body)
        response = {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body}
        if reply.status == HTTPStatus.OK and isinstance(reply.body, dict):
            return Outcome(response, None)
        if reply.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise AuthenticationError(f"the pool no longer lets this run in: {reply.cause}")
        if reply.status == HTTPStatus.TOO_MANY_REQUESTS:
            raise OverloadedError(reply.cause)
        if not self._is_about(request, reply):
            raise UnavailableError(reply.cause)
        code = reply.error.get("code") or reply.error.get("type") or "invalid_request"
        return Outcome(response, Fault(str(code), str(reply.error.get("message") or reply.cause)))

    async def prove_sound(self) -> None:
        """Has the pool generate a token for a harmless request, and raises if it cannot."""
        body = json.dumps({"model": self.models[0], "prompt": "Hello", "max_tokens": 1}).encode()
        if fault := (await self.send(Request("/v1/completions", body, self.models[0], False))).fault:
            raise UnavailableError(f"it fails even a harmless request: {fault.message}")

    async def require_life(self, patience_s: float) -> None:
        """An answer may take any time, so only a question of another kind shows that a gateway has frozen."""
        if (asked_s := time.monotonic()) - self._heard_s < min(_QUIET_S, patience_s):
            return
        patience_s = max(patience_s, _QUIET_S)  # a busy gateway needs a moment
        try:
            async with asyncio.timeout(patience_s):
                with contextlib.suppress(UnavailableError):  # the requests meet that too, and wait it out
                    await self._call("/health")
        except TimeoutError:
            if self._heard_s < asked_s:
                raise UnavailableError(f"the pool has been silent for {patience_s:g} s") from None

    def _is_about(self, request: Request, reply: _Reply) -> bool:
        if reply.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            return True
        if not reply.error or reply.error.get("code") == SlowBodyError.label:
            return False
        if reply.error.get("code") == "model_not_found":  # one that was there has gone with its workers
            return request.model not in self.models
        is_late = reply.status == HTTPStatus.GATEWAY_TIMEOUT and request.has_deadline
        return is_late or reply.status in (*_REFUSALS, HTTPStatus.INTERNAL_SERVER_ERROR)

    async def _list_models(self) -> list[str]:
        try:
            async with asyncio.timeout(_LISTING_S):
                reply = await self._call("/v1/models")
                # The variable's key is for specpool's gateways, and the address may be another kind of server's.
                key = os.environ.get("SPECPOOL_API_KEY", "").strip()
                if key and reply.is_specpools_challenge and "authorization" not in self._headers:
                    self._headers |= bearer(key)
                    reply = await self._call("/v1/models")
        except (UnavailableError, TimeoutError) as error:
            raise StartupError(f"cannot reach {self._base}: {str(error) or 'it does not answer'}") from None
        with contextlib.suppress(LookupError, TypeError):
            if reply.status == HTTPStatus.OK and (names := [str(each["id"]) for each in reply.body["data"]]):
                return names
        hint = "; give its key with --api-key or SPECPOOL_API_KEY" * (reply.status == HTTPStatus.UNAUTHORIZED)
        raise StartupError(f"cannot list the models at {self._base}: {reply.cause}{hint}")

    async def _call(self, route: str, body: bytes | None = None) -> _Reply:
        method, url = "GET" if body is None else "POST", self._base + route
        try:
            call = self._session.request(method, url, data=body, headers=self._headers, allow_redirects=False)
            async with call as reply:
                raw = await reply.read()
        except (aiohttp.ClientError, OSError) as error:
            raise UnavailableError(str(error) or type(error).__name__) from None
        self._heard_s, parsed = time.monotonic(), None
        with contextlib.suppress(ValueError, RecursionError):
            parsed = json.loads(raw)
        is_challenge = reply.headers.get("WWW-Authenticate") == CHALLENGE
        return _Reply(reply.status, reply.headers.get(REQUEST_ID_KEY, ""), parsed, is_challenge)


def _base(url: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and not (parts.username or parts.query):
            return url.rstrip("/").removesuffix("/v1")
    raise StartupError("--url is a pool's address, such as http://127.0.0.1:8000/v1, without a user's name or a query")


def _probing_socket(address: tuple[Any, ...]) -> socket.socket:
    """Nothing else would end a request whose gateway has vanished with its machine, while other gateways answer."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_S)
    return connection
