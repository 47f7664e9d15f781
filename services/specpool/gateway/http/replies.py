"""The gateway's responses in OpenAI's shapes."""

import json
import math
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii
from typing import Any, NamedTuple

from specpool.client.results import joined
from specpool.errors import SpecpoolError
from specpool.params import FINISH_REASONS
from specpool.v1.common_pb2 import Logprob, TokenLogprobs
from specpool.v1.gateway_pb2 import GenerateResponse, Summary, ToolCall

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_PLAIN_FIELDS = {GenerateResponse.DESCRIPTOR.fields_by_name[name] for name in ("index", "text", "token_ids", "so_far")}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ReplyOptions(NamedTuple):
    """What a caller wants beside OpenAI's fields."""

    with_speculation: bool = False
    with_token_ids: bool = False
    with_prompt_logprobs: bool = False
    scores_echo: bool = True  # a completion's `logprobs` begin with the prompt's, if the response has those
    names_tokens_by_id: bool = False
    hides_reasoning: bool = False  # which logprobs and token ids would give away


_DEFAULTS = ReplyOptions()


class Reply(ABC):
    """One request's answers, either as chunks or as a whole."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request_id: str, model: str, n: int, options: ReplyOptions = _DEFAULTS) -> None:
        self._head = {"id": f"{self.id_prefix}-{request_id}", "created": int(time.time()), "model": model}
        self._n = n
        self._options = options
        self._summaries: dict[int, Summary] = {}
        self._frames: dict[int, tuple[str, str]] = {}  # by answer: what stands before and after an event's text

    def whole(self, answers: Iterable[GenerateResponse]) -> Json:
        head, choices = self._head, []
        for answer in answers:
            head = head | self._beside_choices(answer)
            choices.append(self._choice(answer) | self._whole_text(answer))
        return head | {"object": self.whole_object, "choices": choices, "usage": self.usage()}

    def chunks(self, response: GenerateResponse) -> list[Json]:
        first, *rest = (
            self._head | {"object": self.chunk_object, "choices": [each]} for each in self._streamed(response)
        )
        return [first | self._beside_choices(response), *rest]

    def events(self, response: GenerateResponse, *, with_usage: bool) -> str:
        """Its chunks, as server-sent events. Most differ from their answer's last one only in their text."""
        index, text = response.index, response.text
        is_plain = text and not with_usage and _PLAIN_FIELDS.issuperset([field for field, _ in response.ListFields()])
        if is_plain and self._is_open(index) and not self._options.with_token_ids:
            if index not in self._frames:
                (chunk,) = self.chunks(GenerateResponse(index=index, text="\0"))
                before, _, after = event(chunk).rpartition(encode_basestring_ascii("\0"))
                self._frames[index] = before, after
            self._summaries[index], (before, after) = response.so_far, self._frames[index]
            return before + encode_basestring_ascii(text) + after
        chunks = self.chunks(response)
        return "".join([event(chunk | {"usage": self.usage()} if with_usage else chunk) for chunk in chunks])

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], "usage": self.usage()}

    def usage(self) -> Json:
        """The usage so far. A prompt counts once, however many answers it has."""
        prompts = {index // self._n: summary for index, summary in sorted(self._summaries.items(), reverse=True)}
        prompt, cached = (
            sum(getattr(s, name) for s in prompts.values()) for name in ("prompt_tokens", "cached_tokens")
        )
        completion = sum(summary.completion_tokens for summary in self._summaries.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "reasoning_tokens": sum(s.reasoning_tokens for s in self._summaries.values())
            },
        }

    def _choice(self, response: GenerateResponse) -> Json:
        has_ended = response.HasField("summary")
        summary = self._summaries[response.index] = response.summary if has_ended else response.so_far
        options = self._options
        is_shown = not (options.hides_reasoning and summary.reasoning_tokens)
        choice: Json = {
            "index": response.index,
            "logprobs": self._logprobs(response) if is_shown else None,
            "finish_reason": FINISH_REASONS.get(summary.finish_reason),
        }
        if options.with_token_ids and is_shown:
            choice["token_ids"] = response.token_ids[:]
        if has_ended and (summary.stop_string or summary.HasField("stop_token_id")):
            choice["stop_reason"] = summary.stop_string or summary.stop_token_id
        if summary.decoding:
            choice["decoding"] = {"mode": summary.decoding, "unverified_tokens": summary.speculation.unverified_tokens}
        if has_ended and options.with_speculation:
            figures = {
                name: getattr(summary.speculation, name) for name in ("rounds", "drafted_tokens", "accepted_tokens")
            }
            choice["speculation"] = figures | {"seed": summary.seed}
        return choice

    def _prompt(self, response: GenerateResponse) -> Json:
        """vLLM's fields, from an answer's first response."""
        fields: Json = {"prompt_token_ids": response.prompt_token_ids[:]} if response.prompt_token_ids else {}
        if self._options.with_prompt_logprobs and response.prompt_logprobs:
            fields["prompt_logprobs"] = [None, *map(_ranked, response.prompt_logprobs[1:])]
        return fields

    def _beside_choices(self, response: GenerateResponse) -> Json:
        return {}

    def _name(self, logprob: Logprob) -> str:
        return f"token_id:{logprob.token_id}" if self._options.names_tokens_by_id else _text(logprob)

    def _is_open(self, index: int) -> bool:
        """Whether the answer has had all that its first chunk says."""
        return True

    @abstractmethod
    def _whole_text(self, answer: GenerateResponse) -> Json: ...

    @abstractmethod
    def _streamed(self, response: GenerateResponse) -> list[Json]:
        """A choice for each chunk."""

    @abstractmethod
    def _logprobs(self, response: GenerateResponse) -> Json | None: ...


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request_id: str, model: str, n: int, options: ReplyOptions = _DEFAULTS) -> None:
        super().__init__(request_id, model, n, options)
        self._echoed = Counter[int]()  # characters, by answer

    def _whole_text(self, answer: GenerateResponse) -> Json:
        return {"text": answer.prompt + answer.text} | self._prompt(answer)

    def _streamed(self, response: GenerateResponse) -> list[Json]:
        return [self._choice(response) | self._whole_text(response)]

    def _logprobs(self, response: GenerateResponse) -> Json | None:
        echoed = response.prompt_logprobs if self._options.scores_echo else ()
        if not (echoed or response.logprobs):
            return None
        result: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        self._echoed[response.index] += len(response.prompt)
        self._extend(result, 0, echoed)
        self._extend(result, self._echoed[response.index], response.logprobs)
        return result

    def _extend(self, result: Json, start: int, entries: Iterable[TokenLogprobs]) -> None:
        for entry in entries:
            is_scored = not math.isnan(entry.chosen.logprob)
            others = {self._name(other): _value(other) for other in (*entry.top, entry.chosen)}
            result["tokens"].append(self._name(entry.chosen))
            result["token_logprobs"].append(_value(entry.chosen) if is_scored else None)
            result["top_logprobs"].append(others if is_scored else None)
            result["text_offset"].append(start + entry.text_offset)


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request_id: str, model: str, n: int, options: ReplyOptions = _DEFAULTS) -> None:
        super().__init__(request_id, model, n, options)
        self._has_given_prompt = False
        self._opened = 0  # choices
        self._held = defaultdict[int, list[TokenLogprobs]](list)  # of tokens that may belong to a stop string

    def _is_open(self, index: int) -> bool:
        return index < self._opened

    def _beside_choices(self, response: GenerateResponse) -> Json:
        """All the choices have one prompt."""
        has_given, self._has_given_prompt = self._has_given_prompt, True
        return {} if has_given else self._prompt(response)

    def _whole_text(self, answer: GenerateResponse) -> Json:
        message: Json = {"role": "assistant", "content": answer.text or (None if answer.tool_calls else "")}
        if answer.tool_calls:
            message["tool_calls"] = [_call(call) for call in answer.tool_calls]
        return {"message": message | _reasoning(answer)}

    def _streamed(self, response: GenerateResponse) -> list[Json]:
        """As the openai package's stream helper needs them: choices open in order, and a choice's first chunk has no
        logprobs, which it would count twice, and is not its last. The last has no call, which it would never finish."""
        choice, delta = self._choice(response), _reasoning(response)
        if response.text or not (response.reasoning or response.tool_calls):
            delta["content"] = response.text
        if response.tool_calls:
            delta["tool_calls"] = [{"index": call.index} | _call(call) for call in joined([response]).tool_calls]

        # Roles wait for a token: sent earlier, they would fake the time to first token.
        opening = {"logprobs": choice["logprobs"] and {"content": []}, "finish_reason": None}
        opening["delta"] = {"role": "assistant", "content": ""}
        choices = [{"index": index} | opening for index in range(self._opened, response.index + 1)]
        self._opened += len(choices)
        if choices and not (choice["logprobs"] or choice["finish_reason"]):
            choices.pop()
            delta = {"role": "assistant"} | delta
        if response.tool_calls and choice["finish_reason"]:
            choices.append(
                {"index": response.index, "logprobs": choice["logprobs"], "finish_reason": None, "delta": delta}
            )
            choice["logprobs"], delta = None, {}
        return [*choices, choice | {"delta": delta}]

    def _logprobs(self, response: GenerateResponse) -> Json | None:
        def describe(logprob: Logprob) -> Json:
            return {"token": self._name(logprob), "logprob": _value(logprob), "bytes": list(logprob.token)}

        if not response.logprobs:
            return None
        held = self._held[response.index]
        held += response.logprobs
        count = len(held) - self._summaries[response.index].trailing_tokens
        entries, held[:] = held[:count], held[count:]
        return {"content": [describe(e.chosen) | {"top_logprobs": list(map(describe, e.top))} for e in entries]}


def event(chunk: Json) -> str:
    return f"data: {json.dumps(chunk)}\n\n"


def error_body(error: SpecpoolError, http_status: int | None = None) -> Json:
    status = http_status or error.http_status
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.label}}


def _reasoning(response: GenerateResponse) -> Json:
    """Some clients read the one name, and some the other."""
    return dict.fromkeys(("reasoning", "reasoning_content"), response.reasoning) if response.reasoning else {}


def _call(call: ToolCall) -> Json:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _ranked(entry: TokenLogprobs) -> Json:
    """By token id: the prompt's own token, and then the likeliest."""
    ranked = [(entry.chosen.rank or None, entry.chosen), *enumerate(entry.top, 1)]
    return {
        str(each.token_id): {"logprob": _value(each), "rank": rank, "decoded_token": _text(each)}
        for rank, each in ranked
    }


def _text(logprob: Logprob) -> str:
    return logprob.token.decode(errors="backslashreplace")


def _value(logprob: Logprob) -> float:
    return logprob.logprob if logprob.logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
