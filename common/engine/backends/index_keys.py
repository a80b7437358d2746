"""What sparse attention selects its keys by."""

from typing import NamedTuple

import torch
from torch import Tensor

_FP8 = torch.float8_e4m3fn


class Search(NamedTuple):
    """A key's score for a row is the sum over heads of head_weight × relu(query · key)."""

    queries: Tensor  # [rows, heads, dim]
    head_weights: Tensor  # float32 [rows, heads]
    top_k: int


class IndexKeys(NamedTuple):
    # [slots, dim]. With scales, int8 that holds the bits of fp8 (e4m3).
    vectors: Tensor
    # float32 [slots, 1]
    scales: Tensor | None = None

    def read(self, slots: Tensor) -> Tensor:
        """In float32."""
        vectors = self.vectors.index_select(0, slots)
        if self.scales is None:
            return vectors.float()
        return vectors.view(_FP8).float() * self.scales.index_select(0, slots)


def quantise(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 keys to the vectors and scales of IndexKeys."""
    scales = keys.abs().amax(1, keepdim=True).clamp_min_(1e-12) / torch.finfo(_FP8).max
    return (keys / scales).to(_FP8).view(torch.int8), scales
