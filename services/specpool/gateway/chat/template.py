"""Renders a conversation with a model's chat template, and knows how that model writes tool calls and reasoning."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import jinja2

from specpool.client.requests import check_count
from specpool.errors import InvalidRequestError
from specpool.gateway.chat.control_tokens import ControlTokens, Marks, new_mark
from specpool.gateway.chat.conversation import Conversation, Json, Part
from specpool.gateway.chat.formats import (
    ANALYSIS,
    HERMES,
    THINK_TAGS,
    CallFormat,
    ThoughtFormat,
    call_format_named,
    call_format_of,
    thought_format_of,
)
from specpool.gateway.chat.messages import THOUGHT, template_message, template_tool
from specpool.gateway.documents import read_object
from specpool.limits import MAX_GRAMMAR_BYTES, MAX_MESSAGES, MAX_TOOLS
from specpool.models.tokenizer import Tokenizer
from specpool.v1.gateway_pb2 import TOOL_CHOICE_NONE, TOOL_CHOICE_REQUIRED, Chat, ChatMessage, Tool, ToolCall

Thinking = Literal["begun", "may", "no"]
Render = Callable[[Conversation], str]

_TAIL_TOKENS = 12
_MOST_REPEATED_BYTES = 1 << 25  # a template may write a variable once for every message
_NO_PARAMETERS = '{"type": "object", "properties": {}}'


@dataclass(frozen=True)
class ChatSettings:
    template: str | None = None  # in place of the model's
    tool_format: str | None = None  # one of limits.TOOL_FORMATS; None tells it from the template
    parts_reasoning: bool = True


class _Source:
    """A template, with the words of its code as against those of its prose."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.names: set[str] = set()  # of variables and attributes
        self.strings: set[str] = set()
        with contextlib.suppress(jinja2.TemplateSyntaxError):  # rendering it will report that
            for _, kind, value in jinja2.Environment().lex(text):
                if kind == "name":
                    self.names.add(value)
                elif kind == "string":
                    self.strings.add(value[1:-1])
        self.fields = self.names | self.strings  # as in message.name and message['name']


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, settings: ChatSettings) -> None:
        self._tokenizer = tokenizer
        plain, for_tools = (
            settings.template or tokenizer.chat_template(for_tools=for_tools) or "" for for_tools in (False, True)
        )
        self._plain, self._for_tools = _Source(plain), _Source(for_tools)
        self._controls = ControlTokens(tokenizer, both := plain + for_tools)
        if settings.tool_format:
            added = (token.content for token in tokenizer.added.values())
            found: CallFormat | None = call_format_named(settings.tool_format, for_tools, added)
        else:
            found = call_format_of(for_tools)
        self.call_format = found or HERMES
        # A template that asks for calls in a form of its own would get ones that pass for text.
        self._reads_calls = bool(found) or "tools" not in self._for_tools.names
        thoughts = thought_format_of(both, self.call_format)
        self.thought_format, self.thinks = thoughts or THINK_TAGS, bool(thoughts)
        self._reasons = settings.parts_reasoning and self.thinks

    def tokenize(self, chat: Chat, check_length: Callable[[int], None], *, add_special_tokens: bool) -> list[int]:
        """`check_length` is given the prompt's characters, before they cost the time to tokenize them."""
        marks = Marks(self._controls)
        may_call = bool(offered_tools(chat))
        # Tools that may not be called are shown too, so that the prompt stays in the cache.
        tools = [template_tool(tool, marks) for tool in chat.tools]
        source = self._for_tools if tools else self._plain
        self._check(chat, source, may_call=may_call)
        variables = read_object(chat.template_kwargs, "chat_template_kwargs") if chat.template_kwargs else {}
        if "enable_thinking" in variables and "enable_thinking" not in source.names:
            variables.setdefault("thinking", variables["enable_thinking"])  # as Granite and DeepSeek call it
        documents = None if "documents" in source.names else variables.pop("documents", None)
        if documents and not isinstance(documents, list):
            raise InvalidRequestError("documents must be a list", "documents")
        continues = chat.continue_final_message
        opens = chat.add_generation_prompt if chat.HasField("add_generation_prompt") else not continues

        def render(conversation: Conversation, variables: Json) -> str:
            options = {"add_generation_prompt": opens, "continue_final_message": continues}
            messages, field = conversation.template_messages, self.thought_format.field
            messages = [each | {field: each[THOUGHT]} if THOUGHT in each else each for each in messages]
            return self._tokenizer.render(source.text, messages, variables, tools=conversation.tools or None, **options)

        marked_variables = {name: marks.put(value) for name, value in variables.items()}
        if len(json.dumps(marked_variables, ensure_ascii=False)) * len(chat.messages) > _MOST_REPEATED_BYTES:
            raise InvalidRequestError("chat_template_kwargs is too large for so many messages", "chat_template_kwargs")

        def render_unmarked(conversation: Conversation) -> str:
            return render(Conversation(*marks.remove([conversation.template_messages, conversation.tools])), variables)

        # The marks go in first, so that the markers that `_in_full` writes round a call count as the template's.
        given = Conversation.of(
            [template_message(message, marks, self.call_format) for message in chat.messages], tools
        )
        if documents:
            given = given.with_documents_in_text(marks.put(documents))
        conversation = self._in_full(given, source, render_unmarked)
        check_length(len(text := render_unmarked(conversation)))
        marked = render(conversation, marked_variables) if marks.count else text
        return self._controls.encode(text, marked, marks.mark, add_special_tokens=add_special_tokens)

    def thinking_after(self, prompt: Sequence[int], chat: Chat) -> Thinking:
        form = self.thought_format
        if form is ANALYSIS:  # whose answers cannot be read without parting them
            return "no" if chat.continue_final_message else "may"
        if not self._reasons:
            return "no"
        if chat.continue_final_message and chat.messages and chat.messages[-1].role == "assistant":
            begun = chat.messages[-1].content.lstrip()
            if begun.startswith(form.start) and form.end not in begun:
                return "begun"
        tail = prompt[-_TAIL_TOKENS:]
        return "begun" if self._ends_with(tail, form.start) else "no" if self._ends_with(tail, form.end) else "may"

    def _ends_with(self, tokens: Sequence[int], text: str) -> bool:
        """A caller's text that spells a marker does not count, where the marker has a token of its own."""
        is_spelt = self._tokenizer.decode(tokens, special_tokens=True).rstrip().endswith(text)
        markers = (marker for marker in self.thought_format.markers if marker in text)
        return is_spelt and all(self._tokenizer.added_token(marker) in (None, *tokens) for marker in markers)

    def _check(self, chat: Chat, source: _Source, *, may_call: bool) -> None:
        check_count("messages", len(chat.messages), MAX_MESSAGES)
        if not chat.messages:
            raise InvalidRequestError("messages is empty", "messages")
        if not all(message.role for message in chat.messages):
            raise InvalidRequestError("every chat message needs a role", "messages")
        if any(message.role != "assistant" and (message.tool_calls or message.reasoning) for message in chat.messages):
            raise InvalidRequestError("only an assistant's message can have tool_calls or reasoning", "messages")
        if not source.text:
            raise InvalidRequestError(f"{self._tokenizer.name} has no chat template; send a plain prompt instead")
        if may_call and not self._reads_calls:
            cause = "its chat template has none of the known formats of tool calls (--tool-format)"
            raise InvalidRequestError(f"tools are not supported for {self._tokenizer.name}: {cause}", "tools")

    def _in_full(self, conversation: Conversation, source: _Source, render: Render) -> Conversation:
        """Rewrites what the template leaves out until it shows everything, or else refuses."""
        form, thoughts = self.call_format, self.thought_format
        # Many templates print any role that they are given, though their models have never seen it.
        if "developer" not in source.strings:
            conversation = conversation.with_role("developer", "system")
        if "tool_call_id" not in source.fields:
            conversation = conversation.with_results_in_order()
        has_results = conversation.tools and any(message["role"] == "tool" for message in conversation.messages)
        knows_tools = "tools" in source.names or "tool" in source.strings
        if not knows_tools or (has_results and self._takes_results_for_users):
            conversation = conversation.with_results_from_user()
        if thoughts.holds_remarks:
            conversation = conversation.with_remarks_as_reasoning()
        if form.is_one_per_message:
            conversation = conversation.with_one_call_each()

        text_by_calls, system = Part("content", "assistant", has_calls=True), Part("content", "system")
        remedies: list[tuple[Callable[[Part], bool], Callable[[Conversation], Conversation]]] = [
            (lambda part: part.role == "developer", lambda own: own.with_role("developer", "system")),
            (lambda part: part.kind == "name", Conversation.with_names_in_text),
            (lambda part: part.kind == "reasoning_content", lambda own: _with_reasoning_once(own, thoughts, render)),
            (text_by_calls.__eq__, Conversation.with_text_apart_from_calls),
            (text_by_calls.__eq__, Conversation.with_one_text_each_turn),
            (lambda part: part.kind == "tool_calls" or part.has_calls, lambda own: own.with_calls_in_text(form)),
            (lambda part: part.role == "tool", lambda own: own.with_results_in_order().with_results_from_user()),
            (lambda part: part.kind == "tools", lambda own: own.with_tools_in_text(form)),
            (system.__eq__, Conversation.with_one_system_message),
            (system.__eq__, Conversation.with_system_from_user),
        ]
        try:
            conversation, unshown = _accepted(conversation, render)
        except InvalidRequestError as refusal:  # some templates raise on arguments that are, or are not, an object
            if not any("tool_calls" in message for message in conversation.messages):
                raise
            try:
                conversation, unshown = _accepted(conversation.with_calls_in_text(form), render)
            except InvalidRequestError:
                raise refusal from None
        for helps, rewrite in remedies:
            if any(map(helps, unshown)):
                with contextlib.suppress(InvalidRequestError):  # the template refuses the new form
                    conversation, unshown = _accepted(rewrite(conversation), render)
        if unshown:
            part = min(unshown)
            what = f"the {part.kind} of a message with the role {part.role!r:.80}" if part.role else part.kind
            raise InvalidRequestError(self._leaves_out(what), "messages" if part.role else "tools")
        return conversation

    @functools.cached_property
    def _takes_results_for_users(self) -> bool:
        """A model cannot tell such a result from a new question, and calls its tools again."""
        marks, call = Marks(self._controls), ToolCall(id="call", name="time", arguments="{}")
        tools = [template_tool(Tool(name="time", description="Tells the time", parameters=_NO_PARAMETERS), marks)]
        said = [
            ChatMessage(role="user", content="Is it late?"),
            ChatMessage(role="assistant", tool_calls=[call]),
            ChatMessage(role="tool", content="noon", tool_call_id=call.id),
        ]
        sample = Conversation.of([template_message(each, marks, self.call_format) for each in said], tools)
        options = {"tools": tools, "add_generation_prompt": True, "continue_final_message": False}
        try:
            as_result, as_question = (
                self._tokenizer.render(self._for_tools.text, each.template_messages, {}, **options)
                for each in (sample, sample.with_role("tool", "user"))
            )
        except InvalidRequestError:
            return False
        return as_result == as_question

    def _leaves_out(self, what: str) -> str:
        return f"the chat template of {self._tokenizer.name} would leave out {what}"


