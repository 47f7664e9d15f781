"""Reads tool calls out of an answer, by the description of their format."""

import functools
import hashlib
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any, Literal

from specpool.gateway.chat.arguments import PairsReader, copy_json
from specpool.gateway.chat.cursor import Cursor, Reading, squeezed
from specpool.gateway.chat.formats import ID, NAME, CallFormat
from specpool.gateway.chat.markers import TOKEN_TAG, Until, tagged, untagged
from specpool.gateway.chat.parameters import dumps, loads
from specpool.v1.gateway_pb2 import ToolCall

NAME_CHARACTER = re.compile(rf'[^\s<>\[\]{{}}()"{TOKEN_TAG}]')  # where the name is not a JSON string
_UNQUOTED = re.compile('[^"]')
_PLACES = re.compile(f"({re.escape(NAME)}|{re.escape(ID)})")
_read_schema = functools.lru_cache(4)(loads)  # a large one would hold up the event loop at every call


class ToolCalls:
    """A call whose name comes first is streamed. Any other is held until it is whole. What turns out to be no call is
    text after all."""

    def __init__(
        self, form: CallFormat, schemas: Mapping[str, str], most: int | None = None, tokens: Collection[str] = ()
    ) -> None:
        """`schemas` has the parameters of each tool, as JSON. `tokens` are the markers that come tagged."""
        self.count = 0
        self.is_full = False  # `most` calls are complete, and the answer should end
        self.is_broken = False  # a call has been cut short, or is malformed
        self._form = form
        self._schemas = schemas
        self._most = most
        self._tokens = tokens
        self._cursor = Cursor()
        self._opening = tagged(form.opening, tokens)
        self._start = Until(self._opening)
        self._has_failed = False  # a marker has been followed by no call
        # At an edge, what comes next tells whether it is text or more of the calls.
        self._place: Literal["text", "edge", "call"] = "edge" if form.unmarked_start else "text"
        self._arguments: list[str] = []  # of the latest call
        self._text: list[str] = []
        self._pieces: list[ToolCall] = []

    def push(self, text: str) -> tuple[str, list[ToolCall]]:
        self._cursor.feed(text, self._read)
        return self._take()

    def flush(self) -> tuple[str, list[ToolCall]]:
        self._cursor.feed("", self._read, is_last=True)
        return self._take()

    def takes(self, text: str) -> bool:
        """Whether this text, if it came next, would belong to a call or to what stands between two."""
        form, opening = self._form, self._opening
        if self._place == "text":
            begun = self._start.held.lstrip()
            return bool(opening) and (opening in begun + text or (bool(begun) and opening.startswith(begun + text)))
        if self._place == "call":
            return True
        if not (ahead := squeezed(self._cursor.text + text)):
            return self.count > 0
        starts = [form.opening or (form.before + form.heads[0])[0], form.lead_in]
        starts += [form.tail.removeprefix("}"), form.between] * (self.count > 0)
        return any(start.startswith(ahead) or ahead.startswith(start) for start in map(squeezed, starts) if start)

    def _take(self) -> tuple[str, list[ToolCall]]:
        text, pieces, self._text, self._pieces = "".join(self._text), self._pieces, [], []
        return text, pieces

    def _read(self) -> Reading[None]:
        cursor, form = self._cursor, self._form
        if form.unmarked_start and (yield from cursor.take(form.lead_in)):
            yield from self._read_calls(cursor.commit(), is_marked=False)
        while not self.is_full and (yield from self._read_text()):
            yield from self._read_calls(self._start.take(), is_marked=True)

    def _read_text(self) -> Reading[bool]:
        """Returns whether calls open after it."""
        cursor, form, self._place = self._cursor, self._form, "text"
        ending = form.tail + form.closing + (form.pairs.closing if form.pairs else "")
        closers = [tagged(marker, [marker]) for marker in form.markers if marker in ending]
        while (yield from cursor.peek()):
            before, rest = self._start.push(cursor.text) if form.opening else (cursor.text, None)
            self._text.append(before)
            cursor.text = rest or ""
            # Between the two tokens stood a call, whatever it looked like. A tagged marker never comes in pieces.
            self.is_broken |= self._has_failed and any(closer in before for closer in closers)
            if rest is not None:
                return True
        self._text.append(self._start.take())
        return False

    def _read_calls(self, lead: str, *, is_marked: bool) -> Reading[None]:
        """Those that follow one opening. `lead` is the text that has opened them."""
        cursor, form, first = self._cursor, self._form, self.count
        tail, between, closing = form.tail, form.between, form.closing
        self._place = "call" if lead else "edge"
        if form.is_enveloped:  # in a list or not, whichever the format
            tail = tail.removeprefix("}")
            if (yield from cursor.take("[")):
                tail, between, closing = "", ",", "]" + tail
        elif not (yield from cursor.take(form.before)):
            self._text.append(lead)
            return
        read_call = self._read_enveloped if form.is_enveloped else self._read_named
        while (yield from read_call(is_marked)):
            if self.count == self._most:
                self.is_full = True
                return
            lead, self._place = "", "call" if closing else "edge"
            yield from cursor.drop(tail)
            is_over = (yield from cursor.drop(closing)) if closing else bool(form.opening)
            if not is_over:
                yield from cursor.drop(between)
            yield from cursor.skip_space()
            cursor.commit()
            if is_over:
                return
        # What was held is text after all. Any one of these signs alone may be plain text; two were meant as a call.
        held = cursor.commit()
        self.is_broken |= bool(held.strip()) + (self.count > 0) + (is_marked and self.count == first) > 1
        self._has_failed = is_marked
        self._text.append(lead + held)

    def _read_named(self, is_marked: bool) -> Reading[bool]:
        """A call whose head has its name."""
        cursor, pairs, start = self._cursor, self._form.pairs, self._cursor.at
        openers = ([pairs.opening] if pairs.opening else [pairs.key, pairs.closing]) if pairs else ["{"]
        has_begun, self._place = False, "call"
        for head in self._form.heads:
            name = ""
            for piece in _PLACES.split(head):
                if piece in (NAME, ID):
                    yield from cursor.skip_space()
                    word = yield from cursor.run(NAME_CHARACTER)
                    name = word if piece == NAME else name
                    has_begun |= name in self._schemas
                elif (yield from cursor.take(piece)):
                    has_begun |= bool(piece.strip())
                else:
                    break
            else:
                if self._is_name(name, is_marked) and (yield from cursor.sees(*openers)):
                    yield from self._stream(name)
                    return True
            cursor.at = start
        self.is_broken |= has_begun and (is_marked or self.count > 0)
        return False

    def _read_enveloped(self, is_marked: bool) -> Reading[bool]:
        """A call that is one JSON object."""
        cursor = self._cursor
        yield from cursor.skip_space()
        if (yield from cursor.peek()) != "{":
            return False
        start, self._place = cursor.at, "call"
        if (yield from cursor.take_any(['{"name": "', '{"type": "function", "name": "'])):
            name = loads(f'"{untagged((yield from cursor.run(_UNQUOTED)))}"')
            has_key = yield from cursor.take_any(['", "arguments":', '", "parameters":'])
            if has_key and self._is_name(name, is_marked) and (yield from cursor.sees("{")):
                yield from self._stream(name)
                yield from copy_json(cursor, lambda _: None, depth=1)
                return True
        cursor.at, parts = start, list[str]()
        yield from copy_json(cursor, parts.append)
        return self._add_whole(loads("".join(parts)), is_marked)

    def _stream(self, name: str) -> Reading[None]:
        cursor = self._cursor
        self._add_call(name)
        if pairs := self._form.pairs:
            schema = _read_schema(self._schemas.get(name, ""))
            schema = schema if isinstance(schema, dict) else {}
            yield from PairsReader(cursor, pairs, schema, self._tokens, self._add_arguments).read()
        else:
            yield from cursor.skip_space()
            yield from copy_json(cursor, self._add_arguments)
        self.is_broken |= loads("".join(self._arguments)) is None

    def _add_whole(self, call: Any, is_marked: bool) -> bool:
        if not (isinstance(call, dict) and self._is_name(call.get("name"), is_marked)):
            return False
        if not (is_marked or call.keys() & {"arguments", "parameters"}):
            return False
        arguments = call.get("arguments") or call.get("parameters") or {}
        text = arguments.encode(errors="backslashreplace").decode() if isinstance(arguments, str) else dumps(arguments)
        if not isinstance(loads(text), dict):
            return False
        self._add_call(call["name"])
        self._add_arguments(text)
        return True

    def _is_name(self, name: object, is_marked: bool) -> bool:
        """Without a marker, only a tool's name tells a call from an answer that looks like one."""
        return isinstance(name, str) and name.isprintable() and (name in self._schemas or (is_marked and name != ""))

    def _add_call(self, name: str) -> None:
        call_id = f"call_{secrets.token_hex(12)}"
        call_id = short_id(call_id) if self._form.has_short_ids else call_id
        self._pieces.append(ToolCall(index=self.count, id=call_id, name=name))
        self._arguments = []
        self.count += 1

    def _add_arguments(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            if not self._pieces:
                self._pieces.append(ToolCall(index=self.count - 1))
            self._pieces[-1].arguments += text


def short_id(call_id: str) -> str:
    """Nine letters or digits, and always the same ones, so that a chat's prompt stays in the prefix cache."""
    is_short = len(call_id) == 9 and call_id.isascii() and call_id.isalnum()
    return call_id if is_short else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def written(form: CallFormat, calls: list[tuple[str, Any]]) -> str:
    """Calls, by name and arguments, as the model would have written them."""
    before_name, _, after_name = form.heads[0].partition(NAME)
    texts = (
        before_name + (dumps(name)[1:-1] if form.is_enveloped else name) + after_name + _written(form, arguments)
        for name, arguments in calls
    )
    return form.opening + form.before + form.between.join(text + form.tail for text in texts) + form.closing


def _written(form: CallFormat, arguments: Any) -> str:
    if not (pairs := form.pairs):
        return dumps(arguments)
    texts = []
    for key, value in (arguments if isinstance(arguments, dict) else {"arguments": arguments}).items():
        around, text = (pairs.text, value) if pairs.text and isinstance(value, str) else (pairs.value, dumps(value))
        texts.append(pairs.key + key + around.before + text + around.after)
    return pairs.opening + pairs.between.join(texts) + pairs.closing
