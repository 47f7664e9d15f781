"""Prompts that a user brings: JSON lines, a JSON list, or text with one prompt a line."""

import codecs
import json
from pathlib import Path
from typing import Any

from specpool.errors import StartupError
from specpool_loadgen.workloads import Request

_SHAPES = "text, or an object with prompt, messages, turns or conversations"


def read_prompts(path: Path) -> list[Request]:
    text = _read_text(path)
    lines = [(number, line.rstrip("\r")) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith('{"')
    if not is_json:
        rows = [(f"line {number}", line) for number, line in lines]
    elif text.lstrip().startswith("["):
        rows = [(f"entry {number}", row) for number, row in enumerate(_json(path, "the file", text), 1)]
    else:
        rows = [(f"line {number}", _json(path, f"line {number}", line)) for number, line in lines]
    if not rows:
        raise StartupError(f"{path} has no prompts")
    requests = []
    for where, row in rows:
        try:
            requests.append(_request(row))
        except (TypeError, KeyError, IndexError, StopIteration):
            raise StartupError(f"{path}, {where}: expected {_SHAPES}") from None
    return requests


def _request(row: Any) -> Request:
    if isinstance(row, str):
        return _question(row)
    if not isinstance(row, dict):
        raise TypeError
    row = row.get("body", row)  # OpenAI's batch format
    if "messages" in row:
        messages = [{"role": _text(each["role"]), "content": _text(each["content"])} for each in row["messages"]]
        if not messages:
            raise TypeError
        request = Request(messages=messages)
    elif "turns" in row:  # Spec-Bench and MT-Bench
        request = _question(row["turns"][0] if isinstance(row["turns"], list) else None)
    elif "conversations" in row:  # ShareGPT
        request = _question(next(turn["value"] for turn in row["conversations"] if turn["from"] in ("human", "user")))
    elif isinstance(row["prompt"], list) and row["prompt"] and all(type(token) is int for token in row["prompt"]):
        request = Request(row["prompt"])
    else:
        request = Request(_text(row["prompt"]))
    if (max_tokens := row.get("max_tokens")) is None:
        return request
    if type(max_tokens) is not int or max_tokens < 1:
        raise TypeError
    return Request(request.prompt, request.messages, {"max_tokens": max_tokens})


def _question(text: Any) -> Request:
    return Request(messages=[{"role": "user", "content": _text(text)}])


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        return raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8 text: {error}") from error


def _json(path: Path, where: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise StartupError(f"{path}, {where}: not valid JSON: {error}") from error
