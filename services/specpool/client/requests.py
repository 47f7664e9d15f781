"""From Python values, in OpenAI's shapes, to requests. The SDK and the HTTP API both build theirs here."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol

from specpool.errors import InvalidRequestError
from specpool.limits import MAX_ANSWERS, MAX_BODY_BYTES, MAX_GRAMMAR_BYTES, MAX_MESSAGES, MAX_TOOLS
from specpool.params import MAX_BAD_WORDS, MAX_DOCUMENTS, SamplingOptions, to_params
from specpool.v1 import gateway_pb2 as wire
from specpool.v1.gateway_pb2 import Chat, ChatMessage, GenerateRequest, StructuredOutput, TokenizeRequest

Prompt = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]]
Messages = Sequence[Mapping[str, Any]]


class HasSchema(Protocol):
    """Such as a Pydantic class."""

    def model_json_schema(self) -> Mapping[str, Any]: ...


class _Options(SamplingOptions, total=False):
    n: int | None
    json_schema: Mapping[str, Any] | str | HasSchema | None
    json_object: bool | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None
    relax_schema: bool | None
    bad_words: Sequence[str] | None
    thinking_token_budget: int | None
    priority: int | None
    cache_salt: str | None
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"] | None
    prompt_logprobs: int | None
    return_token_ids: bool | None
    skip_special_tokens: bool | None
    include_stop_str_in_output: bool | None
    include_reasoning: bool | None


class GenerateOptions(_Options, total=False):
    echo: bool | None


class ChatOptions(_Options, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    documents: Sequence[Mapping[str, Any]] | None
    reasoning_effort: str | None


_CHAT_ONLY = ChatOptions.__annotations__.keys() - _Options.__annotations__.keys()
_SHAPES = ("json_schema", "json_object", "regex", "choice", "grammar")
_COMPOUND = {*_SHAPES, "bad_words", "relax_schema"}
# Each of these is the request's field of the same name.
_SCALARS = _Options.__annotations__.keys() - {*SamplingOptions.__annotations__, *_COMPOUND}
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal", "thinking": "thinking"}
_TOOL_CHOICES = {"auto": wire.TOOL_CHOICE_AUTO, "none": wire.TOOL_CHOICE_NONE, "required": wire.TOOL_CHOICE_REQUIRED}


def prompt_request(model: str, prompt: Prompt, options: Mapping[str, Any]) -> GenerateRequest:
    request = _request(model, options, "echo")
    with _as_invalid("prompt", "a prompt is text, a sequence of token ids, or a list of such prompts"):
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str | list | tuple):
            check_count("prompt", len(prompt), MAX_ANSWERS)
            request.prompts.prompts.extend(wire.Prompt(**_prompt(each)) for each in prompt)
        else:
            request.MergeFrom(GenerateRequest(**_prompt(prompt)))
    return _sized(request)


def chat_request(model: str, messages: Messages, options: Mapping[str, Any]) -> GenerateRequest:
    request = _request(model, {name: value for name, value in options.items() if name not in _CHAT_ONLY})
    request.chat.CopyFrom(_chat(messages, options))
    switch = (options.get("chat_template_kwargs") or {}).get("enable_thinking")
    if options.get("reasoning_effort") == "none" and not (switch or request.HasField("thinking_token_budget")):
        request.thinking_token_budget = 0  # for a model whose template cannot turn its reasoning off
    return _sized(request)


def tokenize_request(model: str, prompt: str | Messages, options: Mapping[str, Any]) -> TokenizeRequest:
    whole = prompt_request(model, prompt, options) if isinstance(prompt, str) else chat_request(model, prompt, options)
    if whole.HasField("truncate_prompt_tokens"):
        raise InvalidRequestError("tokenize does not truncate", "truncate_prompt_tokens")
    special = whole.add_special_tokens if whole.HasField("add_special_tokens") else None
    source: dict[str, Any] = {"text": whole.text} if isinstance(prompt, str) else {"chat": whole.chat}
    return TokenizeRequest(model=model, add_special_tokens=special, **source)


def detokenize_request(model: str, token_ids: Sequence[int]) -> wire.DetokenizeRequest:
    with _as_invalid("tokens", "tokens are a sequence of token ids"):
        return wire.DetokenizeRequest(model=model, token_ids=token_ids)


def check_count(name: str, count: int, most: int) -> None:
    if count > most:
        raise InvalidRequestError(f"{name} has {count} entries, and the limit is {most}", name)


def _request(model: str, options: Mapping[str, Any], *further: str) -> GenerateRequest:
    scalars = _SCALARS | {*further}
    others = scalars | _COMPOUND
    sampling = to_params({name: value for name, value in options.items() if name not in others})
    request = GenerateRequest(model=model, sampling=sampling)
    for name, value in options.items():
        if name in scalars and value is not None:
            with _as_invalid(name, f"{name} cannot have this value"):
                setattr(request, name, value)
    if (words := options.get("bad_words")) is not None:
        with _as_invalid("bad_words", "bad_words is a list of strings"):
            check_count("bad_words", len(_list(words)), MAX_BAD_WORDS)
            request.bad_words.extend(map(_text, words))
    shapes = [name for name in _SHAPES if options.get(name) is not None and options[name] is not False]
    if len(shapes) > 1:
        raise InvalidRequestError(f"give only one of {' and '.join(shapes)}", shapes[1])
    for name in shapes:
        with _as_invalid(name, f"{name} cannot have this value"):
            request.structured_output.CopyFrom(_shape(name, options[name]))
            request.structured_output.relax_schema = bool(options.get("relax_schema"))
    return request


def _shape(name: str, value: Any) -> StructuredOutput:
    if name == "regex":
        return StructuredOutput(regex=_text(value))
    if name == "grammar":
        return StructuredOutput(grammar=_text(value))
    if name == "choice":
        return StructuredOutput(choice=wire.Strings(values=map(_text, _list(value))))
    if name == "json_object":
        return StructuredOutput(json_schema=_json({"type": "object"}))
    return StructuredOutput(json_schema=_json(_schema(value)))


def _schema(value: Any) -> Any:
    if not hasattr(value, "model_json_schema"):
        return value
    try:
        return value.model_json_schema()
    except Exception as error:  # the caller's class may fail in any way
        raise ValueError(f"the class has no JSON schema: {error}") from None


def _prompt(prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, bytes | bytearray | Mapping) or prompt is None:
        raise TypeError(f"got {type(prompt).__name__}")
    return {"text": prompt} if isinstance(prompt, str) else {"token_ids": wire.TokenIds(ids=prompt)}


def _chat(messages: Messages, options: Mapping[str, Any]) -> Chat:
    chat = Chat()
    with _as_invalid("messages", "each message is a mapping with a 'role' and a 'content' of text"):
        check_count("messages", len(_list(messages)), MAX_MESSAGES)
        chat.messages.extend(map(_message, messages))
    with _as_invalid("tools", "each tool is {'type': 'function', 'function': {'name': ..., 'parameters': ...}}"):
        check_count("tools", len(tools := _list(options.get("tools") or ())), MAX_TOOLS)
        chat.tools.extend(map(_tool, tools))
    with _as_invalid("tool_choice", "tool_choice is auto, none, required or {'type': 'function', 'function': ...}"):
        _choose_tools(chat, options.get("tool_choice") or "auto")
    with _as_invalid("chat_template_kwargs", "chat_template_kwargs is a mapping of JSON values"):
        chat.template_kwargs = _json(variables) if (variables := _variables(options)) else ""
    for name in ("parallel_tool_calls", "add_generation_prompt", "continue_final_message"):
        if options.get(name) is not None:
            with _as_invalid(name, f"{name} is true or false"):
                setattr(chat, name, options[name])
    return chat


def _choose_tools(chat: Chat, choice: Any) -> None:
    if isinstance(choice, str):
        chat.tool_choice = _TOOL_CHOICES[choice]
    elif choice.get("type") != "allowed_tools":
        chat.tool_choice, chat.required_tool = wire.TOOL_CHOICE_REQUIRED, _name(_function(choice))
    else:
        allowed = choice.get("allowed_tools", choice)  # the Responses API has it, and each tool, without the nesting
        check_count("tool_choice", len(_list(allowed["tools"])), MAX_TOOLS)
        names = {_name(each.get("function", each)) for each in allowed["tools"]}
        if strangers := names - {tool.name for tool in chat.tools}:
            raise InvalidRequestError(f"tool_choice allows {min(strangers)!r:.80}, which tools lacks", "tool_choice")
        if sum(tool.ByteSize() for tool in chat.tools) > MAX_GRAMMAR_BYTES:  # a response repeats them all
            raise InvalidRequestError(f"tools take at most {MAX_GRAMMAR_BYTES} bytes", "tools")
        kept = [tool for tool in chat.tools if tool.name in names]
        chat.ClearField("tools")
        chat.tools.extend(kept)
        chat.tool_choice = _TOOL_CHOICES[allowed.get("mode") or "auto"]


def _variables(options: Mapping[str, Any]) -> dict[str, Any]:
    """For the chat template, which passes over those that it does not know."""
    variables: dict[str, Any] = {}
    if effort := options.get("reasoning_effort"):
        with _as_invalid("reasoning_effort", "reasoning_effort is a word, such as low"):
            variables |= {"reasoning_effort": _text(effort), "enable_thinking": effort != "none"}
    if documents := options.get("documents"):
        with _as_invalid("documents", "each document is a mapping, such as {'title': ..., 'text': ...}"):
            check_count("documents", len(_list(documents)), MAX_DOCUMENTS)
            variables["documents"] = [{**document} for document in documents]
    return {**variables, **(options.get("chat_template_kwargs") or {})}


def _message(message: Mapping[str, Any]) -> ChatMessage:
    role = _text(message["role"])
    if unsupported := [name for name in ("audio", "function_call") if message.get(name)]:
        raise InvalidRequestError(f"a message's {unsupported[0]} is not supported", "messages")
    content = (message.get("content") or message.get("refusal") or "") if role == "assistant" else message["content"]
    texts, thoughts = list[str](), list[str]()
    for kind, text in map(_part, [content] if isinstance(content, str) else _list([] if content is None else content)):
        (thoughts if kind == "thinking" and role == "assistant" else texts).append(text)
    return ChatMessage(
        role=role,
        content="\n".join(texts),
        name=message.get("name") or "",
        reasoning=message.get("reasoning_content") or message.get("reasoning") or "\n".join(thoughts),
        tool_call_id=message.get("tool_call_id") or "",
        tool_calls=[
            wire.ToolCall(id=call.get("id"), name=_name(own := _function(call)), arguments=_json(own.get("arguments")))
            for call in _list(message.get("tool_calls") or ())
        ],
    )


def _part(part: str | Mapping[str, Any]) -> tuple[str, str]:
    """Its type, and its text."""
    if isinstance(part, str):
        return "text", part
    if (kind := part["type"]) not in _TEXT_KEYS:
        raise InvalidRequestError(f"content parts of type {kind!r:.80} are not supported; only text is", "messages")
    text = part[_TEXT_KEYS[kind]]
    if kind == "thinking" and isinstance(text, list):  # as Mistral's clients send it
        return kind, "".join(_text(each["text"]) for each in text)
    return kind, _text(text)


def _tool(tool: Mapping[str, Any]) -> wire.Tool:
    own = _function(tool)
    schema, description = _json(own.get("parameters")), own.get("description") or ""
    sent_apart = ("name", "description", "parameters")
    keys = {key: None if key in sent_apart else value for key, value in own.items() if value is not None}
    outline, strict = _json({**tool, "function": keys}), own.get("strict") or False
    return wire.Tool(name=_name(own), description=description, parameters=schema, strict=strict, outline=outline)


def _function(holder: Mapping[str, Any]) -> Mapping[str, Any]:
    if (kind := holder.get("type") or "function") != "function":
        raise ValueError(f"the type {kind!r:.80} is not supported")
    return dict(holder["function"])


def _name(function: Mapping[str, Any]) -> str:
    if not _text(function["name"]):
        raise ValueError("the name is empty")
    return str(function["name"])


def _json(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, allow_nan=False)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"got {type(value).__name__} for text")
    return value


def _list(value: object) -> Sequence[Any]:
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise TypeError(f"got {type(value).__name__} for a list")
    return value


def _sized(request: GenerateRequest) -> GenerateRequest:
    # gRPC would call a larger one RESOURCE_EXHAUSTED, which invites a retry.
    if request.ByteSize() > MAX_BODY_BYTES:
        raise InvalidRequestError(f"the prompt is too long: a request has at most {MAX_BODY_BYTES} bytes")
    return request


@contextlib.contextmanager
def _as_invalid(param: str, rule: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError:
        raise
    except (TypeError, ValueError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"{rule} ({error!r:.200})", param) from None
