"""Matrices in the layout that c/matrix.h describes, and in the checkpoint's own type."""

import math
import mmap
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from common.engine.backends.cpu.kernels import Kernels
from common.engine.backends.device import Device
from common.engine.backends.reference.gemm import ExpertBiases, GemmOps, Matrix

# As in c/.
_PANEL, _DEPTH, _AMX_ROWS = 16, 32, 16
_FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
_REGION_BYTES = 64 << 20


class NativeGemm(GemmOps):
    def __init__(self, device: Device, kernels: Kernels) -> None:
        super().__init__(device, torch.float32)
        self._kernels = kernels
        self._region = torch.empty(0, dtype=torch.uint8)

    def allocate(self, shape: tuple[int, ...], stored: torch.dtype, wide: bool) -> Tensor:
        """Streaming weights through small pages is bound by the TLB, so matrices share regions of huge ones."""
        dtype = stored if stored in _FORMATS else torch.float32
        shape = _packed_shape(shape, dtype)
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._region):
            zeros = mmap.mmap(-1, max(size, _REGION_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):
                zeros.madvise(mmap.MADV_HUGEPAGE)
            self._region = torch.frombuffer(zeros, dtype=torch.uint8)
        taken, self._region = self._region[:size], self._region[size:]
        return taken.view(dtype).view(shape)

    def write(self, matrix: Matrix, first: int, values: Tensor) -> None:
        target, rows = matrix.data.transpose(1, 2), _padded(values.to("cpu", matrix.data.dtype))
        if target.dtype == torch.bfloat16:  # pairs move several times faster as words
            target, rows = (
                target.view(torch.int32),
                (rows.clone() if rows.storage_offset() % 2 else rows).view(torch.int32),
            )
        rows = rows.view(len(rows), *target.shape[2:])
        if first % _PANEL or len(rows) % _PANEL:
            outputs = torch.arange(first, first + len(rows))
            target[outputs // _PANEL, outputs % _PANEL] = rows
        else:
            target[first // _PANEL : (first + len(rows)) // _PANEL] = torch.unflatten(rows, 0, (-1, _PANEL))

    def pack(self, values: Tensor) -> Matrix:
        """For a matrix that lives no longer than a step."""
        matrix = Matrix(values.new_zeros(_packed_shape(values.shape, values.dtype)), *values.shape)
        self.write(matrix, 0, values)
        return matrix

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        out = self._kernels.empty(len(x), matrix.outputs)
        self._kernels.call("linear", *self._product(x, matrix, bias, out))
        return out

    def by_head(self, x: Tensor, matrices: Matrix) -> Tensor:
        rows, heads, _ = x.shape
        out = self._grouped(x.transpose(0, 1).flatten(0, 1), matrices, rows * torch.arange(heads + 1))
        return out.view(heads, rows, matrices.outputs).transpose(0, 1)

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
        experts, visits = chosen.flatten().sort()
        bounds = torch.searchsorted(experts, torch.arange(len(down.data) + 1))
        inner = gate(self._grouped(x.index_select(0, visits // chosen.shape[1]), gate_up, bounds, biases[0]))
        outputs = self._grouped(inner, down, bounds, biases[1]).index_select(0, visits.argsort())
        return self.add_parts(outputs.view(*chosen.shape, -1).mul_(shares[:, :, None]))

    def add_parts(self, parts: Tensor) -> Tensor:
        first, *others = parts.unbind(1)
        return sum(others, first).contiguous()  # torch's own sum takes its order from the shape

    def embed(self, ids: Tensor, table: Matrix, scale: float = 1.0) -> Tensor:
        out, sizes = self._kernels.empty(len(ids), table.inputs), (len(ids), _padded_size(table.inputs), table.inputs)
        self._kernels.call(
            "embed", ids.contiguous(), table.data, out, _FORMATS[table.data.dtype], *sizes, reals=[scale]
        )
        return out

    def mix_embeddings(self, probabilities: Tensor, table: Matrix) -> Tensor:
        out = torch.empty(len(probabilities), _padded_size(table.inputs))
        tensors = probabilities.contiguous(), table.data, None, out, None
        self._kernels.call("mix_embeddings", *tensors, _FORMATS[table.data.dtype], *out.shape, table.outputs)
        return out[:, : table.inputs]

    def logits(self, hidden: Tensor, matrix: Matrix, cap: float, out: Tensor) -> Tensor:
        self._kernels.call("linear", *self._product(hidden, matrix, None, out))
        if cap:
            self._kernels.call("cap_logits", out, *out.shape, reals=[cap])
        return out

    def _grouped(self, x: Tensor, matrices: Matrix, bounds: Tensor, biases: Tensor | None = None) -> Tensor:
        out, stack = torch.empty(len(x), matrices.outputs), matrices.data
        self._kernels.call(
            "grouped_linear", *self._product(x, matrices, biases, out), bounds, len(stack), stack[0].nbytes
        )
        return out

    def _product(self, x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor) -> tuple[Tensor | int | None, ...]:
        """The fields of c/matrix.h's `product`."""
        x, dtype, scratch = _padded(x), matrix.data.dtype, None
        rows, inputs = x.shape
        if self._kernels.has_amx and dtype == torch.bfloat16:  # three bfloat16 for each element of x
            scratch = self._kernels.empty(rows + -rows % _AMX_ROWS, 3 * inputs // 2)
        return x, matrix.data, bias, out, scratch, _FORMATS[dtype], rows, inputs, matrix.outputs


def _packed_shape(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[int, ...]:
    (*stack, outputs, inputs), pair = shape, 2 if dtype == torch.bfloat16 else 1
    return *stack, -(-outputs // (4 * _PANEL)) * 4, _padded_size(inputs) // pair, _PANEL, pair


def _padded_size(inputs: int) -> int:
    return inputs + -inputs % _DEPTH


def _padded(x: Tensor) -> Tensor:
    return (F.pad(x, (0, -x.shape[1] % _DEPTH)) if x.shape[1] % _DEPTH else x).contiguous()
