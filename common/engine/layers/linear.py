"""Modules around a weight matrix. The back end chooses how the matrix is stored."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn

from common.engine.backends.backend import Operators
from common.engine.backends.formats import BLOCK_COLUMNS, BLOCK_ROWS, Format, Quantised
from common.engine.backends.reference.gemm import Matrix
from common.engine.batch import AdapterRows
from common.engine.layers.base import Loadable, Source, parameter
from common.engine.layers.lora import Factors, LowRank, add_low_rank
from common.engine.loading.stored import StoredTensor, block_side


class Rows(NamedTuple):
    """A run of the outputs of a checkpoint's projection, which has `total` of them."""

    projection: str
    total: int
    first: int
    length: int


class MatrixModule(Loadable):
    """Its weight is [outputs, inputs], or a stack of those. A `wide` one multiplies in float32 in any model."""

    # Whether checkpoints hold it as [inputs, outputs].
    transposed = False
    # Whether it is a product's matrix, which is what a quantization_config speaks of.
    is_linear = True
    # Only `linear` and `experts` take quantised matrices. The others are multiplied out as they load.
    stays_quantised = True
    takes_adapters = False

    def __init__(self, ops: Operators, *shape: int, wide: bool = False) -> None:
        super().__init__()
        self._gemm, self._shape, self.wide = ops.gemm, shape, wide
        self.outputs, self.inputs = shape[-2:]
        self.weight = parameter(*shape)
        self.scales: nn.Parameter | None = None
        self.quantised: Quantised | None = None
        # Whether it comes quantised, in a way that the products do not take.
        self.multiplied_out = False
        # By digest.
        self.adapters: dict[str, LowRank] = {}
        self._adapter_dtype = torch.float32 if wide else ops.dtype

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.weight, self.outputs, self.inputs, self.scales, self.quantised)

    def sources(self, path: str) -> Iterator[Source]:
        yield Source(f"{path}.weight", self._shape, partial(self._write, 0))

    def allocate(self, path: str, device: torch.device, stored: Mapping[str, Format]) -> None:
        parts = [source for source in self.sources(path) if len(source.shape) > 1]
        formats = {stored[source.name] for source in parts}
        if self.stays_quantised and not self.wide and any(isinstance(each, Quantised) for each in formats):
            self.quantised = self._quantised_format(formats, parts)
            self.multiplied_out = not self.quantised
        if self.quantised:
            tensors = self._gemm.allocate_quantised(self._shape, self.quantised)
            self.weight, self.scales = (nn.Parameter(tensor, requires_grad=False) for tensor in tensors)
        else:
            self.weight = nn.Parameter(self._gemm.allocate(self._shape, _widest(formats), self.wide), False)
        super().allocate(path, device, stored)

    @torch.inference_mode()
    def retype(self, path: str, device: torch.device, coming: Mapping[str, Format]) -> bool:
        """Before new weights come: moves to the type that holds them unrounded, if that is another."""
        names = [source.name for source in self.sources(path) if len(source.shape) > 1]
        if self.quantised or not any(name in coming for name in names):
            return False
        formats, old = {name: coming.get(name, self.weight.dtype) for name in names}, self.matrix
        if self._gemm.held_as(_widest(formats.values()), self.wide) == self.weight.dtype:
            return False
        self.allocate(path, device, formats)
        if not all(name in coming for name in names):
            for source, target in zip(self._unstacked(old), self._unstacked(self.matrix), strict=True):
                self._gemm.write(target, 0, self._gemm.embed(torch.arange(self.outputs, device=device), source))
        return True

    def _unstacked(self, matrix: Matrix) -> list[Matrix]:
        return [matrix.of(index) for index in range(self._shape[0])] if len(self._shape) == 3 else [matrix]

    def adaptable(self, path: str) -> dict[str, tuple[int, int]]:
        """The checkpoint's projections that an adapter may change here, with their outputs and inputs."""
        matrices = [source for source in self.sources(path) if len(source.shape) == 2] if self.takes_adapters else []
        return {
            name.removesuffix(".weight"): (columns, rows) if self.transposed else (rows, columns)
            for name, (rows, columns), *_ in matrices
        }

    def low_rank(self, path: str, factors: Mapping[str, Factors]) -> LowRank:
        """From the factors of some of its `adaptable` projections."""
        return LowRank(*(self._gemm.pack(each.to(self._adapter_dtype)) for each in self._arrange(path, factors)))

    def _arrange(self, path: str, factors: Mapping[str, Factors]) -> Factors:
        """As factors of its own weight."""
        (only,) = factors.values()
        return only

    def _quantised_format(self, formats: set[Format], parts: Sequence[Source]) -> Quantised | None:
        """With blocks that none of its cuts crosses. None if there are none that the back ends take."""
        given = [each.transposed() if self.transposed else each for each in formats if isinstance(each, Quantised)]
        kinds = {(each.codes, each.scales) for each in given}
        if len(given) < len(formats) or len(kinds) > 1:
            return None
        heights = (part.shape[-1 if self.transposed else -2] for part in parts if len(parts) > 1)
        rows = math.gcd(*(each.rows for each in given), *heights, *self._row_cuts())
        columns = block_side(math.gcd(*(each.columns for each in given)), self._columns())
        if columns % BLOCK_COLUMNS or given[0].codes == "e5m2" or (self.transposed and given[0].codes == "int4"):
            return None
        return given[0]._replace(rows=1 if rows % BLOCK_ROWS else BLOCK_ROWS, columns=columns)

    def _row_cuts(self) -> Iterable[int]:
        """The starts and lengths of the runs that it takes from its sources' rows, unless it takes them whole."""
        return ()

    def _columns(self) -> range:
        """The run that it takes from its sources' inputs."""
        return range(self.inputs)

    def _write(self, first: int, values: StoredTensor, index: int | None = None) -> None:
        """Into the outputs from `first` on, of the matrix or of that one of the stack."""
        matrix = self.matrix if index is None else self.matrix.of(index)
        for row, piece in (values.mT if self.transposed else values).pieces():
            if self.quantised:
                self._gemm.write_quantised(matrix, first + row, *piece.read_as(self.quantised))
            else:
                self._gemm.write(matrix, first + row, piece.read())


