"""What a tool's schema says of each argument, for the formats that write a value without its type."""

import ast
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from specpool.gateway.schemas.nodes import target_of

Json = dict[str, Any]

_NO_VALUE: Any = object()
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_WORDS = {"true": True, "false": False, "null": None}
_BRANCHING = ("anyOf", "oneOf", "allOf")
_LENGTHS, _CHOICES = {"minLength", "maxLength"}, {"enum", "const"}
_FURTHER = {"pattern", "format", "not", "if", "$ref", *_BRANCHING}  # only the grammar for JSON knows these
_MOST_PARTS = 4096  # of one parameter's schema that are looked at, since calls are read on the event loop


@dataclass(frozen=True)
class Parameter:
    """Its methods return an argument's JSON. A value that fits none of its types stays as the model wrote it."""

    types: frozenset[str]  # empty if it may be anything
    # Its schemas for strings, if it is a string or null and a grammar can hold it to them without JSON's quotes.
    texts: tuple[Json, ...]
    is_plain: bool  # it takes each of true, false and null that `types` allows

    @classmethod
    def of(cls, schema: Any, root: Json) -> "Parameter":
        leaves, is_union = _leaves(schema, root)
        kinds = [_types(leaf) for leaf in leaves]
        types = frozenset[str]().union(*kinds) if all(kinds) else frozenset[str]()
        is_simple = is_union and all(map(_is_simple, leaves))
        is_text = is_simple and types - {"null"} == {"string"}
        texts = tuple(leaf for leaf, kind in zip(leaves, kinds, strict=True) if is_text and "string" in kind)
        return cls(types, texts, is_simple)

    @property
    def takes_strings(self) -> bool:
        return not self.types or "string" in self.types

    def from_text(self, text: str) -> str:
        """For a value with nothing round it to say whether it is a string."""
        if self.texts:
            return "null" if "null" in self.types and text in ("null", "None") else dumps(text)
        value = _value(text)
        if value is _NO_VALUE or ("string" in self.types and _type(value) not in self.types):
            return dumps(text)
        return dumps(value)

    def from_string(self, text: str) -> str:
        return dumps(text) if self.takes_strings else self.from_text(text)

    def from_literal(self, source: str) -> str:
        """For a value that would be in quotes if it were a string."""
        value = _value(source)
        if isinstance(value, str):
            return self.from_string(value)
        return "null" if value is None else self.from_text(source.strip())


def object_schema(root: Json) -> Json:
    """The schema that has the properties: the root, or the one that the root only refers to."""
    is_reference = "$ref" in root and "properties" not in root
    return target if is_reference and isinstance(target := target_of(root, root["$ref"]), dict) else root


def property_of(root: Json, key: str) -> Any:
    schema = object_schema(root)
    properties = schema.get("properties")
    return properties[key] if isinstance(properties, dict) and key in properties else schema.get("additionalProperties")


def choices_of(schema: Json) -> list[Any] | None:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else None


def loads(text: str) -> Any:
    """None if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _leaves(schema: Any, root: Json) -> tuple[list[Json], bool]:
    """The schemas that it is made of, and whether it is no more than their union. Of too many, only a type counts."""
    leaves, waiting, seen, is_union, parts = [], [schema], set[int](), True, 0
    while waiting:
        if not isinstance(each := waiting.pop(), dict):
            leaves.append(dict[str, Any]())
        elif id(each) not in seen:
            seen.add(id(each))
            sizes = (each.get(keyword) for keyword in ("type", "enum", "$ref", *_BRANCHING))
            if (parts := parts + sum(len(own) for own in sizes if isinstance(own, list | str))) > _MOST_PARTS:
                is_typed = len(seen) == 1 and isinstance(each.get("type"), str)
                return [{"type": each["type"]} if is_typed else {}], False
            if "type" in each or not (inner := list(_branches(each, root))):
                leaves.append(each)
            else:
                is_union &= each.keys() & (_FURTHER | _LENGTHS | _CHOICES) in ({"$ref"}, {"anyOf"})
                waiting += inner
    return leaves, is_union


def _branches(schema: Json, root: Json) -> Iterator[Any]:
    if "$ref" in schema:
        yield target_of(root, schema["$ref"])
    for keyword in _BRANCHING:
        if isinstance(branches := schema.get(keyword), list):
            yield from branches


def _types(schema: Json) -> set[str]:
    declared = schema.get("type", [])
    names = {
        str(name).replace("integer", "number") for name in (declared if isinstance(declared, list) else [declared])
    }
    if (choices := choices_of(schema)) is None:
        return names
    return {kind for kind in map(_type, choices) if not names or kind in names}


def _type(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def _is_simple(schema: Json) -> bool:
    if schema.keys() & _FURTHER:
        return False
    if (choices := choices_of(schema)) is None:
        least, most = schema.get("minLength", 0), schema.get("maxLength", 1 << 30)
        return type(least) is type(most) is int and 0 <= least <= most <= 1 << 30
    # A bracket could begin the marker that ends the value.
    is_safe = all(each is None or (isinstance(each, str) and each and "<" not in each) for each in choices)
    return is_safe and len(schema.keys() & (_LENGTHS | _CHOICES)) == 1


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node


def _value(source: str) -> Any:
    """The value of JSON, or of a Python literal that JSON can hold. Nothing is run."""
    for read in (json.loads, lambda text: ast.literal_eval(_JsonWords().visit(ast.parse(text, mode="eval")))):
        try:
            return json.loads(json.dumps(read(source.strip()), allow_nan=False))
        except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
            continue
    return _NO_VALUE
