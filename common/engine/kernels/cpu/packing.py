"""Weights in the layout that c/native.h describes."""

import mmap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# As in c/.
_PANEL, _DEPTH = 16, 32
_REGION_BYTES = 64 << 20


@dataclass
class PackedLinear:
    # (rows, weight, out) -> out
    multiply: Callable[[Tensor, Tensor, Tensor], Tensor]
    weight: Tensor
    outputs: int
    bias: Tensor | None

    def __call__(self, rows: Tensor) -> Tensor:
        out = self.multiply(rows, self.weight, torch.empty(rows.shape[0], self.outputs))
        return out if self.bias is None else out.add_(self.bias)


class WeightPacker:
    """Streaming weights through small pages is bound by the TLB. So matrices share huge pages, which few would fill."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.int32)

    def pack(self, weight: Tensor) -> Tensor | None:
        """None unless bfloat16 holds the weights exactly, and their shape suits the kernels."""
        narrow = weight.bfloat16()
        if weight.shape[1] % _DEPTH or not (narrow is weight or torch.equal(narrow.to(weight.dtype), weight)):
            return None
        padded = F.pad(narrow, (0, 0, 0, -len(weight) % (4 * _PANEL))).contiguous()
        pairs = padded.view(torch.int32).view(-1, _PANEL, weight.shape[1] // 2).transpose(1, 2)
        return self._take(pairs.numel()).view(pairs.shape).copy_(pairs)

    def _take(self, words: int) -> Tensor:
        if words > len(self._free):
            memory = mmap.mmap(-1, max(4 * words, _REGION_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(memory, dtype=torch.int32)
        taken, self._free = self._free[:words], self._free[words:]
        return taken
