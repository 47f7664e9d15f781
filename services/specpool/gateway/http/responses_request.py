"""A body of OpenAI's Responses API, read as a chat."""

import json
from typing import Annotated, Any, ClassVar

from pydantic import Field

from specpool.client.requests import check_count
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
from specpool.limits import MAX_TOOLS

_STORES_NOTHING = "this server stores nothing, so send the whole conversation as input"
_STATEFUL = {
    "previous_response_id": _STORES_NOTHING,
    "conversation": _STORES_NOTHING,
    "prompt": "this server stores nothing, so send the text as instructions",
    "background": "this server stores nothing, so use stream for a long answer",
}
_NO_LOGPROBS = "log probabilities are not supported here; /v1/chat/completions has them"
_ROLES = ("user", "assistant", "system", "developer")
_TEXT_KEYS = dict.fromkeys(("input_text", "output_text", "reasoning_text", "summary_text", "text"), "text")
_TEXT_KEYS["refusal"] = "refusal"
# A response repeats these, so they are held to OpenAI's own limits.
_METADATA_PAIRS, _METADATA_CHARACTERS, _LABEL_CHARACTERS = 16, 512, 64


class ResponsesBody(TranslatedBody):
    harmless: ClassVar[frozenset[str]] = frozenset(
        (
            *("store", "user", "safety_identifier", "service_tier", "stream_options", "client_metadata", "request_id"),
            *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
            "max_tool_calls",  # it counts only built-in tools
            *_STATEFUL,  # by now they are known to ask for nothing
        )
    )

    input: Any = None
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    text: Json | None = None
    reasoning: Json | None = None
    include: Any = None
    top_logprobs: int | None = None
    truncation: str | None = None
    metadata: Json | None = None

    @property
    def most_tokens(self) -> int | None:
        return self.max_output_tokens

    def settings(self) -> str:
        """What a response repeats of its request, as the members of a JSON object."""
        tools = [{"type": "function"} | tool["function"] for tool in self._tools()]
        own = {name: getattr(self, name) for name in ("instructions", "max_output_tokens", "temperature", "top_p")}
        own |= {"tools": tools, "tool_choice": _flat(self._tool_choice())}
        own |= {"parallel_tool_calls": self.parallel_tool_calls is not False, "metadata": self._metadata()}
        own |= {"text": {"format": self._format()}, "reasoning": {"effort": self._effort(), "summary": None}}
        fixed = {"store": False, "background": False, "previous_response_id": None, "truncation": "disabled"}
        return json.dumps(own | fixed)[1:-1]

    def _as_chat(self) -> Json:
        self._refuse_what_is_missing_here()
        if (form := self._format())["type"] == "json_schema":
            form = schema_format(Entry(form, "text.format"), is_strict=form.get("strict") is True)
        return {
            "messages": [turn.message() for turn in self._turns()],
            "tools": self._tools(),
            "tool_choice": self._tool_choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": form,
            "reasoning_effort": self._effort(),
            "verbosity": Entry(self.text or {}, "text")["verbosity"].get(str),
        }

    def _refuse_what_is_missing_here(self) -> None:
        for name, instead in _STATEFUL.items():
            if (self.model_extra or {}).get(name):
                Entry(None, name).refuse(f"not supported: {instead}")
        if self.truncation not in (None, "disabled"):
            Entry(self.truncation, "truncation").unsupported("an input that does not fit the context is refused")
        if self.top_logprobs:
            Entry(None, "top_logprobs").refuse(_NO_LOGPROBS)
        for wanted in Entry(self.include, "include").each():  # the others add to items that never come
            if wanted.need(str) == "message.output_text.logprobs":
                wanted.refuse(_NO_LOGPROBS)
        if (mode := Entry(self.reasoning or {}, "reasoning")["mode"]).get(str) not in (None, "standard"):
            mode.unsupported("only 'standard' is")

    def _turns(self) -> Turns:
        """An answer's reasoning, text and calls are items of their own, and make one turn again."""
        turns, given = Turns([Turn("system", [self.instructions])] if self.instructions else []), self.input
        items = Entry([{"role": "user", "content": given}] if isinstance(given, str) else given, "input")
        if not (items.value and isinstance(items.value, list)):
            items.refuse("expected a string, or a list of one or more items")
        for item in items.each():
            match item["type"].get(str) or (
                "message" if item["role"].value or not item["id"].value else "item_reference"
            ):
                case "message":
                    if (role := item["role"].need(str)) not in _ROLES:
                        item["role"].unsupported(f"the roles are {', '.join(_ROLES)}")
                    if role != "assistant":
                        turns.append(Turn(role))
                    turns.of(role).texts += _texts(item["content"])
                case "reasoning":  # what another server has encrypted is of no use to this model
                    if thoughts := _texts(item["content"], or_none=True) or _texts(item["summary"], or_none=True):
                        turns.of("assistant").thoughts += thoughts
                case "function_call":
                    call_id, name, arguments = (item[key].need(str) for key in ("call_id", "name", "arguments"))
                    turns.of("assistant").add_call(call_id, name, arguments)
                case "function_call_output":
                    turns.append(Turn("tool", _texts(item["output"]), call_id=item["call_id"].need(str)))
                case "item_reference":
                    item.refuse(f"an item_reference is not supported: {_STORES_NOTHING}")
                case _:
                    item["type"].unsupported("items are message, reasoning, function_call and function_call_output")
        return turns

    def _tools(self) -> list[Json]:
        tools = []
        for tool in Entry(self.tools, "tools").each(MAX_TOOLS):
            if tool["type"].need(str) != "function":
                tool["type"].unsupported("this server runs no tools of its own, and takes only the type 'function'")
            tools.append(function_tool(tool, "parameters"))
        return tools

    def _tool_choice(self) -> str | Json:
        choice = Entry("auto" if self.tool_choice is None else self.tool_choice, "tool_choice")
        if isinstance(choice.value, str):
            if choice.value not in ("auto", "none", "required"):
                choice.unsupported("give auto, none, required or an object")
            return choice.value
        if (kind := choice["type"].need(str)) == "allowed_tools":
            tools = [named_tool(each) for each in choice["tools"].each(MAX_TOOLS)]
            return {"type": kind, kind: {"mode": choice["mode"].need(str), "tools": tools}}
        if kind != "function":
            choice["type"].unsupported("only 'function' and 'allowed_tools' are")
        return named_tool(choice)

    def _format(self) -> Json:
        form = Entry(self.text or {}, "text")["format"]
        if (kind := "text" if form.value is None else form["type"].need(str)) in ("text", "json_object"):
            return {"type": kind}
        if kind != "json_schema":
            form["type"].unsupported("the types are text, json_object and json_schema")
        name = _short(form["name"], _LABEL_CHARACTERS) if form["name"].value else "response"
        return {"type": kind, "name": name, "schema": form["schema"].need(dict), "strict": form["strict"].get(bool)}

    def _effort(self) -> str | None:
        effort = Entry(self.reasoning or {}, "reasoning")["effort"]
        return None if effort.value is None else _short(effort, _LABEL_CHARACTERS)

    def _metadata(self) -> Json:
        pairs = self.metadata or {}
        check_count("metadata", len(pairs), _METADATA_PAIRS)
        for key, value in pairs.items():
            _short(Entry(key, "metadata"), _LABEL_CHARACTERS)
            _short(Entry(value, f"metadata.{key}"), _METADATA_CHARACTERS)
        return pairs


def _texts(content: Entry, *, or_none: bool = False) -> list[str]:
    texts = []
    for part in () if or_none and content.value is None else content.parts():
        if (kind := part["type"].need(str)) not in _TEXT_KEYS:
            part["type"].unsupported("only text is")
        texts.append(part[_TEXT_KEYS[kind]].need(str))
    return texts


def _short(entry: Entry, most: int) -> str:
    if len(text := entry.need(str)) > most:
        entry.refuse(f"{len(text)} characters, and the limit is {most}")
    return text


def _flat(choice: str | Json) -> str | Json:
    """A chat's tool_choice, in this API's form again."""
    if isinstance(choice, str):
        return choice
    flat: Json = {"type": choice["type"]} | choice[choice["type"]]
    return flat | {"tools": [_flat(tool) for tool in flat["tools"]]} if "tools" in flat else flat
