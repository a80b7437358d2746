"""What `splitfill score` reads, and which output each input goes to."""

import base64
import glob
import os
import re
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import NamedTuple

import orjson
import pyarrow as pa
from pyarrow import parquet

from splitfill._cli.delimited import table_entries
from splitfill._cli.entries import Entry, decoded, line_entries, text_entry, unpacked, whole_entry
from splitfill._cli.terminal import note
from splitfill._tables import rows_of, scored_row
from splitfill.errors import InvalidRequestError

CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
PARQUET_SUFFIXES = (".parquet", ".pq")
_FORMS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "tsv", ".txt": "auto"}
_BATCH_ROWS, _BATCH_BYTES = 1024, 4 << 20
_STDIN = "The input"


class UnreadableError(InvalidRequestError):
    """The rest of a file cannot be read."""


class Reading(NamedTuple):
    form: str
    encoding: str | None
    scored_fields: Sequence[str]


class Source:
    """A file, or without a path standard input."""

    def __init__(self, path: Path | None, reading: Reading) -> None:
        self.path, self.name, self._reading = path, str(path or _STDIN), reading
        self.size = path.stat().st_size if path and path.is_file() else None
        self.is_parquet = False
        if path and self.size:
            with path.open("rb") as file:
                self.is_parquet = file.read(4) == b"PAR1" and (file.seek(-4, 2) > 4) and file.read() == b"PAR1"
        # For the progress bar.
        self.read_bytes = 0

    def entries(self) -> Generator[Entry]:
        try:
            with ExitStack() as stack:
                for entry in self._of_parquet() if self.is_parquet else self._of_stream(stack):
                    entry.file = self.name if self.path else ""
                    yield entry
        except InvalidRequestError as error:
            raise UnreadableError(str(error)) from None
        except (OSError, pa.ArrowException, ValueError, OverflowError, orjson.JSONEncodeError) as error:
            # Some decoders refuse the whole, as UTF-16's does without a byte-order mark.
            if isinstance(error, UnicodeError) and (encoding := self._reading.encoding):
                raise UnreadableError(f"{self.name} cannot be read as {encoding} ({error}). Drop --encoding.") from None
            raise UnreadableError(f"{self.name} cannot be read: {str(error).rstrip('.')}.") from None
        self.read_bytes = self.size or 0

    def _of_parquet(self) -> Iterator[Entry]:
        if self._reading.form != "auto" or self._reading.encoding:
            raise InvalidRequestError(f"{self.name} is Parquet. Drop --format and --encoding.")
        assert self.path and self.size
        count, number = parquet.read_metadata(self.path).num_rows, 0
        for batch in parquet_batches(self.path):
            self.read_bytes = self.size * number // count
            for row in rows_of(batch):
                source = orjson.dumps(row, _as_text, orjson.OPT_NON_STR_KEYS).decode()
                yield Entry(number := number + 1, source, scored_row(row), unit="Row")

    def _of_stream(self, stack: ExitStack) -> Iterator[Entry]:
        form, encoding, scored_fields = self._reading
        file = stack.enter_context(self.path.open("rb")) if self.path else sys.stdin.buffer
        text = decoded(unpacked(file, self.name), encoding)
        if form == "auto" and self.path:
            form = _FORMS.get(format_suffix(self.path), form)
        if form in ("csv", "tsv"):
            entries = table_entries(text, self.name, form, scored_fields)
        else:
            entries = iter([whole_entry(text)]) if form == "whole" else line_entries(text, self.name, form)
        for entry in entries:
            if self.size and not entry.line % 16:
                self.read_bytes = file.tell()
            yield entry


class _Words(Source):
    def __init__(self, text: str, reading: Reading) -> None:
        super().__init__(None, reading)
        self._text = text

    def entries(self) -> Generator[Entry]:
        yield text_entry(self._text)


@dataclass
class Task:
    """The inputs of one output, which is standard output if it has no path."""

    sources: list[Source]
    output: Path | None
    # Which of their entries are this run's.
    share: range = range(sys.maxsize)
    in_folder: bool = False

    def __post_init__(self) -> None:
        self._all = (entry for source in self.sources for entry in source.entries())
        self._first: list[Entry] = []

    def check(self) -> None:
        """Reads the first entry, so that a wrong file fails before a model starts."""
        self._first = list(islice(self._all, 1))
        if not self._first:
            name = self.sources[0].name if len(self.sources) == 1 else "Every input"
            raise InvalidRequestError(f"{name} is empty, so there is nothing to score.")

    def entries(self) -> Generator[Entry]:
        with closing(self._all):
            yield from islice(chain(self._first, self._all), self.share.start, None, self.share.step)


