"""Finds the keywords that llguidance cannot enforce, and names them or relaxes them."""

import bisect
import re
from collections.abc import Sequence
from typing import NamedTuple

from specpool.gateway.schemas.compiler import Compiler
from specpool.gateway.schemas.nodes import Node, SchemaError, members, nodes, required

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
# The keywords that a schema still compiles without.
_SUSPECTS = frozenset(
    """$schema $ref $dynamicRef $dynamicAnchor $recursiveRef $recursiveAnchor not if then else
    pattern format minLength maxLength minimum maximum exclusiveMinimum exclusiveMaximum multipleOf
    minItems maxItems uniqueItems contains minContains maxContains unevaluatedItems
    minProperties maxProperties patternProperties propertyNames unevaluatedProperties
    dependencies dependentRequired dependentSchemas oneOf""".split()  # noqa: SIM905
)
_PATTERNS = "a pattern must be a valid regular expression without look-around, back-references or word boundaries"
_REASONS = {
    "pattern": _PATTERNS,
    "patternProperties": f"no key may match two of them, and {_PATTERNS}",
    "oneOf": "a value might fit two of its options; use anyOf, or give each option a property with a const of its own",
    "$ref": "it must point into this schema, and have no keywords beside it if it is recursive",
    "format": "it is not a known one; remove it, or add a pattern that defines it",
    "type": f"a type is one of {', '.join(_TYPES)}",
    "required": "it must be a list of names",
}
_REGEX_PIECES = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)


class _Use(NamedTuple):
    path: str
    node: Node
    keyword: str


def settle(root: Node, compiler: Compiler) -> None:
    """Leaves a schema that compiles, or raises."""
    while fault := compiler.fault(root):
        uses = _suspects(root)
        if not (culprit := _first_to_fail(root, uses, compiler)):
            raise SchemaError(_malformed_property(root) or f"cannot be used: {fault}")
        is_impossible = "Unsatisfiable" in fault
        if compiler.strict or is_impossible:
            path, node, keyword = culprit
            value = "" if isinstance(node[keyword], dict | list) else f" {node[keyword]!r:.80}"
            reason = fault if is_impossible else _REASONS.get(keyword, "remove it")
            raise SchemaError(f"has {keyword}{value} at {path:.200}, which cannot be enforced: {reason}")
        # A search for each would take too long where a generator has made the same fault many times.
        for use in [use for use in uses if use is culprit or _fails_likewise(use, culprit, compiler)]:
            _relax(use)


def _suspects(root: Node) -> list[_Use]:
    uses = (_Use(path, node, keyword) for path, node in nodes(root) for keyword in node)
    suspects = (use for use in uses if use.keyword in _SUSPECTS or _is_malformed(use))
    # A $ref must not be blamed for what it leads to, nor a oneOf for the lack of what tells its options apart.
    return sorted(suspects, key=lambda use: (use.keyword != "$ref", use.keyword == "oneOf"))


def _is_malformed(use: _Use) -> bool:
    value = use.node[use.keyword]
    if use.keyword == "type":
        return any(name not in _TYPES for name in (value if isinstance(value, list) else [value]))
    return use.keyword == "required" and value != required(use.node)


def _first_to_fail(root: Node, uses: Sequence[_Use], compiler: Compiler) -> _Use | None:
    """Bisects for the first use with which the schema fails. None if it fails without any of them."""

    def fails_with(count: int) -> bool:
        originals = [(use.node, dict(use.node)) for use in uses[count:]]
        for use in uses[count:]:
            _remove(use)
        fault = compiler.fault(root)
        for node, original in originals:
            node.clear()
            node.update(original)
        return bool(fault)

    if fails_with(0):
        return None
    return uses[bisect.bisect_left(range(len(uses)), True, lo=1, key=fails_with) - 1]


def _fails_likewise(use: _Use, culprit: _Use, compiler: Compiler) -> bool:
    if use.keyword != culprit.keyword:
        return False
    value = use.node[use.keyword]
    if use.keyword == "$ref":  # it means nothing alone
        return use.node == culprit.node
    alone = dict.fromkeys(value, True) if isinstance(value, dict) else value
    return bool(compiler.fault({use.keyword: alone}))


def _relax(use: _Use) -> None:
    value = use.node[use.keyword]
    if use.keyword == "pattern" and isinstance(value, str) and (rest := _without_assertions(value)) != value:
        use.node["pattern"] = rest
    else:
        _remove(use)


def _remove(use: _Use) -> None:
    value = use.node.pop(use.keyword)
    if use.keyword == "oneOf":
        use.node.setdefault("anyOf", value)
    elif use.keyword == "patternProperties":
        use.node.pop("additionalProperties", None)  # which would otherwise apply to the patterns' keys


def _without_assertions(pattern: str) -> str:
    """It matches all that it did, less the conditions of look-arounds and word boundaries."""
    kept, depth = [], 0
    for piece in _REGEX_PIECES.findall(pattern):
        if depth or piece.startswith("(?"):
            depth += piece.startswith("(") - (piece == ")")
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    return "".join(kept)


def _malformed_property(root: Node) -> str | None:
    for path, node in nodes(root):
        for name, value in members(node, "properties").items():
            if not isinstance(value, dict | bool):
                return f"has {value!r:.40} for the property {name!r:.80} at {path:.200}, where a schema belongs"
    return None
