"""The Triton kernels behind the kernel interface. Nothing here needs a card, so Triton's interpreter runs it too."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.batch import FixedVisibility, Visibility
from common.engine.kernels.cuda import attention, layers, logits, sparse
from common.engine.kernels.cuda.experts import GroupedExperts
from common.engine.kernels.cuda.head import FusedHead
from common.engine.kernels.cuda.tiling import Chip
from common.engine.kernels.plain import Attention, Experts, Gate, Kernels, Linear, Selection


class TritonKernels(Kernels):
    page_slots = 64
    chunk_tokens = rank_chunk_tokens = 8192
    head_budget_bytes = 1 << 30
    selection_bytes = 128 << 20
    largest_head_dim = 512
    captures = True

    add_norm = staticmethod(layers.add_norm)
    rotate_and_store = staticmethod(layers.rotate_and_store)
    gate = staticmethod(layers.gate)
    attend_selected = staticmethod(sparse.attend_selected)
    summarise = staticmethod(logits.summarise)
    top_ids = staticmethod(logits.top_ids)

    def __init__(self, device: torch.device, dtype: torch.dtype, chip: Chip) -> None:
        super().__init__(device, dtype)
        self._chip = chip

    def head(self, weight: Tensor) -> Linear:
        return FusedHead(self.parameter(weight), self._chip)

    def capped_head(self, weight: Tensor, cap: float) -> Linear:
        return FusedHead(self.parameter(weight), self._chip, cap)

    def gelu_gate(self, gate_up: Tensor) -> Tensor:
        return layers.gate(gate_up, gelu=True)

    def experts(self, matrices: Iterable[tuple[Tensor, Tensor]], gate: Gate) -> Experts:
        return GroupedExperts(self, matrices, gate)

    def plan_attention(self, visibility: Visibility) -> Attention:
        return attention.plan_packed(self, visibility)

    def plan_fixed_attention(self, seen: FixedVisibility) -> Attention:
        return partial(attention.attend_in_parts, self._chip, seen)

    def plan_selection(self, visibility: Visibility) -> Selection:
        return self.plan_fixed_selection(sparse.by_row(self, visibility), int(visibility.key_stops.max()))

    def plan_fixed_selection(self, seen: FixedVisibility, longest: int) -> Selection:
        return partial(sparse.select, self._chip, self.selection_bytes, seen, longest)

    def gumbel(self, keys: NDArray[np.uint32], vocab_size: int) -> Tensor:
        return logits.gumbel(self.to_device(keys.view(np.int32)), vocab_size)
