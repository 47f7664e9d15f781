"""The records of a CSV or TSV file, whose columns are named as a JSON record's keys are."""

import ast
import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from specpool_loadgen.prompt_files.records import FIELDS, NESTED, PLURALS, Row, RowError, field_name

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_MOST_TITLE_ROWS = 10


def has_header(text: str) -> bool:
    """For a file whose name does not say. Spreadsheets give tab-separated text the suffix .txt."""
    first = text.lstrip("\n").partition("\n")[0].strip()
    cells = first.split("\t") if "\t" in first else re.split(r"[,;](?! )", first)
    return len(cells) > 1 and any(_column(cell.strip('"')) in FIELDS for cell in cells)


def rows(text: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    found = [(*header, separator) for separator in _SEPARATORS if (header := _header(text, separator))]
    if not found:
        yield from _headless(text)
        return
    # A title above the header may be one of the names too, so the widest comes first.
    header_line, names, separator = max(found, key=lambda each: len(each[1]))
    if twice := next((name for name in (*FIELDS, "max_tokens") if names.count(name) > 1), None):
        raise RowError(f"line {header_line}", f"two columns are named {twice}; keep one")
    # With one column, a comma is only a comma.
    for line, cells in _read(text, separator if len(names) > 1 else _NO_SEPARATOR, header_line):
        if list(map(_column, cells)) == names:  # as in files that have been joined
            continue
        if any(cell for cell, name in itertools.zip_longest(cells, names) if name is None):
            cause = f"{len(cells)} cells under {len(names)} columns; put quotes around text that has {separator!r}"
            raise RowError(f"line {line}", cause)
        record = {name: _parsed(name, cell) for name, cell in zip(names, cells, strict=False) if cell}
        if not record.keys() & FIELDS:
            raise RowError(f"line {line}", f"the {next(name for name in FIELDS if name in names)} cell is empty")
        yield Row(f"line {line}", record)


def _header(text: str, separator: str) -> tuple[int, list[str]] | None:
    """Only a title, with one cell to a row, may stand above it. A prompt's commas do not make it a header."""
    with contextlib.suppress(RowError):
        for number, (line, cells) in enumerate(itertools.islice(_read(text, separator), _MOST_TITLE_ROWS)):
            is_prose = number > 0 and separator == "," and ", " in text.split("\n", line)[line - 1]
            if set(names := list(map(_column, cells))) & set(FIELDS) and not is_prose:
                return line, names
            if sum(map(bool, cells)) > 1:
                break
    return None


def _column(cell: str) -> str:
    return PLURALS.get(field_name(cell), field_name(cell))


def _headless(text: str) -> Iterator[Row]:
    """One prompt a line, unless every line has the same columns, of which any could be meant."""
    for separator in _SEPARATORS:
        try:
            table = list(_read(text, separator))
        except RowError:
            continue
        widths, is_numbered = {len(cells) for _, cells in table}, all(cells[0].isdigit() for _, cells in table[1:])
        is_prose = separator + " " in text.lstrip().partition("\n")[0] and not is_numbered
        if len(table) > 1 and len(widths) == 1 and widths != {1} and not is_prose:
            line, cells = table[0]
            raise RowError(f"line {line}", f"expected a column named one of {', '.join(FIELDS)}; it has {cells!r:.100}")
    try:
        lines = [(line, cells[0]) for line, cells in _read(text, _NO_SEPARATOR)]
    except RowError:  # then its quotes are part of the prompts
        lines = [(line, prompt) for line, prompt in enumerate(text.split("\n"), 1) if prompt.strip()]
    yield from (Row(f"line {line}", prompt) for line, prompt in lines)


def _read(text: str, separator: str, after: int = 0) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line on which it starts."""
    lines = itertools.islice(io.StringIO(text, newline=""), after, None)
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), after + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, [cell.strip() for cell in cells]
            line = after + reader.line_num + 1
    except csv.Error:
        raise RowError(f"line {line}", 'a quote is not closed where its cell ends; in text, write it as ""') from None


def _parsed(name: str, cell: str) -> Any:
    """A list in a cell is JSON, or Python's spelling of it, which pandas writes."""
    for parse in (json.loads, ast.literal_eval) if name in NESTED else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return json.loads(json.dumps(parse(cell)))
    return cell
