"""Splits a step's attention into parts, each of a kind that a CPU kernel takes."""

from collections.abc import Callable
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.batch import Visibility
from common.engine.kernels.plain import Attention
from common.pages import Shard

Indexes = NDArray[np.int64]


class CpuAttention:
    """`plan_singles` gets the slots of neighbouring sequences that have one query each, as in decode.

    `plan_sequence` gets any other sequence's slots, and each query's first key and key stop among them.
    """

    def __init__(
        self,
        visibility: Visibility,
        plan_singles: Callable[[list[Indexes]], Attention],
        plan_sequence: Callable[[Indexes, Indexes, Indexes], Attention],
    ) -> None:
        self._parts: list[tuple[slice, Attention]] = []
        starts = visibility.row_starts.tolist()
        sequences = []
        for pages, start, stop in zip(visibility.page_tables, starts, starts[1:], strict=False):
            seen = range(int(visibility.first_keys[start]), int(visibility.key_stops[stop - 1]))
            sequences.append((slice(start, stop), seen.start, Shard().slots(seen, pages, visibility.page_tokens)))
        for single, neighbours in groupby(sequences, key=lambda each: each[0].stop - each[0].start == 1):
            run = list(neighbours)
            if single:
                self._parts.append((slice(run[0][0].start, run[-1][0].stop), plan_singles([each[2] for each in run])))
                continue
            for rows, base, slots in run:
                first_keys, key_stops = visibility.first_keys[rows] - base, visibility.key_stops[rows] - base
                self._parts.append((rows, plan_sequence(slots, first_keys, key_stops)))

    def __call__(self, queries: Tensor, kv: Tensor, scale: float) -> Tensor:
        if len(self._parts) == 1:
            return self._parts[0][1](queries, kv, scale)
        return torch.cat([attend(queries[rows], kv, scale) for rows, attend in self._parts])
