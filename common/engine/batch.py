"""The layout of one step's rows."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from common.cache.pages import StatePages
from common.engine.backends.device import Device

Indexes: TypeAlias = NDArray[np.int64]
# The rows of a step that each LoRA adapter applies to, by its digest.
AdapterRows: TypeAlias = Mapping[str, slice | Tensor]


class SequenceRows(NamedTuple):
    """One sequence in a step. Its rows are this rank's; its context is the whole group's."""

    # The positions that this rank runs, possibly none.
    local_positions: range
    # Positions that have KV, on whichever rank, once the step has stored its rows.
    context_length: int
    pages: Sequence[int]
    # Positions that had KV before the step, the same on every rank. They can be gathered ahead of their layer.
    settled_length: int = 0
    # By window, for layers that have pages of their own.
    window_pages: Mapping[int, Sequence[int]] | None = None
    state: StatePages = StatePages()
    # The digest of its LoRA adapter, if it has one.
    adapter: str = ""

    def pages_for(self, window: int) -> Sequence[int]:
        return self.window_pages[window] if self.window_pages else self.pages


class Visibility(NamedTuple):
    """Which keys each query sees. Chunks, a rank's share, windows and decode all come down to this.

    Row r sees positions first_keys[r] to key_stops[r], through the page table that begins at pages[table_starts[r]].
    A sequence's rows are neighbours, and neither bound decreases within them. Unseen slots may hold anything, NaN too.
    """

    first_keys: Indexes
    key_stops: Indexes
    table_starts: Indexes
    pages: Indexes
    page_tokens: int

    def slots(self, table_starts: Indexes, positions: Indexes) -> Indexes:
        page, offset = np.divmod(positions, self.page_tokens)
        return self.pages[table_starts + page] * self.page_tokens + offset

    def blocks(self, height: int) -> Iterator[slice]:
        """Cuts the rows into runs of one sequence, of at most this height."""
        bounds = [0, *(np.flatnonzero(np.diff(self.table_starts)) + 1).tolist(), len(self.table_starts)]
        for start, stop in itertools.pairwise(bounds):
            yield from (slice(at, min(at + height, stop)) for at in range(start, stop, height))

    def on_device(self, device: Device) -> "FixedVisibility":
        first_keys, key_stops, table_starts, pages = map(device.to_device, self[:4])
        return FixedVisibility(first_keys, key_stops, table_starts, pages, self.page_tokens)


class FixedVisibility(NamedTuple):
    """A Visibility on the device. A graph keeps these tensors, and each replay reads what they hold by then."""

    first_keys: Tensor
    key_stops: Tensor
    table_starts: Tensor
    pages: Tensor
    page_tokens: int

    def on_the_host(self) -> Visibility:
        first_keys, key_stops, table_starts, pages = (tensor.cpu().numpy() for tensor in self[:4])
        return Visibility(first_keys, key_stops, table_starts, pages, self.page_tokens)


def flatten(ranges: Sequence[range]) -> Indexes:
    if set(map(len, ranges)) <= {1}:
        return np.array([values.start for values in ranges], np.int64)
    return np.concatenate([np.arange(values.start, values.stop, values.step) for values in ranges])


def rows_by_adapter(runs: Iterable[tuple[str, int]], device: Device) -> AdapterRows:
    """From the adapter and the length of each run of rows. Neighbours become a slice, which needs no copy."""
    found: dict[str, list[int]] = {}
    first = 0
    for digest, length in runs:
        if digest and length:
            found.setdefault(digest, []).extend(range(first, first + length))
        first += length
    return {
        digest: slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else device.to_device(np.array(rows))
        for digest, rows in found.items()
    }


def causal(sequences: Sequence[SequenceRows], page_tokens: int, window: int) -> Visibility:
    """Each row sees the positions up to its own, or the last `window` of them."""
    key_stops = flatten([sequence.local_positions for sequence in sequences]) + 1
    first_keys = np.maximum(key_stops - window, 0) if window else np.zeros_like(key_stops)
    return Visibility(first_keys, key_stops, *_join_tables(sequences, page_tokens, window), page_tokens)


def bidirectional(canvases: Sequence[SequenceRows], page_tokens: int, window: int) -> Visibility:
    """Each row sees all of its canvas, and as much before it as the first row would see causally."""
    lengths = [len(canvas.local_positions) for canvas in canvases]
    first_keys = [max(0, canvas.local_positions.start + 1 - window) if window else 0 for canvas in canvases]
    key_stops = [canvas.context_length for canvas in canvases]
    tables = _join_tables(canvases, page_tokens, window)
    return Visibility(np.repeat(first_keys, lengths), np.repeat(key_stops, lengths), *tables, page_tokens)


def _join_tables(sequences: Sequence[SequenceRows], page_tokens: int, window: int) -> tuple[Indexes, Indexes]:
    """Where each row's page table starts, and all the tables end to end."""
    tables = [each.pages_for(window)[: -(-each.context_length // page_tokens)] for each in sequences]
    bounds = np.cumsum([0, *map(len, tables)])
    starts = bounds[:-1].repeat([len(each.local_positions) for each in sequences])
    return starts, np.fromiter(itertools.chain.from_iterable(tables), np.int64, bounds[-1])
