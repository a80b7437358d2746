"""c/layer.c, on tensors."""

from typing import get_args

from torch import Tensor

from common.engine.backends.cpu.kernels import Kernels
from common.engine.backends.reference.rowwise import Activation, HeadNorms, RowwiseOps

_FUNCTIONS = get_args(Activation)  # in the order of c/


class NativeRowwise(RowwiseOps):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def add(self, x: Tensor, delta: Tensor) -> Tensor:
        x = x.contiguous()
        self._kernels.call("add", x, delta.contiguous(), *x.shape)
        return x

    def multiply(self, x: Tensor, factors: Tensor) -> Tensor:
        x = x.contiguous()
        self._kernels.call("multiply", x, factors.contiguous(), *x.shape)
        return x

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return self.layer_norm(x, weight, None, eps)

    def layer_norm(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        out = self._kernels.empty(*x.shape)
        self._kernels.call("norm", x.contiguous(), weight, bias, out, *x.shape, reals=[eps])
        return out

    def activate(self, x: Tensor, function: Activation, gated: bool = False) -> Tensor:
        out = self._kernels.empty(len(x), x.shape[1] // (2 if gated else 1))
        self._kernels.call("activate", x.contiguous(), out, *out.shape, _FUNCTIONS.index(function), gated)
        return out

    def gate(self, gate_up: Tensor, function: Activation) -> Tensor:
        return self.activate(gate_up, function, gated=True)

    def cos_sin(self, positions: Tensor, frequencies: Tensor, magnitude: float) -> Tensor:
        rows, size = len(positions), len(frequencies)
        out = self._kernels.empty(rows, 2 * size)
        self._kernels.call("cos_sin", positions, frequencies, out, rows, size, reals=[magnitude])
        return out

    def rotate_and_store(
        self, qkv: Tensor, norms: HeadNorms | None, rotation: Tensor | None, kv: Tensor, slots: Tensor
    ) -> Tensor:
        (rows, width), (_, _, kv_heads, dim) = qkv.shape, kv.shape
        heads = width // dim - 2 * kv_heads
        queries = self._kernels.empty(rows, heads * dim)
        query_weight, key_weight, eps, of_values = norms or (None, None, 0.0, False)
        tensors = qkv.contiguous(), rotation, query_weight, key_weight, kv, slots, queries
        sizes = rows, heads, kv_heads, dim, 0 if rotation is None else rotation.shape[1] // 2, kv.stride(0)
        self._kernels.call("rotate_and_store", *tensors, *sizes, of_values, reals=[eps])
        return queries.view(rows, heads, dim)
