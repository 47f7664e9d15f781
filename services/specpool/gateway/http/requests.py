"""OpenAI request bodies, read into the requests that gRPC clients send."""

import functools
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from specpool.client import requests
from specpool.errors import InvalidRequestError
from specpool.gateway.documents import read_json
from specpool.gateway.http.replies import ReplyOptions
from specpool.v1.gateway_pb2 import DetokenizeRequest, GenerateRequest, TokenizeRequest

# Parameters that are not implemented pass only with a value that asks for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "use_beam_search": (False,),
    "watermarking": (False,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "vllm_xargs": ({},),
    "kv_transfer_params": ({},),
    "ec_transfer_params": ({},),
    "return_prompt_text": (False,),
    "return_token_strs": (False,),
    "disable_additional_properties": (False,),
}
# These ask for nothing that a model here could do, or serve only features that are refused.
_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "session_id", "verbosity"),
    *("prediction", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "stream_interval"),
    *("length_penalty", "early_stopping", "spaces_between_special_tokens", "return_token_offsets"),
    *("media_io_kwargs", "mm_processor_kwargs", "mm_payload", "return_mm_kwargs", "routed_experts_prompt_start"),
    *("guided_decoding_backend", "disable_any_whitespace", "disable_fallback"),
}
_COMPLETION_MAX_TOKENS = 16  # OpenAI's default for this route
_LEAST_TOP_P = 1e-9  # keeps only the likeliest token, and is not 0 in float32
_ANY_SEED = -1  # vLLM's

Json = dict[str, Any]


def _whole(value: object) -> object:
    """Some languages write every number with a point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, BeforeValidator(_whole)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _JsonSchema(_Strict):
    body: Json | None = Field(None, alias="schema")
    strict: bool | None = None


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _StructuredOutputs(_Strict):
    """vLLM's `structured_outputs`."""

    model_config = ConfigDict(extra="allow")

    json_schema: Any = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Any = None
    grammar: str | None = None

    def shapes(self) -> list[tuple[str, Any]]:
        _refuse_unknown(self.model_extra, "structured_outputs.")
        return [(name, getattr(self, name)) for name in type(self).model_fields]


def _refuse_unknown(unknown: Json | None, within: str = "") -> None:
    for name, value in (unknown or {}).items():
        if value is not None and name not in _HARMLESS and value not in _NEUTRAL.get(name, ()):
            message = f"the parameter {within + name!r:.80} is not supported"
            raise InvalidRequestError(message + " with this value" * (name in _NEUTRAL), (within + name)[:80])


class Body(_Strict):
    """Lists are left to the request's builder, which checks their lengths before their entries."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None

    def _options(self, names: Any) -> Json:
        """Those of the SDK's options that have a value."""
        _refuse_unknown(self.model_extra)
        given = {name: value for name in _shared(type(self), names) if (value := getattr(self, name)) is not None}
        return _forgiving(given)


class _Conversation(Body):
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: Any = None
    reasoning_effort: str | None = None


class GenerationBody(Body):
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    include_speculation: bool | None = None
    timeout_s: Annotated[float, Field(gt=0, le=1e6)] | None = None
    n: Integer | None = None
    best_of: Integer | None = None
    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None
    min_tokens: Integer | None = None
    temperature: float | None = None
    top_k: Integer | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: Integer | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Json | None = None
    allowed_token_ids: list[Any] | None = None
    bad_words: Any = None
    thinking_token_budget: Integer | None = None
    stop: str | list[Any] | None = None
    stop_token_ids: list[Any] | None = None
    ignore_eos: bool | None = None
    speculation: int | Literal["auto", "off"] | None = None
    decoding: str | None = None
    lead_tokens: Integer | None = None
    priority: Integer | None = None
    cache_salt: str | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Integer | None = None
    truncation_side: str | None = None
    prompt_logprobs: Integer | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    include_reasoning: bool | None = None
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: Any = None
    guided_grammar: str | None = None

    def reply_options(self) -> ReplyOptions:
        return ReplyOptions(
            with_speculation=bool(self.include_speculation),
            with_token_ids=bool(self.return_token_ids),
            with_prompt_logprobs=self.prompt_logprobs is not None,
            names_tokens_by_id=bool(self.return_tokens_as_token_ids),
            hides_reasoning=self.include_reasoning is False,
        )

    def _options(self, names: Any) -> Json:
        options = super()._options(names) | self._shape()
        if self.best_of is not None and self.best_of > (self.n or 1):
            raise InvalidRequestError("the parameter 'best_of' is not supported, if it is over n", "best_of")
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.seed == _ANY_SEED:
            del options["seed"]
        try:
            if self.logit_bias:
                options["logit_bias"] = {int(token): _clamped(bias) for token, bias in self.logit_bias.items()}
        except ValueError:
            raise InvalidRequestError("the keys of logit_bias are token ids", "logit_bias") from None
        return options

    def _shape(self) -> Json:
        shapes = [("json_schema", self.guided_json), ("regex", self.guided_regex), ("choice", self.guided_choice)]
        shapes += [
            ("grammar", self.guided_grammar),
            *(self.structured_outputs.shapes() if self.structured_outputs else ()),
        ]
        if (form := self.response_format) and form.type != "text":
            if form.type == "json_schema" and not form.json_schema:
                raise InvalidRequestError("response_format needs json_schema", "response_format")
            schema = form.json_schema.body if form.type == "json_schema" and form.json_schema else None
            shapes.append(("json_object", True) if schema is None else ("json_schema", schema))
        if len(shapes := [(name, value) for name, value in shapes if value is not None and value is not False]) > 1:
            raise InvalidRequestError("give only one of response_format, structured_outputs and guided_*")
        given = form.json_schema if form and form.type == "json_schema" else None
        is_relaxed = given and given.body is not None and not given.strict
        return dict(shapes) | ({"relax_schema": True} if is_relaxed else {})


