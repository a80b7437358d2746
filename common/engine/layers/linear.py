"""Linear layers: whole, fused from several projections, or a rank's share of one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from common.engine.backends.backend import Operators
from common.engine.batch import AdapterRows
from common.engine.layers.base import Source, parameter
from common.engine.layers.lora import Factors, add_low_rank
from common.engine.layers.matrix import MatrixModule


class OutputRun(NamedTuple):
    """A run of the outputs of a checkpoint's projection, which has `total` of them."""

    projection: str
    total: int
    first: int
    length: int


class Linear(MatrixModule):
    takes_adapters = True

    def __init__(self, ops: Operators, inputs: int, outputs: int, bias: bool = False, wide: bool = False) -> None:
        super().__init__(ops, outputs, inputs, wide=wide)
        self.row_width = outputs
        self.bias = parameter(outputs, dtype=torch.float32 if wide else ops.dtype) if bias else None

    def forward(self, x: Tensor, adapters: AdapterRows) -> Tensor:
        out = self._gemm.linear(x, self.matrix, self.bias)
        return add_low_rank(out, x, self.adapters, adapters, self._gemm.linear) if adapters else out

    def sources(self, path: str) -> Iterator[Source]:
        return self._sources_of(path, 0, self.outputs)

    def _sources_of(self, path: str, first: int, count: int) -> Iterator[Source]:
        yield Source(f"{path}.weight", (count, self.inputs), partial(self._write, first))
        if self.bias is not None:
            yield Source(f"{path}.bias", (count,), partial(self._fill, "bias", first=first))

    def _output_runs(self, path: str) -> Sequence[OutputRun]:
        """Where a checkpoint has its outputs, in their order."""
        return [OutputRun(path.rpartition(".")[2], self.outputs, 0, self.outputs)]

    def _arrange(self, path: str, factors: Mapping[str, Factors]) -> Factors:
        """The ranks of fused projections lie side by side, and an output has zeros for those of the others."""
        runs, columns, ups = self._output_runs(path), self._columns(), []
        for name, (_, b) in factors.items():
            blocks = [
                b[first : first + length] if sibling(path, projection) == name else b.new_zeros(length, b.shape[1])
                for projection, _, first, length in runs
            ]
            ups.append(torch.cat(blocks))
        return Factors(torch.cat([a[:, columns.start : columns.stop] for a, _ in factors.values()]), torch.cat(ups, 1))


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

    def _output_runs(self, path: str) -> Sequence[OutputRun]:
        return [OutputRun(name, count, 0, count) for name, count in self._parts]


class OutputShare(Linear):
    """Of each of several products of one input, which have `total` outputs, the run that this rank holds."""

    def __init__(self, ops: Operators, inputs: int, total: int, own: range, parts: Sequence[str], bias: bool) -> None:
        super().__init__(ops, inputs, len(parts) * len(own), bias)
        self._total, self._own, self._parts = total, own, parts

    def sources(self, path: str) -> Iterator[Source]:
        for index, part in enumerate(self._parts):
            for source in self._sources_of(sibling(path, part), index * len(self._own), self._total):
                yield source.cut(self._own)

    def _output_runs(self, path: str) -> Sequence[OutputRun]:
        return [OutputRun(part, self._total, self._own.start, len(self._own)) for part in self._parts]

    def _row_cuts(self) -> Iterable[int]:
        return self._own.start, len(self._own)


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

    def _columns(self) -> range:
        return self._own


class TransposedLinear(Linear):
    """Checkpoints hold its weight as [inputs, outputs]."""

    transposed = True

    def sources(self, path: str) -> Iterator[Source]:
        weight, *bias = super().sources(path)
        yield weight._replace(shape=weight.shape[::-1])
        yield from bias


def sibling(path: str, name: str) -> str:
    parent, dot, _ = path.rpartition(".")
    return parent + dot + name
