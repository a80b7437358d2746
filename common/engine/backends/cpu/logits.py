"""c/logits.c on tensors, and numpy where it is faster than torch."""

import numpy as np
import torch
from torch import Tensor

from common.engine.backends.cpu.kernels import Kernels
from common.engine.backends.device import Device
from common.engine.backends.reference.logits import ID_GROUP, LogitOps, RowSummary


class NativeLogits(LogitOps):
    def __init__(self, device: Device, kernels: Kernels) -> None:
        super().__init__(device)
        self._kernels = kernels

    def summarise(self, logits: Tensor, targets: Tensor, rank: bool, entropy: bool) -> RowSummary:
        rows, vocab_size = logits.shape
        peak, log_sum, entropies = torch.empty(3, rows)
        group_peaks = torch.empty(rows, -(-vocab_size // ID_GROUP))
        ranks = torch.empty(rows, dtype=torch.int32) if rank else None
        inputs = logits.contiguous(), targets.long().contiguous()
        self._kernels.call("summarise", *inputs, peak, log_sum, group_peaks, entropies, ranks, rows, vocab_size)
        return RowSummary(peak, log_sum, group_peaks, ranks, entropies if entropy else None)

    def top_ids(self, logits: Tensor, group_peaks: Tensor, k: int) -> Tensor:
        ids = torch.empty(len(logits), k, dtype=torch.int64)
        self._kernels.call("top_ids", logits.contiguous(), group_peaks, ids, *logits.shape, k)
        return ids

    def best_ids(self, logits: Tensor) -> Tensor:
        values = logits.numpy()
        ids = values.argmax(1)
        return torch.from_numpy(np.where(np.isfinite(values[np.arange(len(ids)), ids]), ids, -1))

    def keep_share(self, logits: Tensor, weights: Tensor, shares: Tensor) -> None:
        assert logits.is_contiguous()
        self._kernels.call("keep_share", logits, weights.contiguous(), shares.contiguous(), *logits.shape)
