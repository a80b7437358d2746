"""Reads plain text and JSON Lines, one entry at a time, however the file was saved."""

import codecs
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import pyarrow as pa

from splitfill.errors import InvalidRequestError

# Byte-order marks also stand inside files that were joined, and DOS ends a file with Ctrl-Z.
MARKS = "\ufeff\x1a"
# As the server's limit on a request, at four bytes a character.
LONGEST_ENTRY = 1 << 24
# How a file begins. pzstd begins with a frame that is skipped.
_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"PAR1\x15": "Parquet", b"PK\x03\x04": "zip"}
_MAGIC |= {b"\xfd7zXZ": "xz", b"BZh91AY": "bzip2", b"\xff\xff\xff\xff": "Arrow", b"\x50\x2a\x4d\x18": "zstd"}

# Like surrogateescape, which cannot escape the low bytes of broken UTF-16.
codecs.register_error("splitfill", lambda error: ("\udcff", error.end))


@dataclass(slots=True)
class Entry:
    line: int
    # A JSON object as the user wrote it, so that their fields come out to the letter; or, if it is not one, the line.
    source: str
    fields: dict[str, Any] = field(default_factory=dict)
    is_object: bool = True
    # Why it cannot be scored.
    problem: str | None = None
    file: str = ""
    unit: str = "Line"

    @property
    def place(self) -> str:
        return f"{self.file}: {self.unit} {self.line}".removeprefix(": ")


def text_entry(text: str, line: int = 1) -> Entry:
    return unreadable(text, line) or Entry(line, json.dumps({"text": text}, ensure_ascii=False), {"text": text})


def unpacked(file: BinaryIO, name: str) -> io.BufferedReader:
    buffered: io.BufferedReader = io.BufferedReader(file)  # type: ignore[arg-type]
    head = buffered.peek(8)
    kind = next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), None)
    if kind in ("gzip", "zstd"):
        return io.BufferedReader(pa.CompressedInputStream(buffered, kind))
    if kind == "Parquet":
        raise InvalidRequestError(f"{name} is Parquet, but is cut short or comes through a pipe. Give the whole file.")
    if kind:
        raise InvalidRequestError(f"{name} is in {kind} format. Save or unpack it as JSON Lines, Parquet, CSV or text.")
    return buffered


def decoded(file: io.BufferedReader, encoding: str | None) -> io.TextIOWrapper:
    try:
        # It goes by the byte-order mark, or else by the zero bytes of UTF-16 and UTF-32.
        return io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(8)[:8]), "splitfill")
    except LookupError:
        raise InvalidRequestError(f"--encoding is {encoding!r}, which is unknown. Try utf-8 or cp1252.") from None


def whole_entry(text: io.TextIOWrapper) -> Entry:
    return text_entry(text.read(LONGEST_ENTRY + 1).strip(MARKS))


def line_entries(text: io.TextIOWrapper, name: str, form: str) -> Iterator[Entry]:
    """With the form `auto`, the first line decides between `jsonl` and `lines`."""
    first = True
    for number, raw in enumerate(lines(text), 1):
        if not (line := raw.removesuffix("\n").strip(MARKS)).strip():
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


def lines(text: io.TextIOWrapper) -> Iterator[str]:
    """Of a line that is too long, only enough to tell."""
    while line := text.readline(LONGEST_ENTRY + 2):
        rest = line
        while len(line) > LONGEST_ENTRY and rest and not rest.endswith("\n"):
            rest = text.readline(LONGEST_ENTRY)
        yield line


def _json_entry(line: str, number: int) -> Entry:
    if bad := unreadable(line, number):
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


def unreadable(text: str, line: int) -> Entry | None:
    if len(text) > LONGEST_ENTRY:
        return Entry(line, text[:1000], is_object=False, problem=f"It has over {LONGEST_ENTRY} characters. Split it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        problem = f"The bytes at column {error.start + 1} are not text. Save it as UTF-8, or give --encoding."
        return Entry(line, text.encode(errors="replace").decode(), is_object=False, problem=problem)
    return None
