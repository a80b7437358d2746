"""Reads CSV and TSV. Every cell is text, so that 007 stays 007.

pyarrow parses the rows. It would let one stray quote swallow the rest of the file, so it gets only those whose quotes
are in order, a few hundred at a time.
"""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
from pyarrow import csv as arrow_csv

from splitfill._cli.entries import LONGEST_ENTRY, MARKS, Entry, lines, unreadable
from splitfill._rows import LIST_FIELDS
from splitfill.errors import InvalidRequestError

_DELIMITERS = ",;\t|"
# For a table of one column, whose cells spreadsheets may leave unquoted whatever commas they have.
_NO_DELIMITER = "\x1f"
# Titles and notes may stand above the header.
_HEADER_LINES = 20
_CHUNK_ROWS, _CHUNK_CHARS = 256, 1 << 20


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    # Whether it has a space after each delimiter, as people type it.
    spaced: bool


def table_entries(text: io.TextIOWrapper, name: str, form: str, scored_fields: Sequence[str]) -> Iterator[Entry]:
    text.reconfigure(newline="")  # a line end inside a cell is part of it
    numbered = enumerate(lines(text), 1)
    if not (header := _header(numbered, name, form, scored_fields)):
        return
    records = _records(numbered, header.delimiter)
    while True:
        chunk, chars = [], 0
        for record in islice(records, _CHUNK_ROWS):
            chunk.append(record)
            if (chars := chars + len(record.source)) >= _CHUNK_CHARS:
                break
        if not chunk:
            return
        yield from _parsed(chunk, header)


def _header(numbered: Iterator[tuple[int, str]], name: str, form: str, scored_fields: Sequence[str]) -> _Header | None:
    """The first line that names a column to score, and the delimiter by which it does."""
    first = ""
    for number, line in islice(numbered, _HEADER_LINES):
        line = line.strip(MARKS + "\r\n")[: csv.field_size_limit()]
        first = first or line.strip(_DELIMITERS + " ")
        for delimiter in "\t" * (form == "tsv") + _DELIMITERS:
            names = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            if {*names, *map(str.lower, names)}.isdisjoint(scored_fields):
                continue
            if bad := unreadable(line, number):
                raise InvalidRequestError(f"The header of {name} cannot be read. {bad.problem}")
            if twice := next((each for each in names if each and names.count(each) > 1), None):
                raise InvalidRequestError(f"{name} has two columns named {twice!r}. Rename one.")
            spaced = line.count(f"{delimiter} ") == len(names) - 1
            return _Header(names, delimiter if len(names) > 1 else _NO_DELIMITER, spaced)
    if not first:
        return None
    raise InvalidRequestError(
        f"{name} has no column {' or '.join(scored_fields)}: it begins {first[:200]!r}. Name the one to score with "
        "--input-field, add a header, or give --format lines."
    )


def _records(numbered: Iterator[tuple[int, str]], delimiter: str) -> Iterator[Entry]:
    """Each row as it is written, with the number of its first line."""
    opened, mark = r'"(?:[^"]++|"")*+', re.escape(delimiter)
    cell = rf'(?:{opened}"|(?!")[^{mark}\r\n]*+)'
    ends, goes_on = (re.compile(rf"(?:{cell}{mark})*+{last}").fullmatch for last in (rf"{cell}\r?\n?", opened))
    for number, line in numbered:
        pieces, chars = [line := line.strip(MARKS)], len(line)
        while '"' in line and goes_on(line) and (following := next(numbered, None)):
            line = f'"{following[1]}'
            if chars <= LONGEST_ENTRY:
                pieces.append(following[1])
                chars += len(following[1])
        if not (source := "".join(pieces).rstrip("\r\n")).strip():
            continue
        if bad := unreadable(source, number):
            yield bad
        elif '"' in line and not ends(line):
            problem = "A quote opens a cell and does not end it. Quote the whole cell, and double the quotes inside it."
            reach = f" It takes in the next {len(pieces) - 1} lines." if len(pieces) > 1 else ""
            yield Entry(number, source, is_object=False, problem=problem + reach)
        else:
            yield Entry(number, source)


def _parsed(records: list[Entry], header: _Header) -> Iterator[Entry]:
    names, delimiter, spaced = header
    sound = [record for record in records if not record.problem]

    def misshapen(row: arrow_csv.InvalidRow) -> str:
        record = sound[row.number - 1]
        record.is_object = False
        record.problem = f"It has {row.actual_columns} cells, but the header has {row.expected_columns}."
        return "skip"

    data, keys = "".join(f"{record.source}\n" for record in sound).encode(), list(map(str, range(len(names))))
    rows: Iterator[tuple[str, ...]] = iter(())
    if data:
        table = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=keys),
            arrow_csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=misshapen),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        )
        rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
    for record in records:
        if record.problem:
            if record.source.strip(delimiter + " "):
                yield record
        elif any(map(str.strip, cells := next(rows))):  # spreadsheets save empty rows too
            if spaced and any(cell.startswith(" ") for cell in cells[1:]):
                problem = "A space follows a delimiter, as in the header, and may or may not be text. Remove those."
                yield Entry(record.line, record.source, is_object=False, problem=problem)
                continue
            # pandas saves its index under no name, and spreadsheets the empty columns that were ever touched.
            named = zip(names, cells, strict=True)
            row = {name or f"Unnamed: {at}": cell for at, (name, cell) in enumerate(named) if name or cell}
            yield Entry(record.line, json.dumps(row, ensure_ascii=False), _fields(row))


def _fields(row: dict[str, str]) -> dict[str, object]:
    """A spreadsheet's header may say Text for text."""
    row = {name.lower(): cell for name, cell in row.items()} | row
    fields: dict[str, object] = dict(row)
    for name in row.keys() & LIST_FIELDS:
        fields[name] = row[name] or None
        if row[name].startswith("["):
            with suppress(ValueError, RecursionError):
                fields[name] = json.loads(row[name])
        if name not in ("tools", "messages") and isinstance(fields[name], str):
            fields[name] = {}  # so that it is refused, and not scored as the text that it is
    return fields