def _accepted(conversation: Conversation, render: Render) -> tuple[Conversation, set[Part]]:
    """The nearest form that the template does not raise on, and what it leaves out of that."""
    rewrites: list[Callable[[Conversation], Conversation]] = [
        lambda own: own,
        Conversation.with_whole_tools,
        lambda own: own.with_role("developer", "system"),
        Conversation.with_one_system_message,
        Conversation.with_system_from_user,
    ]
    form, refused = conversation, None
    for rewrite in rewrites:
        if (form := rewrite(form)) != refused:
            with contextlib.suppress(InvalidRequestError):
                return form, form.unshown(render, new_mark())
            refused = form
    render(conversation)  # whose error quotes no tags
    return conversation, conversation.unshown(render, new_mark())


def _with_reasoning_once(conversation: Conversation, form: ThoughtFormat, render: Render) -> Conversation:
    """A template that puts an empty block before each answer has turned thinking off, and gets no second one."""
    if form is ANALYSIS:  # a message's text cannot hold another message
        return conversation.without_reasoning()
    written = conversation.with_reasoning_in_text(form)
    second = re.compile(rf"{re.escape(form.end)}\s*{re.escape(form.start)}")
    before, after = (len(second.findall(render(each))) for each in (conversation, written))
    return conversation.without_reasoning() if after > before else written


def offered_tools(chat: Chat) -> list[Tool]:
    """Checks a chat's tools, and returns those that the model may call."""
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
