"""OpenAI request bodies, read into the request that gRPC clients send."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from specpool.errors import InvalidRequestError
from specpool.params import SamplingOptions, to_params
from specpool.v1.gateway_pb2 import Chat, ChatMessage, GenerateRequest, TokenIds

# Parameters that are not implemented pass only with a value that asks for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
}
_HARMLESS = {"user", "metadata", "store", "service_tier", "parallel_tool_calls", "safety_identifier"}
_COMPLETION_MAX_TOKENS = 16  # OpenAI's default for this route

TokenId = Annotated[int, Field(ge=-(1 << 31), lt=1 << 31)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class Body(_Strict):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    speculation: int | Literal["auto", "off"] | None = None

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _request(self, **overrides: object) -> GenerateRequest:
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in _HARMLESS and value not in _NEUTRAL.get(name, ()):
                raise InvalidRequestError(f"the parameter {name!r:.80} is not supported with the value {value!r:.80}")
        options = {name: getattr(self, name) for name in SamplingOptions.__annotations__} | overrides
        return GenerateRequest(model=self.model or "", sampling=to_params(options))


class CompletionBody(Body):
    prompt: str | list[TokenId] | list[str] | list[list[TokenId]]
    logprobs: int | None = None

    def request(self) -> GenerateRequest:
        request = self._request(
            max_tokens=self.max_tokens if "max_tokens" in self.model_fields_set else _COMPLETION_MAX_TOKENS
        )
        prompt: Any = self.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise InvalidRequestError("prompt takes one prompt; send the others as requests of their own")
            prompt = prompt[0]
        if isinstance(prompt, str):
            request.text = prompt
        else:
            request.token_ids.CopyFrom(TokenIds(ids=prompt))
        return request


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: str
    content: str | list[_TextPart]

    def to_proto(self) -> ChatMessage:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return ChatMessage(role="system" if self.role == "developer" else self.role, content=text)


class ChatBody(Body):
    messages: list[_Message]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def request(self) -> GenerateRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true")
        request = self._request(
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )
        request.chat.CopyFrom(Chat(messages=[message.to_proto() for message in self.messages]))
        return request


AnyBody = TypeVar("AnyBody", bound=Body)


def parse(kind: type[AnyBody], raw: bytes) -> AnyBody:
    try:
        return kind.model_validate_json(raw)
    except ValidationError as error:
        # Of a union's complaints, the deepest is about the form that the caller meant.
        problem = max(error.errors(include_input=False)[:20], key=lambda entry: len(entry["loc"]))
        steps = [str(step) for step in problem["loc"] if step not in ("str", "int") and "[" not in str(step)]
        raise InvalidRequestError(f"{'.'.join(steps)[:200] or 'the body'}: {problem['msg']}") from None
