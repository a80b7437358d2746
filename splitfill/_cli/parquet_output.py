"""From a finished journal to Parquet, with the user's columns and one for the results."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import parquet

from splitfill._cli.lines import Layout
from splitfill._cli.sources import Task, parquet_batches
from splitfill._cli.terminal import note
from splitfill._rows import Result
from splitfill._tables import result_type
from splitfill.errors import InvalidRequestError

# The part of a result that is known before its entry is scored.
KNOWN = {"model": pa.string(), "options": pa.string(), "checksum": pa.uint32(), "input": pa.string()}
_PLACE = {"file": pa.string(), "line": pa.int64()}
_BATCH_BYTES, _GROUP_BYTES = 1 << 18, 4 << 20
_MISFITS = (pa.ArrowException, OverflowError, RecursionError)


def input_schema(task: Task, field: str) -> pa.Schema | None:
    """If all the inputs are Parquet, the output has their columns as they are."""
    if not all(source.is_parquet for source in task.sources):
        return None
    try:
        schemas = [parquet.read_schema(source.path) for source in task.sources]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise InvalidRequestError(f"The inputs do not fit one table ({error}). Give --output a folder.") from None
    if field in schema.names:
        raise InvalidRequestError(f"The input already has a column {field!r}. Choose another --output-field.")
    # A file may lack another's column.
    fields = [each.with_nullable(True) for each in schema] if len(schemas) > 1 else schema
    return pa.schema(fields, schema.metadata)


def results(path: Path, field: str) -> Iterator[Result]:
    """A file that is not ours yields a result that fits no entry."""
    try:
        if not pa.types.is_struct(parquet.read_schema(path).field(field).type):
            raise KeyError(field)
        for batch in parquet_batches(path, [field]):
            for stored in batch[field].to_pylist():
                result = {name: value for name, value in (stored or {}).items() if value is not None}
                yield result | ({"options": json.loads(result["options"])} if "options" in result else {})
    except (pa.ArrowException, KeyError, ValueError, TypeError):
        yield {}


def write(path: Path, journal: BinaryIO, task: Task, layout: Layout, schema: pa.Schema | None) -> None:
    kind = pa.struct([*KNOWN.items(), *result_type(layout.options), *_PLACE.items()])

    def column(lines: list[dict[str, Any]]) -> pa.Array:
        options = json.dumps(layout.origin["options"]) if "options" in layout.origin else None
        return pa.array([line[layout.field] | {"options": options} for line in lines], kind)

    pieces: Iterator[tuple[list[Any], list[Any]]]
    if schema is None:
        schema, as_text = _inferred_schema(journal, layout.field)
        pieces = (([_cells(lines, each, as_text) for each in schema], lines) for lines in _batches(journal))
    else:
        pieces = _beside_input(journal, task, schema)
    whole = schema.append(pa.field(layout.field, kind))
    with parquet.ParquetWriter(path, whole, compression="zstd") as writer:
        group, size = [], 0
        for columns, lines in pieces:
            group.append(pa.table([*columns, column(lines)], schema=whole))
            if (size := size + group[-1].nbytes) >= _GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))


def _beside_input(journal: BinaryIO, task: Task, schema: pa.Schema) -> Iterator[tuple[list[Any], list[Any]]]:
    """The run's share of the input's rows, and their lines."""
    start, lines = 0, (line for batch in _batches(journal) for line in batch)
    for batch in (batch for source in task.sources if source.path for batch in parquet_batches(source.path)):
        first, start = (task.share.start - start) % task.share.step, start + len(batch)
        if task.share.step > 1:
            batch = batch.take(pa.array(range(first, len(batch), task.share.step), pa.int64()))
        present = batch.schema.names
        columns = [
            batch[each.name].cast(each.type) if each.name in present else pa.nulls(len(batch), each.type)
            for each in schema
        ]
        if len(own := list(islice(lines, len(batch)))) < len(batch):
            break
        yield columns, own
    else:
        if next(lines, None) is None:
            return
    raise InvalidRequestError(f"The input changed during the run, so {task.output} cannot be written.")


def _batches(journal: BinaryIO) -> Iterator[list[dict[str, Any]]]:
    journal.seek(0)
    while lines := journal.readlines(_BATCH_BYTES):
        yield list(map(_parsed, lines))


def _parsed(line: bytes) -> Any:
    if b"\\ud" in line or b"\\uD" in line:  # JSON can spell half a character, which Parquet cannot
        line = json.dumps(json.loads(line), ensure_ascii=False).encode(errors="replace")
    return json.loads(line)


def _inferred_schema(journal: BinaryIO, field: str) -> tuple[pa.Schema, set[str]]:
    """The user's fields over all the lines, and those whose values have no type in common."""
    types: dict[str, pa.DataType] = {}
    as_text: set[str] = set()
    for lines in _batches(journal):
        for name in dict.fromkeys(name for line in lines for name in line if name != field):
            so_far = pa.schema({name: types.setdefault(name, pa.null())})
            try:
                own = pa.schema({name: pa.array([line.get(name) for line in lines]).type})
                types[name] = pa.unify_schemas([so_far, own], promote_options="permissive")[0].type
            except _MISFITS:
                as_text.add(name)
    # A long integer does not fit beside floats, and Parquet has no empty objects.
    doubtful = {name for name, kind in types.items() if pa.types.is_floating(kind) or pa.types.is_nested(kind)}
    for lines in _batches(journal) if doubtful - as_text else ():
        for name in doubtful - as_text:
            try:
                cells = pa.array([line.get(name) for line in lines], types[name])
                parquet.write_table(pa.table({name: cells[:0]}), pa.BufferOutputStream())
            except _MISFITS:
                as_text.add(name)
    if as_text:
        note(
            f"No one type fits the values of {', '.join(sorted(as_text))}. Those that are not text are written as JSON."
        )
    return pa.schema({name: pa.string() if name in as_text else kind for name, kind in types.items()}), as_text


def _cells(lines: list[dict[str, Any]], field: pa.Field, as_text: set[str]) -> pa.Array:
    cells = [line.get(field.name) for line in lines]
    if field.name in as_text:
        cells = [cell if isinstance(cell, str | None) else json.dumps(cell, ensure_ascii=False) for cell in cells]
    return pa.array(cells, field.type)
