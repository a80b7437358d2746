"""The score function of prefill and decode: rows of logits to records."""

import math

import torch
from torch import Tensor

from common.engine.kernels.plain import ID_GROUP, Kernels
from common.records import Columns


def score(kernels: Kernels, logits: Tensor, targets: Tensor, columns: Columns, named_ids: Tensor | None) -> Tensor:
    """Records as int32 words, [rows, words]. A row that is not finite gets token id -1."""
    if not columns.logprob:
        return targets.int()[:, None]
    valid_targets = targets.clamp_min(0)
    summary = kernels.summarise(logits, valid_targets, columns.rank, columns.entropy)

    def logprobs(picked: Tensor) -> Tensor:  # one formula for every column, so equal logits give equal bits
        return picked - summary.peak[:, None] - summary.log_sum[:, None]

    parts = [targets.where(summary.log_sum.isfinite(), -1).int(), logprobs(logits.gather(1, valid_targets[:, None]))]
    parts += [column for column in (summary.ranks, summary.entropies) if column is not None]
    if columns.top_k:
        top_ids = _top_ids(logits, summary.group_peaks, columns.top_k)
        parts += [top_ids.int(), logprobs(logits.gather(1, top_ids))]
    if named_ids is not None:
        parts.append(logprobs(logits.gather(1, named_ids.clamp_min(0))).masked_fill_(named_ids < 0, -math.inf))
    return torch.cat([part.view(torch.int32).view(len(logits), -1) for part in parts], dim=1)


def scratch_bytes(columns: Columns, vocab_size: int) -> int:
    """What scoring one row takes beside its logits."""
    candidates = min(columns.top_k * ID_GROUP, vocab_size) + vocab_size // ID_GROUP
    return 48 * candidates + 32 * columns.named + 64


def _top_ids(logits: Tensor, group_peaks: Tensor, k: int) -> Tensor:
    vocab_size = logits.shape[1]
    every_group = torch.arange(group_peaks.shape[1], device=logits.device)
    groups = _best(_order(group_peaks, every_group), min(k, len(every_group)))
    ids = (groups[:, :, None] * ID_GROUP + torch.arange(ID_GROUP, device=logits.device)).flatten(1)
    if vocab_size % ID_GROUP:  # ids past the end lose every tie
        return _best(_order(logits.gather(1, ids % vocab_size).masked_fill_(ids >= vocab_size, -math.inf), ids), k)
    return _best(_order(logits.gather(1, ids), ids), k)


def _order(values: Tensor, ids: Tensor) -> Tensor:
    """Integers that sort as the values do, and then by falling id. torch's top-k breaks ties at will."""
    bits = (values + 0.0).view(torch.int32)  # adding zero makes -0.0 equal 0.0
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).long() << 32) - ids


def _best(order: Tensor, k: int) -> Tensor:
    return -order.topk(k, dim=1).values & 0xFFFFFFFF
