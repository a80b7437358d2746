"""Reads the input of `splitfill score`, one entry at a time, however the file was saved."""

import codecs
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, BinaryIO

from splitfill.errors import InvalidRequestError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_ARCHIVES = {
    b"\x1f\x8b": "gzip",
    b"PK\x03\x04": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"PAR1\x15": "Parquet",
}
# Byte-order marks also stand inside files that were joined, and DOS ends a file with Ctrl-Z.
_MARKS = "\ufeff\x1a"
# As the server's limit on a request, at four bytes a character.
_LONGEST_ENTRY = 1 << 24

# Like surrogateescape, which cannot escape the low bytes of broken UTF-16.
codecs.register_error("splitfill", lambda error: ("\udcff", error.end))


@dataclass(frozen=True)
class Entry:
    line: int
    # A JSON object as the user wrote it, so that their fields come out to the letter; or, if it is not one, the line.
    source: str
    fields: dict[str, Any] = field(default_factory=dict)
    is_object: bool = True
    # Why it cannot be scored.
    problem: str | None = None


def text_entry(text: str, line: int = 1) -> Entry:
    return _unreadable(text, line) or Entry(line, json.dumps({"text": text}, ensure_ascii=False), {"text": text})


def read_entries(file: BinaryIO, name: str, form: str, encoding: str | None) -> Iterator[Entry]:
    try:
        yield from _entries(file, name, form, encoding)
    except UnicodeError as error:  # some decoders refuse the whole, as UTF-16's does without a byte-order mark
        raise InvalidRequestError(f"{name} cannot be read as {encoding} ({error}). Drop --encoding.") from None


def _entries(file: BinaryIO, name: str, form: str, encoding: str | None) -> Iterator[Entry]:
    suffix = PurePath(name).suffix.lower()
    if form == "auto" and suffix in _TABLE_SUFFIXES:
        raise InvalidRequestError(f"{name} is a table. Convert it to JSON Lines, or give --format lines.")
    if form == "auto" and suffix in _JSON_SUFFIXES:
        form = "jsonl"
    text, first = _decoded(file, name, encoding), True
    if form == "whole":
        yield text_entry(text.read(_LONGEST_ENTRY + 1).strip(_MARKS))
        return
    for number, raw in enumerate(_lines(text), 1):
        if not (line := raw.removesuffix("\n").strip(_MARKS)).strip():
            continue
        if first and form != "lines":
            squeezed = "".join(line[:100].split())
            if squeezed in ("[", "{") or squeezed.startswith('[{"'):
                raise InvalidRequestError(
                    f"{name} is one JSON document, not JSON Lines. Put each object on a line of its own, "
                    "as `jq -c '.[]'` does; or, if it is plain text, give --format lines."
                )
            form = "jsonl" if squeezed.startswith(('{"', "{'", "{}")) else form
        first = False
        yield _json_entry(line, number) if form == "jsonl" else text_entry(line, number)


def _decoded(file: BinaryIO, name: str, encoding: str | None) -> io.TextIOWrapper:
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    head = buffered.peek(8)[:8]
    for magic, kind in _ARCHIVES.items():
        if head.startswith(magic):
            raise InvalidRequestError(f"{name} is a {kind} file. Unpack it to text or JSON Lines; a pipe will do.")
    try:
        # It goes by the byte-order mark, or else by the zero bytes of UTF-16 and UTF-32.
        return io.TextIOWrapper(buffered, encoding or json.detect_encoding(head), "splitfill")
    except LookupError:
        raise InvalidRequestError(f"--encoding is {encoding!r}, which is unknown. Try utf-8 or cp1252.") from None


def _lines(text: io.TextIOWrapper) -> Iterator[str]:
    """Of a line that is too long, only enough to tell."""
    while line := text.readline(_LONGEST_ENTRY + 2):
        rest = line
        while len(line) > _LONGEST_ENTRY and rest and not rest.endswith("\n"):
            rest = text.readline(_LONGEST_ENTRY)
        yield line


def _json_entry(line: str, number: int) -> Entry:
    if bad := _unreadable(line, number):
        return bad
    try:
        fields = json.loads(line)
        if isinstance(fields, dict):
            return Entry(number, line.strip(), fields)
        problem = 'It is not a JSON object. Write it as {"text": ...}.'
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        problem = f"It is not valid JSON ({cause}). Fix it or, for plain text, give --format lines."
    return Entry(number, line, is_object=False, problem=problem)


def _unreadable(text: str, line: int) -> Entry | None:
    if len(text) > _LONGEST_ENTRY:
        return Entry(line, text[:1000], is_object=False, problem=f"It has over {_LONGEST_ENTRY} characters. Split it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        problem = f"The bytes at column {error.start + 1} are not text. Save it as UTF-8, or give --encoding."
        return Entry(line, text.encode(errors="replace").decode(), is_object=False, problem=problem)
    return None
