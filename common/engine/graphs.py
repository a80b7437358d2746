"""Small steps over fixed buffers, so that a device can replay a whole forward pass as one graph."""

import bisect
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from common.cache.pages import StatePages
from common.cache.state import RECURRENT, WHOLE
from common.engine.backends.backend import Backend
from common.engine.backends.reference.attention import AttentionOps, AttentionPlan, Selection
from common.engine.backends.reference.delta_rule import Segments
from common.engine.batch import FixedVisibility, Indexes, SequenceRows, causal
from common.engine.models.base import Model
from common.engine.pool import KvPool
from common.engine.recurrence import Recurrence, segment_table
from common.engine.step import Step

# For each window and row: its position, its slot, its first key, its key stop and the start of its page table.
_COLUMNS = 5


class _FixedStep(Step):
    def __init__(
        self,
        pool: KvPool,
        positions: Tensor,
        slots: dict[int, Tensor],
        advance: Callable[[], None],
        seen: dict[int, FixedVisibility],
        ops: AttentionOps,
        longest: int,
        segments: Segments,
    ) -> None:
        super().__init__(pool, positions, slots, advance)
        self._seen, self._ops, self._longest = seen, ops, longest
        self._recurrence = Recurrence(pool, segments)

    def _plan(self, window: int) -> AttentionPlan:
        return self._ops.plan_fixed(self._seen[window])

    def _plan_selection(self) -> Selection:
        return self._ops.plan_fixed_selection(self._seen[WHOLE], self._longest)


class Graphs:
    """A step is padded to the next of the device's sizes. Padding writes to the pool's last page, so no sequence
    may be given that one."""

    def __init__(
        self, model: Model, pool: KvPool, backend: Backend, max_model_len: int, advance: Callable[[], None]
    ) -> None:
        self._advance = advance
        self._model, self._pool, self._backend, self._longest = model, pool, backend, max_model_len
        self._sizes, windows = backend.device.graph_rows, pool.layout.windows
        spare = {window: [pool.pages[window] - 1] for window in windows}
        self._padding = SequenceRows(range(1), 1, (), 0, spare, StatePages(target=pool.pages.get(RECURRENT, 0) - 1))
        most_pages = min(-(-max_model_len // pool.page_slots), pool.pages[WHOLE])
        # The columns, and then the page tables.
        words = len(windows) * self._sizes[-1] * (_COLUMNS + most_pages)
        self._layout = torch.zeros(words, dtype=torch.int64, device=backend.device.torch)
        self._tokens = self._layout.new_zeros(self._sizes[-1])
        self._segments = self._layout.new_zeros(len(Segments._fields), self._sizes[-1])
        # The largest first, so that the others fit in the memory that it leaves.
        self._replays = {rows: self._capture(rows) for rows in reversed(self._sizes)}

    def takes(self, rows: int) -> bool:
        return 0 < rows <= self._sizes[-1]

    def forward(self, sequences: Sequence[SequenceRows], tokens: Tensor) -> Tensor:
        """The next call overwrites the result."""
        rows = len(tokens)
        size = self._sizes[bisect.bisect_left(self._sizes, rows)]
        self._upload([*sequences, *[self._padding] * (size - rows)])
        self._tokens[:rows].copy_(tokens)
        self._advance()
        return self._replays[size]()[:rows]

    def _upload(self, sequences: Sequence[SequenceRows]) -> None:
        columns: list[Indexes] = []
        tables: list[Indexes] = []
        for window in self._pool.layout.windows:
            seen = causal(sequences, self._pool.page_slots, window)
            positions, starts = seen.key_stops - 1, seen.table_starts + sum(map(len, tables))
            columns += positions, seen.slots(seen.table_starts, positions), seen.first_keys, seen.key_stops, starts
            tables.append(seen.pages)
        layout = np.concatenate([*columns, *tables])
        self._layout[: len(layout)].copy_(self._backend.device.to_device(layout))
        if self._pool.states:  # there is a segment for each row, so those beyond the sequences are empty
            lengths = [len(each.local_positions) for each in sequences]
            empty = sum(lengths) - len(lengths)
            table = segment_table([*sequences, *[self._padding] * empty], lengths + [0] * empty)
            self._segments[:, : table.shape[1]].copy_(self._backend.device.to_device(table))

    def _capture(self, rows: int) -> Callable[[], Tensor]:
        pool, windows = self._pool, self._pool.layout.windows
        self._upload([self._padding] * rows)
        tables_at = len(windows) * _COLUMNS * rows
        columns, pages = self._layout[:tables_at].view(len(windows), _COLUMNS, rows), self._layout[tables_at:]
        tokens, positions, slots, seen = self._tokens[:rows], columns[0, 0], {}, {}
        for window, (_, own_slots, first_keys, key_stops, starts) in zip(windows, columns, strict=True):
            slots[window] = own_slots
            seen[window] = FixedVisibility(first_keys, key_stops, starts, pages, pool.page_slots)
        ops, segments = self._backend.ops.attention, Segments(*self._segments[:, :rows])
        step = partial(_FixedStep, pool, positions, slots, self._advance, seen, ops, self._longest, segments)
        return self._backend.device.capture(lambda: self._model(tokens, step()))
