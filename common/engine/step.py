"""What a model sees of a step: positions, a place to store KV, and attention over the context."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from common.cache.pages import Shard
from common.cache.state import WHOLE
from common.engine.backends.backend import Backend
from common.engine.backends.index_keys import IndexKeys, Search
from common.engine.backends.reference.attention import AttentionPlan, Selection
from common.engine.batch import AdapterRows, SequenceRows, Visibility, causal, flatten, rows_by_adapter
from common.engine.pool import KvPool, unpack
from common.engine.recurrence import Recurrence, Rule, plan_recurrence
from common.engine.transfer.gather import GatheredPages
from common.engine.transfer.rows import RowExchange
from common.group.collectives import Collectives

Mask = Callable[[Sequence[SequenceRows], int, int], Visibility]


class Step(ABC):
    """A layer stores its rows, and then calls `attend` or `context` once, with or without rows.

    One that stores nothing may attend to an earlier layer.
    """

    def __init__(self, pool: KvPool, positions: Tensor, slots: dict[int, Tensor], advance: Callable[[], None]) -> None:
        """`slots` are by window."""
        self._pool, self.positions, self._slots, self._advance = pool, positions, slots, advance
        # Cosines and sines by RoPE config, so that layers that rotate alike compute them once.
        self.rotations: dict[object, Tensor] = {}
        # The keys that the last indexer selected, for layers that have none.
        self.selected: Tensor | None = None
        self.adapters: AdapterRows = {}
        self._attention: dict[int, AttentionPlan] = {}
        self._selection: Selection | None = None
        self._recurrence: Recurrence | None = None
        self._exchange: RowExchange | None = None

    @property
    def exchange(self) -> RowExchange:
        """Takes rows to the feed-forward weights that the group has divided, and back."""
        assert self._exchange
        return self._exchange

    def stored(self, layer: int) -> tuple[dict[str, Tensor], Tensor]:
        """The layer's tensors in this rank's pool, and the slot in them of each row."""
        return self._pool.layers[layer], self._slots[self._pool.layout.layers[layer].window]

    def context(self, layer: int) -> dict[str, Tensor]:
        """The layer's tensors for whole sequences."""
        self._advance()
        return self._pool.layers[layer]

    def attend(
        self, layer: int, queries: Tensor, scale: float, cap: float = 0.0, sinks: Tensor | None = None
    ) -> Tensor:
        """Attention of [rows, heads, dim] over the layer's "kv"; gives [rows, heads * dim]."""
        kv = self.context(layer)["kv"]
        return self.attention(layer)(queries, kv, scale, cap, sinks) if len(queries) else queries.flatten(1)

    def attention(self, layer: int) -> AttentionPlan:
        """For tensors of the layer's `context`. The step must have rows."""
        window = self._pool.layout.layers[layer].window
        if window not in self._attention:
            self._attention[window] = self._plan(window)
        return self._attention[window]

    def select(self, search: Search, keys: IndexKeys) -> Tensor:
        """Each row's best keys, as slots of the `context` that the keys are from."""
        self._selection = self._selection or self._plan_selection()
        return self._selection(search, keys)

    def recur(self, layer: int, x: Tensor, rule: Rule, width: int) -> Tensor:
        """Runs a recurrent layer's rule on [rows, heads, any width], even without rows; gives [rows, heads * width]."""
        assert self._recurrence
        self._advance()
        return self._recurrence(layer, x, rule, width)

    @abstractmethod
    def _plan(self, window: int) -> AttentionPlan: ...

    @abstractmethod
    def _plan_selection(self) -> Selection: ...


class PackedStep(Step):
    """Any rows of any sequences, laid out on the host. With `peers`, they hold the rest of each context."""

    def __init__(
        self,
        sequences: Sequence[SequenceRows],
        pool: KvPool,
        backend: Backend,
        advance: Callable[[], None],
        peers: Collectives | None = None,
        mask: Mask = causal,
        exchange: RowExchange | None = None,
    ) -> None:
        shard, to_device = peers.shard if peers else Shard(), backend.device.to_device
        slots = {}
        for window in pool.layout.windows:
            own = [shard.slots(rows.local_positions, rows.pages_for(window), pool.page_slots) for rows in sequences]
            slots[window] = to_device(np.concatenate([np.empty(0, np.int64), *own]))
        super().__init__(pool, to_device(flatten([rows.local_positions for rows in sequences])), slots, advance)
        self._ops, self._mask, self._exchange = backend.ops.attention, mask, exchange
        self._gathered = GatheredPages(sequences, pool, backend.device, peers) if peers else None
        self._sequences = self._gathered.sequences if self._gathered else sequences
        self._page_tokens = pool.page_slots * shard.ranks
        self.adapters = rows_by_adapter(
            ((each.adapter, len(each.local_positions)) for each in sequences), backend.device
        )
        if pool.states:
            self._recurrence = plan_recurrence(pool, sequences, backend.device, peers)

    def context(self, layer: int) -> dict[str, Tensor]:
        own = super().context(layer)
        if self._gathered is None:
            return own
        return unpack(self._gathered.layer(layer), self._pool.layout.layers[layer])

    def _plan(self, window: int) -> AttentionPlan:
        return self._ops.plan(self._mask(self._sequences, self._page_tokens, window))

    def _plan_selection(self) -> Selection:
        return self._ops.plan_selection(self._mask(self._sequences, self._page_tokens, WHOLE))
