"""A chat as templates take it, and ways to write it anew so that a template shows what it would have left out."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

from specpool.gateway.chat.formats import CallFormat, ThoughtFormat
from specpool.gateway.chat.tool_calls import written

Json = dict[str, Any]

_HOW_TO_CALL = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write {call}. Its result comes in the next message."""
_DOCUMENTS = """You can draw on these documents:
<documents>
{documents}
</documents>"""
_SPARE = "spare"  # a message's list of its fields that the prompt can do without; templates never see it
_PLAIN_SCHEMA_KEYS = {"type", "properties", "required", "additionalProperties", "title", "description", "$schema"}


class Part(NamedTuple):
    kind: Literal["content", "name", "reasoning_content", "tool_calls", "tools"]
    role: str = ""
    has_calls: bool = False


@dataclass(frozen=True)
class Conversation:
    """Every method returns a new one."""

    messages: list[Json]
    tools: list[Json]

    @classmethod
    def of(cls, messages: list[Json], tools: list[Json]) -> "Conversation":
        """Notes what is spare while the chat is as its caller gave it: the reasoning of earlier turns, and a result's
        name that a call has said already."""
        asked = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
        noted, called = [], set[str]()
        for index, message in enumerate(messages):
            called.update(call["function"]["name"] for call in message.get("tool_calls", ()))
            is_named = message["role"] == "tool" and message.get("name") in called
            noted.append(message | {_SPARE: ["reasoning_content"] * (index < asked) + ["name"] * is_named})
        return cls(noted, tools)

    @property
    def template_messages(self) -> list[Json]:
        return [_without(message, _SPARE) for message in self.messages]

    def unshown(self, render: Callable[["Conversation"], str], mark: str) -> set[Part]:
        """Renders a copy in which each part ends with a tag of its own, and returns those whose tags are missing."""
        parts: list[Part] = []

        def tagged(text: str, part: Part) -> str:
            parts.append(part)
            return f"{text}{mark}{len(parts) - 1}{mark}"

        def with_one_tag(value: Any, part: Part) -> Any:
            """On its first leaf. A number, or anything else that cannot carry a tag, becomes a string."""
            if value and isinstance(value, dict):
                key = next(iter(value))
                return value | {key: with_one_tag(value[key], part)}
            if value and isinstance(value, list):
                return [with_one_tag(value[0], part), *value[1:]]
            return tagged(str(value), part)

        def schema_with_tags(schema: Json, part: Part) -> Json:
            if (properties := schema.get("properties")) and isinstance(properties, dict):
                keys = {key: tagged(key, part) for key in properties}
                copy = schema | {"properties": {keys[key]: value for key, value in properties.items()}}
                if isinstance(required := schema.get("required"), list):  # a template may look each one up
                    copy["required"] = [keys.get(str(key), key) for key in required]
                return copy
            return schema | {tagged("", part): ""} if schema.keys() - _PLAIN_SCHEMA_KEYS else schema

        def with_tags(holder: Json, part: Part) -> Json:
            function = holder["function"] | {"name": tagged(holder["function"]["name"], part)}
            if function.get("description"):
                function["description"] = tagged(function["description"], part)
            if function.get("parameters"):
                function["parameters"] = schema_with_tags(function["parameters"], part)
            if isinstance(arguments := function.get("arguments"), dict):
                function["arguments"] = {key: with_one_tag(value, part) for key, value in arguments.items()}
            elif arguments is not None:
                function["arguments"] = with_one_tag(arguments, part)
            return holder | {"function": function}

        messages = []
        for message in self.messages:
            role, calls, copy = message["role"], message.get("tool_calls"), dict(message)
            if message["content"].strip() or role == "tool":
                copy["content"] = tagged(message["content"], Part("content", role, bool(calls)))
            for part in (Part("name", role), Part("reasoning_content", role)):
                if _needs(message, part.kind):
                    copy[part.kind] = tagged(message[part.kind], part)
            if calls:
                copy["tool_calls"] = [with_tags(call, Part("tool_calls", role)) for call in calls]
            messages.append(copy)
        text = render(Conversation(messages, [with_tags(tool, Part("tools")) for tool in self.tools]))
        shown = set(re.findall(rf"{mark}(\d+?){mark}", text))
        return {part for index, part in enumerate(parts) if str(index) not in shown}

    def with_role(self, old: str, new: str) -> "Conversation":
        return self._each(lambda message: [message | {"role": new} if message["role"] == old else message])

    def with_names_in_text(self) -> "Conversation":
        """A lone assistant's name tells nobody apart, and a model that saw it would begin its answers with it."""
        several = len({message.get("name") for message in self.messages if message["role"] == "assistant"} - {None}) > 1

        def write(message: Json) -> list[Json]:
            if not _needs(message, "name"):
                return [message]
            is_shown = message["role"] == "tool" or (message["content"] and (several or message["role"] != "assistant"))
            return [
                _without(message, "name") | {"content": f"{message['name']}: " * bool(is_shown) + message["content"]}
            ]

        return self._each(write)

    def with_reasoning_in_text(self, form: ThoughtFormat) -> "Conversation":
        def write(message: Json) -> list[Json]:
            if not _needs(message, "reasoning_content"):
                return [message]
            has_own = message["content"].lstrip().startswith(form.start)
            block = "" if has_own else f"{form.start}\n{message['reasoning_content']}\n{form.end}\n"
            return [_without(message, "reasoning_content") | {"content": block + message["content"]}]

        return self._each(write)

    def without_reasoning(self) -> "Conversation":
        return self._each(lambda message: [_without(message, "reasoning_content")])

    def with_whole_tools(self) -> "Conversation":
        """For a template that fails on a tool with no description or no parameters."""
        blanks = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
        return replace(self, tools=[tool | {"function": blanks | tool["function"]} for tool in self.tools])

    def with_remarks_as_reasoning(self) -> "Conversation":
        """The text beside the current turn's calls. Earlier calls keep their text and lose their reasoning, since a
        template may refuse to have both."""

        def move(message: Json) -> list[Json]:
            if not (message["content"] and "tool_calls" in message):
                return [message]
            if "reasoning_content" in message.get(_SPARE, ()):
                return [_without(message, "reasoning_content")]
            reasoning = "\n".join(filter(None, [message.get("reasoning_content"), message["content"]]))
            return [message | {"content": "", "reasoning_content": reasoning}]

        return self._each(move)

    def with_one_call_each(self) -> "Conversation":
        """Each is followed by its result, since a template may take that for the latest call's."""
        messages: list[Json] = []
        waiting: list[Json] = []  # last first
        for message in self.with_results_in_order().messages:
            if message["role"] == "tool":
                if waiting and messages[-1]["role"] == "tool":
                    messages.append(waiting.pop())
                messages.append(message)
                continue
            first, *rest = message.get("tool_calls") or [None]
            messages += [*reversed(waiting), message | {"tool_calls": [first]} if rest else message]
            waiting = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in reversed(rest)]
        return replace(self, messages=[*messages, *reversed(waiting)])

    def with_text_apart_from_calls(self) -> "Conversation":
        def split(message: Json) -> list[Json]:
            if not (message["content"] and "tool_calls" in message):
                return [message]
            calls = {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}
            return [_without(message, "tool_calls"), calls]

        return self._each(split)

    def with_one_text_each_turn(self) -> "Conversation":
        """For a template that takes one text from the assistant between two users' messages. The last gets them all."""
        messages: list[Json] = []
        for _, group in groupby(self.messages, lambda message: message["role"] == "user"):
            turn = list(group)
            spoken = [at for at, message in enumerate(turn) if message["role"] == "assistant" and message["content"]]
            text = "\n\n".join(turn[at]["content"] for at in spoken)
            for at in spoken:
                turn[at] = turn[at] | {"content": text if at == spoken[-1] else ""}
            messages += turn
        return replace(self, messages=messages).with_text_apart_from_calls()

    def with_calls_in_text(self, form: CallFormat) -> "Conversation":
        """Writes the calls as the model would have."""

        def write(message: Json) -> list[Json]:
            calls = [
                (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())
            ]
            texts = [message["content"], written(form, calls) if calls else ""]
            return [_without(message, "tool_calls") | {"content": "\n".join(filter(None, texts))}]

        return self._each(write)

    def with_results_in_order(self) -> "Conversation":
        """If a template leaves out the results' ids, only their order tells which calls they answer."""
        messages: list[Json] = []
        places: dict[str, int] = {}
        for is_result, group in self._runs_of_results():
            if not is_result:
                calls = (call for message in group for call in message.get("tool_calls", ()))
                places = {call["id"]: place for place, call in enumerate(calls)}
            elif all(message.get("tool_call_id") in places for message in group):
                group.sort(key=lambda message: places[message["tool_call_id"]])
            messages += group
        return replace(self, messages=messages)

    def with_results_from_user(self) -> "Conversation":
        """The wrapper may be plain text to the model, so in a chat with tools nobody else gets to write it."""
        if not (self.tools or any(message["role"] == "tool" for message in self.messages)):
            return self
        messages: list[Json] = []
        for is_result, group in self._each(lambda message: [_defused(message, "tool_response")])._runs_of_results():
            if is_result:
                named = Conversation(group, []).with_names_in_text().messages
                results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in named)
                messages.append({"role": "user", "content": "\n".join(results)})
            else:
                messages += group
        return replace(self, messages=messages)

    def with_tools_in_text(self, form: CallFormat) -> "Conversation":
        listed = _listed([tool["function"] for tool in self.tools], "tools")
        how = _HOW_TO_CALL.format(tools=listed, call=form.example or written(form, [("NAME", {"KEY": "VALUE"})]))
        return replace(self._with_instructions(how, "tools"), tools=[])

    def with_documents_in_text(self, documents: list[Any]) -> "Conversation":
        return self._with_instructions(_DOCUMENTS.format(documents=_listed(documents, "documents")), "documents")

    def with_one_system_message(self) -> "Conversation":
        text, others = self._system_and_others()
        return self if text is None else replace(self, messages=[{"role": "system", "content": text}, *others])

    def with_system_from_user(self) -> "Conversation":
        text, others = self._system_and_others()
        if text is None:
            return self
        if others and others[0]["role"] == "user":
            return replace(self, messages=[others[0] | {"content": f"{text}\n\n{others[0]['content']}"}, *others[1:]])
        return replace(self, messages=[{"role": "user", "content": text}, *others])

    def _with_instructions(self, text: str, wrapper: str) -> "Conversation":
        first, *rest = (_defused(each, wrapper) if each["role"] == "system" else each for each in self.messages)
        if first["role"] == "system":
            return replace(self, messages=[first | {"content": f"{first['content']}\n\n{text}"}, *rest])
        return replace(self, messages=[{"role": "system", "content": text}, first, *rest])

    def _system_and_others(self) -> tuple[str | None, list[Json]]:
        own = Conversation([message for message in self.messages if message["role"] == "system"], [])
        text = "\n\n".join(message["content"] for message in own.with_names_in_text().messages)
        return text if own.messages else None, [message for message in self.messages if message["role"] != "system"]

    def _runs_of_results(self) -> Iterator[tuple[bool, list[Json]]]:
        return ((key, list(run)) for key, run in groupby(self.messages, lambda message: message["role"] == "tool"))

    def _each(self, change: Callable[[Json], list[Json]]) -> "Conversation":
        return replace(self, messages=[each for message in self.messages for each in change(message)])


def _needs(message: Json, field: str) -> bool:
    return field in message and field not in message.get(_SPARE, ())


def _opening(wrapper: str) -> re.Pattern[str]:
    """Finds the first bracket of either of a wrapper's tags. The digits are the marks that a caller's text has."""
    return re.compile(rf"<(?=[\d\s/]*{wrapper}[\d\s]*>)", re.IGNORECASE)


def _defused(message: Json, wrapper: str) -> Json:
    opening = _opening(wrapper)
    return message | {key: opening.sub("&lt;", message[key]) for key in ("content", "name") if key in message}


def _without(message: Json, key: str) -> Json:
    return {name: value for name, value in message.items() if name != key}


def _listed(values: list[Any], wrapper: str) -> str:
    return _opening(wrapper).sub(r"\\u003c", "\n".join(json.dumps(value, ensure_ascii=False) for value in values))
