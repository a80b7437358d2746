"""The layout of one step's rows."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class SequenceRows(NamedTuple):
    """One sequence in a step. Its rows are this rank's; its context is the whole group's."""

    # The positions that this rank runs, possibly none.
    local_positions: range
    # Positions that have KV, on whichever rank, once the step has stored its rows.
    context_length: int
    pages: Sequence[int]
    # Positions that had KV before the step, the same on every rank. They can be gathered ahead of their layer.
    settled_length: int = 0


class Visibility(NamedTuple):
    """Which keys each query sees. Chunks, a rank's share, windows and decode all come down to this.

    The queries of sequence s are rows row_starts[s] to row_starts[s + 1], at least one. Query r sees
    positions first_keys[r] to key_stops[r]; neither decreases within a sequence. Position p is in slot
    page_tables[s][p // page_tokens] * page_tokens + p % page_tokens. Other slots may hold anything, NaN too.
    """

    row_starts: NDArray[np.int64]
    first_keys: NDArray[np.int64]
    key_stops: NDArray[np.int64]
    page_tables: Sequence[Sequence[int]]
    page_tokens: int


class FixedVisibility(NamedTuple):
    """A Visibility with one query for each sequence, in tensors that are only read when attention runs."""

    first_keys: Tensor
    key_stops: Tensor
    # Sequence s has the page table that begins at pages[table_starts[s]].
    table_starts: Tensor
    pages: Tensor
    page_tokens: int


def join_tables(tables: Sequence[Sequence[int]]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where each page table starts, and all of them end to end."""
    bounds = np.cumsum([0, *map(len, tables)])
    return bounds[:-1], np.fromiter(itertools.chain.from_iterable(tables), np.int64, bounds[-1])


def flatten(ranges: Sequence[range]) -> NDArray[np.int64]:
    if all(len(values) == 1 for values in ranges):
        return np.array([values.start for values in ranges], np.int64)
    return np.concatenate([np.arange(values.start, values.stop, values.step) for values in ranges])


def bidirectional(canvases: Sequence[SequenceRows], page_tokens: int, window: int | None) -> Visibility:
    """Each row sees all of its canvas, and as much before it as the first row would see causally."""
    lengths = [len(canvas.local_positions) for canvas in canvases]
    first_keys = [max(0, canvas.local_positions.start + 1 - window) if window else 0 for canvas in canvases]
    return Visibility(
        row_starts=np.cumsum([0, *lengths]),
        first_keys=np.repeat(first_keys, lengths),
        key_stops=np.repeat([canvas.context_length for canvas in canvases], lengths),
        page_tables=[canvas.pages for canvas in canvases],
        page_tokens=page_tokens,
    )


def causal(sequences: Sequence[SequenceRows], page_tokens: int, window: int | None) -> Visibility:
    present = [sequence for sequence in sequences if sequence.local_positions]
    key_stops = flatten([sequence.local_positions for sequence in present]) + 1
    return Visibility(
        row_starts=np.cumsum([0, *(len(sequence.local_positions) for sequence in present)]),
        first_keys=np.maximum(key_stops - window, 0) if window else np.zeros_like(key_stops),
        key_stops=key_stops,
        page_tables=[sequence.pages for sequence in present],
        page_tokens=page_tokens,
    )
