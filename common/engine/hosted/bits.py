"""The same bits from transformers' layers: on the CPU, most of torch's operators have them, and we replace a few."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from common.engine.backends.reference.rowwise import Activation, RowwiseOps
from common.engine.hosted.fusing import activate

# torch computes these by one formula in whole vectors, and by another in what is left at the end.
_REPLACED: dict[object, Activation] = {
    F.silu: "silu",
    F.gelu: "gelu",
    torch.sigmoid: "sigmoid",
    Tensor.sigmoid: "sigmoid",
}
# These only move or compare values, or round once.
_EXACT = """
    _to_copy to type_as clone contiguous copy reshape _unsafe_view cat concat stack pad constant_pad_nd repeat
    repeat_interleave index index_select index_copy index_put gather scatter masked_fill where one_hot fill zero
    empty empty_like new_empty zeros zeros_like new_zeros ones ones_like new_ones full full_like arange
    max min amax maximum minimum clamp clamp_min clamp_max clip relu topk sort argsort eq ne lt le gt ge
    add sub rsub mul multiply div neg abs floor square sqrt rsqrt reciprocal dropout
"""
# These have one formula for every element.
UNIFORM = "cos sin exp expm1 log log1p tanh erf"
# These work through one row at a time, if its elements are neighbours.
_BY_ROW = "sum mean softmax _softmax layer_norm native_layer_norm rms_norm"


class OurActivations(TorchFunctionMode):
    def __init__(self, rowwise: RowwiseOps) -> None:
        self._rowwise = rowwise
        # Whether it has replaced anything. If not, a model is faster without it.
        self.needed = False

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func not in _REPLACED or args[0].dtype != torch.float32 or (kwargs and kwargs.get("inplace")):
            return func(*args, **kwargs or {})
        self.needed = True
        function = "gelu_tanh" if kwargs and kwargs.get("approximate") == "tanh" else _REPLACED[func]
        return activate(self._rowwise, function, args[0])


def keeps_bits(operator: str, args: Sequence[Any], result: Tensor) -> bool:
    """Whether this call of one of torch's CPU operators gives a row the same bits in any batch."""
    operator = operator.removesuffix("_")
    if not (result.is_floating_point() or result.is_complex()):
        return True
    if operator == "pow":
        return isinstance(args[1], int | float) and args[1] in (2, 3, 0.5, -0.5)
    if operator in ("matmul", "bmm"):  # RoPE's angles
        return bool(args[0].shape[-1] == 1)
    if operator in _BY_ROW.split():
        last = args[0].ndim - 1
        over_last = operator.endswith("norm") or (len(args) > 1 and args[1] in (-1, last, [-1], [last]))
        return over_last and bool(args[0].stride(-1) == 1)
    return not result.is_complex() and operator in (*_EXACT.split(), *UNIFORM.split())
