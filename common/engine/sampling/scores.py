"""The score function of prefill and decode: rows of logits to records."""

import math

import torch
from torch import Tensor

from common.engine.backends.reference.gemm import FusedHead
from common.engine.backends.reference.logits import ID_GROUP, LogitOps
from common.protocol.records import Columns


def score(ops: LogitOps, logits: Tensor, targets: Tensor, columns: Columns, named_ids: Tensor | None) -> Tensor:
    """Records as int32 words, [rows, words]. A row that is not finite gets token id -1."""
    if not columns.logprob:
        return targets.int()[:, None]
    valid_targets = targets.clamp_min(0)
    summary = ops.summarise(logits, valid_targets, columns.rank, columns.entropy)

    def logprobs(picked: Tensor) -> Tensor:  # one formula for every column, so equal logits give equal bits
        return picked - summary.peak[:, None] - summary.log_sum[:, None]

    parts = [targets.where(summary.log_sum.isfinite(), -1).int(), logprobs(logits.gather(1, valid_targets[:, None]))]
    parts += [column for column in (summary.ranks, summary.entropies) if column is not None]
    if columns.top_k:
        top_ids = ops.top_ids(logits, summary.group_peaks, columns.top_k)
        parts += [top_ids.int(), logprobs(logits.gather(1, top_ids))]
    if named_ids is not None:
        parts.append(logprobs(logits.gather(1, named_ids.clamp_min(0))).masked_fill_(named_ids < 0, -math.inf))
    return torch.cat([part.view(torch.int32).view(len(logits), -1) for part in parts], dim=1)


def temper(logits: Tensor, temperatures: Tensor) -> Tensor:
    """In place, and the same for sampled and tempered scores. Temperatures are [rows, 1]; 1 changes nothing."""
    # Without its peak taken off first, a row would overflow at a low temperature.
    return logits.sub_(logits.amax(1, keepdim=True).where(temperatures != 1, 0)).div_(temperatures)


def own_score(head: FusedHead, hidden: Tensor, targets: Tensor) -> Tensor:
    """Like `score`, for records that hold a logprob and nothing else."""
    logprobs = head.logprobs(hidden, targets)
    return torch.stack([targets.where(logprobs.isfinite(), -1).int(), logprobs.view(torch.int32)], dim=1)


def scratch_bytes(columns: Columns, vocab_size: int) -> int:
    """What scoring one row takes beside its logits."""
    candidates = min(columns.top_k * ID_GROUP, vocab_size) + vocab_size // ID_GROUP
    return 48 * candidates + 32 * columns.named + 64
