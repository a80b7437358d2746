"""Scoring for Ray Data, and for anything else that maps a function over batches of rows."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any, Self

import pyarrow as pa

from splitfill._pipeline import Work, scored
from splitfill._rows import Options
from splitfill._tables import result_type, rows_of, scored_row
from splitfill.client import DEFAULT_ADDRESS, Client
from splitfill.errors import InvalidRequestError

__all__ = ["Scorer"]


class Scorer:
    """A callable for `map_batches`. It reads rows as `splitfill score` does, whose flags its arguments mirror.

    `address` is the server's gRPC port, and `connection` has `Client`'s other arguments.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        input_field: str | None = None,
        prompt_field: str | None = None,
        output_field: str = "splitfill",
        window: int | None = None,
        stride: int | None = None,
        bos: bool = False,
        per_token: bool = False,
        top_k: int = 0,
        add_special_tokens: bool = True,
        concurrency: int = 1024,
        **connection: Any,
    ) -> None:
        if concurrency < 1:
            raise InvalidRequestError(f"concurrency is {concurrency}; it must be at least 1.")
        self._options = Options(
            input_field, per_token or top_k > 0, top_k, add_special_tokens, prompt_field, window, stride, bos
        )
        self._output_field, self._concurrency = output_field, concurrency
        self._client = Client(address, **connection)

    def __call__(self, batch: Any) -> pa.Table:
        """An Arrow table, a DataFrame or a dictionary of columns, as an Arrow table with one more column."""
        if isinstance(batch, Mapping):  # Arrow takes a matrix only as a list of its rows
            batch = {name: list(each) if getattr(each, "ndim", 1) > 1 else each for name, each in batch.items()}
        table, options = pa.table(batch), self._options
        if self._output_field in table.column_names:
            raise InvalidRequestError(f"The batch has a column {self._output_field!r}. Choose another output_field.")
        if set(options.scored_fields).isdisjoint(table.column_names) and len(table):
            names = " or ".join(options.scored_fields)
            raise InvalidRequestError(f"The batch has no column {names}. Name the one to score with input_field.")
        needed = {*options.scored_fields, options.prompt_field, "prompt", "context", "tools"}
        inputs = table.select([name for name in table.column_names if name in needed])
        rows = (scored_row(row) for piece in inputs.to_batches(max_chunksize=256) for row in rows_of(piece))
        work = (Work(None, row, len(str(row))) for row in rows)
        kind, columns, results = result_type(options), [], []
        with closing(scored(self._client, work, options, self._concurrency)) as finished:
            for _, result in finished:
                results.append(result)
                if len(results) == 256:  # Arrow's lists take a tenth of the memory of Python's
                    columns.append(pa.array(results, kind))
                    results = []
        return table.append_column(self._output_field, pa.chunked_array([*columns, pa.array(results, kind)]))

    def close(self) -> None:
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
