"""A model's two ends: token ids to vectors, and vectors to logits."""

from torch import Tensor

from common.engine.kernels.plain import Kernels
from common.engine.models.weights import Weights


class Vocabulary:
    def __init__(self, weights: Weights, kernels: Kernels, name: str, shape: tuple[int, int], tied: bool) -> None:
        self._dtype = kernels.dtype
        table = weights.get(name, *shape)
        # Only rows are read from the table, so it need not be widened.
        narrow = table.dtype.itemsize < kernels.dtype.itemsize
        self._table = table.to(kernels.device) if narrow else kernels.parameter(table)
        self.head = kernels.head(self._table if tied else weights.get("lm_head.weight", *shape))

    def embed(self, tokens: Tensor) -> Tensor:
        return self._table.index_select(0, tokens).to(self._dtype)