class LmHead(MatrixModule):
    stays_quantised = False


class Embedding(MatrixModule):
    is_linear = stays_quantised = False

    def __init__(self, ops: Operators, count: int, width: int, scale: float = 1.0) -> None:
        super().__init__(ops, count, width)
        self._scale = torch.tensor(scale).to(ops.dtype).item()  # rounded to the model's type, as in training

    def forward(self, ids: Tensor) -> Tensor:
        return self._gemm.embed(ids, self.matrix, self._scale)

    def expected(self, probabilities: Tensor) -> Tensor:
        return self._gemm.mix_embeddings(probabilities, self.matrix).mul_(self._scale)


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

    def _output_runs(self, path: str) -> Sequence[Rows]:
        """Where a checkpoint has its outputs, in their order."""
        return [Rows(path.rpartition(".")[2], self.outputs, 0, self.outputs)]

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

    def _output_runs(self, path: str) -> Sequence[Rows]:
        return [Rows(name, count, 0, count) for name, count in self._parts]


class OutputShare(Linear):
    """Of each of several products of one input, which have `total` outputs, the run that this rank holds."""

    def __init__(self, ops: Operators, inputs: int, total: int, own: range, parts: Sequence[str], bias: bool) -> None:
        super().__init__(ops, inputs, len(parts) * len(own), bias)
        self._total, self._own, self._parts = total, own, parts

    def sources(self, path: str) -> Iterator[Source]:
        for index, part in enumerate(self._parts):
            for source in self._sources_of(sibling(path, part), index * len(self._own), self._total):
                yield source.cut(self._own)

    def _output_runs(self, path: str) -> Sequence[Rows]:
        return [Rows(part, self._total, self._own.start, len(self._own)) for part in self._parts]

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


def _widest(formats: Iterable[Format]) -> torch.dtype:
    return reduce(torch.promote_types, [torch.float32 if isinstance(each, Quantised) else each for each in formats])


def sibling(path: str, name: str) -> str:
    parent, dot, _ = path.rpartition(".")
    return parent + dot + name
