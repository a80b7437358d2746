"""The files that `splitfill score` writes.

Results go to a hidden journal, a line for each entry, which is how a rerun finds its place. Once it has them all, the
output appears by one rename. So a file under the output's name is whole.
"""

import fcntl
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from splitfill._cli import parquet_output
from splitfill._cli.entries import Entry, unpacked
from splitfill._cli.lines import Layout
from splitfill._cli.sources import CODECS, PARQUET_SUFFIXES, Task, format_suffix
from splitfill._cli.terminal import note, warn
from splitfill._rows import Result
from splitfill.errors import InvalidRequestError

# Names that promise a format which is not written.
_FOREIGN_SUFFIXES = (".csv", ".tsv", ".xlsx", ".arrow", ".feather", ".zip", ".xz", ".bz2", ".lz4")
_Seen = Callable[[Entry, Result], None]


class Output(ExitStack):
    """JSON Lines to standard output, a pipe or a device, which cannot be resumed."""

    def __init__(self, task: Task, layout: Layout) -> None:
        super().__init__()
        self._task, self._layout = task, layout
        self._file: BinaryIO = sys.stdout.buffer

    def resume(self, entries: Iterator[Entry], seen: _Seen) -> Iterator[Entry] | None:
        """Opens the output, and passes over the entries that it has results for. None if it is finished."""
        if self._task.output:
            self._file = self.enter_context(self._task.output.open("wb"))
        return entries

    def admit(self, entry: Entry) -> Entry:
        return self._layout.admit(entry)

    def write(self, entry: Entry, result: Result) -> None:
        self._file.write(self._layout.line(entry, result))
        self._file.flush()

    def finish(self) -> None:
        """Every entry has been written."""


def output_of(task: Task, layout: Layout) -> Output:
    return _File(task, layout) if _is_file(task.output) else Output(task, layout)


def check_output(task: Task, field: str) -> None:
    """Refuses what can be refused before a model starts."""
    if not (path := task.output) or not _is_file(path) or _holds_json_lines(path):
        return
    suffix = format_suffix(path)
    if suffix in _FOREIGN_SUFFIXES:  # scripts rely on any name being taken
        warn(f"{path} will hold JSON Lines, whatever its name says. For a table, end the name in .parquet.")
    if suffix in PARQUET_SUFFIXES and path.suffix.lower() in CODECS:
        raise InvalidRequestError(f"--output is {path}. End its name in .jsonl, .jsonl.gz, .jsonl.zst or .parquet.")
    if not task.in_folder:
        path.resolve().parent.stat()
        if suffix in PARQUET_SUFFIXES:
            parquet_output.input_schema(task, field)


def _is_file(path: Path | None) -> bool:
    if path is None or path.parent in (Path("/dev"), Path("/dev/fd")):  # /dev/stdout may lead to a file
        return False
    return path.is_file() or not path.exists()


