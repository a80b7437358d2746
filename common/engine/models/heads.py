"""The projections of grouped-query attention, laid out as `Kernels.rotate_and_store` takes them."""

from typing import NamedTuple

import torch
from torch import Tensor

from common.engine.kernels.plain import Kernels, Linear
from common.engine.models.rope import pair_up
from common.engine.models.weights import Weights
from common.engine.pool import TokenState


class Heads(NamedTuple):
    queries: int
    keys: int
    dim: int

    def state(self, kernels: Kernels) -> TokenState:
        return TokenState("kv", (2, self.keys, self.dim), kernels.dtype)

    def qkv(self, weights: Weights, kernels: Kernels, hidden: int, bias: bool, values: str = "v_proj") -> Linear:
        def fused(suffix: str, *inputs: int) -> Tensor:
            query, key, value = (
                weights.get(f"{name}.{suffix}", count * self.dim, *inputs)
                for name, count in (("q_proj", self.queries), ("k_proj", self.keys), (values, self.keys))
            )
            return torch.cat([pair_up(query, self.dim), pair_up(key, self.dim), value])

        return kernels.linear(fused("weight", hidden), fused("bias") if bias else None)

    def out(self, weights: Weights, kernels: Kernels, hidden: int, bias: bool) -> Linear:
        matrix = weights.get("o_proj.weight", hidden, self.queries * self.dim)
        return kernels.linear(matrix, weights.get("o_proj.bias", hidden) if bias else None)

    def norm_weights(self, weights: Weights) -> Tensor:
        """A row for each head of queries and of keys."""
        query, key = (pair_up(weights.get(f"{name}_norm.weight", self.dim), self.dim) for name in "qk")
        return torch.stack([query] * self.queries + [key] * self.keys)
