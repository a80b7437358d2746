"""Arrow's tables as rows, and results as a column."""

from typing import Any

import pyarrow as pa

from splitfill._rows import Options


def result_type(options: Options) -> pa.StructType:
    """The same for every row and batch, whichever fields they fill."""
    totals = {"scored_tokens": pa.int64(), "total_logprob": pa.float64(), "perplexity": pa.float64()}
    totals |= {"bytes": pa.int64(), "bits_per_byte": pa.float64()}
    tokens = {"token_ids": pa.list_(pa.int32()), "logprobs": pa.list_(pa.float32())} if options.per_token else {}
    fields = totals | tokens | ({"tokens": pa.list_(pa.string())} if options.per_token else {})
    if options.top_k:
        fields |= {"top_ids": pa.list_(pa.list_(pa.int32())), "top_logprobs": pa.list_(pa.list_(pa.float32()))}
    continuation = pa.struct(totals | {"greedy": pa.bool_()} | tokens)
    return pa.struct(fields | {"continuations": pa.list_(continuation), "best": pa.int64(), "error": pa.string()})


def rows_of(table: pa.Table | pa.RecordBatch) -> list[dict[str, Any]]:
    """Times are ISO text, since Python's lack nanoseconds."""
    columns = [
        (column.cast(pa.string()) if _is_time(column.type) else column).to_pylist(maps_as_pydicts="lossy")
        for column in table.columns
    ]
    names = table.column_names
    return [dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True)] or [{}] * len(table)


def without_nulls(value: Any) -> Any:
    """Arrow gives every object of a column all the fields that any has. A chat template must not see the others'."""
    if isinstance(value, dict):
        return {name: without_nulls(each) for name, each in value.items() if each is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(without_nulls, value))
    return value


def scored_row(row: dict[str, Any]) -> dict[str, Any]:
    return {name: without_nulls(value) for name, value in row.items()}


def _is_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_temporal(kind) and not pa.types.is_interval(kind))
