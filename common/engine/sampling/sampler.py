"""The sampler of prefill and decode. A token is a pure function of the logits, the log and the seed."""

import hashlib
import math
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.backends.backend import Backend
from common.engine.sampling.readout import Readout
from common.engine.sampling.scores import temper


def sample(backend: Backend, logits: Tensor, draws: Sequence[Readout], last_tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Draws a token from each row, or -1 from one that is not finite, and leaves `logits` as they are.

    Also returns the logits of the distribution that each token came from.
    """
    settings = [draw.job.sampling for draw in draws]
    shaped = _bias_and_penalise(backend, logits, draws, last_tokens)
    random = np.array([setting.temperature > 0 for setting in settings])
    temperatures = [setting.temperature or 1.0 for setting in settings]
    if set(temperatures) != {1}:
        shaped = temper(shaped.clone() if shaped is logits else shaped, _column(backend, temperatures))
    shaped = _truncate(backend, shaped, draws)
    perturbed = shaped
    if random.any():
        # Gumbel-max, because a rounding error seldom changes its winner. It would shift every boundary of a CDF.
        keys = np.frombuffer(b"".join(map(_noise_key, draws)), "<u4").reshape(-1, 2)
        perturbed = (
            backend.ops.logits.gumbel(keys, logits.shape[1]).mul_(_column(backend, random.tolist())).add_(shaped)
        )
    return backend.ops.logits.best_ids(perturbed), shaped


def survivors(shaped: Tensor) -> Tensor:
    """A bit for each id that a row could have drawn, lowest first: uint8 [rows, vocabulary / 8].

    A list of those ids would have a length that the host must wait for.
    """
    kept = torch.nn.functional.pad((shaped > -math.inf).view(torch.uint8), (0, -shaped.shape[1] % 8))
    shifts = torch.arange(8, dtype=torch.uint8, device=shaped.device)
    return (kept.view(len(shaped), -1, 8) << shifts).sum(2, dtype=torch.uint8)


def _noise_key(draw: Readout) -> bytes:
    address = struct.pack("<3q", draw.job.sampling.seed, draw.choice, draw.positions.start)
    return hashlib.blake2b(address, digest_size=8).digest()


def _column(backend: Backend, values: Sequence[float]) -> Tensor:
    return backend.device.to_device(np.array(values, np.float32))[:, None]


def _bias_and_penalise(backend: Backend, logits: Tensor, draws: Sequence[Readout], last_tokens: Tensor) -> Tensor:
    """Logit bias and min_tokens, then the penalties."""
    # Prompts may share one bias, of tens of thousands of ids. So rows are grouped by the identity of theirs.
    biased: defaultdict[int, list[int]] = defaultdict(list)
    banned: list[tuple[int, int]] = []
    penalised = []
    for row, draw in enumerate(draws):
        setting, outputs = draw.job.sampling, draw.positions.start - draw.job.prompt_length
        if setting.logit_bias:
            biased[id(setting.logit_bias)].append(row)
        if outputs < setting.min_tokens:
            banned += [(row, token) for token in setting.stop_ids]
        has_penalty = setting.repetition_penalty != 1 or setting.presence_penalty or setting.frequency_penalty
        if has_penalty and (outputs or not setting.spares_prompt):
            penalised.append(row)
    if biased or banned or penalised:
        logits = logits.clone(memory_format=torch.contiguous_format)
    if biased:
        cells, values = [], []
        for rows in biased.values():
            bias = draws[rows[0]].job.sampling.logit_bias
            cells.append(np.add.outer(np.array(rows) * logits.shape[1], np.fromiter(bias, np.int64)).ravel())
            values.append(np.tile(np.fromiter(bias.values(), np.float32), len(rows)))
        to_device = backend.device.to_device
        logits.view(-1).index_add_(0, to_device(np.concatenate(cells)), to_device(np.concatenate(values)))
    if banned:
        row_index, id_index = backend.device.to_device(np.array(banned)).T
        logits[row_index, id_index] -= math.inf
    if penalised:
        _penalise(backend, logits, penalised, draws, last_tokens)
    return logits


def _penalise(backend: Backend, logits: Tensor, rows: list[int], draws: Sequence[Readout], last_tokens: Tensor) -> None:
    """Works on the cells of the tokens seen. A token seen twice has its cell written twice, with one value."""
    cells: list[list[NDArray[Any]]] = []
    for row in rows:
        job, length = draws[row].job, draws[row].positions.start
        counts_prompt = job.sampling.repetition_penalty != 1 and not job.sampling.spares_prompt
        seen = np.arange(0 if counts_prompt else min(job.prompt_length, length - 1), length)
        cells.append([np.full_like(seen, row), draws[row].tokens[seen], seen == length - 1, seen >= job.prompt_length])
    row_index, ids, is_last, is_output = backend.device.to_device(np.concatenate(cells, axis=1))
    settings = [draw.job.sampling for draw in draws]
    penalties = [(each.repetition_penalty, each.frequency_penalty, each.presence_penalty) for each in settings]
    repetition, frequency, presence = backend.device.to_device(np.array(penalties, np.float32))[row_index].T
    at = (row_index, last_tokens[row_index].where(is_last > 0, ids))
    counts = torch.zeros_like(logits).index_put_(at, is_output.float(), accumulate=True)[at]
    before = logits[at]
    repeated = torch.where(before > 0, before / repetition, before * repetition)
    logits[at] = repeated - counts * frequency - (counts > 0) * presence


def _truncate(backend: Backend, logits: Tensor, draws: Sequence[Readout]) -> Tensor:
    """Top-k, then top-p, then min-p. Each keeps a number of the best tokens; ties go to the lower id."""
    vocab_size = logits.shape[1]
    limits = []
    for draw in draws:
        setting = draw.job.sampling
        if setting.temperature > 0:
            limits.append((setting.top_k or vocab_size, setting.top_p, setting.min_p))
        else:  # greedy needs no truncation, unless scores as sampled or a mask must show it
            limits.append((1 if draw.scoring.as_sampled or draw.scoring.columns.mask else vocab_size, 1.0, 0.0))
    if all(limit == (vocab_size, 1.0, 0.0) for limit in limits):
        return logits
    top_k, top_p, min_p = backend.device.to_device(np.array(limits, np.float32)).T[:, :, None]
    ordered = backend.ops.logits.sort_descending(logits)[:, : max(limit[0] for limit in limits)]
    in_top_k = torch.arange(ordered.shape[1], device=logits.device) < top_k
    weights = (ordered - ordered[:, :1]).exp_().mul_(in_top_k)
    mass = weights.cumsum(1)
    in_top_p = (mass - weights < top_p * mass[:, -1:]) | (top_p >= 1)
    kept = (in_top_k & in_top_p & (weights >= min_p)).sum(1, keepdim=True).clamp_min_(1)
    cutoff = ordered.gather(1, kept - 1)
    tied = logits == cutoff
    tied_kept = kept - (ordered > cutoff).sum(1, keepdim=True)
    return logits.masked_fill((logits < cutoff) | (tied & (tied.cumsum(1, dtype=torch.int32) > tied_kept)), -math.inf)
