"""CPU kernels made of torch operators."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.engine.batch import Visibility
from common.engine.kernels.cpu import sparse
from common.engine.kernels.cpu.attention import PortableAttention
from common.engine.kernels.cpu.linear import half_weights, packed_weights
from common.engine.kernels.plain import Attention, Kernels, Linear, Norm, RowSummary, Selection, group_peaks

# Logits are reduced in runs of rows that stay in a core's cache.
_CACHE_BYTES = 1 << 20
# The head fills its tile this many ids and rows at a time.
_SLAB, _SLAB_ROWS = 4096, 192


class PortableKernels(Kernels):
    def __init__(self, few_rows: bool) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self._few_rows = few_rows

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        weight, bias = self.parameter(weight), None if bias is None else self.parameter(bias)
        tuned = half_weights(weight, bias) if self._few_rows else None
        return tuned or packed_weights(weight, bias) or super().linear(weight, bias)

    def head(self, weight: Tensor) -> Linear:
        slabs = [(slice(at, at + _SLAB), self.linear(weight[at : at + _SLAB])) for at in range(0, len(weight), _SLAB)]
        tile = self._logits_tile(len(weight))

        def project(hidden: Tensor) -> Tensor:
            logits = tile[: len(hidden)]
            for first in range(0, len(hidden), _SLAB_ROWS):
                rows = slice(first, first + _SLAB_ROWS)
                for ids, linear in slabs:
                    logits[rows, ids] = linear(hidden[rows])
            return logits

        return project

    def _logits_tile(self, vocab_size: int) -> Tensor:
        """Each call of a head overwrites it. A fresh tile each time would leave holes that outgrow the budget."""
        return torch.empty(self.head_tile_rows(vocab_size), vocab_size)

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        if delta is not None:
            residual += delta
        return torch.rms_norm(residual, residual.shape[-1:], norm.weight, norm.eps)

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return F.silu(gate).mul_(up)

    def plan_attention(self, visibility: Visibility) -> Attention:
        return PortableAttention(visibility)

    def plan_selection(self, visibility: Visibility) -> Selection:
        return sparse.TiledSelection(visibility, self.selection_bytes)

    attend_selected = staticmethod(sparse.attend_selected)

    def summarise(self, logits: Tensor, targets: Tensor, rank: bool, entropy: bool) -> RowSummary:
        peaks = group_peaks(logits)
        peak = peaks.amax(1)
        total, weighted = torch.empty_like(peak), torch.empty_like(peak)
        run = min(len(logits), max(2, _CACHE_BYTES // logits[0].nbytes))
        scratch = logits.new_empty(2, run, logits.shape[1])
        for first in range(0, len(logits), run):
            rows = slice(first, first + run)
            shifted, weights = scratch[:, : len(peak[rows])]
            torch.sub(logits[rows], peak[rows, None], out=shifted)
            torch.sum(torch.exp(shifted, out=weights if entropy else shifted), 1, out=total[rows])
            if entropy:
                torch.sum(shifted.clamp_min_(-1e30).mul_(weights), 1, out=weighted[rows])
        log_sum = total.log()
        ranks = _ranks(logits, targets) if rank else None
        return RowSummary(peak, log_sum, peaks, ranks, log_sum - weighted / total if entropy else None)

    def best_ids(self, logits: Tensor) -> Tensor:
        values = logits.numpy()
        ids = values.argmax(1)  # vectorised, unlike torch's
        return torch.from_numpy(np.where(np.isfinite(values[np.arange(len(ids)), ids]), ids, -1))

    def sort_descending(self, logits: Tensor) -> Tensor:
        # numpy's vectorised sort is over ten times faster than torch's.
        return torch.from_numpy(np.sort(logits.numpy(), axis=1)).flip(1)


def _ranks(logits: Tensor, targets: Tensor) -> Tensor:
    ranks = [
        1 + np.count_nonzero(row[:target] >= row[target]) + np.count_nonzero(row[target:] > row[target])
        for row, target in zip(logits.numpy(), targets.tolist(), strict=True)
    ]
    return torch.tensor(ranks, dtype=torch.int32)
