"""Which gateway a call that generates nothing asks, and when. The clients do the waiting.

Such a call is safe to repeat. So a silent gateway is left to answer while the next is asked, and the first answer wins.
"""

import time
from collections.abc import Sequence
from typing import Any

from grpc import RpcError, StatusCode

from specpool.client.attempts import Attempts

_PATIENCE_S = 1.0
_SAME_NAME_PATIENCE = 3  # times as long before a name is asked again: it may have only one gateway, which is busy


class Query:
    def __init__(self, method: str, request: Any, stubs: Sequence[Any], attempts: Attempts) -> None:
        self._methods = [getattr(stub, method) for stub in stubs]
        self._request = request
        self._attempts = attempts
        self._gateways = attempts.gateways
        self._patience_s = min(_PATIENCE_S, attempts.left_s / (4 * len(stubs)))
        self._unasked = self._gateways.in_order() * 2  # a name's second call goes to its next address
        self._open: dict[Any, int] = {}  # by call, its gateway
        self._asked_s = self._paused_until_s = 0.0
        self._is_silent = False  # whether nothing has come since the last call

    def wait_s(self) -> float | None:
        """The time until the next `call`, unless one ends first. None if there is no gateway left to ask."""
        if not self._unasked:
            return None
        patience_s = self._patience_s * (_SAME_NAME_PATIENCE if self._unasked[0] in self._open.values() else 1)
        due_s = self._asked_s + patience_s if self._is_silent else self._paused_until_s
        return max(due_s - time.monotonic(), 0)

    def call(self) -> Any:
        """A future from a blocking stub, and a call from an asyncio one."""
        method = self._methods[gateway := self._unasked.pop(0)]
        call = getattr(method, "future", method)(self._request, **self._attempts.options())
        self._open[call] = gateway
        self._asked_s, self._is_silent = time.monotonic(), True
        return call

    def answered(self, call: Any) -> None:
        self._gateways.preferred = self._open.pop(call)

    def failed(self, call: Any, error: RpcError) -> None:
        """Raises if nothing more is to be hoped for."""
        gateway = self._open.pop(call)
        if error.code() is StatusCode.UNAVAILABLE:
            self._unasked, self._is_silent = [each for each in self._unasked if each != gateway], False
            if self._unasked or self._open:
                return
        elif error.code() is StatusCode.RESOURCE_EXHAUSTED:
            if gateway in self._open.values():  # the other call may be what fills it
                return
            if (pause_s := self._attempts.retry_pause_s(error)) is not None:
                self._unasked = [
                    each for each in self._gateways.in_order(gateway + 1) if each not in self._open.values()
                ]
                self._paused_until_s, self._is_silent = time.monotonic() + pause_s, False
                return
        raise self._attempts.failure(error) from None

    def close(self) -> None:
        for call in self._open:
            call.cancel()