def plan_tasks(text: str | None, inputs: list[str], output: str | None, shard: str, reading: Reading) -> list[Task]:
    if not (parts := re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard)) or int(parts[1]) >= int(parts[2]):
        raise InvalidRequestError(f"--shard is {shard!r}. Give I/N with I from 0 to N - 1, such as 0/8.")
    share, target = (
        range(int(parts[1]), sys.maxsize, int(parts[2])),
        None if output in (None, "-") else Path(output or ""),
    )
    if text is not None and inputs:
        raise InvalidRequestError("Give a TEXT or --input, not both.")
    if text is None and not inputs and sys.stdin.isatty():
        raise InvalidRequestError("There is nothing to score. Give a TEXT or --input FILE, or pipe text in.")
    if text is not None and text != "-":
        if os.path.isfile(text):
            note(f"Scoring the words {text!r}. To score the file of that name, use --input.")
        sources: list[Source] = [_Words(text, reading)]
    else:
        paths = dict.fromkeys(path for given in inputs or ["-"] for path in _files(given, target, reading))
        sources = [Source(path, reading) for path in paths]
    has_folder = any(map(os.path.isdir, inputs))
    if target and (
        target.is_dir() or (output or "").endswith("/") or (has_folder and not (target.suffix or target.exists()))
    ):
        tasks = _folder_tasks(sources, inputs, target)[share.start :: share.step]
    else:
        tasks = [Task(sources, target, share)]
    read = {source.path.resolve() for source in sources if source.path and source.size is not None}
    for task in tasks:
        if task.output and task.output.resolve() in read:
            raise InvalidRequestError(f"--output would write {task.output}, which is the input. Choose another.")
        if not task.in_folder:
            task.check()
    return tasks


def format_suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in CODECS else path).suffix.lower()


def parquet_batches(path: Path, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """A few MiB each, however large the file's row groups are."""
    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
            yield from file.iter_batches(rows, [index], columns, use_threads=False)


def _as_text(value: object) -> str:
    """For what JSON has no type."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _files(given: str, output: Path | None, reading: Reading) -> Iterator[Path | None]:
    if given == "-":
        yield None
        return
    if os.path.lexists(given) or not glob.has_magic(given):
        names = [given]
    else:
        names = sorted(glob.glob(os.path.expanduser(given), recursive=True))
    own, found, passed = output and output.resolve(), False, []
    for path in map(Path, names):
        if names == [given] and not path.is_dir():
            path.stat()
            yield path
            return
        for each in _walk(path) if path.is_dir() else [path]:
            # The results of an earlier run are no input. If all would be, it is refused later.
            if own and each.resolve().is_relative_to(own) and not _root(given).is_relative_to(own):
                continue
            if each is path or reading.form == "whole" or format_suffix(each) in (*_FORMS, *PARQUET_SUFFIXES):
                found = True
                yield each
            else:
                passed.append(each)
    if passed:
        note(f"Passing over {len(passed)} file(s) of other kinds, such as {passed[0]}. A glob takes any file.")
    if not found:
        raise InvalidRequestError(f"{given} has no JSON Lines, Parquet, CSV, TSV or text file. Check --input.")


def _walk(folder: Path) -> Iterator[Path]:
    """Without hidden files and the markers that Spark and others leave."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "_")):
            continue
        if not path.is_dir():
            yield path
        elif not folder.resolve().is_relative_to(path.resolve()):  # a link may lead back up
            yield from _walk(path)


def _root(given: str) -> Path:
    """The folder that holds all that an --input can name."""
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if os.path.lexists(given):
        return path if path.is_dir() else path.parent
    return Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))


def _folder_tasks(sources: list[Source], inputs: list[str], folder: Path) -> list[Task]:
    tasks: dict[Path, Task] = {}
    root = os.path.commonpath(list(map(_root, inputs or ["."])))
    for source in sources:
        if not source.path or source.size is None:
            raise InvalidRequestError(f"--output {folder} is a folder, which needs files as input. Name a file in it.")
        output = folder / os.path.relpath(source.path, root)
        if source.is_parquet:
            output = output if output.suffix.lower() in PARQUET_SUFFIXES else output.with_name(f"{output.name}.parquet")
        elif _FORMS.get(format_suffix(output)) != "jsonl":
            packing = output.suffix if output.suffix.lower() in CODECS else ""
            output = output.with_name(f"{output.name.removesuffix(packing)}.jsonl{packing}")
        if output in tasks:
            raise InvalidRequestError(f"{tasks[output].sources[0].name} and {source.name} would both go to {output}.")
        tasks[output] = Task([source], output, in_folder=True)
    return list(tasks.values())
