"""A layer's work between its matrix products. It computes in float32, and returns the type that it was given."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Literal["silu", "gelu_tanh", "gelu", "sigmoid"]
_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "sigmoid": torch.sigmoid,
}


class HeadNorms(NamedTuple):
    """RMS norms of each head. Those of the values have no weight."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float
    of_values: bool = False


class RowwiseOps:
    def add(self, x: Tensor, delta: Tensor) -> Tensor:
        """In place."""
        return x.add_(delta)

    def multiply(self, x: Tensor, factors: Tensor) -> Tensor:
        """In place."""
        return x.mul_(factors)

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], weight, eps).to(x.dtype)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x.float(), x.shape[-1:], weight, bias, eps).to(x.dtype)

    def activate(self, x: Tensor, function: Activation) -> Tensor:
        return _FUNCTIONS[function](x)

    def gate(self, gate_up: Tensor, function: Activation) -> Tensor:
        """function(first half) * second half."""
        gate, up = gate_up.float().chunk(2, dim=1)
        return _FUNCTIONS[function](gate).mul_(up).to(gate_up.dtype)

    def cos_sin(self, positions: Tensor, frequencies: Tensor, magnitude: float) -> Tensor:
        """A rotation: float32 [rows, dim], with the cosines before the sines."""
        angles = positions[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], 1).mul_(magnitude)

    def rotate_and_store(
        self, qkv: Tensor, norms: HeadNorms | None, rotation: Tensor | None, kv: Tensor, slots: Tensor
    ) -> Tensor:
        """Norms heads, rotates queries and keys, and writes keys and values to kv[slots].

        qkv is [rows, (heads + 2 * kv_heads) * dim], and may be overwritten. Returns the queries, [rows, heads, dim].
        A rotation that is narrower than a head turns its first components.
        """
        _, _, kv_heads, dim = kv.shape
        heads = torch.unflatten(qkv.float(), 1, (-1, dim))
        queries, keys, values = torch.split(heads, [heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        if norms:
            queries = F.rms_norm(queries, (dim,), norms.query_weight, norms.eps)
            keys = F.rms_norm(keys, (dim,), norms.key_weight, norms.eps)
            values = F.rms_norm(values, (dim,), None, norms.eps) if norms.of_values else values
        if rotation is not None:
            queries, keys = rotate(queries, rotation[:, None]), rotate(keys, rotation[:, None])
        kv.index_copy_(0, slots, torch.stack([keys, values], 1).to(kv.dtype))
        return queries.to(qkv.dtype)


def rotate(vectors: Tensor, rotation: Tensor, interleaved: bool = False) -> Tensor:
    """Turns as many elements as the rotation has, and leaves them in halves.

    An element of their first half turns with one of the second, or, if interleaved, with its neighbour.
    """
    turning, rest = vectors[..., : rotation.shape[-1]], vectors[..., rotation.shape[-1] :]
    x, y = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.chunk(2, -1)
    cos, sin = rotation.chunk(2, -1)
    return torch.cat([x * cos - y * sin, y * cos + x * sin, rest], -1).to(vectors.dtype)
