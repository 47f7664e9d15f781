"""From a JSON schema as callers write it to one that llguidance enforces."""

import functools
import json

from specpool.gateway.schemas.compiler import Compiler
from specpool.gateway.schemas.faults import settle
from specpool.gateway.schemas.nodes import check_size
from specpool.gateway.schemas.rewrites import rewrite

_KEPT_SCHEMAS = 64


@functools.lru_cache(_KEPT_SCHEMAS)
def expression_for(text: str, *, strict: bool) -> str:
    """Returns the schema as an expression in Lark's syntax, or raises a SchemaError."""
    root, compiler = json.loads(text), Compiler(strict=strict)
    check_size(root)
    rewrite(root, compiler)
    settle(root, compiler)
    return compiler.expression(root)
