"""Norms. Their weights are float32 in any model."""

from collections.abc import Iterator

from torch import Tensor

from common.engine.backends.backend import Operators
from common.engine.layers.base import Loadable, Source, parameter
from common.engine.loading.stored import StoredTensor


class RMSNorm(Loadable):
    def __init__(self, ops: Operators, size: int, eps: float, offset: float = 0.0) -> None:
        """A checkpoint holds the weight less `offset`."""
        super().__init__()
        self._rowwise, self.eps, self._offset = ops.rowwise, eps, offset
        self.weight = parameter(size)

    def forward(self, x: Tensor) -> Tensor:
        return self._rowwise.rms_norm(x, self.weight, self.eps)

    def sources(self, path: str) -> Iterator[Source]:
        yield Source(f"{path}.weight", (len(self.weight),), self._write)

    def _write(self, values: StoredTensor) -> None:
        self.weight.copy_(values.read()).add_(self._offset)


class LayerNorm(Loadable):
    def __init__(self, ops: Operators, size: int, eps: float) -> None:
        super().__init__()
        self._rowwise, self._eps = ops.rowwise, eps
        self.weight, self.bias = parameter(size), parameter(size)

    def forward(self, x: Tensor) -> Tensor:
        return self._rowwise.layer_norm(x, self.weight, self.bias, self._eps)
