"""A body of Anthropic's Messages API, read as a chat."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from specpool.gateway.http.requests import Json
from specpool.gateway.http.translation import (
    Entry,
    TranslatedBody,
    Turn,
    Turns,
    function_tool,
    named_tool,
    schema_format,
)
from specpool.limits import MAX_STOP_STRINGS, MAX_TOOLS

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_THINKING = ("enabled", "adaptive", "between_tools", "disabled")
_BLOCKS = {"system": "text", "user": "text and tool_result", "assistant": "text, thinking and tool_use"}


class CountTokensBody(TranslatedBody):
    harmless: ClassVar[frozenset[str]] = frozenset(
        ("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics")
    )

    messages: Any
    system: Any = None
    tools: Any = None
    tool_choice: Json | None = None
    thinking: Json | None = None
    output_config: Json | None = None
    output_format: Json | None = None  # the beta's name for output_config.format
    context_management: Json | None = None

    @property
    def shows_thinking(self) -> bool:
        return self._thinks() and (self.thinking or {}).get("display") != "omitted"

    def _as_chat(self) -> Json:
        for edit in Entry(self.context_management or {}, "context_management")["edits"].each():
            if not edit["type"].need(str).startswith("clear_thinking"):
                edit["type"].unsupported("only clear_thinking is, which is left to the chat template")
        turns, form = self._turns(), self._format()
        continues = turns[-1].role == "assistant" and bool(turns[-1].texts) and not turns[-1].calls
        if continues and form:
            Entry(None, "messages").refuse("an output format cannot continue a last message from the assistant")
        return {
            "messages": [turn.message() for turn in turns],
            "continue_final_message": continues,
            "tools": [_tool(tool) for tool in Entry(self.tools, "tools").each(MAX_TOOLS)],
            "response_format": form,
            **self._tool_choice(),
            **self._reasoning(),
        }

    def _turns(self) -> Turns:
        """Messages of one role in a row make one turn, and each result of a tool makes its own."""
        turns, messages = Turns(), Entry(self.messages, "messages")
        if self.system:
            turns.of("system").texts += _texts(Entry(self.system, "system"))
        before = len(turns)
        for message in messages.each():
            if (role := message["role"].need(str)) not in _BLOCKS:
                message["role"].unsupported(f"the roles are {', '.join(_BLOCKS)}")
            for block in message["content"].parts():
                _add(turns, role, block)
        if len(turns) == before:
            messages.refuse("expected one or more messages with content")
        return turns

    def _tool_choice(self) -> Json:
        if self.tool_choice is None:
            return {}
        choice = Entry(self.tool_choice, "tool_choice")
        if (kind := choice["type"].need(str)) not in (*_TOOL_CHOICES, "tool"):
            choice["type"].unsupported("the types are auto, any, tool and none")
        is_serial = choice["disable_parallel_tool_use"].get(bool)
        return {"tool_choice": _TOOL_CHOICES.get(kind) or named_tool(choice), "parallel_tool_calls": not is_serial}

    def _format(self) -> Json | None:
        form = Entry(self.output_config or {}, "output_config")["format"]
        if form.value is None and (form := Entry(self.output_format, "output_format")).value is None:
            return None
        if form["type"].need(str) != "json_schema":
            form["type"].unsupported("only 'json_schema' is")
        return schema_format(form, is_strict=True)

    def _thinks(self) -> bool:
        kind = Entry(self.thinking or {"type": "disabled"}, "thinking")["type"]
        if kind.need(str) not in _THINKING:
            kind.unsupported(f"the types are {', '.join(_THINKING)}")
        return kind.value != "disabled"

    def _reasoning(self) -> Json:
        if not self._thinks():
            return {"reasoning_effort": "none"}
        variables = Entry((self.model_extra or {}).get("chat_template_kwargs"), "chat_template_kwargs").get(dict)
        return {
            "chat_template_kwargs": {"enable_thinking": True} | (variables or {}),
            "reasoning_effort": Entry(self.output_config or {}, "output_config")["effort"].get(str),
            "thinking_token_budget": Entry(self.thinking, "thinking")["budget_tokens"].get(int),
        }


class MessagesBody(CountTokensBody):
    max_tokens: Annotated[int, Field(ge=1)]
    stop_sequences: Any = None

    @property
    def most_tokens(self) -> int:
        return self.max_tokens

    @property
    def stops(self) -> list[str]:
        return [each.need(str) for each in Entry(self.stop_sequences, "stop_sequences").each(MAX_STOP_STRINGS)]

    def _as_chat(self) -> Json:
        return super()._as_chat() | {"stop": self.stops}


def _add(turns: Turns, role: str, block: Entry) -> None:
    match role, block["type"].need(str):
        case _, "text":
            if (text := block["text"].need(str)) or role == "user":
                turns.of(role).texts.append(text)
        case "assistant", "thinking":
            if thought := block["thinking"].need(str):
                turns.of(role).thoughts.append(thought)
        case "assistant", "redacted_thinking":
            pass  # what another server has encrypted is of no use to this model
        case "assistant", "tool_use":
            turns.of(role).add_call(block["id"].need(str), block["name"].need(str), block["input"].need(dict))
        case "user", "tool_result":
            text = "" if block["content"].value is None else "\n".join(_texts(block["content"]))
            # No chat template has a place for the flag, and the model needs to know.
            text = f"Error: {text}" if block["is_error"].get(bool) else text
            turns.append(Turn("tool", [text], call_id=block["tool_use_id"].need(str)))
        case _:
            block["type"].unsupported(f"the role {role} takes {_BLOCKS[role]}")


def _texts(content: Entry) -> list[str]:
    texts = []
    for block in content.parts():
        if block["type"].need(str) != "text":
            block["type"].unsupported("only text is")
        texts.append(block["text"].need(str))
    return texts


def _tool(tool: Entry) -> Json:
    if tool["type"].get(str) not in (None, "custom"):
        tool["type"].unsupported("this server has no tools of its own, so give a name and an input_schema")
    tool["input_schema"].need(dict)
    own = function_tool(tool, "input_schema")
    own["function"]["input_examples"] = tool["input_examples"].get(list)
    return own
