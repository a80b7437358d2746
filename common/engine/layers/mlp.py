"""The dense, gated MLP. A group may divide its inner units among its ranks."""

from functools import partial

import torch
from torch import Tensor

from common.cache.pages import Shard
from common.engine.backends.backend import Operators
from common.engine.backends.reference.rowwise import Activation
from common.engine.batch import AdapterRows
from common.engine.layers.base import Module
from common.engine.layers.linear import FusedLinear, InputShare, Linear, OutputShare
from common.engine.step import Step

# An MLP is cut between the blocks that share a scale in quantised checkpoints. A tiny one takes the finer unit.
_CUT_UNIT, _FINE_CUT_UNIT = 128, 32


def divide(count: int, ranks: int, unit: int = 1) -> list[range]:
    """Each rank's run, as even as whole units allow. Some may be empty, but never the last."""
    units = -(-count // unit)
    return [
        range(units * rank // ranks * unit, min(count, units * (rank + 1) // ranks * unit)) for rank in range(ranks)
    ]


class GatedMlp(Module):
    def __init__(
        self, ops: Operators, hidden_size: int, inner_size: int, activation: Activation, bias: bool = False
    ) -> None:
        super().__init__()
        self._ops, self._gate, self._sharded = ops, partial(ops.rowwise.gate, function=activation), False
        self.gate_up_proj: Linear = FusedLinear(
            ops, hidden_size, [("gate_proj", inner_size), ("up_proj", inner_size)], bias
        )
        self.down_proj = Linear(ops, inner_size, hidden_size, bias)

    def keep_share(self, shard: Shard) -> None:
        """Before it has memory. The rank keeps a run of the inner units."""
        hidden, inner, bias = self.down_proj.outputs, self.down_proj.inputs, self.down_proj.bias is not None
        own = divide(inner, shard.ranks, _CUT_UNIT if inner >= _CUT_UNIT * shard.ranks else _FINE_CUT_UNIT)[shard.rank]
        self.gate_up_proj = OutputShare(self._ops, hidden, inner, own, ["gate_proj", "up_proj"], bias)
        self.down_proj, self._sharded = InputShare(self._ops, inner, own, hidden, bias), True

    def forward(self, x: Tensor, step: Step) -> Tensor:
        if self._sharded:
            return self._ops.gemm.add_parts(step.exchange.through_mlp(x, self._own_part))
        return self._own_part(x, step.adapters)

    def _own_part(self, x: Tensor, adapters: AdapterRows) -> Tensor:
        if not self.down_proj.inputs:
            return torch.zeros_like(x)
        return self.down_proj(self._gate(self.gate_up_proj(x, adapters)), adapters)
