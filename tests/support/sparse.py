"""Inputs for the kernels of sparse attention, with NaN wherever they must not read."""

import numpy as np
import torch

from common.cache.pages import Shard
from common.engine.backends.index_keys import IndexKeys, Search
from common.engine.batch import SequenceRows, causal

TOP_K, PAGE = 21, 64


def problem(backend, positions, fp8):
    """Small integers, so that scores are exact in any order of summing, and many tie. Some are below zero."""

    def integers(*shape):
        return torch.randint(-2, 3, shape).to(backend.device.torch, backend.ops.dtype)

    free = np.random.default_rng(0).permutation(48).tolist()
    vectors, sequences = integers(len(free) * PAGE, 32).fill_(torch.nan)[:, :24], []
    for own in positions:
        sequences.append(SequenceRows(own, own.stop, [free.pop() for _ in range(own.stop // PAGE + 1)]))
        slots = Shard().slots(range(own[-1] + 1 if own else 0), sequences[-1].pages, PAGE)
        vectors[backend.device.to_device(slots)] = integers(len(slots), 24)
    keys, rows = IndexKeys(vectors), sum(map(len, positions))
    if fp8:  # the smallest of these is subnormal
        sizes = 2.0 ** torch.randint(-9, 8, (len(vectors), 1)).to(backend.device.torch)
        keys = IndexKeys((vectors.float() * sizes).to(torch.float8_e4m3fn).view(torch.int8), 1 / sizes)
    return causal(sequences, PAGE, 0), Search(integers(rows, 3, 24), integers(rows, 3).float(), TOP_K), keys


def selected_latents(backend, dim, counts):
    """A row for each count, with that many keys."""
    latents, selected = torch.full((100, dim + 8), torch.nan), torch.full((len(counts), max(counts)), -1)
    for row, count in enumerate(counts):
        selected[row, :count] = slots = 1 + torch.randperm(99)[:count]
        latents[slots, :dim] = torch.randn(count, dim)
    return latents.to(backend.device.torch, backend.ops.dtype)[:, :dim], selected.to(backend.device.torch, torch.int32)
