"""Operators over rows of float32 logits."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.backends.device import Device

# The head finds a row's top k within the k runs of this many ids that have the largest maxima.
ID_GROUP = 64
# The multipliers of MurmurHash3's finalizer.
MIX_FIRST, MIX_SECOND = 0x85EBCA6B, 0xC2B2AE35
LARGEST_UNIFORM = 1 - 2.0**-24
# Rows are summarised in runs of this size, so that temporaries stay within the head's budget.
_RUN_BYTES = 1 << 19
# The mass of a weight of 1. A vocabulary's sum fits in int64.
UNIT_MASS = 2.0**40


class RowSummary(NamedTuple):
    """A token's logprob is (logit - peak) - log_sum."""

    peak: Tensor
    log_sum: Tensor
    group_peaks: Tensor  # [rows, ceil(vocabulary / ID_GROUP)]
    ranks: Tensor | None  # int32
    entropies: Tensor | None


class LogitOps:
    def __init__(self, device: Device) -> None:
        self._device = device

    def summarise(self, logits: Tensor, targets: Tensor, rank: bool, entropy: bool) -> RowSummary:
        """Logits are float32 and may be minus infinity. A row with a NaN gets a NaN log_sum."""
        run = max(1, _RUN_BYTES // (4 * logits.shape[1]))
        # Made first: a result that outlived its run would sit in the hole that the next run's temporaries need.
        peak, log_sum, entropies = logits.new_empty(3, len(logits))
        ranks = logits.new_empty(len(logits), dtype=torch.int32)
        peaks = logits.new_empty(len(logits), -(-logits.shape[1] // ID_GROUP))
        for first in range(0, len(logits), run):
            at = slice(first, first + run)
            peak[at], log_sum[at], peaks[at], ranks[at], entropies[at] = _summarise(logits[at], targets[at])
        return RowSummary(peak, log_sum, peaks, ranks if rank else None, entropies if entropy else None)

    def top_ids(self, logits: Tensor, group_peaks: Tensor, k: int) -> Tensor:
        """[rows, k], best first. Ties go to the lower id."""
        vocab_size = logits.shape[1]
        every_group = torch.arange(group_peaks.shape[1], device=logits.device)
        groups = _best(ordering(group_peaks, every_group), min(k, len(every_group)))
        ids = (groups[:, :, None] * ID_GROUP + torch.arange(ID_GROUP, device=logits.device)).flatten(1)
        if vocab_size % ID_GROUP:  # ids past the end lose every tie
            return _best(
                ordering(logits.gather(1, ids % vocab_size).masked_fill_(ids >= vocab_size, -math.inf), ids), k
            )
        return _best(ordering(logits.gather(1, ids), ids), k)

    def best_ids(self, logits: Tensor) -> Tensor:
        """The lowest of each row's best ids; -1 if the row has a NaN, or its best is not finite."""
        best, ids = logits.max(1)
        return ids.where(best.isfinite(), -1)

    def keep_share(self, logits: Tensor, weights: Tensor, shares: Tensor) -> None:
        """A logit becomes minus infinity if those ahead of it hold the row's share of the `masses` of its weights.

        Of equal logits the lower id is ahead. Shares are float64 [rows, 1], above 0 and at most 2.
        """
        for row, weight, share in zip(logits, weights, shares, strict=True):  # a sort takes many times a row's memory
            order = row.argsort(descending=True, stable=True)
            own = masses(weight[order])
            row[order[own.cumsum(0).sub_(own) >= (share * own.sum()).ceil().long()]] = -math.inf

    def gumbel(self, keys: NDArray[np.uint32], vocab_size: int) -> Tensor:
        """Noise [rows, vocabulary] that is a pure function of each row's two keys and the token id."""
        return self._noise(keys, np.arange(vocab_size, dtype=np.uint32))

    def gumbel_at(self, keys: NDArray[np.uint32], ids: Tensor) -> Tensor:
        """The same noise, for the ids [rows, count] alone."""
        return self._noise(keys, self._device.to_host(ids)().astype(np.uint32))

    def _noise(self, keys: NDArray[np.uint32], ids: NDArray[np.uint32]) -> Tensor:
        bits = ids + keys[:, :1]
        _mix(bits)
        bits ^= keys[:, 1:]
        _mix(bits)
        # Winners come from near 0, where float32 has the most resolution.
        uniform = self._device.to_device(bits.astype(np.float32)).add_(0.5).mul_(2.0**-32).clamp_(max=LARGEST_UNIFORM)
        return uniform.neg_().log1p_().neg_().log_().neg_()


def masses(weights: Tensor) -> Tensor:
    """Weights from 0 to 1 as integers, whose sums are the same in any order, and so in any batch."""
    return (weights * UNIT_MASS).long()


def _summarise(logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    peak, own = logits.amax(1), logits.gather(1, targets[:, None])
    shifted = (logits - peak[:, None]).clamp_min(-1e30)
    weights = shifted.exp()
    total = weights.sum(1)
    lower_id = torch.arange(logits.shape[1], device=logits.device) < targets[:, None]
    ranks = ((logits > own) | ((logits == own) & lower_id)).sum(1, dtype=torch.int32) + 1
    return peak, total.log(), _group_peaks(logits), ranks, total.log() - (weights * shifted).sum(1) / total


def _group_peaks(logits: Tensor) -> Tensor:
    whole = logits.shape[1] // ID_GROUP * ID_GROUP
    peaks = logits[:, :whole].view(len(logits), whole // ID_GROUP, ID_GROUP).amax(2)
    if whole == logits.shape[1]:
        return peaks
    return torch.cat([peaks, logits[:, whole:].amax(1, keepdim=True)], dim=1)


def ordering(values: Tensor, ids: Tensor) -> Tensor:
    """Integers that sort as the values do, and then by falling id. torch's top-k breaks ties at will."""
    bits = (values + 0.0).view(torch.int32)  # adding zero makes -0.0 equal 0.0
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).long() << 32) - ids


def _best(order: Tensor, k: int) -> Tensor:
    return -order.topk(k, dim=1).values & 0xFFFFFFFF


def _mix(bits: NDArray[np.uint32]) -> None:
    bits ^= bits >> 16
    bits *= MIX_FIRST
    bits ^= bits >> 13
    bits *= MIX_SECOND
    bits ^= bits >> 16
