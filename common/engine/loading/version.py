"""The name of a checkpoint's weights: a sum of checksums, so that a group's ranks can each add a part.

It covers every byte that the model takes, since a fine-tune may change a few rows of one matrix.
"""

import hashlib
import math
import zlib
from collections.abc import Iterable

import torch

from common.cache.pages import Shard
from common.engine.loading.stored import StoredTensor

_RUN_VALUES = 1 << 17


def checksum(tensors: Iterable[StoredTensor], shard: Shard) -> int:
    """Of the shard's part of these tensors, as their files have them. CRCs catch accidents, at memory speed."""
    total = 0
    for tensor in tensors:
        step = max(1, _RUN_VALUES // max(1, math.prod(tensor.shape[1:])))
        runs = [(slice(first, first + step),) for first in range(0, len(tensor), step)] if tensor.ndim else [()]
        for number in range(len(runs) * shard.rank // shard.ranks, len(runs) * (shard.rank + 1) // shard.ranks):
            crc = zlib.crc32(tensor.fetch(runs[number]).reshape(-1).contiguous().view(torch.uint8).numpy().data)
            total += int.from_bytes(hashlib.sha256(f"{tensor.name} {number} {crc}".encode()).digest()[:8])
    return total