def _holds_json_lines(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(1) == b"{"
    return False


class _File(Output):
    def __init__(self, task: Task, layout: Layout) -> None:
        assert task.output
        self._path = path = task.output.resolve()
        self._journal = path.with_name(f".{path.name}.partial")
        suffix = task.output.suffix.lower()
        self._codec, self._is_parquet = CODECS.get(suffix), suffix in PARQUET_SUFFIXES
        # Release 0.1 wrote plain JSON Lines under any name.
        if (self._codec or self._is_parquet) and _holds_json_lines(path):
            note(f"{task.output} holds plain JSON Lines, and goes on as that.")
            self._codec, self._is_parquet, self._journal = None, False, path
        self._schema = parquet_output.input_schema(task, layout.field) if self._is_parquet else None
        super().__init__(task, replace(layout, with_checksum=self._is_parquet, with_fields=self._schema is None))

    def resume(self, entries: Iterator[Entry], seen: _Seen) -> Iterator[Entry] | None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._locked(self._journal, "a+b")
        self.callback(self._drop_empty_journal)
        with suppress(OSError):
            shutil.copymode(self._path, self._journal)  # an output that was private stays so
        if self._journal == self._path or not (self._path.exists() and self._path.stat().st_size):
            rest = self._replay(self._file, self._journal, entries, seen)
            self._file.truncate()
            if self._journal != self._path:
                self._path.unlink(missing_ok=True)
            return rest
        # The output is from a run that was finished, or one whose input has grown since. Only then does it change.
        stored, packed = self._locked(self._path, "rb"), self._codec or self._is_parquet

        def copied(entry: Entry, result: Result) -> None:
            self._file.write(self._layout.line(entry, result))
            seen(entry, result)

        self._file.truncate(0)
        try:
            if self._is_parquet:
                self._replay_parquet(entries, copied)
            else:
                lines = unpacked(stored, str(self._path)) if packed else stored
                entries = self._replay(lines, self._path, entries, copied if packed else seen)
            following = next(entries, None)
        except BaseException:
            self._file.truncate(0)
            raise
        if following is None:
            self._file.truncate(0)
            return None
        if packed:
            self._sync()
            self._path.unlink()
        else:
            self._path.replace(self._journal)
            self._file = self.enter_context(self._journal.open("ab"))
            self._file.truncate(stored.tell())
        return chain([following], entries)

    def finish(self) -> None:
        if not (self._codec or self._is_parquet):
            self._sync()
            self._journal.replace(self._path)
            return
        packed = self._path.with_name(f".{self._path.name}.packing")
        self._file.seek(0)
        try:
            packed.touch(self._journal.stat().st_mode)
            if self._is_parquet:
                parquet_output.write(packed, self._file, self._task, self._layout, self._schema)
            else:
                with pa.CompressedOutputStream(str(packed), self._codec) as stream:
                    shutil.copyfileobj(self._file, stream, 1 << 20)
            with packed.open("rb") as file:
                os.fsync(file)
            packed.replace(self._path)
        finally:
            packed.unlink(missing_ok=True)
        self._journal.unlink()

    def _replay(self, file: BinaryIO, path: Path, entries: Iterator[Entry], seen: _Seen) -> Iterator[Entry]:
        """Leaves the file at the end of its last whole line."""
        if file.seekable():
            file.seek(0)
        for number, line in enumerate(file, 1):
            if not (entry := next(entries, None)):
                raise _foreign(f"Line {number} of {path}")
            torn = not line.endswith(b"\n") and file.seekable()
            if torn and (opening := self._layout.opening(entry)).startswith(line[: len(opening)]):
                file.seek(-len(line), os.SEEK_CUR)
                return chain([entry], entries)
            if torn or (result := self._layout.result_in(line, entry)) is None:
                raise _foreign(f"Line {number} of {path}")
            seen(entry, result)
        return entries

    def _replay_parquet(self, entries: Iterator[Entry], seen: _Seen) -> None:
        for number, stored in enumerate(parquet_output.results(self._path, self._layout.field), 1):
            known = self._layout.known(entry) if (entry := next(entries, None)) else {}
            if not entry or any(stored.pop(name, None) != known.get(name) for name in parquet_output.KNOWN):
                raise _foreign(f"Row {number} of {self._path}")
            seen(entry, stored)

    def _locked(self, path: Path, mode: str) -> BinaryIO:
        file: BinaryIO = self.enter_context(path.open(mode))  # type: ignore[assignment]
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = not os.path.samestat(os.fstat(file.fileno()), path.stat())
        except (BlockingIOError, FileNotFoundError):
            taken = True
        except OSError:
            taken = False  # some network file systems have no locks
        if taken:
            raise InvalidRequestError(f"Another run is writing {self._task.output}. Wait for it, or stop it.")
        return file

    def _sync(self) -> None:
        self._file.flush()
        os.fsync(self._file)

    def _drop_empty_journal(self) -> None:
        with suppress(FileNotFoundError):
            if not self._journal.stat().st_size:
                self._journal.unlink()


def _foreign(place: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{place} is not a result of this input, model and options, so the run cannot go on from it. "
        "Choose another --output, or delete the file to start again."
    )
