"""Parsers for the values of flags."""

import contextlib
import json
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from specpool.limits import MAX_SPECULATION
from specpool.models.lora_module import LoraModule

Value = TypeVar("Value")

MODEL_HELP = "a Hugging Face name, s3://BUCKET/PREFIX or a folder"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


def whole_number(least: int, most: int = (1 << 31) - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]+", text) or not least <= int(text) <= most:
            raise ArgumentTypeError(f"expected a whole number from {least} to {most}, not {text!r}")
        return int(text)

    return parse


def scaled(least: int, most: int = (1 << 31) - 1) -> Callable[[str], int]:
    """With vLLM's suffixes: 32k is 32,000, and 32K is 32,768."""

    def parse(text: str) -> int:
        if match := re.fullmatch(r"([0-9]{1,30})([KMGT]?)|([0-9]{1,30}(?:\.[0-9]{1,30})?)([kmgt])", text.strip()):
            base, digits, suffix = (1024, match[1], match[2]) if match[1] else (1000, match[3], match[4])
            if least <= (number := int(Decimal(digits) * base ** " KMGT".index(suffix.upper() or " "))) <= most:
                return number
        raise ArgumentTypeError(f"expected a whole number from {least} to {most}, such as 8192 or 8K, not {text!r}")

    return parse


count, port, tokens = whole_number(1), whole_number(0, 65535), scaled(1)


def context_length(text: str) -> int | None:
    return None if text.strip().lower() in ("auto", "-1") else scaled(2)(text)


def dtype(text: str) -> str:
    return {"half": "float16", "float": "float32"}.get(text, text)


def json_object(text: str) -> dict[str, Any]:
    expected = f"expected a JSON object, not {text!r:.100}"
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"{expected}: {error}") from None
    if not isinstance(fields, dict):
        raise ArgumentTypeError(expected)
    return fields


def sampling_defaults(text: str) -> str:
    """It stays JSON, which `serve` hands on to its gateway."""
    for name in json_object(text):
        if name not in _SAMPLING:
            raise ArgumentTypeError(f"it has no key {name!r:.100}, only {', '.join(_SAMPLING)}")
    return text


def several(parse: Callable[[str], Value]) -> Callable[[str], list[Value]]:
    """For a list with commas."""
    return lambda text: list(dict.fromkeys(parse(each.strip()) for each in text.split(",")))


def lora_module(text: str) -> LoraModule:
    try:
        return LoraModule.parse(text)
    except ValueError as error:
        raise ArgumentTypeError(f"expected NAME=PATH or a JSON object, not {text!r}: {error}") from None


def _number(expected: str, fits: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if fits(float(text)):
                return float(text)
        raise ArgumentTypeError(f"expected {expected}, not {text!r}")

    return parse


share = _number("a number from 0 to 1", lambda value: 0 <= value <= 1)
part = _number("a number above 0 and at most 1", lambda value: 0 < value <= 1)
positive = _number("a number above 0", lambda value: 0 < value < math.inf)
seconds = _number("a number of seconds above 0", lambda value: 0 < value < math.inf)


def seconds_or_zero(text: str) -> float:
    return 0 if re.fullmatch(r"0+(\.0*)?", text) else seconds(text)


def size(text: str) -> int:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:([KMGT])(i?))?B?", text, re.IGNORECASE)
    if match:
        number, unit, binary = match.groups()
        if size_bytes := int(float(number) * (1024 if binary else 1000) ** " KMGT".index((unit or " ").upper())):
            return size_bytes
    raise ArgumentTypeError(f"expected a size such as 512MiB or 4GiB, not {text!r}")


def size_or_zero(text: str) -> int:
    return 0 if re.fullmatch(r"0+(\.0+)? ?([KMGT]i?)?B?", text, re.IGNORECASE) else size(text)


def speculation(text: str) -> int | str:
    if text in ("auto", "off"):
        return text
    if re.fullmatch(r"[0-9]+", text) and int(text) <= MAX_SPECULATION:
        return int(text)
    raise ArgumentTypeError(f"expected auto, off, or a number from 0 to {MAX_SPECULATION}, not {text!r}")


def fixed_k(speculation: int | str) -> int | None:
    return speculation if isinstance(speculation, int) else 0 if speculation == "off" else None


def vocabulary(text: str) -> int | Path:
    """A number of tokens, or a file."""
    return count(text) if re.fullmatch(r"[-+]?[0-9]*", text) else Path(text).expanduser().absolute()


def device(text: str) -> str:
    if re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", text):
        return text
    raise ArgumentTypeError(f"expected auto, cpu, cuda or cuda:N, not {text!r}")


def path(text: str) -> str:
    """An unset variable in a script must not pass for a flag that was left out."""
    if not text:
        raise ArgumentTypeError("a path cannot be empty")
    return text


def origins(text: str) -> list[str]:
    """In the form that browsers send: lower case, without a slash or the scheme's own port."""
    pattern = r"\*|null|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]+)?/?"
    found = _names(text, pattern, "an origin such as https://app.example, without a path")
    return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", each.removesuffix("/")) for each in found]


def hosts(text: str) -> list[str]:
    found = _names(text, r"\*|[a-z0-9._-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*", "a host's name, without a scheme or a port")
    return [each.removesuffix(".") for each in found]


def _names(text: str, pattern: str, expected: str) -> list[str]:
    """One name, or a JSON list of them."""
    try:
        names = json.loads(text) if text.lstrip().startswith("[") else [text]
    except ValueError:
        names = [text]
    for name in names:
        if not (isinstance(name, str) and re.fullmatch(pattern, name.lower())):
            raise ArgumentTypeError(f"expected {expected}, not {name!r}")
    return [name.lower() for name in names]


def logit_bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ArgumentTypeError(f"expected TOKEN_ID=BIAS, not {text!r}") from None
