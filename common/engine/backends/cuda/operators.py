"""The Triton kernels as operators. Nothing here needs a card, so Triton's interpreter runs it too."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.backends.backend import Backend, CardLimits, Operators
from common.engine.backends.cuda import attention, logits, sparse
from common.engine.backends.cuda.delta_rule import TritonDeltaRule
from common.engine.backends.cuda.experts import mix_experts, product
from common.engine.backends.cuda.head import OwnLogprobs
from common.engine.backends.cuda.rowwise import TritonRowwise
from common.engine.backends.cuda.tiling import Chip
from common.engine.backends.device import Device
from common.engine.backends.reference.attention import Attend, AttentionOps, AttentionPlan, Selection
from common.engine.backends.reference.gemm import ExpertBiases, FusedHead, GemmOps, Matrix, soft_cap
from common.engine.backends.reference.logits import LogitOps
from common.engine.batch import FixedVisibility, Visibility

GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)


def triton_backend(device: Device, dtype: torch.dtype, chip: Chip, same_bits: bool) -> Backend:
    gemm, attending = TritonGemm(device, dtype, chip), TritonAttention(device, chip, same_bits)
    ops = Operators(dtype, gemm, TritonRowwise(), attending, TritonLogits(device), TritonDeltaRule())
    return Backend(device, ops, CardLimits())


class TritonGemm(GemmOps):
    def __init__(self, device: Device, dtype: torch.dtype, chip: Chip) -> None:
        super().__init__(device, dtype)
        self._chip = chip

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if matrix.format:
            return product(x.to(self._dtype).contiguous(), matrix, bias)
        return super().linear(x, matrix, bias)

    def experts(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: Matrix,
        gate: Callable[[Tensor], Tensor],
        down: Matrix,
        biases: ExpertBiases = (None, None),
    ) -> Tensor:
        return mix_experts(x, topk_ids, topk_weights, gate_up, gate, down, biases)

    def logits(self, hidden: Tensor, matrix: Matrix, cap: float, out: Tensor) -> Tensor:
        if hidden.is_cuda and hidden.dtype != torch.float32:
            return soft_cap(torch.mm(hidden, matrix.data.T, out_dtype=torch.float32, out=out), cap)
        return super().logits(hidden, matrix, cap, out)

    def fused_head(self, matrix: Matrix, cap: float) -> FusedHead:
        logprobs = OwnLogprobs(matrix.data, self._chip, cap)
        return FusedHead(logprobs, logprobs.row_bytes)


class _TritonPlan(AttentionPlan):
    def __init__(self, attend: Attend, seen: FixedVisibility) -> None:
        super().__init__(attend)
        self._seen = seen

    def over_latents(self, queries: Tensor, latents: Tensor, value_dim: int, scale: float) -> Tensor:
        return sparse.attend_latents(queries, latents, self._seen, value_dim, scale)


class TritonAttention(AttentionOps):
    selection_bytes = CardLimits.selection_bytes

    def __init__(self, device: Device, chip: Chip, same_bits: bool) -> None:
        super().__init__(device)
        self._chip, self._same_bits = chip, same_bits

    def plan(self, visibility: Visibility) -> AttentionPlan:
        seen = visibility.on_device(self._device)
        return _TritonPlan(attention.plan_packed(self._chip, self._device, visibility, seen), seen)

    def plan_fixed(self, seen: FixedVisibility) -> AttentionPlan:
        in_parts = partial(attention.attend_in_parts, self._chip, seen)
        return _TritonPlan(attention.plan_whole(self._chip, seen) if self._same_bits else in_parts, seen)

    def attend_selected(
        self, queries: Tensor, latents: Tensor, selected: Tensor, value_dim: int, scale: float
    ) -> Tensor:
        return sparse.attend_latents(queries, latents, selected, value_dim, scale)

    def plan_selection(self, visibility: Visibility) -> Selection:
        return self.plan_fixed_selection(visibility.on_device(self._device), int(visibility.key_stops.max()))

    def plan_fixed_selection(self, seen: FixedVisibility, longest: int) -> Selection:
        return partial(sparse.select, self._chip, self.selection_bytes, seen, longest)


class TritonLogits(LogitOps):
    summarise = staticmethod(logits.summarise)
    top_ids = staticmethod(logits.top_ids)
    keep_share = staticmethod(logits.keep_share)

    def gumbel(self, keys: NDArray[np.uint32], vocab_size: int) -> Tensor:
        return logits.gumbel(self._device.to_device(keys.view(np.int32)), vocab_size)

    def gumbel_at(self, keys: NDArray[np.uint32], ids: Tensor) -> Tensor:
        return logits.gumbel(self._device.to_device(keys.view(np.int32)), ids.shape[1], ids.contiguous())
