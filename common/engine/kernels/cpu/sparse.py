"""Sparse attention in tiles, so that neither selecting keys nor reading them holds tokens × tokens."""

import math

import numpy as np
import torch
from torch import Tensor

from common.cache.pages import Shard
from common.engine.batch import Visibility
from common.engine.kernels.index_keys import IndexKeys, Search
from common.engine.kernels.plain import ordering

# Products are reduced while they are still in a core's cache.
_CACHE_BYTES = 1 << 20
_MOST_ROWS, _MOST_KEYS = 16, 1024
# A score, and the integers by which it is ranked.
_BYTES_PER_SCORE = 32
_BELOW_ANY_SCORE = -(2**63) + 2**32


class TiledSelection:
    def __init__(self, visibility: Visibility, budget_bytes: int) -> None:
        self._key_stops = torch.from_numpy(visibility.key_stops)
        self._tiles = []
        starts = visibility.row_starts.tolist()
        for pages, start, stop in zip(visibility.page_tables, starts, starts[1:], strict=False):
            context = int(visibility.key_stops[stop - 1])
            slots = torch.from_numpy(Shard().slots(range(context), pages, visibility.page_tokens))
            height = int(np.clip(budget_bytes // (_BYTES_PER_SCORE * context), 1, _MOST_ROWS))
            for rows in (slice(at, min(at + height, stop)) for at in range(start, stop, height)):
                self._tiles.append((rows, slots[: visibility.key_stops[rows.stop - 1]]))

    def __call__(self, search: Search, keys: IndexKeys) -> Tensor:
        selected = torch.full((len(search.queries), search.top_k), -1, dtype=torch.int32)
        for rows, slots in self._tiles:
            positions, stops = torch.arange(len(slots)), self._key_stops[rows, None]
            if len(slots) > search.top_k:
                order = ordering(_scores(search.queries[rows], search.head_weights[rows], keys, slots), positions)
                order = order.where(positions < stops, _BELOW_ANY_SCORE - positions)
                # numpy's vectorised partition and sort are several times faster than torch's top-k.
                best = np.partition(order.numpy(), -search.top_k)[:, -search.top_k :]
                positions = torch.from_numpy(np.sort(-best & 0xFFFFFFFF))
            selected[rows, : positions.shape[-1]] = slots[positions].where(positions < stops, -1)
        return selected


def _scores(queries: Tensor, head_weights: Tensor, keys: IndexKeys, slots: Tensor) -> Tensor:
    rows, heads, _ = queries.shape
    width = int(np.clip(_CACHE_BYTES // (4 * rows * heads), 64, _MOST_KEYS))
    scores = torch.empty(rows, len(slots))
    for at in range(0, len(slots), width):
        products = (queries @ keys.read(slots[at : at + width]).T).relu_()
        scores[:, at : at + width] = torch.bmm(head_weights[:, None], products)[:, 0]
    return scores


def attend_selected(queries: Tensor, latents: Tensor, selected: Tensor, value_dim: int, scale: float) -> Tensor:
    (rows, heads, dim), counts = queries.shape, (selected >= 0).sum(1).tolist()
    output, height = torch.empty(rows, heads, value_dim), max(1, _CACHE_BYTES // (4 * max(counts) * (dim + heads)))
    for tile in (slice(at, at + height) for at in range(0, rows, height)):
        slots = selected[tile, : max(counts[tile])]
        unused = slots < 0
        # An unused place reads the row's first key. Any other slot may hold NaN, which no weight would hide.
        seen = latents.index_select(0, torch.where(unused, slots[:, :1], slots).flatten()).view(*slots.shape, dim)
        scores = torch.bmm(queries[tile], seen.mT).mul_(scale).masked_fill_(unused[:, None], -math.inf)
        torch.bmm(scores.softmax(2), seen[..., :value_dim], out=output[tile])
    return output
