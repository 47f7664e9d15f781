"""What the attempts at one request share: its id and metadata, its deadline, and its retries."""

import math
import random
import secrets
import time
from dataclasses import dataclass
from numbers import Real
from typing import Any

from grpc import RpcError

from specpool.client.connection import Gateways, entries_of, error_of
from specpool.client.metadata import Metadata, current_trace, merged
from specpool.errors import PUSHBACK_KEY, REQUEST_ID_KEY, InvalidRequestError, RequestCancelledError, SpecpoolError

MAX_RETRIES = 2
RESUME_S = 30.0
CALL_TIMEOUT_S = 10.0  # for calls that generate nothing

_FIRST_BACKOFF_S, _MOST_DOUBLINGS, _JITTER = 0.5, 4, 0.5
_LONGEST_PUSHBACK_S = 60.0
_ENDLESS_S = 1e8  # gRPC takes a deadline that overflows its clock for one that has passed


@dataclass(frozen=True)
class ClientSettings:
    timeout_s: float | None
    max_retries: int
    metadata: Metadata
    resume_s: float

    def __post_init__(self) -> None:
        if self.timeout_s is not None:
            _check_seconds("timeout_s", self.timeout_s)
        _check_seconds("resume_s", self.resume_s)
        if not isinstance(self.max_retries, int) or self.max_retries < 0:
            raise InvalidRequestError(f"max_retries is a count from 0, not {self.max_retries!r:.80}", "max_retries")


class Attempts:
    def __init__(
        self,
        gateways: Gateways,
        settings: ClientSettings,
        timeout_s: float | None,
        metadata: Metadata | None,
        usual_timeout_s: float = math.inf,
    ) -> None:
        """`timeout_s` and `metadata` are the call's own. `usual_timeout_s` holds if the client has none either."""
        if timeout_s is not None:
            _check_seconds("timeout_s", timeout_s)
        own = merged(settings.metadata, metadata)
        # With an id from the start, a request has one name on every gateway, and has it even if none answers.
        self.request_id = str(own.setdefault(REQUEST_ID_KEY, secrets.token_hex(12)))
        trace = {} if "traceparent" in own else current_trace()
        self.gateways = gateways
        self.settings = settings
        self._metadata = tuple({**dict(gateways.authorization), **trace, **own}.items())
        timeout_s = next(each for each in (timeout_s, settings.timeout_s, usual_timeout_s) if each is not None)
        self._deadline_s = time.monotonic() + timeout_s
        self._retries = 0

    @property
    def left_s(self) -> float:
        return max(self._deadline_s - time.monotonic(), 0)

    def options(self) -> dict[str, Any]:
        """The keyword arguments for a stub's method."""
        left_s = self.left_s
        return {"timeout": left_s if left_s < _ENDLESS_S else None, "metadata": self._metadata}

    def heard(self, metadata: Any) -> None:
        """Takes a call's headers or trailers. A proxy may have given the request another id on its way."""
        self.request_id = entries_of(metadata).get(REQUEST_ID_KEY, self.request_id)

    def retry_pause_s(self, overload: RpcError) -> float | None:
        """Spends a retry. None if there is none left, or no time for one."""
        backoff_s = _FIRST_BACKOFF_S * 2 ** min(self._retries, _MOST_DOUBLINGS)
        pause_s = jittered(max(backoff_s, pushback_s(overload)))
        if self._retries >= self.settings.max_retries or pause_s >= self.left_s:
            return None
        self._retries += 1
        return pause_s

    def failure(self, error: RpcError) -> SpecpoolError:
        self.heard(error.trailing_metadata())
        return self.named(error_of(error, self.gateways.name))

    def cancellation(self) -> SpecpoolError:
        return self.named(RequestCancelledError("the request was cancelled"))

    def named(self, error: SpecpoolError) -> SpecpoolError:
        error.request_id = self.request_id
        return error


def pushback_s(error: RpcError) -> float:
    """How long the server has asked to be left alone. By gRPC's convention, anything but a count means for good."""
    given = entries_of(error.trailing_metadata()).get(PUSHBACK_KEY, "0")
    seconds = int(given) / 1000 if given.isdecimal() else math.inf
    return seconds if seconds <= _LONGEST_PUSHBACK_S else math.inf


def jittered(least_s: float) -> float:
    """A random pause, so that callers who were refused together do not come back together."""
    return least_s * random.uniform(1, 1 + _JITTER)


def _check_seconds(name: str, seconds: object) -> None:
    if not isinstance(seconds, Real) or math.isnan(seconds):
        raise InvalidRequestError(f"{name} is a number of seconds, not {seconds!r:.80}", name)
