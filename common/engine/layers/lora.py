"""What a LoRA adapter adds to a product."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from common.engine.backends.reference.gemm import Matrix
from common.engine.batch import AdapterRows


class Factors(NamedTuple):
    """A checkpoint's matrix gains `b @ a`. Both are float32, and `b` has the adapter's scale."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


class LowRank(NamedTuple):
    """Factors as a layer holds them: laid out like its own weight, and packed by the back end."""

    down: Matrix
    up: Matrix


def add_low_rank(
    out: Tensor, x: Tensor, held: Mapping[str, LowRank], rows: AdapterRows, product: Callable[[Tensor, Matrix], Tensor]
) -> Tensor:
    """In place. Other rows are not touched, and the products are the back end's, so no row's bits depend on another."""
    for digest, own in rows.items():
        if low_rank := held.get(digest):
            out[own] += product(product(x[own], low_rank.down), low_rank.up)
    return out
