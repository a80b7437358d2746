"""Weight matrices: how they are stored, and the products with them."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from common.engine.backends.device import Device
from common.engine.backends.formats import Quantised, code_values, scale_values

# Probabilities change their type in slabs of this many ids.
_SLAB_IDS = 16384
# A quantised matrix is widened in tiles of this many outputs.
_TILE_OUTPUTS = 256
# Of the experts' two products, each [experts, outputs].
ExpertBiases: TypeAlias = tuple[Tensor | None, Tensor | None]


class Matrix(NamedTuple):
    """[outputs, inputs], or a stack of those. Only the back end knows the layout of `data` and `scales`."""

    data: Tensor
    outputs: int
    inputs: int
    # Both are None unless it is quantised.
    scales: Tensor | None = None
    format: Quantised | None = None

    def of(self, index: int) -> "Matrix":
        return self._replace(data=self.data[index], scales=None if self.scales is None else self.scales[index])


class GemmOps:
    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype

    @property
    def dtype(self) -> torch.dtype:
        """What the factors of its products are rounded to."""
        return self._dtype

    def held_as(self, stored: torch.dtype, wide: bool) -> torch.dtype:
        return torch.float32 if wide else self._dtype

    def allocate(self, shape: tuple[int, ...], stored: torch.dtype, wide: bool) -> Tensor:
        """Room for weights that come as `stored`. Products with a `wide` matrix are float32 in any model."""
        return torch.empty(shape, dtype=self.held_as(stored, wide), device=self._device.torch)

    def write(self, matrix: Matrix, first: int, values: Tensor) -> None:
        """Casts and packs [count, inputs] into the outputs from `first` on."""
        matrix.data[first : first + len(values)].copy_(values)

    def pack(self, values: Tensor) -> Matrix:
        """A matrix or a stack in its own type, whose memory is freed with it."""
        return Matrix(
            values.to(self._device.torch, copy=True, memory_format=torch.contiguous_format), *values.shape[-2:]
        )

    def allocate_quantised(self, shape: tuple[int, ...], format: Quantised) -> tuple[Tensor, Tensor]:
        """Room for the codes and the scales of a matrix for `linear` or `experts`."""
        codes, device = (*shape[:-1], -(-shape[-1] // format.per_byte)), self._device.torch
        scales = torch.empty(format.grid(shape), dtype=format.scales, device=device)
        return torch.empty(codes, dtype=torch.uint8, device=device), scales

    def write_quantised(self, matrix: Matrix, first: int, codes: Tensor, scales: Tensor) -> None:
        """Into the outputs from `first` on, which is the first of a block."""
        assert matrix.format and matrix.scales is not None
        matrix.data[first : first + len(codes)].copy_(codes)
        matrix.scales[first // matrix.format.rows :][: len(scales)].copy_(scales)

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if not matrix.format:
            return F.linear(x.to(matrix.data.dtype), matrix.data, bias)
        x, out = x.to(self._dtype), x.new_empty(len(x), matrix.outputs, dtype=self._dtype)
        for first in range(0, matrix.outputs, _TILE_OUTPUTS):
            tile = slice(first, min(matrix.outputs, first + _TILE_OUTPUTS))
            out[:, tile] = F.linear(x, _widened(matrix, tile).to(self._dtype), None if bias is None else bias[tile])
        return out

    def by_head(self, x: Tensor, matrices: Matrix) -> Tensor:
        """[rows, heads, inputs] gives [rows, heads, outputs], with a matrix for each head."""
        return torch.bmm(x.transpose(0, 1), matrices.data.mT).transpose(0, 1)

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
        """The weighted sum of each row's experts. Their ids and their float32 weights are [rows, k]."""
        outputs, visits = x.new_empty(topk_ids.numel(), down.outputs), topk_ids.flatten()
        experts, counts = visits.unique(return_counts=True)
        for expert, own in zip(experts.tolist(), torch.split(visits.argsort(), counts.tolist()), strict=True):
            gate_up_bias, down_bias = (None if bias is None else bias[expert] for bias in biases)
            inner = gate(self.linear(x[own // topk_ids.shape[1]], gate_up.of(expert), gate_up_bias))
            outputs[own] = self.linear(inner, down.of(expert), down_bias)
        return self.add_parts(outputs.view(*topk_ids.shape, -1).mul_(topk_weights[:, :, None]))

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


def _widened(matrix: Matrix, outputs: slice) -> Tensor:
    assert matrix.format and matrix.scales is not None
    rows = torch.arange(outputs.start, outputs.stop, device=matrix.data.device) // matrix.format.rows
    columns = torch.arange(matrix.inputs, device=matrix.data.device) // matrix.format.columns
    values = code_values(matrix.data[outputs], matrix.format.codes)[:, : matrix.inputs]
    return values.mul_(scale_values(matrix.scales[rows])[:, columns])


def soft_cap(scores: Tensor, cap: float) -> Tensor:
    """In place. A cap of 0 is none."""
    return scores.div_(cap).tanh_().mul_(cap) if cap else scores
