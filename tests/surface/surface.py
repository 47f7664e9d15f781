"""The public surface as plain facts, and the changes to them that would break a user.

`make surface` records the present one in released.json, unless it breaks what is there.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import yaml

import specpool
from specpool.cli.parser import build_parser
from specpool.v1 import common_pb2, gateway_pb2, worker_pb2

ROOT = Path(__file__).parents[2]
RELEASED = Path(__file__).with_name("released.json")
_SETS = ("type", "enum", "choices")  # may grow
_FLOORS, _CEILINGS = ("minimum", "exclusiveMinimum", "minLength"), ("maximum", "maxLength", "maxProperties")
_DEMANDS = ("required", "rules")  # may shrink
_KEYWORDS = (*_SETS, *_FLOORS, *_CEILINGS, "required", "pattern", "default", "const")


def present():
    values = json.loads((ROOT / "helm/specpool/values.schema.json").read_text())
    crds = [yaml.safe_load(path.read_text())["spec"] for path in sorted((ROOT / "helm/specpool/crds").iterdir())]
    facts = dict(_protos()) | dict(_flags()) | dict(_schema("values", values, values))
    for crd, version in ((own, each) for own in crds for each in own["versions"] if each["served"]):
        facts |= _schema(
            f"crd {crd['names']['kind']}.{crd['group']}/{version['name']}", version["schema"]["openAPIV3Schema"], {}
        )
    routes = re.findall(r'add_(get|post)\("([^"]+)"', (ROOT / "services/specpool/gateway/http/routes.py").read_text())
    return (
        facts | {f"sdk {name}": {} for name in specpool.__all__} | {f"http {verb} {path}": {} for verb, path in routes}
    )


def breaks(released, now):
    return [
        f"{name}: {cause}"
        for name, old in released.items()
        for cause in (["is gone"] if name not in now else _narrowed(old, now[name]))
    ]


def _narrowed(old, new):
    for key in sorted(old.keys() | new.keys()):
        before, after = old.get(key), new.get(key)
        if key in _DEMANDS:
            is_kept = set(after or ()) <= set(before or ())
        elif key in (*_SETS, *_FLOORS, *_CEILINGS, "pattern") and (before is None or after is None):
            is_kept = after is None
        elif key in _SETS:
            is_kept = set(before) <= set(after)
        else:
            is_kept = after <= before if key in _FLOORS else after >= before if key in _CEILINGS else after == before
        if not is_kept:
            yield f"{key} was {before}, and is {after}"


def _protos():
    for file in (module.DESCRIPTOR for module in (common_pb2, gateway_pb2, worker_pb2)):
        for field in (field for message in file.message_types_by_name.values() for field in message.fields):
            kind = (
                (field.message_type or field.enum_type).full_name
                if field.message_type or field.enum_type
                else field.type
            )
            group = field.containing_oneof and field.containing_oneof.name
            yield f"proto {field.full_name}", {"is": [field.number, kind, field.is_repeated, group]}
        for enum in file.enum_types_by_name.values():
            yield from ((f"proto {enum.full_name}.{value.name}", {"is": value.number}) for value in enum.values)
        for method in (method for service in file.services_by_name.values() for method in service.methods):
            ends = [method.input_type.full_name, method.output_type.full_name]
            yield f"proto {method.full_name}", {"is": [*ends, method.client_streaming, method.server_streaming]}


def commands():
    (action,) = (each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    return action.choices


def _flags():
    for name, parser in commands().items():
        yield f"cli {name}", {"required": sorted(action.dest for action in parser._actions if action.required)}
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                yield (
                    f"cli {name} {flag}",
                    {"nargs": action.nargs} | ({"choices": list(action.choices)} if action.choices else {}),
                )


def _schema(path, schema, root):
    if "$ref" in schema:
        schema = root["definitions"][schema["$ref"].rpartition("/")[2]]
    facts = {key: schema[key] for key in _KEYWORDS if key in schema}
    if isinstance(facts.get("type"), str):
        facts["type"] = [facts["type"]]
    if rules := schema.get("x-kubernetes-validations"):
        facts["rules"] = [each["rule"] for each in rules]
    yield path, facts
    children = schema.get("properties", {}) | dict(enumerate(schema.get("anyOf", ())))
    children |= {key: schema[key] for key in ("items", "additionalProperties") if isinstance(schema.get(key), dict)}
    for name, child in children.items():
        yield from _schema(f"{path}.{name}", child, root)


if __name__ == "__main__":
    if RELEASED.exists() and (found := breaks(json.loads(RELEASED.read_text()), present())):
        sys.exit("\n".join(found))
    lines = (f"{json.dumps(name)}: {json.dumps(facts, sort_keys=True)}" for name, facts in sorted(present().items()))
    RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
