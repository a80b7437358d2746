"""Paged attention as calls of torch's fused attention, one sequence at a time. Only visible slots are read."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from common.cache.pages import Shard
from common.engine.batch import Visibility
from common.engine.kernels.plain import soft_cap

# Masked queries go in blocks, so that little is computed only to be masked.
_QUERY_BLOCK = 256
_CAPPED_BLOCK = 32


class PortableAttention:
    def __init__(self, visibility: Visibility) -> None:
        self._sequences = []
        starts = visibility.row_starts.tolist()
        for pages, rows in zip(visibility.page_tables, map(slice, starts, starts[1:]), strict=True):
            first_keys, key_stops = visibility.first_keys[rows], visibility.key_stops[rows]
            base = int(first_keys[0])
            slots = Shard().slots(range(base, int(key_stops[-1])), pages, visibility.page_tokens)
            self._sequences.append((rows, _Sequence(slots, first_keys - base, key_stops - base)))

    def __call__(self, queries: Tensor, kv: Tensor, scale: float, cap: float = 0.0) -> Tensor:
        if cap:
            return torch.cat([each.capped(queries[rows], kv, scale, cap) for rows, each in self._sequences])
        return torch.cat([attend(queries[rows], kv, scale) for rows, attend in self._sequences])


class _Slots:
    """Reads slots from the pool, without a copy when they are consecutive."""

    def __init__(self, slots: NDArray[np.int64]) -> None:
        consecutive = bool((np.diff(slots) == 1).all())
        self._run = slice(int(slots[0]), int(slots[-1]) + 1) if consecutive else None
        self._slots = torch.from_numpy(slots)

    def read(self, kv: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values, each [1, kv_heads, length, dim]."""
        rows = kv[self._run] if self._run else kv.index_select(0, self._slots)
        keys, values = rows.permute(1, 2, 0, 3).split(1)
        return keys, values


class _Sequence:
    """The queries of one sequence. Keys are numbered from the first that any of them sees."""

    def __init__(self, slots: NDArray[np.int64], first_keys: NDArray[np.int64], key_stops: NDArray[np.int64]) -> None:
        self._slots, self._first_keys, self._key_stops = _Slots(slots), first_keys, key_stops
        count = len(key_stops)
        triangular = not first_keys.any() and np.array_equal(key_stops, np.arange(1, count + 1))
        blocks = (
            [] if triangular or count == 1 else [slice(at, at + _QUERY_BLOCK) for at in range(0, count, _QUERY_BLOCK)]
        )
        self._blocks = [_Block(block, first_keys[block], key_stops[block]) for block in blocks]
        self._zeros = torch.zeros(max((block.cells for block in self._blocks), default=0))

    def __call__(self, queries: Tensor, kv: Tensor, scale: float) -> Tensor:
        keys, values = self._slots.read(kv)
        if len(queries) == 1:  # it sees every key, and the heads that share a KV head can pose as its queries
            folded = queries.view(1, keys.shape[1], -1, keys.shape[3])
            return F.scaled_dot_product_attention(folded, keys, values, scale=scale).reshape(1, -1)
        queries = queries.transpose(0, 1)[None]
        if self._blocks:
            output = torch.cat([block(queries, keys, values, scale, self._zeros) for block in self._blocks])
        else:
            output = F.scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=scale, enable_gqa=True
            )[0].transpose(0, 1)
        return output.flatten(1)

    def capped(self, queries: Tensor, kv: Tensor, scale: float, cap: float) -> Tensor:
        """torch's fused attention cannot squash its scores."""
        (keys, values), outputs = self._slots.read(kv), []
        for rows in (slice(at, at + _CAPPED_BLOCK) for at in range(0, len(queries), _CAPPED_BLOCK)):
            first_keys, key_stops = self._first_keys[rows, None], self._key_stops[rows, None]
            seen, at = slice(first_keys[0, 0], key_stops[-1, 0]), np.arange(first_keys[0, 0], key_stops[-1, 0])
            grouped = queries[rows].reshape(len(key_stops), keys.shape[1], -1, keys.shape[3])
            scores = soft_cap(torch.einsum("rkgd,ktd->kgrt", grouped, keys[0, :, seen]).mul_(scale), cap)
            weights = scores.add_(_additive((at < first_keys) | (at >= key_stops))).softmax(3)
            outputs.append(torch.einsum("kgrt,ktd->rkgd", weights, values[0, :, seen]).flatten(1))
        return torch.cat(outputs)


class _Block:
    """Keeps only the edges of its mask, so that a sequence's masks do not add up to tokens × tokens."""

    def __init__(self, rows: slice, first_keys: NDArray[np.int64], key_stops: NDArray[np.int64]) -> None:
        self._rows = rows
        first, stop = int(first_keys[0]), int(key_stops[-1])
        self._keys = slice(first, stop)
        self._shape = (len(key_stops), stop - first)
        self.cells = self._shape[0] * self._shape[1]
        self._edges = []
        for low, high in ((first, int(first_keys[-1])), (int(key_stops[0]), stop)):
            if low < high:
                keys = np.arange(low, high)
                hidden = (keys < first_keys[:, None]) | (keys >= key_stops[:, None])
                self._edges.append((slice(low - first, high - first), _additive(hidden)))

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, zeros: Tensor) -> Tensor:
        mask = zeros[: self.cells].view(self._shape)
        for columns, edge in self._edges:
            mask[:, columns] = edge
        seen = keys[:, :, self._keys], values[:, :, self._keys]
        output = F.scaled_dot_product_attention(queries[:, :, self._rows], *seen, mask, scale=scale, enable_gqa=True)
        for columns, _ in self._edges:
            mask[:, columns] = 0
        return output[0].transpose(0, 1)


def _additive(hidden: NDArray[np.bool_]) -> Tensor:
    return torch.from_numpy(np.where(hidden, np.float32(-np.inf), np.float32(0)))
