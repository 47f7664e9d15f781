"""An answer, or an error, in the shapes of Anthropic's Messages API."""

import contextlib
import json
import math
from dataclasses import dataclass

from pydantic_core import from_json

from specpool.errors import SpecpoolError
from specpool.gateway.http.blocks import Block, BlockWriter, named_event
from specpool.gateway.http.replies import Json
from specpool.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_TOOL_CALLS

# Clients send back only thinking that has a signature. Nothing here checks one.
_SIGNATURE = "unsigned"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {FINISH_REASON_LENGTH: "max_tokens", FINISH_REASON_TOOL_CALLS: "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


@dataclass(frozen=True)
class MessageOptions:
    stops: list[str]  # the caller's, as against the model's own
    shows_thinking: bool


class MessageWriter(BlockWriter):
    def __init__(self, options: MessageOptions, request_id: str, model: str) -> None:
        super().__init__(shows_reasoning=options.shows_thinking)
        self._stops = options.stops
        self._head = {"id": f"msg_{request_id}", "type": "message", "role": "assistant", "model": model}

    def failure(self, error: SpecpoolError) -> str:
        return named_event("error", error=message_error(error, error.http_status))

    def _whole(self) -> str:
        content = [_content(block) for block in self._blocks]
        return json.dumps(self._head | {"content": content, **self._stop(), "usage": self._usage()})

    def _began(self) -> str:
        nothing: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        # Some clients add this count of output to the last one.
        usage = self._usage() | {"output_tokens": 0, "output_tokens_details": {"thinking_tokens": 0}}
        return named_event("message_start", message=self._head | nothing | {"usage": usage})

    def _opened(self, block: Block) -> str:
        content = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return named_event("content_block_start", index=block.index, content_block=content)

    def _grown(self, block: Block) -> str:
        kind, key = _DELTAS[block.kind]
        return named_event("content_block_delta", index=block.index, delta={"type": kind, key: block.pieces[-1]})

    def _closed(self, block: Block) -> str:
        stop = named_event("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return stop
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        return named_event("content_block_delta", index=block.index, delta=signature) + stop

    def _ended(self) -> str:
        return named_event("message_delta", delta=self._stop(), usage=self._usage()) + named_event("message_stop")

    def _stop(self) -> Json:
        reason, string = _STOP_REASONS.get(self._summary.finish_reason), self._summary.stop_string
        if not reason and string and string in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": string}
        return {"stop_reason": reason or "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        """In this API, the three counts of input add up to the prompt."""
        summary = self._summary
        return {
            "input_tokens": summary.prompt_tokens - summary.cached_tokens,
            "cache_read_input_tokens": summary.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": summary.completion_tokens,
            "output_tokens_details": {"thinking_tokens": summary.reasoning_tokens},
        }


def message_error(error: SpecpoolError, http_status: int) -> Json:
    kind = _ERROR_TYPES.get(http_status, "invalid_request_error" if http_status < 500 else "api_error")
    return {"type": kind, "message": str(error)}


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> object:
    """A call that is cut short keeps the arguments that are whole, as a client would make them of the stream.

    A reply has to stay JSON, which has neither NaN nor infinity, so those become strings.
    """
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(arguments, parse_constant=str, parse_float=_finite)
    with contextlib.suppress(ValueError):
        whole = from_json(arguments, allow_inf_nan=False, allow_partial=True, cache_strings=False)
        return json.loads(json.dumps(whole), parse_constant=str)
    return {}


def _finite(number: str) -> float | str:
    return value if math.isfinite(value := float(number)) else json.dumps(value)
