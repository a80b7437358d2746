"""The Triton kernels behind the kernel interface. Nothing here needs a card, so Triton's interpreter runs it too."""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.batch import FixedVisibility, Visibility
from common.engine.kernels.cuda import attention, layers, logits
from common.engine.kernels.cuda.head import FusedHead
from common.engine.kernels.cuda.tiling import Chip
from common.engine.kernels.plain import Attention, Kernels, Linear


class TritonKernels(Kernels):
    page_slots = 64
    chunk_tokens = 8192
    head_budget_bytes = 1 << 30
    largest_head_dim = 256
    captures = True

    add_norm = staticmethod(layers.add_norm)
    rotate_and_store = staticmethod(layers.rotate_and_store)
    gate = staticmethod(layers.gate)
    summarise = staticmethod(logits.summarise)
    top_ids = staticmethod(logits.top_ids)

    def __init__(self, device: torch.device, dtype: torch.dtype, chip: Chip) -> None:
        super().__init__(device, dtype)
        self._chip = chip

    def head(self, weight: Tensor) -> Linear:
        return FusedHead(self.parameter(weight), self._chip)

    def plan_attention(self, visibility: Visibility) -> Attention:
        return attention.plan_packed(self, visibility)

    def plan_fixed_attention(self, seen: FixedVisibility) -> Attention:
        return partial(attention.attend_in_parts, self._chip, seen)

    def gumbel(self, keys: NDArray[np.uint32], vocab_size: int) -> Tensor:
        return logits.gumbel(self.to_device(keys.view(np.int32)), vocab_size)
