"""Logits processors: what a request does to its logits before temperature and truncation."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.backends.backend import Backend
from common.engine.sampling.readout import Readout
from common.protocol.jobs import Sampling

# For each byte of a bitmask, what to add to its eight logits.
_ADDENDS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -math.inf).astype(np.float32)


def process_logits(backend: Backend, logits: Tensor, draws: Sequence[Readout], last_tokens: Tensor) -> Tensor:
    """Logit bias and min_tokens, then the penalties, then the constraints. It edits a copy, if anything."""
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
        if _has_penalty(setting) and (outputs or not setting.spares_prompt):
            penalised.append(row)
    constrained = any(draw.allowed is not None for draw in draws)
    if biased or banned or penalised or constrained:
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
    if constrained:
        _constrain(backend, logits, draws)
    return logits


def _constrain(backend: Backend, logits: Tensor, draws: Sequence[Readout]) -> None:
    """In place. The masks go to the device as bits, and are unpacked there."""
    vocab_size = logits.shape[1]
    allowed = np.full((len(draws), -(-vocab_size // 8)), 0xFF, np.uint8)
    for row, draw in zip(allowed, draws, strict=True):
        if draw.allowed is not None:
            row[:] = draw.allowed[: len(row)]
    to_device = backend.device.to_device
    addends = torch.nn.functional.embedding(to_device(allowed).long(), to_device(_ADDENDS))
    logits += addends.view(len(draws), -1)[:, :vocab_size]


def _penalise(backend: Backend, logits: Tensor, rows: list[int], draws: Sequence[Readout], last_tokens: Tensor) -> None:
    """In place, on the logits of the tokens seen so far. A token seen twice is written twice, with the same value."""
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


def edits_logits(setting: Sampling) -> bool:
    return bool(setting.logit_bias or setting.min_tokens or setting.constrained or _has_penalty(setting))


def _has_penalty(setting: Sampling) -> bool:
    return bool(setting.repetition_penalty != 1 or setting.presence_penalty or setting.frequency_penalty)
