"""c/attention.h on tensors. Keys are selected in tiles, so that nothing holds tokens × tokens."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from common.engine.backends.cpu.gemm import NativeGemm
from common.engine.backends.cpu.kernels import Kernels
from common.engine.backends.device import Device
from common.engine.backends.index_keys import IndexKeys, Search
from common.engine.backends.reference.attention import AttentionOps, AttentionPlan, Selection
from common.engine.backends.reference.logits import ordering
from common.engine.batch import FixedVisibility, Visibility

# Products are reduced while they are still in a core's cache.
_CACHE_BYTES = 1 << 20
_MOST_ROWS, _MOST_KEYS = 16, 2048
# A score, and the integers by which it is ranked.
_BYTES_PER_SCORE = 32
_BELOW_ANY_SCORE = -(2**63) + 2**32
_LATENT_ROWS = 128


class NativeAttention(AttentionOps):
    def __init__(self, device: Device, kernels: Kernels, gemm: NativeGemm) -> None:
        super().__init__(device)
        self._kernels, self._gemm = kernels, gemm

    def plan(self, visibility: Visibility) -> AttentionPlan:
        return self.plan_fixed(visibility.on_device(self._device))

    def plan_fixed(self, seen: FixedVisibility) -> AttentionPlan:
        def attend(queries: Tensor, kv: Tensor, scale: float, cap: float, sinks: Tensor | None) -> Tensor:
            rows, heads, dim = queries.shape
            out = self._kernels.empty(rows, heads * dim)
            sizes = rows, seen.page_tokens, heads, kv.shape[2], dim, kv.stride(0), kv.stride(1)
            self._kernels.call("attend", queries.contiguous(), kv, sinks, out, *seen[:4], *sizes, reals=[scale, cap])
            return out

        return AttentionPlan(attend)

    def attend_selected(
        self, queries: Tensor, latents: Tensor, selected: Tensor, value_dim: int, scale: float
    ) -> Tensor:
        """Each row is a sequence of its own, whose pages are its selected slots."""
        output = queries.new_empty(*queries.shape[:2], value_dim)
        for rows in (slice(at, at + _LATENT_ROWS) for at in range(0, len(queries), _LATENT_ROWS)):
            slots, counts = selected[rows].long(), (selected[rows] >= 0).sum(1)
            seen = FixedVisibility(
                torch.zeros_like(counts), counts, torch.arange(len(slots)) * slots.shape[1], slots, 1
            )
            output[rows] = self.plan_fixed(seen).over_latents(queries[rows], latents, value_dim, scale)
        return output

    def plan_selection(self, visibility: Visibility) -> Selection:
        return partial(self._select, visibility)

    def _select(self, visibility: Visibility, search: Search, keys: IndexKeys) -> Tensor:
        selected = torch.full((len(search.queries), search.top_k), -1, dtype=torch.int32)
        height = self.selection_bytes // (_BYTES_PER_SCORE * int(visibility.key_stops.max()))
        for rows in visibility.blocks(min(max(height, 1), _MOST_ROWS)):
            stops = torch.from_numpy(visibility.key_stops[rows, None])
            positions = torch.arange(int(stops[-1]))
            slots = torch.from_numpy(visibility.slots(visibility.table_starts[rows.start], positions.numpy()))
            if len(slots) > search.top_k:
                order = ordering(self._scores(search.queries[rows], search.head_weights[rows], keys, slots), positions)
                order = order.where(positions < stops, _BELOW_ANY_SCORE - positions)
                # numpy's vectorised partition and sort are several times faster than torch's top-k.
                best = np.partition(order.numpy(), -search.top_k)[:, -search.top_k :]
                positions = torch.from_numpy(np.sort(-best & 0xFFFFFFFF))
            selected[rows, : positions.shape[-1]] = slots[positions].where(positions < stops, -1)
        return selected

    def _scores(self, queries: Tensor, head_weights: Tensor, keys: IndexKeys, slots: Tensor) -> Tensor:
        rows, heads, _ = queries.shape
        width = int(np.clip(_CACHE_BYTES // (4 * rows * heads), 64, _MOST_KEYS))
        matrix, scores = self._gemm.pack(queries.flatten(0, 1)), torch.empty(rows, len(slots))
        for at in range(0, len(slots), width):
            products = self._gemm.linear(keys.read(slots[at : at + width]), matrix)
            tensors = products, head_weights.contiguous(), scores[:, at:]
            self._kernels.call("weigh_heads", *tensors, len(products), rows, heads, len(slots))
        return scores
