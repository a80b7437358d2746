"""Matrices in the layout that c/matrix.h describes, and in the checkpoint's own type unless products are bfloat16."""

import math
import mmap
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from common.engine.backends.cpu.kernels import Kernels
from common.engine.backends.device import Device
from common.engine.backends.formats import Quantised
from common.engine.backends.reference.gemm import ExpertBiases, GemmOps, Matrix

# As in c/.
_PANEL, _DEPTH, _AMX_ROWS = 16, 32, 16
_FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
_CODES, _SCALE_FORMATS = {"e4m3": 3, "int4": 4, "e2m1": 5}, _FORMATS | {torch.uint8: 6}
_ROUNDING = 7
_WORDS = {2: torch.int16, 4: torch.int32}
_NO_SCALES = None, 0, 0, 0
_REGION_BYTES, _LINE_BYTES = 64 << 20, 64


class NativeGemm(GemmOps):
    def __init__(self, device: Device, kernels: Kernels, dtype: torch.dtype) -> None:
        """In bfloat16, a product rounds both its factors. What goes in and comes out is still float32."""
        super().__init__(device, dtype)
        self._kernels = kernels
        self._region = torch.empty(0, dtype=torch.uint8)

    def held_as(self, stored: torch.dtype, wide: bool) -> torch.dtype:
        if self.dtype == torch.bfloat16:
            return super().held_as(stored, wide)
        return stored if stored in _FORMATS else torch.float32

    def allocate(self, shape: tuple[int, ...], stored: torch.dtype, wide: bool) -> Tensor:
        dtype = self.held_as(stored, wide)
        return self._zeros(_packed_shape(shape, 2 if dtype == torch.bfloat16 else 1), dtype)

    def allocate_quantised(self, shape: tuple[int, ...], format: Quantised) -> tuple[Tensor, Tensor]:
        unit_bytes = 2 if format.per_byte == 1 else 4
        *panels, units, _, _ = _packed_shape(shape, unit_bytes * format.per_byte)
        codes = self._zeros((*panels, units, _PANEL, unit_bytes), torch.uint8)
        return codes, self._zeros((*panels, format.grid(shape)[-1], _PANEL // format.rows), format.scales)

    def write(self, matrix: Matrix, first: int, values: Tensor) -> None:
        _write_panels(matrix.data, first, _padded(values.to("cpu", matrix.data.dtype)))

    def write_quantised(self, matrix: Matrix, first: int, codes: Tensor, scales: Tensor) -> None:
        assert matrix.format and matrix.scales is not None
        _write_panels(matrix.data, first, _padded(codes.cpu(), _DEPTH // matrix.format.per_byte))
        scales = scales.to("cpu", matrix.format.scales).contiguous()
        _write_panels(matrix.scales[..., None], first // matrix.format.rows, scales)

    def pack(self, values: Tensor) -> Matrix:
        data = values.new_zeros(_packed_shape(values.shape, 2 if values.dtype == torch.bfloat16 else 1))
        matrix = Matrix(data, *values.shape[-2:])
        if values.ndim == 2:
            self.write(matrix, 0, values)
        else:
            for index, each in enumerate(values):
                self.write(matrix.of(index), 0, each)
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
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: Matrix,
        gate: Callable[[Tensor], Tensor],
        down: Matrix,
        biases: ExpertBiases = (None, None),
    ) -> Tensor:
        experts, visits = topk_ids.flatten().sort()
        bounds = torch.searchsorted(experts, torch.arange(len(down.data) + 1))
        inner = gate(self._grouped(x.index_select(0, visits // topk_ids.shape[1]), gate_up, bounds, biases[0]))
        outputs = self._grouped(inner, down, bounds, biases[1]).index_select(0, visits.argsort())
        return self.add_parts(outputs.view(*topk_ids.shape, -1).mul_(topk_weights[:, :, None]))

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
        sizes = _FORMATS[table.data.dtype], *out.shape, table.outputs
        self._kernels.call("mix_embeddings", *tensors, *sizes, *_NO_SCALES)
        return out[:, : table.inputs]

    def logits(self, hidden: Tensor, matrix: Matrix, cap: float, out: Tensor) -> Tensor:
        self._kernels.call("linear", *self._product(hidden, matrix, None, out))
        if cap:
            self._kernels.call("cap_logits", out, *out.shape, reals=[cap])
        return out

    def _grouped(self, x: Tensor, matrices: Matrix, bounds: Tensor, biases: Tensor | None = None) -> Tensor:
        out, first = torch.empty(len(x), matrices.outputs), matrices.of(0)
        sizes = len(matrices.data), first.data.nbytes, 0 if first.scales is None else first.scales.nbytes
        self._kernels.call("grouped_linear", *self._product(x, matrices, biases, out), bounds, *sizes)
        return out

    def _product(self, x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor) -> tuple[Tensor | int | None, ...]:
        """The fields of c/matrix.h's `product`."""
        x, dtype, scratch = _padded(x), matrix.data.dtype, None
        rows, inputs = x.shape
        if format := matrix.format:
            scales = matrix.scales, _SCALE_FORMATS[format.scales], format.rows, format.columns
            return x, matrix.data, bias, out, None, _CODES[format.codes], rows, inputs, matrix.outputs, *scales
        if dtype == self.dtype == torch.bfloat16:
            scratch = self._kernels.empty(rows + -rows % _AMX_ROWS, inputs // 2)
            return x, matrix.data, bias, out, scratch, _ROUNDING, rows, inputs, matrix.outputs, *_NO_SCALES
        if self._kernels.has_amx and dtype == torch.bfloat16:  # three bfloat16 for each element of x
            scratch = self._kernels.empty(rows + -rows % _AMX_ROWS, 3 * inputs // 2)
        return x, matrix.data, bias, out, scratch, _FORMATS[dtype], rows, inputs, matrix.outputs, *_NO_SCALES

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Streaming weights through small pages is bound by the TLB, so matrices share regions of huge ones."""
        size = math.prod(shape) * dtype.itemsize
        if self._device.torch.type == "meta" or not size:
            return torch.empty(shape, dtype=dtype, device=self._device.torch)
        if size > len(self._region):
            zeros = mmap.mmap(-1, max(size, _REGION_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):
                zeros.madvise(mmap.MADV_HUGEPAGE)
            self._region = torch.frombuffer(zeros, dtype=torch.uint8)
        taken, self._region = self._region[:size], self._region[size + -size % _LINE_BYTES :]
        return taken.view(dtype).view(shape)


def _packed_shape(shape: tuple[int, ...], unit: int) -> tuple[int, ...]:
    """`unit` neighbouring inputs of an output lie together."""
    *stack, outputs, inputs = shape
    return *stack, -(-outputs // (4 * _PANEL)) * 4, _padded_size(inputs) // unit, _PANEL, unit


def _write_panels(panels: Tensor, first: int, rows: Tensor) -> None:
    """Contiguous rows go into [panels, units, rows of a panel, unit], from row `first` on."""
    target, height = panels.transpose(1, 2), panels.shape[2]
    if (unit := panels.shape[3]) > 1:  # a unit moves several times faster as one word
        word = _WORDS[unit * panels.itemsize]
        target, rows = target.view(word), (rows.clone() if rows.storage_offset() % unit else rows).view(-1).view(word)
    rows = rows.view(-1, *target.shape[2:])
    if first % height or len(rows) % height:
        outputs = torch.arange(first, first + len(rows))
        target[outputs // height, outputs % height] = rows
    else:
        target[first // height : (first + len(rows)) // height] = torch.unflatten(rows, 0, (-1, height))


def _padded_size(inputs: int) -> int:
    return inputs + -inputs % _DEPTH


def _padded(x: Tensor, multiple: int = _DEPTH) -> Tensor:
    return (F.pad(x, (0, -x.shape[1] % multiple)) if x.shape[1] % multiple else x).contiguous()
