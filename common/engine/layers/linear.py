"""Modules around a weight matrix. The back end chooses how the matrix is stored."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce

import torch
from torch import Tensor, nn

from common.engine.backends.backend import Operators
from common.engine.backends.reference.gemm import Matrix
from common.engine.layers.base import Loadable, Source, parameter


class MatrixModule(Loadable):
    """Its weight is [outputs, inputs], or a stack of those. A `wide` one multiplies in float32 in any model."""

    def __init__(self, ops: Operators, *shape: int, wide: bool = False) -> None:
        super().__init__()
        self._gemm, self._shape, self.wide = ops.gemm, shape, wide
        self.outputs, self.inputs = shape[-2:]
        self.weight = parameter(*shape)

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.weight, self.outputs, self.inputs)

    def sources(self, path: str) -> Iterator[Source]:
        yield Source(f"{path}.weight", self._shape, partial(self._write, 0))

    def allocate(self, path: str, device: torch.device, stored: Mapping[str, torch.dtype]) -> None:
        dtype = reduce(torch.promote_types, {stored[each.name] for each in self.sources(path) if len(each.shape) > 1})
        self.weight = nn.Parameter(self._gemm.allocate(self._shape, dtype, self.wide), requires_grad=False)
        super().allocate(path, device, stored)

    def _write(self, first: int, values: Tensor) -> None:
        self._gemm.write(self.matrix, first, values)


class Embedding(MatrixModule):
    def __init__(self, ops: Operators, count: int, width: int, scale: float = 1.0) -> None:
        super().__init__(ops, count, width)
        self._scale = torch.tensor(scale).to(ops.dtype).item()  # rounded to the model's type, as in training

    def forward(self, ids: Tensor) -> Tensor:
        return self._gemm.embed(ids, self.matrix, self._scale)

    def expected(self, probabilities: Tensor) -> Tensor:
        return self._gemm.mix_embeddings(probabilities, self.matrix).mul_(self._scale)


class Linear(MatrixModule):
    def __init__(self, ops: Operators, inputs: int, outputs: int, bias: bool = False, wide: bool = False) -> None:
        super().__init__(ops, outputs, inputs, wide=wide)
        self.row_width = outputs
        self.bias = parameter(outputs, dtype=torch.float32 if wide else ops.dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self._gemm.linear(x, self.matrix, self.bias)

    def sources(self, path: str) -> Iterator[Source]:
        return self._sources_of(path, 0, self.outputs)

    def _sources_of(self, path: str, first: int, count: int) -> Iterator[Source]:
        yield Source(f"{path}.weight", (count, self.inputs), partial(self._write, first))
        if self.bias is not None:
            yield Source(f"{path}.bias", (count,), partial(self._fill, "bias", first=first))


class FusedLinear(Linear):
    """Several products of one input, as one. `parts` are their names in a checkpoint, and their outputs."""

    def __init__(self, ops: Operators, inputs: int, parts: Sequence[tuple[str, int]], bias: bool = False) -> None:
        super().__init__(ops, inputs, sum(count for _, count in parts), bias)
        self._parts = parts

    def sources(self, path: str) -> Iterator[Source]:
        first = 0
        for name, count in self._parts:
            yield from self._sources_of(sibling(path, name), first, count)
            first += count


class OutputShare(Linear):
    """Of each of several products of one input, which have `total` outputs, the run that this rank holds."""

    def __init__(self, ops: Operators, inputs: int, total: int, own: range, parts: Sequence[str], bias: bool) -> None:
        super().__init__(ops, inputs, len(parts) * len(own), bias)
        self._total, self._own, self._parts = total, own, parts

    def sources(self, path: str) -> Iterator[Source]:
        for index, part in enumerate(self._parts):
            for source in self._sources_of(sibling(path, part), index * len(self._own), self._total):
                yield source.cut(self._own)


class InputShare(Linear):
    """The run of a product's `total` inputs that this rank holds. The ranks' outputs add up, so one has the bias."""

    def __init__(self, ops: Operators, total: int, own: range, outputs: int, bias: bool) -> None:
        super().__init__(ops, len(own), outputs, bias and own.stop == total)
        self._total, self._own, self._biased = total, own, bias

    def sources(self, path: str) -> Iterator[Source]:
        weight, *bias = super().sources(path)
        yield weight._replace(shape=(self.outputs, self._total)).cut(self._own, dim=1)
        if self._biased:
            yield from bias or [Source(f"{path}.bias", (self.outputs,), None)]


class TransposedLinear(Linear):
    """Checkpoints hold its weight as [inputs, outputs]."""

    def sources(self, path: str) -> Iterator[Source]:
        weight, *bias = super().sources(path)
        yield Source(weight.name, weight.shape[::-1], lambda values: self._write(0, values.T))
        yield from bias


def sibling(path: str, name: str) -> str:
    return f"{path.rpartition('.')[0]}.{name}"
