"""Reads a call's arguments from an answer, and writes them on as JSON while they come."""

import re
from collections.abc import Callable, Collection

from specpool.gateway.chat.cursor import Cursor, Reading, Write
from specpool.gateway.chat.formats import Around, Pairs
from specpool.gateway.chat.markers import TOKEN_TAG, tagged, untagged
from specpool.gateway.chat.parameters import Json, Parameter, dumps, property_of

_STRING = r'"(?:[^"\\\n]|\\.)*+'
_ENDS_IN_STRING = re.compile(rf'(?=\s*["\[{{])(?:[^"]|{_STRING}")*+{_STRING}')
_BARE_KEY = re.compile(r'(?<=[{,])\s*+([^{}\[\],:"]++):')
_PYTHON_QUOTES = ('"""', "'''", '"', "'")


def copy_json(cursor: Cursor, write: Write, depth: int = 0) -> Reading[None]:
    """Writes to the end of an object, or of the one that `depth` says is open, or to a marker. It commits nothing."""
    in_string = is_escaped = False
    while (yield from cursor.peek()):
        start, is_over = cursor.at, False
        for character in cursor.text[start:]:
            if is_over := character == "<" and not in_string:
                break
            cursor.at += 1
            if in_string:
                in_string, is_escaped = is_escaped or character != '"', not is_escaped and character == "\\"
            else:
                in_string = character == '"'
                depth += (character in "{[") - (character in "}]")
                if is_over := not depth:
                    break
        write(untagged(cursor.text[start : cursor.at]))
        if is_over:
            return


class PairsReader:
    """For one call. A string goes out as it comes, and any other value once it is whole."""

    def __init__(self, cursor: Cursor, pairs: Pairs, schema: Json, tokens: Collection[str], write: Write) -> None:
        self._cursor = cursor
        self._pairs = pairs
        self._schema = schema
        self._tokens = tokens
        self._write = write

    def read(self) -> Reading[None]:
        """Leaves the object open if the call is not whole."""
        cursor, pairs, comma = self._cursor, self._pairs, ""
        in_key = re.compile(f"[^{re.escape(pairs.key_ends)}]")
        yield from cursor.take(pairs.opening)
        self._write("{")
        while not (yield from cursor.take(pairs.closing)):
            if not (yield from cursor.take(pairs.key)):
                return
            if not (key := untagged((yield from cursor.run(in_key))).strip()):
                return
            self._write(f"{comma}{dumps(key)}: ")
            if not (yield from self._read_value(Parameter.of(property_of(self._schema, key), self._schema))):
                return
            comma = ", "
            yield from cursor.take(pairs.between)
        self._write("}")

    def _read_value(self, parameter: Parameter) -> Reading[bool]:
        cursor, text, value = self._cursor, self._pairs.text, self._pairs.value
        if text and (yield from cursor.take(text.before)):
            if text.before.endswith("\n"):
                yield from cursor.take("\n", exactly=True)
            is_told = text != value
            if parameter.takes_strings if is_told else parameter.texts and "null" not in parameter.types:
                return (yield from self._stream_string(text))
            source = yield from self._read_to_end(text, may_be_json=not (is_told or parameter.texts))
            convert: Callable[[str], str] = parameter.from_text
        elif (yield from cursor.take(value.before)):
            source = yield from (self._read_to_end(value, may_be_json=True) if value.after else self._read_literal())
            convert = parameter.from_literal
        else:
            return False
        if source is not None:
            self._write(convert(source))
        return source is not None

    def _ends(self, around: Around) -> list[str]:
        """A line break before the marker is no part of the value."""
        return [tagged(end, self._tokens) for end in (around.after.rstrip(), around.after.strip())]

    def _stream_string(self, around: Around) -> Reading[bool]:
        self._write('"')
        end = yield from self._cursor.until(self._ends(around), lambda text: self._write(dumps(untagged(text))[1:-1]))
        self._write('"' * bool(end))
        return bool(end)

    def _read_to_end(self, around: Around, *, may_be_json: bool) -> Reading[str | None]:
        parts: list[str] = []
        while end := (yield from self._cursor.until(self._ends(around), parts.append)):
            source = untagged("".join(parts))
            # A string inside JSON may spell the marker.
            if not may_be_json or TOKEN_TAG in end or end[0] == "\n" or not _ENDS_IN_STRING.fullmatch(source):
                return source
            parts.append(end)
        return None

    def _read_literal(self) -> Reading[str | None]:
        """Up to the comma or bracket that ends it. Strings in the format's own quotes, and bare keys, become JSON's."""
        cursor, pairs = self._cursor, self._pairs
        own_quote = tagged(pairs.text.after, self._tokens) if pairs.text else ""
        quotes = (own_quote, '"') if own_quote else _PYTHON_QUOTES
        source, between_strings, depth = "", "", 0
        while character := (yield from cursor.peek()):
            is_over = not depth and character in (",", pairs.closing)
            quote = "" if is_over else (yield from cursor.take_any(quotes, exactly=True))
            if not (is_over or quote):
                depth += (character in "([{") - (character in ")]}")
                between_strings += character
                cursor.at += 1
                continue
            source += _BARE_KEY.sub(lambda key: dumps(key[1].strip()) + ":", between_strings)
            if is_over:
                return untagged(source)
            between_strings, parts = "", list[str]()
            if quote == own_quote:
                yield from cursor.until([quote], parts.append)
                source += dumps(untagged("".join(parts)))
                continue
            while (yield from cursor.until([quote, "\\"], parts.append)) == "\\":
                parts.append("\\" + (escaped := (yield from cursor.peek())))
                cursor.at += len(escaped)
            source += quote + "".join(parts) + quote
        return None
