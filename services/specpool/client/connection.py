"""How the SDK reaches gateways: channels, credentials and errors."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

import grpc

from specpool.client.addresses import is_local_target
from specpool.errors import CODE_KEY, PARAM_KEY, InvalidRequestError, SpecpoolError, error_for
from specpool.limits import MAX_MESSAGE_BYTES

DEFAULT_ADDRESS = "127.0.0.1:50051"
CHALLENGE = 'Bearer realm="specpool"'  # how a gateway asks for a key over HTTP

# Calls are spread over all of a name's addresses. One that meets a gateway on its way out tries another.
_RETRIES = {
    "maxAttempts": 4,
    "initialBackoff": "0.1s",
    "maxBackoff": "1s",
    "backoffMultiplier": 3,
    "retryableStatusCodes": ["UNAVAILABLE"],
}
_SERVICE_CONFIG = {
    "loadBalancingConfig": [{"round_robin": {}}],
    "methodConfig": [{"name": [{"service": "specpool.v1.Gateway", "method": "Generate"}], "retryPolicy": _RETRIES}],
}
# Pings notice a gateway that has frozen or vanished.
KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    *KEEPALIVE_OPTIONS,
    ("grpc.service_config", json.dumps(_SERVICE_CONFIG)),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
)
_NO_PROXY = (("grpc.enable_http_proxy", 0),)
WORKER_OPTIONS = (*_NO_PROXY, ("grpc.use_local_subchannel_pool", 1))
_TLS_SCHEME = "grpcs://"


class Credentials(TypedDict, total=False):
    api_key: str | None  # default: SPECPOOL_API_KEY
    ca_file: str | os.PathLike[str] | None  # for grpcs:// addresses; default: SPECPOOL_CA_FILE, or gRPC's own roots
    server_name: str | None  # in the certificate; default: SPECPOOL_SERVER_NAME, or the address's


class Gateways:
    """The addresses of one pool, separated by commas."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        if unknown := credentials.keys() - Credentials.__annotations__.keys():
            raise TypeError(f"unexpected argument {min(unknown)!r}")

        def setting(name: str) -> Any:
            return credentials.get(name) or os.environ.get(f"SPECPOOL_{name.upper()}", "").strip()

        self.name = address
        self.preferred = 0  # the last one that answered
        self._addresses = [each.strip() for each in address.split(",")]
        self.authorization = bearer(setting("api_key")) if setting("api_key") else ()
        self._ca_file, self._server_name = setting("ca_file"), setting("server_name")
        if credentials.get("ca_file") and not all(each.startswith(_TLS_SCHEME) for each in self._addresses):
            raise InvalidRequestError(f"ca_file is for addresses that start with {_TLS_SCHEME}")

    def __len__(self) -> int:
        return len(self._addresses)

    def in_order(self, first: int | None = None) -> list[int]:
        return [((self.preferred if first is None else first) + step) % len(self) for step in range(len(self))]

    def open(self, library: Any) -> list[Any]:
        """A channel to each, from `grpc` or `grpc.aio`."""
        return [self._open(library, address) for address in self._addresses]

    def _open(self, library: Any, address: str) -> Any:
        target = address.removeprefix(_TLS_SCHEME)
        # gRPC would send even a call to 127.0.0.1, with its key and its prompt, to the proxy in https_proxy.
        options = _OPTIONS + (_NO_PROXY if is_local_target(target) else ())
        if target == address:
            return library.insecure_channel(target, options)
        name = (("grpc.ssl_target_name_override", self._server_name),) if self._server_name else ()
        return library.secure_channel(target, self._trust(), options + name)

    def _trust(self) -> grpc.ChannelCredentials:
        try:
            return grpc.ssl_channel_credentials(Path(self._ca_file).read_bytes() if self._ca_file else None)
        except OSError as error:
            raise InvalidRequestError(f"cannot read {self._ca_file}: {error.strerror}") from None


def bearer(key: str) -> tuple[tuple[str, str], ...]:
    if not (key.isascii() and key.isprintable()):
        raise InvalidRequestError("an API key is printable ASCII")
    return (("authorization", f"Bearer {key}"),)


def entries_of(metadata: Any) -> dict[str, str]:
    """A call's headers or trailers, which are None if it ended before them."""
    return {name: value for name, value in metadata or () if isinstance(value, str)}


def error_of(error: grpc.RpcError, address: str) -> SpecpoolError:
    message = error.details() or error.code().name
    if error.code() is grpc.StatusCode.UNAVAILABLE:
        message = f"the pool at {address} is unavailable: {message}"
    trailers = entries_of(error.trailing_metadata())
    return error_for(error.code(), trailers.get(CODE_KEY))(message, trailers.get(PARAM_KEY))


@contextlib.contextmanager
def specpool_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise error_of(error, address) from None
