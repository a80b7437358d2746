"""The JSON Lines that `splitfill score` writes: one line for each entry, which is how a rerun finds its place."""

import fcntl
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, BinaryIO

import orjson

from splitfill._cli.entries import Entry
from splitfill._cli.scoring import Result, Tally
from splitfill.errors import InvalidRequestError


@dataclass(frozen=True)
class Layout:
    # The field that is added to each entry.
    field: str
    # In every result: the model and the options, so that no file mixes results that mean different things.
    origin: dict[str, Any]

    def admit(self, entry: Entry) -> Entry:
        if self.field not in entry.fields:
            return entry
        problem = f"It already has a field {self.field!r}. Choose another --output-field."
        return replace(entry, is_object=False, problem=problem)

    def line(self, entry: Entry, result: Result) -> bytes:
        return self._opening(entry) + orjson.dumps(result)[1:] + b"}\n"

    def resume(self, file: BinaryIO, entries: Iterator[Entry], done: Tally) -> Iterator[Entry]:
        """Passes over the entries that the file has results for. It changes the file only to drop a torn last line."""
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidRequestError(f"Another run is writing {file.name}. Wait for it, or stop it.") from None
        except OSError:
            pass  # some network file systems have no locks
        file.seek(0)
        for number, line in enumerate(file, 1):
            entry = next(entries, None)
            if entry and (opening := self._opening(entry)).startswith(line[: len(opening)]):
                if not line.endswith(b"\n"):
                    file.truncate(file.tell() - len(line))
                    return chain([entry], entries)
                try:
                    done.add(entry, json.loads(line)[self.field])
                    continue
                except ValueError:
                    pass
            raise InvalidRequestError(
                f"Line {number} of {file.name} is not a result of this input, model and options, so the run cannot "
                "go on from it. Choose another --output, or delete the file to start again."
            )
        return entries

    def _opening(self, entry: Entry) -> bytes:
        """All of an entry's line that is known before it is scored."""
        kept = entry.source[:-1].rstrip() + ("," if entry.fields else "") if entry.is_object else "{"
        known = self.origin if entry.is_object else self.origin | {"input": entry.source}
        return kept.encode() + orjson.dumps({self.field: known})[1:-2] + b","
