"""Decode over fixed buffers, so that a card can replay a whole forward pass as one graph."""

import bisect
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.batch import FixedVisibility, SequenceRows, join_tables
from common.engine.kernels.plain import Attention, Kernels, Selection
from common.engine.models import Model
from common.engine.pool import KvPool
from common.engine.step import StepContext

# A step is padded to the next of these sizes.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)
MOST_ROWS = BUCKETS[-1]
# A layout is three columns (position, slot, start of the page table), and then the page tables.
_TABLES_AT = 3 * MOST_ROWS


def lay_out(sequences: Sequence[SequenceRows], page_slots: int, spare_page: int) -> NDArray[np.int64]:
    """Rows beyond the sequences are position 0 of the spare page."""
    tables = [each.pages[: -(-each.context_length // page_slots)] for each in sequences]
    table_starts, pages = join_tables([*tables, [spare_page]])
    positions, starts = np.zeros(MOST_ROWS, np.int64), np.full(MOST_ROWS, table_starts[-1])
    positions[: len(sequences)] = [each.local_positions.start for each in sequences]
    starts[: len(sequences)] = table_starts[:-1]
    slots = pages[starts + positions // page_slots] * page_slots + positions % page_slots
    return np.concatenate([positions, slots, starts, pages])


class _FixedStep(StepContext):
    def __init__(self, layout: Tensor, rows: int, pool: KvPool, kernels: Kernels, longest: int) -> None:
        positions, slots, self._table_starts = layout[:_TABLES_AT].view(3, -1)[:, :rows]
        super().__init__(pool, positions, slots)
        self._pages, self._kernels, self._longest = layout[_TABLES_AT:], kernels, longest

    def _plan(self, window: int | None) -> Attention:
        return self._kernels.plan_fixed_attention(self._seen(window))

    def _plan_selection(self) -> Selection:
        return self._kernels.plan_fixed_selection(self._seen(None), self._longest)

    def _seen(self, window: int | None) -> FixedVisibility:
        key_stops = self.positions + 1
        first_keys = (key_stops - window).clamp_min_(0) if window else torch.zeros_like(key_stops)
        return FixedVisibility(first_keys, key_stops, self._table_starts, self._pages, self._pool.page_slots)


class DecodeGraphs:
    """The pool's last page is the spare one, which padding writes to. No sequence may be given it."""

    def __init__(self, model: Model, pool: KvPool, kernels: Kernels, max_model_len: int) -> None:
        self._model, self._pool, self._kernels, self._longest = model, pool, kernels, max_model_len
        most_pages = MOST_ROWS * min(-(-max_model_len // pool.page_slots), pool.pages) + 1
        self._layout = torch.zeros(_TABLES_AT + most_pages, dtype=torch.int64, device=kernels.device)
        self._tokens = self._layout.new_zeros(MOST_ROWS)
        self._hidden = self._layout.new_zeros(MOST_ROWS, model.hidden_size, dtype=kernels.dtype)
        self._upload([])
        # The largest first, so that the others fit in the memory that it leaves.
        self._replays = {rows: kernels.capture(partial(self._run, rows)) for rows in reversed(BUCKETS)}

    @staticmethod
    def takes(sequences: Sequence[SequenceRows]) -> bool:
        return 0 < len(sequences) <= MOST_ROWS and all(len(each.local_positions) == 1 for each in sequences)

    def forward(self, sequences: Sequence[SequenceRows], tokens: Tensor) -> Tensor:
        """The next call overwrites the result."""
        rows = len(sequences)
        self._upload(sequences)
        self._tokens[:rows].copy_(tokens)
        self._replays[BUCKETS[bisect.bisect_left(BUCKETS, rows)]]()
        return self._hidden[:rows]

    def _upload(self, sequences: Sequence[SequenceRows]) -> None:
        layout = lay_out(sequences, self._pool.page_slots, self._pool.pages - 1)
        self._layout[: len(layout)].copy_(self._kernels.to_device(layout))

    def _run(self, rows: int) -> None:
        step = _FixedStep(self._layout, rows, self._pool, self._kernels, self._longest)
        self._hidden[:rows].copy_(self._model.forward(self._tokens[:rows], step))
