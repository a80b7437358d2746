"""What a model sees of a step: positions, a place to store KV, and attention over the context."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from common.cache.pages import Shard
from common.engine.batch import SequenceRows, Visibility, causal, flatten
from common.engine.exchange import Exchange, GatheredPages
from common.engine.kernels.index_keys import IndexKeys, Search
from common.engine.kernels.plain import Attention, Kernels, Selection
from common.engine.pool import KvPool, unpack


class StepContext(ABC):
    def __init__(self, pool: KvPool, positions: Tensor, slots: Tensor) -> None:
        self._pool, self.positions = pool, positions
        # Where each row's own KV goes in `stored`.
        self.slots = slots
        self._attention: dict[int | None, Attention] = {}
        self._selection: Selection | None = None

    def stored(self, layer: int) -> dict[str, Tensor]:
        """This rank's pool for the layer. The model writes the step's rows before it attends."""
        return self._pool.layers[layer]

    def context(self, layer: int) -> dict[str, Tensor]:
        """The layer's tensors for whole sequences. Call once for each layer, in order, with or without rows."""
        return self._pool.layers[layer]

    def attend(self, layer: int, queries: Tensor, scale: float, window: int | None = None, cap: float = 0.0) -> Tensor:
        """Attention of [rows, heads, dim] over the layer's "kv"; gives [rows, heads * dim]."""
        if window not in self._attention:
            self._attention[window] = self._plan(window)
        return self._attention[window](queries, self.context(layer)["kv"], scale, cap)

    def select(self, search: Search, keys: IndexKeys) -> Tensor:
        """Each row's best keys, as slots of the `context` that the keys are from."""
        self._selection = self._selection or self._plan_selection()
        return self._selection(search, keys)

    @abstractmethod
    def _plan_selection(self) -> Selection: ...

    @abstractmethod
    def _plan(self, window: int | None) -> Attention: ...


class PackedStep(StepContext):
    """Any rows of any sequences, laid out on the host."""

    def __init__(
        self,
        sequences: Sequence[SequenceRows],
        pool: KvPool,
        kernels: Kernels,
        exchange: Exchange | None,
        advance: Callable[[], None],
        sees: Callable[[Sequence[SequenceRows], int, int | None], Visibility] = causal,
    ) -> None:
        shard = exchange.shard if exchange else Shard()
        positions = flatten([rows.local_positions for rows in sequences])
        slots = np.concatenate([shard.slots(rows.local_positions, rows.pages, pool.page_slots) for rows in sequences])
        super().__init__(pool, kernels.to_device(positions), kernels.to_device(slots))
        self._kernels, self._advance, self._sees = kernels, advance, sees
        self._gathered = GatheredPages(sequences, pool, kernels, exchange) if exchange else None
        self._sequences = self._gathered.sequences if self._gathered else sequences
        self._page_tokens = pool.page_slots * shard.ranks

    def context(self, layer: int) -> dict[str, Tensor]:
        self._advance()
        if self._gathered is None:
            return self._pool.layers[layer]
        return unpack(self._gathered.layer(layer), self._pool.layer_states[layer])

    def _plan(self, window: int | None) -> Attention:
        return self._kernels.plan_attention(self._sees(self._sequences, self._page_tokens, window))

    def _plan_selection(self) -> Selection:
        return self._kernels.plan_selection(self._sees(self._sequences, self._page_tokens, None))
