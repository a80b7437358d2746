"""Weight matrices: how they are stored, and the products with them."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from common.engine.backends.device import Device

# Probabilities change their type in slabs of this many ids.
_SLAB_IDS = 16384
# Of the experts' two products, each [experts, outputs].
ExpertBiases: TypeAlias = tuple[Tensor | None, Tensor | None]


class Matrix(NamedTuple):
    """[outputs, inputs], or a stack of those. Only the back end knows the layout of `data`."""

    data: Tensor
    outputs: int
    inputs: int

    def of(self, index: int) -> "Matrix":
        return self._replace(data=self.data[index])


class GemmOps:
    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype

    def allocate(self, shape: tuple[int, ...], stored: torch.dtype, wide: bool) -> Tensor:
        """Room for weights that come as `stored`. Products with a `wide` matrix are float32 in any model."""
        return torch.empty(shape, dtype=torch.float32 if wide else self._dtype, device=self._device.torch)

    def write(self, matrix: Matrix, first: int, values: Tensor) -> None:
        """Casts and packs [count, inputs] into the outputs from `first` on."""
        matrix.data[first : first + len(values)].copy_(values)

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        return F.linear(x.to(matrix.data.dtype), matrix.data, bias)

    def by_head(self, x: Tensor, matrices: Matrix) -> Tensor:
        """[rows, heads, inputs] gives [rows, heads, outputs], with a matrix for each head."""
        return torch.bmm(x.transpose(0, 1), matrices.data.mT).transpose(0, 1)

    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        shares: Tensor,
        gate_up: Matrix,
        gate: Callable[[Tensor], Tensor],
        down: Matrix,
        biases: ExpertBiases = (None, None),
    ) -> Tensor:
        """The sum of each row's chosen experts [rows, k], weighted by their float32 shares [rows, k]."""
        outputs, visits = x.new_empty(chosen.numel(), down.outputs), chosen.flatten()
        experts, counts = visits.unique(return_counts=True)
        for expert, own in zip(experts.tolist(), torch.split(visits.argsort(), counts.tolist()), strict=True):
            gate_up_bias, down_bias = (None if bias is None else bias[expert] for bias in biases)
            inner = gate(self.linear(x[own // chosen.shape[1]], gate_up.of(expert), gate_up_bias))
            outputs[own] = self.linear(inner, down.of(expert), down_bias)
        return self.add_parts(outputs.view(*chosen.shape, -1).mul_(shares[:, :, None]))

    def add_parts(self, parts: Tensor) -> Tensor:
        """Adds [rows, parts, width] over its parts, as `experts` does."""
        return parts.sum(1)

    def embed(self, ids: Tensor, table: Matrix, scale: float = 1.0) -> Tensor:
        rows = table.data.index_select(0, ids)
        return rows if scale == 1 else rows.mul_(scale)

    def mix_embeddings(self, probabilities: Tensor, table: Matrix) -> Tensor:
        """The expected embedding under each row's float32 distribution."""
        mixed = probabilities.new_zeros(len(probabilities), table.inputs)
        for first in range(0, table.outputs, _SLAB_IDS):
            ids = slice(first, first + _SLAB_IDS)
            mixed += probabilities[:, ids].to(self._dtype) @ table.data[ids]
        return mixed.to(self._dtype)

    def logits(self, hidden: Tensor, matrix: Matrix, cap: float, out: Tensor) -> Tensor:
        """Accumulates in float32, into `out`, and applies the soft cap."""
        return soft_cap(torch.mm(hidden.float(), matrix.data.float().T, out=out), cap)

    def fused_head(self, matrix: Matrix, cap: float) -> "FusedHead | None":
        """None where there is nothing faster than `logits`."""
        return None


class FusedHead(NamedTuple):
    """Scores known tokens without storing any logits."""

    # (hidden, targets) -> the targets' logprobs
    logprobs: Callable[[Tensor, Tensor], Tensor]
    # The scratch that it takes for each row.
    row_bytes: int


def soft_cap(scores: Tensor, cap: float) -> Tensor:
    """In place. A cap of 0 is none."""
    return scores.div_(cap).tanh_().mul_(cap) if cap else scores
