import torch

from common.engine.backends.formats import WHOLE, Quantised
from common.engine.backends.reference.gemm import Matrix

# As linear layers hold them. Every kind of code and of scale is among these.
QUANTISED = [
    Quantised("e4m3", 16, 128, torch.float32),
    Quantised("e4m3", 16, 32, torch.uint8),
    Quantised("e4m3", 16, WHOLE, torch.bfloat16),
    Quantised("e4m3", 16, 64, torch.float16),
    Quantised("e4m3", 1, WHOLE, torch.float32),
    Quantised("int4", 1, 32, torch.bfloat16),
    Quantised("int4", 1, 96, torch.float16),
    Quantised("e2m1", 1, 32, torch.uint8),
]
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_VALUES = {"int4": torch.arange(-8.0, 8), "e2m1": torch.cat([_E2M1, -_E2M1])}
_VALUES["e4m3"] = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()


def matrix_of(ops, weight):
    """A matrix or a stack of them, as these operators store it."""
    matrix = Matrix(ops.gemm.allocate(weight.shape, weight.dtype, wide=False), *weight.shape[-2:])
    for own, values in (
        [(matrix, weight)] if weight.ndim == 2 else zip(map(matrix.of, range(len(weight))), weight, strict=True)
    ):
        ops.gemm.write(own, 0, values)
    return matrix


def random_quantised(ops, format, *shape):
    """A matrix or a stack with any codes but NaN, and the float32 weights that it stands for."""
    table, (outputs, inputs) = _VALUES[format.codes], shape[-2:]
    codes = torch.multinomial(table.isfinite().float(), torch.Size(shape).numel(), replacement=True).view(shape)
    scales = (0.5 + torch.rand(format.grid(shape))) / (table[codes].std() * inputs**0.5)
    kept = scales.to(torch.float8_e8m0fnu if format.scales == torch.uint8 else format.scales)
    rows, columns = torch.arange(outputs) // format.rows, torch.arange(inputs) // format.columns
    weight = table[codes] * kept.float()[..., rows, :][..., columns]
    packed = (codes if format.per_byte == 1 else codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
    data, held_scales = ops.gemm.allocate_quantised(shape, format)
    matrix = Matrix(data, outputs, inputs, held_scales, format)
    for index in range(shape[0]) if len(shape) == 3 else [...]:
        ops.gemm.write_quantised(matrix.of(index), 0, packed[index], kept.view(format.scales)[index])
    return matrix, weight
