"""Gated DeltaNet: attention whose whole past is one matrix for each head."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from common.cache.state import RecurrentState
from common.engine.backends.backend import Operators
from common.engine.backends.reference.delta_rule import DeltaShape, DeltaWeights, Segments
from common.engine.layers.base import Loadable, Source, parameter
from common.engine.layers.linear import Linear, OutputRun
from common.engine.layers.norm import RMSNorm
from common.engine.layers.regrouped import RegroupedLinear, by_head
from common.engine.loading.stored import StoredTensor
from common.engine.step import Step


@dataclass(frozen=True)
class DeltaNetConfig:
    key_heads: int
    shape: DeltaShape
    norm_eps: float
    # Whether a checkpoint has its projections key head by key head, in two tensors, as Qwen3-Next does.
    stored_by_head: bool = False


class GatedDeltaNet(Loadable):
    def __init__(self, ops: Operators, config: DeltaNetConfig, hidden_size: int, layer: int) -> None:
        """`layer` counts the recurrent layers."""
        super().__init__()
        self._ops, self._config, self._layer = ops, config, layer
        heads, shape = config.key_heads, config.shape
        self.recurrent_state = RecurrentState(heads, shape.words)
        self.row_width = 3 * heads * shape.channels  # a card convolves in float32
        inputs, gates = _projections(config)
        self.in_proj = RegroupedLinear(ops, hidden_size, inputs)
        self.gate_proj = RegroupedLinear(ops, hidden_size, gates)
        self.convolution = parameter(heads, shape.taps, shape.channels)
        self.A_log, self.dt_bias = parameter(heads, shape.group), parameter(heads, shape.group)
        self.norm = RMSNorm(ops, shape.value_dim, config.norm_eps)
        self.out_proj = Linear(ops, heads * shape.group * shape.value_dim, hidden_size)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        rowwise, heads, shape = self._ops.rowwise, self._config.key_heads, self._config.shape
        inputs = self.in_proj(x, step.adapters).view(len(x), heads, self.in_proj.outputs // heads)
        read = step.recur(self._layer, inputs, self._rule, shape.group * shape.value_dim)
        if not len(x):
            return x
        normed = self.norm(read.view(-1, shape.value_dim)).view(read.shape)
        gates = rowwise.activate(self.gate_proj(x, step.adapters), "silu")
        return self.out_proj(rowwise.multiply(normed, gates), step.adapters)

    def _rule(self, inputs: Tensor, heads: slice | None, states: Tensor, segments: Segments) -> Tensor:
        weights = (each[heads] if heads else each for each in (self.convolution, self.A_log, self.dt_bias))
        return self._ops.delta_rule.run(inputs, self._config.shape, DeltaWeights(*weights), states, segments)

    def sources(self, path: str) -> Iterator[Source]:
        heads, taps, channels = self.convolution.shape
        yield Source(f"{path}.conv1d.weight", (heads * channels, 1, taps), self._write_convolution)
        for name in ("A_log", "dt_bias"):
            yield Source(f"{path}.{name}", (self.A_log.numel(),), partial(self._write_flat, name))

    def _write_convolution(self, values: StoredTensor) -> None:
        heads, taps, _ = self.convolution.shape
        parts = torch.split(values.read(), [heads * width for width in _widths(self._config.shape)])
        self.convolution.copy_(torch.cat([part.reshape(heads, -1, taps) for part in parts], 1).mT)

    def _write_flat(self, name: str, values: StoredTensor) -> None:
        self.get_parameter(name).view(-1).copy_(values.read())


def _widths(shape: DeltaShape) -> tuple[int, int, int]:
    """Of a key head's query, key and values."""
    return shape.key_dim, shape.key_dim, shape.group * shape.value_dim


def _projections(config: DeltaNetConfig) -> tuple[list[OutputRun], list[OutputRun]]:
    """Where a checkpoint has the rule's inputs, which we keep key head by key head, and the output's gates."""
    heads, shape = config.key_heads, config.shape
    values = shape.group * shape.value_dim
    if config.stored_by_head:
        convolved, gates = by_head("in_proj_qkvz", heads, shape.channels, values)
        parts = [convolved, *by_head("in_proj_ba", heads, 2 * shape.group)]
    else:
        (gates,), parts, first = by_head("in_proj_z", heads, values), [], 0
        for width in _widths(shape):
            parts.append(
                [OutputRun("in_proj_qkv", heads * shape.channels, first + width * h, width) for h in range(heads)]
            )
            first += heads * width
        parts += [*by_head("in_proj_b", heads, shape.group), *by_head("in_proj_a", heads, shape.group)]
    return [rows for head in zip(*parts, strict=True) for rows in head], gates
