"""Matrix products on weights that are packed once. Both operators are private to torch, so
each function returns None where its operator is missing, and the caller falls back."""

import warnings

import torch
from torch import Tensor

from common.engine.kernels.plain import Linear

# float16 holds a bfloat16 weight exactly, but for rounding below 6e-5, which is at most this.
_SUBNORMAL_ROUNDING = 2.0**-25
_TYPICAL_ROWS = 512


def packed_weights(weight: Tensor, bias: Tensor | None) -> Linear | None:
    """oneDNN: the fastest for many rows."""
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        product = torch.ops.mkldnn._linear_pointwise.default
    except (AttributeError, RuntimeError):
        return None
    return lambda rows: product(rows, packed, bias, "none", [], "")


def half_weights(weight: Tensor, bias: Tensor | None) -> Linear | None:
    """FBGEMM: float32 arithmetic on float16 weights, so half the memory traffic. Only where nothing is lost."""
    if not all((part.half() - part).abs_().max() <= _SUBNORMAL_ROUNDING for part in weight.split(1024)):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        product = torch.ops.quantized.linear_dynamic_fp16.default
    except (AttributeError, RuntimeError):
        return None
    return lambda rows: product(rows, packed)
