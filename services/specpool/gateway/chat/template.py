"""Renders a conversation with a model's chat template, and knows how that model writes tool calls and reasoning."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from specpool.client.requests import check_count
from specpool.errors import InvalidRequestError
from specpool.gateway.chat.markers import CALL, END_CALL, END_THINK, THINK
from specpool.gateway.chat.tool_calls import ToolFormat
from specpool.gateway.documents import read_json, read_object
from specpool.limits import MAX_GRAMMAR_BYTES, MAX_MESSAGES, MAX_TOOLS
from specpool.models.tokenizer import Tokenizer
from specpool.v1.gateway_pb2 import TOOL_CHOICE_NONE, TOOL_CHOICE_REQUIRED, Chat, ChatMessage, Tool

Json = dict[str, Any]
Thinking = Literal["begun", "may", "no"]

_TAIL_TOKENS = 12
_MOST_REPEATED_BYTES = 1 << 25  # a template may write a variable once for every message
_HOW_TO_CALL = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write {start}{{"name": NAME, "arguments": OBJECT}}{end}. Its result comes in the next message."""


@dataclass(frozen=True)
class ChatSettings:
    template: str | None = None  # in place of the model's
    tool_format: ToolFormat | None = None  # None tells it from the template
    parts_reasoning: bool = True


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, settings: ChatSettings) -> None:
        self._tokenizer = tokenizer
        self._plain, self._for_tools = (
            settings.template or tokenizer.chat_template(for_tools=for_tools) or "" for for_tools in (False, True)
        )
        self._knows_tools = "tools" in self._for_tools
        self._reasons = settings.parts_reasoning and (THINK in self._plain or END_THINK in self._plain)
        is_llama = "ipython" in self._for_tools and CALL not in self._for_tools
        self.tool_format: ToolFormat = settings.tool_format or ("llama3" if is_llama else "hermes")
        # Such a template asks for calls in a form of its own, which would pass for text.
        is_foreign = self._knows_tools and not is_llama and (CALL not in self._for_tools or _has_xml(self._for_tools))
        self._reads_calls = bool(settings.tool_format) or not is_foreign

    def render(self, chat: Chat) -> str:
        check_count("messages", len(chat.messages), MAX_MESSAGES)
        if not chat.messages:
            raise InvalidRequestError("messages is empty", "messages")
        if not all(message.role for message in chat.messages):
            raise InvalidRequestError("every chat message needs a role", "messages")
        if not self._plain:
            raise InvalidRequestError(f"{self._tokenizer.name} has no chat template; send a plain prompt instead")
        tools = [_tool(tool) for tool in offered_tools(chat)]
        if tools and not self._reads_calls:
            cause = "its chat template has neither the Hermes nor the Llama 3 form of tool calls (--tool-format)"
            raise InvalidRequestError(f"tools are not supported for {self._tokenizer.name}: {cause}", "tools")
        template = self._for_tools if tools else self._plain
        messages = [_message(message, knows_developers="developer" in template) for message in chat.messages]
        if "tools" not in template:
            messages, tools = _spelt_out(messages, tools), []
        variables = read_object(chat.template_kwargs, "chat_template_kwargs") if chat.template_kwargs else {}
        if len(chat.template_kwargs) * len(messages) > _MOST_REPEATED_BYTES:
            raise InvalidRequestError("chat_template_kwargs is too large for so many messages", "chat_template_kwargs")
        if self.tool_format == "llama3":  # whose templates take one call in each message
            messages = [each for message in messages for each in _call_by_call(message)]
        continues = chat.continue_final_message
        opens = chat.add_generation_prompt if chat.HasField("add_generation_prompt") else not continues
        options = {"tools": tools or None, "add_generation_prompt": opens, "continue_final_message": continues}
        return self._tokenizer.render(template, messages, variables, **options)

    def takes(self, variable: str) -> bool:
        return variable in self._plain

    def thinking_after(self, prompt: Sequence[int]) -> Thinking:
        tail = (
            self._tokenizer.decode(prompt[-_TAIL_TOKENS:], special_tokens=True).rstrip() if self._reasons else END_THINK
        )
        return "begun" if tail.endswith(THINK) else "no" if tail.endswith(END_THINK) else "may"


def offered_tools(chat: Chat) -> list[Tool]:
    check_count("tools", len(chat.tools), MAX_TOOLS)
    if sum(tool.ByteSize() for tool in chat.tools) > MAX_GRAMMAR_BYTES:
        raise InvalidRequestError(f"tools take at most {MAX_GRAMMAR_BYTES} bytes", "tools")
    names = {tool.name for tool in chat.tools}
    if len(names) < len(chat.tools) or "" in names:
        raise InvalidRequestError("each tool needs a name of its own", "tools")
    if chat.required_tool and chat.required_tool not in names:
        raise InvalidRequestError(f"tool_choice names {chat.required_tool!r:.80}, which is not in tools", "tool_choice")
    if chat.tool_choice == TOOL_CHOICE_REQUIRED and not names:
        raise InvalidRequestError("tool_choice is required, and there are no tools", "tool_choice")
    return [] if chat.tool_choice == TOOL_CHOICE_NONE and not chat.required_tool else list(chat.tools)


def _has_xml(template: str) -> bool:
    return "<function=" in template or "<arg_key>" in template


def _tool(tool: Tool) -> Json:
    function: Json = {"name": tool.name, "description": tool.description}
    function["parameters"] = (
        read_object(tool.parameters, "tools") if tool.parameters else {"type": "object", "properties": {}}
    )
    return {"type": "function", "function": function}


def _message(message: ChatMessage, *, knows_developers: bool) -> Json:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _arguments(call.arguments)}}
        for call in message.tool_calls
    ]
    extras = {"name": message.name, "tool_call_id": message.tool_call_id, "reasoning_content": message.reasoning}
    role = "system" if message.role == "developer" and not knows_developers else message.role
    return {"role": role, "content": message.content} | {k: v for k, v in (extras | {"tool_calls": calls}).items() if v}


def _call_by_call(message: Json) -> list[Json]:
    first, *rest = message.get("tool_calls") or [None]
    later = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in rest]
    return [message | {"tool_calls": [first]}, *later] if rest else [message]


def _arguments(text: str) -> Any:
    """Templates want an object. A call that was cut short stays text, so that its conversation can go on."""
    try:
        return read_json(text or "{}", "messages")
    except InvalidRequestError:
        return text


def _spelt_out(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For a template that would drop them: tools, calls and results as text, in the Hermes form."""
    result: list[Json] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
            result.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in group:
            calls = [f"{CALL}{_dumps(call['function'])}{END_CALL}" for call in message.pop("tool_calls", ())]
            result.append(message | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    if tools:
        lines = "\n".join(_dumps(tool["function"]) for tool in tools)
        own = [result.pop(0)["content"]] if result[0]["role"] == "system" else []
        how = _HOW_TO_CALL.format(tools=lines, start=CALL, end=END_CALL)
        result.insert(0, {"role": "system", "content": "\n\n".join([*own, how])})
    return result


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
