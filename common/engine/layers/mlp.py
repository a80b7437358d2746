"""The feed-forward half of a layer: one gated MLP, or a few of many experts for each row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from common.engine.backends.backend import Operators
from common.engine.backends.reference.rowwise import Activation
from common.engine.layers.base import Module, Source
from common.engine.layers.linear import FusedLinear, Linear, MatrixModule, sibling
from splitfill.errors import StartupError


class GatedMlp(Module):
    def __init__(
        self, ops: Operators, hidden_size: int, inner_size: int, activation: Activation, bias: bool = False
    ) -> None:
        super().__init__()
        self._gate = partial(ops.rowwise.gate, function=activation)
        self.gate_up_proj = FusedLinear(ops, hidden_size, [("gate_proj", inner_size), ("up_proj", inner_size)], bias)
        self.down_proj = Linear(ops, inner_size, hidden_size, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self._gate(self.gate_up_proj(x)))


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


class Experts(Module):
    def __init__(self, ops: Operators, config: ExpertsConfig, hidden_size: int, activation: Activation) -> None:
        super().__init__()
        self._gemm, self._gate = ops.gemm, partial(ops.rowwise.gate, function=activation)
        self.row_width = config.per_token * max(2 * config.inner_size, hidden_size)
        self.gate_up_proj = _ExpertMatrices(ops, config.count, hidden_size, config.inner_size, ["gate_proj", "up_proj"])
        self.down_proj = _ExpertMatrices(ops, config.count, config.inner_size, hidden_size, ["down_proj"])

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        if not len(x):
            return x
        return self._gemm.experts(x, chosen, shares, self.gate_up_proj.matrix, self._gate, self.down_proj.matrix)


class _ExpertMatrices(MatrixModule):
    """For each expert, its parts one above the other."""

    def __init__(self, ops: Operators, count: int, inputs: int, part_outputs: int, parts: Sequence[str]) -> None:
        super().__init__(ops, count, len(parts) * part_outputs, inputs)
        self._count, self._parts, self._part_outputs = count, parts, part_outputs

    def sources(self, path: str) -> Iterator[Source]:
        for expert in range(self._count):
            for index, part in enumerate(self._parts):
                write = partial(self._write_part, expert, index * self._part_outputs)
                yield Source(sibling(path, f"{expert}.{part}.weight"), (self._part_outputs, self.inputs), write)

    def _write_part(self, expert: int, first: int, values: Tensor) -> None:
        self._gemm.write(self.matrix.of(expert), first, values)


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
