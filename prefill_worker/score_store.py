"""What the prefix cache keeps beside KV for each slot: the final hidden state, and the last raw scores made from it."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.cache.pages import PageCopy
from common.cache.state import WHOLE
from common.engine.engine import Engine
from common.protocol.jobs import Scoring
from common.protocol.records import Columns, Records, Tokens, narrow

_KEPT = Columns(logprob=True, rank=True, entropy=True, top_k=20)
# Which columns a slot's record has; a top_k of -1 means that there is no record.
_HAS = np.dtype([("top_k", "i1"), ("rank", "?"), ("entropy", "?")])
Slots = NDArray[np.int64]


def token_bytes(hidden_size: int, dtype: torch.dtype) -> int:
    return hidden_size * dtype.itemsize + _KEPT.dtype.itemsize + _HAS.itemsize


class ScoreStore:
    def __init__(self, engine: Engine) -> None:
        self._device, shape = engine.device, (engine.pool.pages[WHOLE], engine.pool.page_slots)
        dtype, device = engine.backend.ops.dtype, engine.device.torch
        self._hidden_pages = torch.empty(*shape, engine.model.config.hidden_size, dtype=dtype, device=device)
        self._record_pages, self._has_pages = np.empty(shape, _KEPT.dtype), np.empty(shape, _HAS)
        self._hidden = self._hidden_pages.flatten(0, 1)
        self._records, self._has = self._record_pages.ravel(), self._has_pages.ravel()
        # One step's records are saved while the next step is launched.
        self._lock = threading.Lock()

    def copy(self, copies: Sequence[PageCopy]) -> None:
        with self._lock:
            for source, target, _ in copies:
                self._hidden_pages[target] = self._hidden_pages[source]
                self._record_pages[target] = self._record_pages[source]
                self._has_pages[target] = self._has_pages[source]

    def save_hidden(self, slots: Slots, hidden: Tensor) -> None:
        self._hidden.index_copy_(0, self._device.to_device(slots), hidden)
        with self._lock:
            self._has["top_k"][slots] = -1

    def hidden(self, slots: Slots) -> Tensor:
        return self._hidden.index_select(0, self._device.to_device(slots))

    def save_records(self, slots: Slots, scoring: Scoring, records: Records) -> None:
        if scoring.temperature != 1:
            return
        columns = scoring.columns._replace(top_k=min(scoring.columns.top_k, _KEPT.top_k), named=0)
        with self._lock:
            for name in columns.dtype.names or ():
                if name.startswith("top_"):
                    self._records[name][slots, : columns.top_k] = records[name][:, : columns.top_k]
                else:
                    self._records[name][slots] = records[name]
            self._has[slots] = columns.top_k, columns.rank, columns.entropy

    def records(self, slots: Slots, scoring: Scoring, targets: Tokens) -> tuple[NDArray[np.bool_], Records]:
        """Which slots have what is asked, and the records of those. At a branch, a row's target differs."""
        columns = scoring.columns
        if scoring.temperature != 1 or columns.named or columns.top_k > _KEPT.top_k:
            return np.zeros(len(slots), np.bool_), np.empty(0, columns.dtype)
        with self._lock:
            has, records = self._has[slots], self._records[slots]
        found = (has["top_k"] >= columns.top_k) & (has["rank"] >= columns.rank) & (has["entropy"] >= columns.entropy)
        found &= records["token_ids"] == targets
        return found, narrow(records[found], _KEPT, columns)
