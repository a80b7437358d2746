"""The feed-forward half of a layer: one gated MLP, or a few of many experts for each row.

These are the only weights that a group divides among its ranks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from common.cache.pages import Shard
from common.engine.backends.backend import Operators
from common.engine.backends.reference.rowwise import Activation
from common.engine.batch import AdapterRows
from common.engine.layers.base import Loadable, Module, Source
from common.engine.layers.linear import FusedLinear, InputShare, Linear, MatrixModule, OutputShare, sibling
from common.engine.step import Step
from splitfill.errors import StartupError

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


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    per_token: int
    inner_size: int
    # Whether a row's shares are scaled to sum to one.
    normalise: bool = True

    def __post_init__(self) -> None:
        if not 0 < (self.per_token or 0) <= (self.count or 0):
            raise StartupError(f"config.json sends each token to {self.per_token} of {self.count} experts. Correct it.")


class RoutedExperts(Loadable):
    """A subclass has the weights of the experts that `_hold` names, and numbers them from 0 in `_mix`."""

    def __init__(self, ops: Operators, config: ExpertsConfig, hidden_size: int) -> None:
        super().__init__()
        self._ops, self._config, self._hidden_size = ops, config, hidden_size
        self.row_width = config.per_token * max(2 * config.inner_size, hidden_size)
        self._holders: list[range] | None = None
        self._hold(range(config.count))

    def keep_share(self, shard: Shard) -> None:
        """Before it has memory. The rank keeps whole experts, so their outputs have the same bits wherever they run."""
        self._holders = divide(self._config.count, shard.ranks)
        self._hold(self._holders[shard.rank])

    def keep_none(self) -> None:
        """For a worker that never runs them. Their tensors are still checked."""
        self._hold(range(0))

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor, step: Step) -> Tensor:
        if self._holders:
            outputs = step.exchange.through_experts(x, chosen, shares, self._holders, self._mix_any)
            return self._ops.gemm.add_parts(outputs)
        return self._mix_any(x, chosen, shares)

    def _mix_any(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        return self._mix(x, chosen, shares) if len(x) else x

    def _hold(self, own: range) -> None:
        raise NotImplementedError

    def _mix(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        raise NotImplementedError


class Experts(RoutedExperts):
    def __init__(self, ops: Operators, config: ExpertsConfig, hidden_size: int, activation: Activation) -> None:
        super().__init__(ops, config, hidden_size)
        self._gate = partial(ops.rowwise.gate, function=activation)

    def _hold(self, own: range) -> None:
        ops, count, hidden, inner = self._ops, self._config.count, self._hidden_size, self._config.inner_size
        self.gate_up_proj = _ExpertMatrices(ops, count, own, hidden, inner, ["gate_proj", "up_proj"])
        self.down_proj = _ExpertMatrices(ops, count, own, inner, hidden, ["down_proj"])

    def _mix(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        return self._ops.gemm.experts(x, chosen, shares, self.gate_up_proj.matrix, self._gate, self.down_proj.matrix)


class _ExpertMatrices(MatrixModule):
    """For each of this rank's experts, its parts one above the other."""

    def __init__(
        self, ops: Operators, count: int, own: range, inputs: int, part_outputs: int, parts: Sequence[str]
    ) -> None:
        super().__init__(ops, len(own), len(parts) * part_outputs, inputs)
        self._count, self._own, self._parts, self._part_outputs = count, own, parts, part_outputs

    def sources(self, path: str) -> Iterator[Source]:
        shape = self._part_outputs, self.inputs
        for expert in range(self._count):
            for index, part in enumerate(self._parts):
                write = partial(self._write, index * self._part_outputs, index=expert - self._own.start)
                yield Source(sibling(path, f"{expert}.{part}.weight"), shape, write if expert in self._own else None)


def router(ops: Operators, hidden_size: int, config: ExpertsConfig) -> Linear:
    """Wide, since a rounding error here swaps a whole expert."""
    return Linear(ops, hidden_size, config.count, wide=True)


def softmax_top_k(logits: Tensor, config: ExpertsConfig) -> tuple[Tensor, Tensor]:
    """Each row's experts, and their shares."""
    shares, chosen = logits.softmax(1).topk(config.per_token)
    return chosen, shares / row_sums(shares) if config.normalise else shares


def row_sums(shares: Tensor) -> Tensor:
    """[rows, 1], added from left to right. torch's own sum takes its order from the shape."""
    first, *others = torch.split(shares, 1, 1)
    return sum(others, first)
