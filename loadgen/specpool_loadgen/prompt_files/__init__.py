"""Prompts that a user brings: JSON, JSON lines, a table, or text with one prompt a line."""

import codecs
import logging
from collections.abc import Iterable
from pathlib import Path

from specpool.errors import StartupError
from specpool_loadgen.prompt_files import documents, tables
from specpool_loadgen.prompt_files.records import Row, RowError, request_of
from specpool_loadgen.workloads import Request

logger = logging.getLogger(__name__)


def read_prompts(path: Path) -> list[Request]:
    try:
        read = [request_of(row) for row in _rows(path.suffix.lower(), _decoded(path.read_bytes()))]
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except RowError as error:
        raise StartupError(f"{path}, {error}") from None
    if not (requests := [request for request in read if request]):
        raise StartupError(f"{path} has no prompts")
    if unasked := len(read) - len(requests):
        logger.warning("%s: left out %d conversations that have no turn from the user", path, unasked)
    return requests


def _rows(suffix: str, text: str) -> Iterable[Row]:
    if suffix in (".json", ".jsonl", ".ndjson") or documents.looks_like_json(text):
        return documents.rows(text)
    if suffix in (".csv", ".tsv", ".tab") or tables.has_header(text):
        return tables.rows(text)
    return (Row(f"line {n}", line.rstrip("\r")) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def _decoded(raw: bytes) -> str:
    """With every line ended by a line feed."""
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = raw.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise RowError(f"line {line}", "not UTF-8 text; save the file as UTF-8") from None
    text = text if "\n" in text else text.replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise RowError(f"line {line}", "not UTF-8 text, as it has a NUL character; save the file as UTF-8")
    return text.replace("\n\ufeff", "\n")  # as in files that have been joined
