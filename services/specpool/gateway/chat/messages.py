"""From a request's messages and tools to the JSON that a template takes, with marks in the caller's text."""

from typing import Any

from specpool.errors import InvalidRequestError
from specpool.gateway.chat.control_tokens import Marks
from specpool.gateway.chat.conversation import Json
from specpool.gateway.chat.formats import CallFormat
from specpool.gateway.chat.tool_calls import short_id
from specpool.gateway.documents import read_json, read_object
from specpool.v1.gateway_pb2 import ChatMessage, Tool, ToolCall

THOUGHT = "reasoning_content"
_ROLES = ("system", "developer", "user", "assistant", "tool")
_TOOL_KEYS = ("type", "function", "name", "description", "parameters", "strict")


def template_tool(tool: Tool, marks: Marks) -> Json:
    """Its keys are those that its caller wrote, in their order."""
    outline = read_object(tool.outline, "tools") if tool.outline else {"type": "function", "function": {}}
    if not isinstance(keys := outline.get("function"), dict):
        raise InvalidRequestError("a tool's outline needs an object as its function", "tools")
    function = {key: value for key, value in keys.items() if key != "parameters" or tool.parameters}
    function["name"] = tool.name
    if tool.description or "description" in keys:
        function["description"] = tool.description
    if tool.parameters:
        function["parameters"] = read_object(tool.parameters, "tools")
    if tool.strict:
        function["strict"] = True
    return _marked(outline | {"function": None}, marks) | {"function": _marked(function, marks)}


def _marked(fields: Json, marks: Marks) -> Json:
    """OpenAI's own words stay as they are, for templates to look up."""
    marked = {key if key in _TOOL_KEYS else marks.put(key): marks.put(value) for key, value in fields.items()}
    return marked | {"type": "function"} if fields.get("type") == "function" else marked


def _call(call: ToolCall, marks: Marks, form: CallFormat) -> Json:
    function = {"name": marks.put(call.name), "arguments": marks.put(_arguments(call.arguments))}
    call_id = short_id(call.id) if form.has_short_ids else call.id
    return {"id": marks.put(call_id), "type": "function", "function": function}


def template_message(message: ChatMessage, marks: Marks, form: CallFormat) -> Json:
    calls = [_call(call, marks, form) for call in message.tool_calls]
    role, content = message.role, message.content
    call_id = short_id(message.tool_call_id) if form.has_short_ids and role == "tool" else message.tool_call_id
    extras = {"name": message.name, "tool_call_id": call_id, THOUGHT: message.reasoning}
    return {
        "role": role if role in _ROLES else marks.put(role),
        "content": marks.put_in_answer(content) if role == "assistant" else marks.put(content),
        **{name: marks.put(value) for name, value in extras.items() if value},
        **({"tool_calls": calls} if calls else {}),
    }


def _arguments(text: str) -> Any:
    """Templates want an object. A call that was cut short stays text, so that its conversation can go on."""
    try:
        value = read_json(text or "null", "messages")
    except InvalidRequestError:
        return text
    return {} if value is None else value
