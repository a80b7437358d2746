"""The sampler of prefill and decode. A token is a pure function of the logits, the log and the seed."""

import hashlib
import math
import struct
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.backends.backend import Backend
from common.engine.backends.reference.logits import masses
from common.engine.sampling.processors import edits_logits, process_logits
from common.engine.sampling.readout import Readout
from common.engine.sampling.scores import scratch_bytes, temper
from common.protocol.jobs import Sampling
from common.protocol.records import Columns

# Up to this top-k, a row's best ids are selected first, and all else is done on those alone.
SMALL_TOP_K = 128
# The temporaries of work on the whole vocabulary, in rows of logits.
_COPIES = 8


def sample(
    backend: Backend, logits: Tensor, draws: Sequence[Readout], last_tokens: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Draws a token from each row, or -1 from one that is not finite, and leaves `logits` as they are.

    If any draw's scores or mask need them, it also returns the processed logits, which the tokens were drawn from.
    """
    logits = process_logits(backend, logits, draws, last_tokens)
    keep_logits = any(map(_needs_processed_logits, draws))
    if not keep_logits and not any(draw.job.sampling.temperature for draw in draws):
        return backend.ops.logits.best_ids(logits), None
    few = np.array([_candidates(draw.job.sampling) > 0 for draw in draws])
    if few.all() or not few.any():
        return (_draw_from_best if few[0] else _draw_from_all)(backend, logits, draws, keep_logits)
    tokens = logits.new_empty(len(draws), dtype=torch.int64)
    processed = torch.empty_like(logits) if keep_logits else None
    for way, rows in ((_draw_from_best, np.flatnonzero(few)), (_draw_from_all, np.flatnonzero(~few))):
        index = backend.device.to_device(rows)
        own = [draws[row] for row in rows.tolist()]
        own_tokens, own_processed = way(backend, logits.index_select(0, index), own, keep_logits)
        tokens.index_copy_(0, index, own_tokens)
        if processed is not None and own_processed is not None:
            processed.index_copy_(0, index, own_processed)
    return tokens, processed


def sampling_bytes(draws: Sequence[Readout], vocab_size: int) -> int:
    """What sampling takes for each row beside its logits, in any block of these draws."""
    settings = [draw.job.sampling for draw in draws]
    counts = list(map(_candidates, settings))
    selection = scratch_bytes(Columns(top_k=max(counts)), vocab_size)
    edited = any(map(edits_logits, settings))
    if edited or not all(counts) or any(map(_needs_processed_logits, draws)):
        return selection + _COPIES * 4 * vocab_size
    return selection


def survivors(processed: Tensor) -> Tensor:
    """A bit for each id that a row could have drawn, lowest first: uint8 [rows, vocabulary / 8].

    A list of those ids would have a length that the host must wait for.
    """
    kept = torch.nn.functional.pad((processed > -math.inf).view(torch.uint8), (0, -processed.shape[1] % 8))
    shifts = torch.arange(8, dtype=torch.uint8, device=processed.device)
    return (kept.view(len(processed), -1, 8) << shifts).sum(2, dtype=torch.uint8)


def _draw_from_best(
    backend: Backend, logits: Tensor, draws: Sequence[Readout], keep_logits: bool
) -> tuple[Tensor, Tensor | None]:
    """For greedy draws and a small top-k."""
    ops, settings = backend.ops.logits, [draw.job.sampling for draw in draws]
    counts = np.array(list(map(_candidates, settings)))
    width = min(int(counts.max()), logits.shape[1])
    summary = ops.summarise(logits, logits.new_zeros(len(draws), dtype=torch.int64), rank=False, entropy=False)
    ids = ops.top_ids(logits, summary.group_peaks, width)
    best = temper(logits.gather(1, ids), _column(backend, [each.temperature or 1.0 for each in settings]))
    if counts.min() < width:
        best.masked_fill_(backend.device.to_device(np.arange(width) >= counts[:, None]), -math.inf)
    weights = (best - best[:, :1]).exp_()
    if any(each.min_p for each in settings):
        best.masked_fill_(weights < _column(backend, [each.min_p for each in settings]), -math.inf)
    if any(each.top_p < 1 for each in settings):
        own = masses(weights)
        so_far = own.cumsum(1)
        best.masked_fill_(
            so_far - own >= _shares(backend, [each.top_p for each in settings]) * so_far[:, -1:], -math.inf
        )
    perturbed = ops.gumbel_at(_noise_keys(draws), ids).add_(best)
    tokens = ids.masked_fill(perturbed < perturbed.amax(1, keepdim=True), logits.shape[1]).amin(1)
    processed = torch.full_like(logits, -math.inf).scatter_(1, ids, best) if keep_logits else None
    return tokens.where(summary.log_sum.isfinite(), -1), processed


def _draw_from_all(
    backend: Backend, logits: Tensor, draws: Sequence[Readout], keep_logits: bool
) -> tuple[Tensor, Tensor | None]:
    ops, settings, vocab_size = backend.ops.logits, [draw.job.sampling for draw in draws], logits.shape[1]
    truncates = any(each.top_k or each.top_p < 1 or each.min_p for each in settings)
    if truncates or any(each.temperature != 1 for each in settings):
        logits = temper(logits.clone(), _column(backend, [each.temperature for each in settings]))
    if truncates:
        _truncate(backend, logits, settings)
    # Gumbel-max, because a rounding error seldom changes its winner. It would shift every boundary of a CDF.
    return ops.best_ids(ops.gumbel(_noise_keys(draws), vocab_size).add_(logits)), logits if keep_logits else None


def _truncate(backend: Backend, logits: Tensor, settings: Sequence[Sampling]) -> None:
    """Top-k, then top-p, then min-p, in place. A row that is not finite stays so."""
    ops, vocab_size, peak = backend.ops.logits, logits.shape[1], logits.amax(1, keepdim=True)
    if any(each.top_k for each in settings):  # it is top-p among tokens that all weigh the same
        shares = [(each.top_k - 0.5) / vocab_size if each.top_k else 1 for each in settings]
        ops.keep_share(logits, torch.ones_like(logits), _shares(backend, shares))
    if any(each.top_p < 1 for each in settings):
        ops.keep_share(logits, (logits - peak).exp_(), _shares(backend, [each.top_p for each in settings]))
    if any(each.min_p for each in settings):
        logits.masked_fill_((logits - peak).exp_() < _column(backend, [each.min_p for each in settings]), -math.inf)
    logits.masked_fill_(~peak.isfinite(), math.nan)


def _candidates(setting: Sampling) -> int:
    """How many of the best ids a draw can come from, or 0 if that is not a small number."""
    if not setting.temperature:
        return 1
    return setting.top_k if setting.top_k <= SMALL_TOP_K else 0


def _needs_processed_logits(draw: Readout) -> bool:
    return draw.scoring.as_sampled or draw.scoring.columns.mask


def _noise_keys(draws: Sequence[Readout]) -> NDArray[np.uint32]:
    addresses = (struct.pack("<3q", draw.job.sampling.seed, draw.choice, draw.positions.start) for draw in draws)
    digests = b"".join(hashlib.blake2b(address, digest_size=8).digest() for address in addresses)
    return np.frombuffer(digests, "<u4").reshape(-1, 2)


def _column(backend: Backend, values: Sequence[float]) -> Tensor:
    return backend.device.to_device(np.array(values, np.float32)[:, None])


def _shares(backend: Backend, values: Sequence[float]) -> Tensor:
    """Top-p for `keep_share`, adjusted so that 0 keeps the best token and 1 keeps all."""
    shares = np.array(values, np.float64)[:, None]
    return backend.device.to_device(np.where(shares < 1, shares.clip(1e-30), 2.0))
