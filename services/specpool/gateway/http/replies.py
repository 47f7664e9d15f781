"""The gateway's responses in OpenAI's shapes."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from specpool.params import FINISH_REASONS
from specpool.v1.common_pb2 import Logprob, TokenLogprobs
from specpool.v1.gateway_pb2 import GenerateResponse, Summary

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Reply(ABC):
    """One answer, either as chunks or as a whole."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str) -> None:
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def whole(self, response: GenerateResponse) -> Json:
        choice = self._choice(response) | self._whole_text(response.text)
        return self._head | {"object": self.whole_object, "choices": [choice], "usage": _usage(response.summary)}

    def chunk(self, response: GenerateResponse) -> Json:
        choice = self._choice(response) | self._chunk_text(response.text)
        return self._head | {"object": self.chunk_object, "choices": [choice]}

    def usage_chunk(self, summary: Summary) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], "usage": _usage(summary)}

    def _choice(self, response: GenerateResponse) -> Json:
        return {
            "index": 0,
            "logprobs": self._logprobs(response.logprobs) if response.logprobs else None,
            "finish_reason": FINISH_REASONS.get(response.summary.finish_reason),
        }

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_text(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, entries: Iterable[TokenLogprobs]) -> Json: ...


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _offset = 0

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    _chunk_text = _whole_text

    def _logprobs(self, entries: Iterable[TokenLogprobs]) -> Json:
        result: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in entries:
            result["tokens"].append(_name(entry.chosen))
            result["token_logprobs"].append(_value(entry.chosen))
            result["top_logprobs"].append({_name(other): _value(other) for other in (*entry.top, entry.chosen)})
            result["text_offset"].append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in entry.chosen.token)  # characters that start in it
        return result


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _opened = False

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _chunk_text(self, text: str) -> Json:
        # The role goes with the first token: sent earlier, it would fake the time to first token.
        role = {} if self._opened else {"role": "assistant"}
        self._opened = True
        return {"delta": role | {"content": text}}

    def _logprobs(self, entries: Iterable[TokenLogprobs]) -> Json:
        def describe(logprob: Logprob) -> Json:
            return {"token": _name(logprob), "logprob": _value(logprob), "bytes": list(logprob.token)}

        return {"content": [describe(e.chosen) | {"top_logprobs": list(map(describe, e.top))} for e in entries]}


def error_body(message: str, http_status: int) -> Json:
    kind = "invalid_request_error" if http_status < 500 and http_status != 429 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": http_status}}


def _usage(summary: Summary) -> Json:
    return {
        "prompt_tokens": summary.prompt_tokens,
        "completion_tokens": summary.completion_tokens,
        "total_tokens": summary.prompt_tokens + summary.completion_tokens,
    }


def _name(logprob: Logprob) -> str:
    return logprob.token.decode(errors="backslashreplace")


def _value(logprob: Logprob) -> float:
    return max(logprob.logprob, _LOWEST_LOGPROB)
