"""A module around a weight matrix, which loads it and holds its adapters. The back end chooses how it is stored."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce

import torch
from torch import Tensor, nn

from common.engine.backends.backend import Operators
from common.engine.backends.formats import BLOCK_COLUMNS, BLOCK_ROWS, Format, Quantised
from common.engine.backends.reference.gemm import Matrix
from common.engine.layers.base import Loadable, Source, parameter
from common.engine.layers.lora import Factors, LowRank
from common.engine.loading.stored import StoredTensor, block_side


class MatrixModule(Loadable):
    """Its weight is [outputs, inputs], or a stack of those. A `wide` one multiplies in float32 in any model."""

    # Whether checkpoints hold it as [inputs, outputs].
    transposed = False
    # Whether a quantization_config counts it as a linear layer.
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
        # Whether it comes in a quantised format that the kernels do not take, and so is dequantised as it loads.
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
        """Before an update: reallocates the weight if the new values need another dtype, and says whether it did."""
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
        """Lays out the projections' factors as this module lays out its weight."""
        (only,) = factors.values()
        return only

    def _quantised_format(self, formats: set[Format], parts: Sequence[Source]) -> Quantised | None:
        """One format for all its sources, with no block across a cut between them. None if no kernel takes that."""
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


def _widest(formats: Iterable[Format]) -> torch.dtype:
    return reduce(torch.promote_types, [torch.float32 if isinstance(each, Quantised) else each for each in formats])
