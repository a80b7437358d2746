"""A model's two ends: token ids to vectors, and vectors to logits."""

import torch
from torch import Tensor

from common.engine.kernels.plain import Kernels
from common.engine.models.weights import Weights


class Vocabulary:
    def __init__(
        self, weights: Weights, kernels: Kernels, name: str, shape: tuple[int, int], tied: bool, cap: float = 0.0
    ) -> None:
        """With a `cap`, logits are squashed to within it."""
        self._dtype, self._slab_bytes = kernels.dtype, kernels.head_budget_bytes // 8
        table = weights.get(name, *shape)
        # Only rows are read from the table, so it need not be widened.
        narrow = table.dtype.itemsize < kernels.dtype.itemsize
        self._table = table.to(kernels.device) if narrow else kernels.parameter(table)
        matrix = self._table if tied else weights.get("lm_head.weight", *shape)
        self.head = kernels.capped_head(matrix, cap) if cap else kernels.head(matrix)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._table.index_select(0, tokens).to(self._dtype)

    def mix(self, probabilities: Tensor) -> Tensor:
        """Each row's expected embedding. In slabs of ids, since either factor may have to change its type."""
        rows, width = len(probabilities), self._table.shape[1]
        slab, mixed = max(1, self._slab_bytes // (4 * max(rows, width))), probabilities.new_zeros(rows, width)
        for shares, vectors in zip(torch.split(probabilities, slab, 1), torch.split(self._table, slab), strict=True):
            mixed += shares.to(self._dtype) @ vectors.to(self._dtype)
        return mixed.to(self._dtype)
