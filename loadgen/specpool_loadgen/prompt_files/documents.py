"""The records of a JSON file: one value after another, a list, or a list inside an object."""

import bisect
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from specpool_loadgen.prompt_files.records import Row, RowError, field_name, is_record

_DECODER = json.JSONDecoder()
_SPACE, _BETWEEN_MEMBERS = re.compile(r"\s*"), re.compile(r"[\s,:]*")
_LIST_NAMES = ("prompts", "questions", "requests", "conversations", "data", "rows", "records", "items", "examples")


class _Node(NamedTuple):
    key: str
    start: int
    value: Any


def looks_like_json(text: str) -> bool:
    """For a file whose name does not say. Plain prompts may start with a bracket too."""
    if text.lstrip().startswith('{"'):
        return True
    if not re.match(r'\s*(\{\s*"|\[\s*[{"])', text):
        return False
    try:
        return bool(list(_values(text)))
    except RowError:
        return False


def rows(text: str) -> Iterator[Row]:
    nodes, line_ends = list(_values(text)), [match.start() for match in re.finditer("\n", text)]

    def line(node: _Node) -> str:
        return f"line {bisect.bisect_left(line_ends, node.start) + 1}"

    for node in nodes:
        if (entries := _entries(text, node, line(node)) if len(nodes) == 1 else None) is None:
            yield Row(line(node), node.value)
        else:
            yield from (Row(f"{line(each)}, entry {number}", each.value) for number, each in enumerate(entries, 1))


def _values(text: str) -> Iterator[_Node]:
    end = 0
    while (start := _skip(_SPACE, text, end)) < len(text):
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            first = text.count("\n", 0, start) + 1
            # A line of JSON lines that breaks off is found out only on the next one.
            is_one_line = re.compile(r'\{ ?"[^\n]*\s*(\{|\Z)').match(text, start)
            line = first if is_one_line else getattr(error, "lineno", first)
            raise RowError(f"line {line}", f"not valid JSON: {getattr(error, 'msg', error)}") from None
        yield _Node("", start, value)


def _entries(text: str, node: _Node, where: str) -> list[_Node] | None:
    """None for what is not a collection of records."""
    if is_record(node.value) or not isinstance(node.value, list | dict):
        return None
    members = list(_members(text, node))
    if isinstance(node.value, list):
        return members
    named = [member for member in members if field_name(member.key) in _LIST_NAMES and _holds_records(member.value)]
    lists = named or [member for member in members if _holds_records(member.value, by_itself=True)]
    if len(lists) > 1:
        raise RowError(where, f"the prompts could be in any of {[each.key for each in lists]!r:.100}; keep one")
    if lists:
        return _entries(text, lists[0], where) or ([lists[0]] if lists[0].value else [])
    return members if members and all(is_record(member.value) for member in members) else None


def _holds_records(value: Any, *, by_itself: bool = False) -> bool:
    """Under a key that does not say so, a list of strings could as well be tags."""
    if isinstance(value, list):
        return any(map(is_record, value)) or not by_itself
    if not isinstance(value, dict) or is_record(value):
        return False
    inner = value.items()
    return any(_holds_records(each, by_itself=field_name(key) not in _LIST_NAMES) for key, each in inner)


def _members(text: str, node: _Node) -> Iterator[_Node]:
    """Parses a valid list or object again, to find where each member starts."""
    end, key = node.start + 1, ""
    while text[start := _skip(_BETWEEN_MEMBERS, text, end)] not in "]}":
        if isinstance(node.value, dict):
            key, end = _DECODER.raw_decode(text, start)
            start = _skip(_BETWEEN_MEMBERS, text, end)
        value, end = _DECODER.raw_decode(text, start)
        yield _Node(key, start, value)


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
