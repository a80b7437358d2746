"""Mixture of experts (MoE): each row goes through a few of many MLPs. A group may divide them among its ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from common.cache.pages import Shard
from common.engine.backends.backend import Operators
from common.engine.backends.reference.rowwise import Activation
from common.engine.layers.base import Loadable, Source
from common.engine.layers.linear import Linear, sibling
from common.engine.layers.matrix import MatrixModule
from common.engine.layers.mlp import divide
from common.engine.step import Step
from splitfill.errors import StartupError


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    per_token: int
    inner_size: int
    # Whether a row's routing weights are scaled to sum to one.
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

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, step: Step) -> Tensor:
        if self._holders:
            outputs = step.exchange.through_experts(x, topk_ids, topk_weights, self._holders, self._mix_any)
            return self._ops.gemm.add_parts(outputs)
        return self._mix_any(x, topk_ids, topk_weights)

    def _mix_any(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        return self._mix(x, topk_ids, topk_weights) if len(x) else x

    def _hold(self, own: range) -> None:
        raise NotImplementedError

    def _mix(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        raise NotImplementedError


class Experts(RoutedExperts):
    def __init__(self, ops: Operators, config: ExpertsConfig, hidden_size: int, activation: Activation) -> None:
        super().__init__(ops, config, hidden_size)
        self._gate = partial(ops.rowwise.gate, function=activation)

    def _hold(self, own: range) -> None:
        ops, count, hidden, inner = self._ops, self._config.count, self._hidden_size, self._config.inner_size
        self.gate_up_proj = _ExpertMatrices(ops, count, own, hidden, inner, ["gate_proj", "up_proj"])
        self.down_proj = _ExpertMatrices(ops, count, own, inner, hidden, ["down_proj"])

    def _mix(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        return self._ops.gemm.experts(
            x, topk_ids, topk_weights, self.gate_up_proj.matrix, self._gate, self.down_proj.matrix
        )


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
    """In float32, since a rounding error here swaps a whole expert."""
    return Linear(ops, hidden_size, config.count, wide=True)


def softmax_top_k(logits: Tensor, config: ExpertsConfig) -> tuple[Tensor, Tensor]:
    """Each row's experts, and their routing weights."""
    topk_weights, topk_ids = logits.softmax(1).topk(config.per_token)
    return topk_ids, topk_weights / row_sums(topk_weights) if config.normalise else topk_weights


def row_sums(topk_weights: Tensor) -> Tensor:
    """[rows, 1], added from left to right. torch's own sum takes its order from the shape."""
    first, *others = torch.split(topk_weights, 1, 1)
    return sum(others, first)
