"""What Responses and Messages share in reading a body: each is written anew as a chat, which makes the request."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn, TypeVar

from specpool.client.requests import check_count
from specpool.errors import InvalidRequestError
from specpool.gateway.http.requests import Body, ChatBody, Json, validate
from specpool.limits import MAX_MESSAGES

Value = TypeVar("Value")

# A chat's parameters that neither API has, and that leave the shape of a reply alone.
EXTENSIONS = (
    *("seed", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
    *("stop_token_ids", "ignore_eos", "structured_outputs", "chat_template_kwargs", "thinking_token_budget"),
    *("speculation", "priority", "cache_salt", "timeout_s"),
)
_KINDS = {str: "a string", bool: "true or false", int: "an integer", dict: "a JSON object", list: "a list"}


class Entry:
    """A part of a body that is checked as it is read. It knows its path, for errors. Null is the same as left out."""

    def __init__(self, value: object, path: str) -> None:
        self.value, self.path = value, path

    def __getitem__(self, key: str) -> "Entry":
        return Entry(self.need(dict).get(key), f"{self.path}.{key}")

    def need(self, kind: type[Value]) -> Value:
        if type(self.value) is not kind:
            self.refuse(f"expected {_KINDS[kind]}")
        return self.value

    def get(self, kind: type[Value]) -> Value | None:
        return None if self.value is None else self.need(kind)

    def each(self, most: int = MAX_MESSAGES) -> Iterator["Entry"]:
        check_count(self.path, len(values := self.get(list) or []), most)
        return (Entry(value, f"{self.path}.{index}") for index, value in enumerate(values))

    def parts(self) -> Iterator["Entry"]:
        """The parts of a message's content. A string stands for one part of text."""
        if isinstance(self.value, str):
            return iter([Entry({"type": "text", "text": self.value}, self.path)])
        if not isinstance(self.value, list):
            self.refuse("expected a string or a list")
        return self.each()

    def refuse(self, cause: str) -> NoReturn:
        raise InvalidRequestError(f"{self.path}: {cause}", self.path)

    def unsupported(self, instead: str) -> NoReturn:
        self.refuse(f"{self.need(str)!r:.80} is not supported; {instead}")


@dataclass
class Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str = ""  # of the call that it is the result of

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        self.calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def message(self) -> Json:
        texts = {"content": "\n".join(self.texts), "reasoning_content": "\n".join(self.thoughts)}
        return {"role": self.role, **texts, "tool_calls": self.calls, "tool_call_id": self.call_id}


class Turns(list[Turn]):
    def of(self, role: str) -> Turn:
        """The last turn if it has this role, and otherwise a new one."""
        if not self or self[-1].role != role:
            self.append(Turn(role))
        return self[-1]


class TranslatedBody(Body):
    harmless: ClassVar[frozenset[str]]  # parameters that cannot change the result

    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None

    def chat(self) -> ChatBody:
        """Leaves out the limit on the answer's length, which in these APIs may exceed the room in the context."""
        given = {name: value for name, value in (self.model_extra or {}).items() if value is not None}
        own = {name: value for name, value in self._as_chat().items() if value is not None}
        for name in given:
            if name not in EXTENSIONS and name not in self.harmless:
                raise InvalidRequestError(f"the parameter {name!r:.80} is not supported", name[:80])
        shared = {name: getattr(self, name) for name in ("model", "temperature", "top_p")}
        extensions = {name: given[name] for name in EXTENSIONS if name in given}
        return validate(ChatBody, shared | extensions | own)

    @abstractmethod
    def _as_chat(self) -> Json: ...


def function_tool(tool: Entry, schema_key: str) -> Json:
    """The keys are in the order that a chat's tool has them, since templates print them."""
    if not (name := tool["name"].need(str)):
        tool["name"].refuse("a tool needs a name")
    function: dict[str, Any] = {"name": name, "description": tool["description"].get(str)}
    return {
        "type": "function",
        "function": function | {"parameters": tool[schema_key].get(dict), "strict": tool["strict"].get(bool)},
    }


def named_tool(choice: Entry) -> Json:
    return {"type": "function", "function": {"name": choice["name"].need(str)}}


def schema_format(form: Entry, *, is_strict: bool) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": form["schema"].need(dict), "strict": is_strict}}
