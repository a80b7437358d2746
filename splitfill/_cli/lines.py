"""An entry and its result as a line of JSON."""

import json
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import orjson

from splitfill._cli.entries import Entry
from splitfill._rows import Options, Result


@dataclass(frozen=True)
class Layout:
    # The field that is added to each entry.
    field: str
    model: str
    options: Options
    # Parquet cannot keep an entry to the letter, so a checksum tells a rerun which one a result is about.
    with_checksum: bool = False
    with_fields: bool = True

    @cached_property
    def origin(self) -> dict[str, Any]:
        """In every result, so that no file mixes results that mean different things."""
        chosen = {name: value for name, value in vars(self.options).items() if value != getattr(Options, name)}
        return {"model": self.model} | ({"options": chosen} if chosen else {})

    def admit(self, entry: Entry) -> Entry:
        if self.field not in entry.fields:
            return entry
        problem = f"It already has a field {self.field!r}. Choose another --output-field."
        return replace(entry, is_object=False, problem=problem)

    def line(self, entry: Entry, result: Result) -> bytes:
        return self.opening(entry) + orjson.dumps(result)[1:] + b"}\n"

    def known(self, entry: Entry) -> dict[str, Any]:
        known = self.origin if entry.is_object else self.origin | {"input": entry.source}
        return known | {"checksum": zlib.crc32(entry.source.encode())} if self.with_checksum else known

    def opening(self, entry: Entry) -> bytes:
        """All of an entry's line that is known before it is scored."""
        kept = "{"
        if entry.is_object and self.with_fields:
            kept = entry.source[:-1].rstrip() + ("," if entry.fields else "")
        return kept.encode() + orjson.dumps({self.field: self.known(entry)})[1:-2] + b","

    def result_in(self, line: bytes, entry: Entry) -> Result | None:
        """None if the line is not about this entry, model and options."""
        if not line.startswith(opening := self.opening(entry)):
            return None
        try:
            result: Result = json.loads(b"{" + line[len(opening) :].rstrip()[:-1])
        except ValueError:
            return None
        is_result = not result.keys().isdisjoint(("total_logprob", "continuations", "error"))
        return result if is_result and "options" not in result else None
