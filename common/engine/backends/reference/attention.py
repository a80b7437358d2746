"""Paged attention, dense and sparse. A plan is made once a step, and serves every layer with that visibility."""

import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from common.engine.backends.device import Device
from common.engine.backends.index_keys import IndexKeys, Search
from common.engine.backends.reference.gemm import soft_cap
from common.engine.batch import FixedVisibility, Visibility

# -> int32 [rows, top_k]: the slots of each row's best keys by position, then -1. Ties go to the earlier position.
Selection: TypeAlias = Callable[[Search, IndexKeys], Tensor]
# A back end's kernel for a call of `AttentionPlan`.
Attend: TypeAlias = Callable[[Tensor, Tensor, float, float, Tensor | None], Tensor]
_QUERY_BLOCK = 32


class AttentionPlan:
    """Attention over all the keys that each row of a step sees."""

    def __init__(self, attend: Attend) -> None:
        self._attend = attend

    def __call__(
        self, queries: Tensor, kv: Tensor, scale: float, cap: float = 0.0, sinks: Tensor | None = None
    ) -> Tensor:
        """[rows, heads, dim] over [slots, 2, kv_heads, dim] gives [rows, heads * dim]. `cap` is a soft cap.

        `sinks` are float32 [heads]: one more score in each head's softmax, for a value of zero.
        """
        return self._attend(queries, kv, scale, cap, sinks)

    def over_latents(self, queries: Tensor, latents: Tensor, value_dim: int, scale: float) -> Tensor:
        """Like `attend_selected`, with every key selected."""
        mixed = self(queries, latents[:, None, None].expand(-1, 2, 1, -1), scale)
        return mixed.view(queries.shape)[..., :value_dim]


class AttentionOps:
    # All that selecting keys holds at once.
    selection_bytes = 8 << 20

    def __init__(self, device: Device) -> None:
        self._device = device

    def plan(self, visibility: Visibility) -> AttentionPlan:
        def attend(queries: Tensor, kv: Tensor, scale: float, cap: float, sinks: Tensor | None) -> Tensor:
            output = queries.new_empty(len(queries), queries.shape[1] * queries.shape[2])
            for rows, slots, hidden in self._blocks(visibility, _QUERY_BLOCK):
                keys, values = kv[slots].float().unbind(1)
                grouped = torch.unflatten(queries[rows].float(), 1, (kv.shape[2], -1))
                scores = soft_cap(torch.einsum("rhgd,khd->hgrk", grouped, keys) * scale, cap)
                weights = scores.masked_fill_(hidden, -math.inf).softmax(3)
                if sinks is not None:  # the share of the softmax that is left to the keys
                    weights *= (scores.logsumexp(3, keepdim=True) - sinks.view(kv.shape[2], -1, 1, 1)).sigmoid()
                output[rows] = torch.einsum("hgrk,khd->rhgd", weights, values).flatten(1)
            return output

        return AttentionPlan(attend)

    def plan_fixed(self, seen: FixedVisibility) -> AttentionPlan:
        """Like `plan`, for work that is captured."""
        return self.plan(seen.on_the_host())

    def plan_selection(self, visibility: Visibility) -> Selection:
        """The visibility has no window."""

        def select(search: Search, keys: IndexKeys) -> Tensor:
            selected = search.queries.new_full((len(search.queries), search.top_k), -1, dtype=torch.int32)
            for row, (_, slots, _) in enumerate(self._blocks(visibility, 1)):
                scores = search.head_weights[row] @ (search.queries[row].float() @ keys.read(slots).T).relu()
                best = scores.argsort(descending=True, stable=True)[: search.top_k]
                selected[row, : len(best)] = slots[best.sort().values]
            return selected

        return select

    def plan_fixed_selection(self, seen: FixedVisibility, longest: int) -> Selection:
        """For work that is captured, and replayed on contexts of up to `longest` positions."""
        return self.plan_selection(seen.on_the_host())

    def attend_selected(
        self, queries: Tensor, latents: Tensor, selected: Tensor, value_dim: int, scale: float
    ) -> Tensor:
        """Attention of [rows, heads, dim] over the selected slots of [slots, dim].

        A latent is the key of every head, and its first `value_dim` elements are the value.
        """
        output = queries.new_empty(*queries.shape[:2], value_dim)
        for row, slots in enumerate(selected):
            seen = latents[slots[slots >= 0]].float()
            output[row] = (queries[row].float() @ seen.T * scale).softmax(1) @ seen[:, :value_dim]
        return output

    def _blocks(self, visibility: Visibility, height: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Rows of one sequence, the slots that any of them sees, and [rows, slots]: which of those a row does not."""
        for rows in visibility.blocks(height):
            first_keys, key_stops = visibility.first_keys[rows, None], visibility.key_stops[rows, None]
            seen = np.arange(first_keys[0, 0], key_stops[-1, 0])
            slots = visibility.slots(visibility.table_starts[rows.start], seen)
            yield rows, self._device.to_device(slots), self._device.to_device((seen < first_keys) | (seen >= key_stops))