class CompletionBody(GenerationBody):
    prompt: Any
    echo: bool | None = None
    logprobs: bool | Integer | None = None

    def reply_options(self) -> ReplyOptions:
        scores_echo = bool(self.echo) and self.logprobs is not None and self.logprobs is not False
        return super().reply_options()._replace(scores_echo=scores_echo)

    def request(self) -> GenerateRequest:
        options = self._options(requests.GenerateOptions)
        if not self.model_fields_set & {"max_tokens", "max_completion_tokens"}:
            options["max_tokens"] = _COMPLETION_MAX_TOKENS
        return requests.prompt_request(self.model or "", self.prompt, options)


class ChatBody(GenerationBody, _Conversation):
    messages: Any
    logprobs: bool | None = None
    top_logprobs: Integer | None = None

    def request(self) -> GenerateRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        options = self._options(requests.ChatOptions) | {
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None
        }
        return requests.chat_request(self.model or "", self.messages, options)


class TokenizeBody(_Conversation):
    prompt: str | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None

    def request(self) -> TokenizeRequest:
        options = self._options(requests.ChatOptions)
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequestError("give either prompt or messages", "prompt")
        return requests.tokenize_request(
            self.model or "", self.messages or [] if self.prompt is None else self.prompt, options
        )


class DetokenizeBody(Body):
    tokens: list[Any]

    def request(self) -> DetokenizeRequest:
        _refuse_unknown(self.model_extra)
        return requests.detokenize_request(self.model or "", self.tokens)


def _forgiving(options: Json) -> Json:
    """Replaces the values that other servers accept and that the SDK would refuse."""
    if options.get("top_p") == 0:
        options = options | {"top_p": _LEAST_TOP_P}
    if isinstance(stops := options.get("stop"), str | list):
        options = options | {"stop": [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop != ""]}
    return options


def _clamped(bias: Any) -> Any:
    """Clamps a bias as vLLM does. What is no number is left for the builder to refuse."""
    return (100 if bias > 0 else -100) if isinstance(bias, int | float) and abs(bias) > 100 else bias


@functools.cache
def _shared(kind: type[Body], options: Any) -> list[str]:
    return [name for name in options.__annotations__ if name in kind.model_fields]


AnyBody = TypeVar("AnyBody", bound=Body)


def parse(kind: type[AnyBody], raw: bytes) -> AnyBody:
    return validate(kind, read_json(raw, "the body", is_body=True))


def validate(kind: type[AnyBody], value: object) -> AnyBody:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        # Of a union's complaints, the deepest is about the form that the caller meant.
        problem = max(error.errors(include_input=False)[:20], key=lambda entry: len(entry["loc"]))
        steps = [str(step) for step in problem["loc"] if step not in ("str", "int", "bool") and "[" not in str(step)]
        where = ".".join(steps)[:200]
        cause = "expected a JSON object" if problem["type"] == "model_type" else problem["msg"]
        raise InvalidRequestError(f"{where or 'the body'}: {cause}", where or None) from None
