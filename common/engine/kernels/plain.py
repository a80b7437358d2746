"""Every kernel in plain torch: the interface, the fallback, and the twin that tuned kernels are tested against."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from common.engine.batch import Visibility

Linear: TypeAlias = Callable[[Tensor], Tensor]
# (queries [rows, heads, dim], kv [slots, 2, kv_heads, dim], scale) -> [rows, heads * dim]
Attention: TypeAlias = Callable[[Tensor, Tensor, float], Tensor]

# The head finds a row's top k within the k runs of this many ids that have the largest maxima.
ID_GROUP = 64
# The multipliers of MurmurHash3's finalizer.
MIX_FIRST, MIX_SECOND = 0x85EBCA6B, 0xC2B2AE35
LARGEST_UNIFORM = 1 - 2.0**-24


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class RowSummary(NamedTuple):
    """A token's logprob is (logit - peak) - log_sum."""

    peak: Tensor
    log_sum: Tensor
    group_peaks: Tensor  # [rows, ceil(vocabulary / ID_GROUP)]
    ranks: Tensor | None  # int32
    entropies: Tensor | None


class Kernels:
    page_slots = 16
    chunk_tokens = 512
    # All that the head holds at once: a tile of logits and the scratch to reduce it.
    head_budget_bytes = 42 << 20

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def to_device(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array if array.flags.writeable else array.copy()).to(self.device)

    def to_host(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Starts a copy. Calling the result, from any thread, waits for it."""
        return tensor.cpu().numpy

    def parameter(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype).contiguous()

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Takes a checkpoint's [outputs, inputs] matrix, in any type."""
        return partial(F.linear, weight=self.parameter(weight), bias=None if bias is None else self.parameter(bias))

    def head(self, weight: Tensor) -> Linear:
        """Like `linear`, but accumulates and returns float32."""
        wide = self.parameter(weight).float()
        return lambda hidden: F.linear(hidden.float(), wide)

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        """Adds delta to the residual in place, and returns its RMS norm."""
        if delta is not None:
            residual += delta
        return F.rms_norm(residual.float(), residual.shape[-1:], norm.weight.float(), norm.eps).to(self.dtype)

    def rotate_and_store(
        self, qkv: Tensor, rotation: Tensor, head_norm: Norm | None, kv: Tensor, slots: Tensor
    ) -> Tensor:
        """Norms and rotates queries and keys, writes keys and values to kv[slots], and returns the queries.

        qkv is [rows, (heads + 2 * kv_heads) * dim] and may be overwritten. Neighbouring elements of a head
        rotate as a pair, by rotation [rows, 1, dim / 2] (complex). head_norm is [heads + kv_heads, dim].
        """
        _, _, kv_heads, dim = kv.shape
        heads = qkv.float().view(len(qkv), -1, dim)
        turned = heads[:, :-kv_heads]
        if head_norm:
            turned.copy_(F.rms_norm(turned, (dim,), None, head_norm.eps) * head_norm.weight)
        turned.view(torch.complex64).mul_(rotation)
        heads = heads.to(self.dtype)
        kv.index_copy_(0, slots, heads[:, -2 * kv_heads :].view(-1, 2, kv_heads, dim))
        return heads[:, : -2 * kv_heads]

    def gate(self, gate_up: Tensor) -> Tensor:
        """silu(first half) * second half. May overwrite its input."""
        gate, up = gate_up.float().chunk(2, dim=1)
        return (F.silu(gate) * up).to(self.dtype)

    def plan_attention(self, visibility: Visibility) -> Attention:
        """Called once a step; the result serves every layer with this visibility."""

        def attend(queries: Tensor, kv: Tensor, scale: float) -> Tensor:
            output = torch.empty_like(queries, memory_format=torch.contiguous_format)
            group = queries.shape[1] // kv.shape[2]
            for sequence, pages in enumerate(visibility.page_tables):
                for row in range(*visibility.row_starts[sequence : sequence + 2]):
                    seen = np.arange(visibility.first_keys[row], visibility.key_stops[row])
                    page, offset = np.divmod(seen, visibility.page_tokens)
                    slots = self.to_device(np.asarray(pages)[page] * visibility.page_tokens + offset)
                    keys, values = kv[slots].float().repeat_interleave(group, dim=2).unbind(1)
                    weights = (torch.einsum("hd,khd->hk", queries[row].float(), keys) * scale).softmax(1)
                    output[row] = torch.einsum("hk,khd->hd", weights, values)
            return output.flatten(1)

        return attend

    def summarise(self, logits: Tensor, targets: Tensor, rank: bool, entropy: bool) -> RowSummary:
        """Logits are float32 and may be minus infinity. A row with a NaN gets a NaN log_sum."""
        peak = logits.amax(1)
        shifted = (logits - peak[:, None]).clamp_min(-1e30)
        weights = shifted.exp()
        total = weights.sum(1)
        ranks = entropies = None
        if rank:
            own = logits.gather(1, targets[:, None])
            lower_id = torch.arange(logits.shape[1], device=logits.device) < targets[:, None]
            ranks = ((logits > own) | ((logits == own) & lower_id)).sum(1, dtype=torch.int32) + 1
        if entropy:
            entropies = total.log() - (weights * shifted).sum(1) / total
        return RowSummary(peak, total.log(), group_peaks(logits), ranks, entropies)

    def sort_descending(self, logits: Tensor) -> Tensor:
        return logits.sort(1, descending=True).values

    def gumbel(self, keys: NDArray[np.uint32], vocab_size: int) -> Tensor:
        """Noise [rows, vocabulary] that is a pure function of each row's two keys and the token id."""
        bits = np.arange(vocab_size, dtype=np.uint32) + keys[:, :1]
        _mix(bits)
        bits ^= keys[:, 1:]
        _mix(bits)
        # Winners come from near 0, where float32 has the most resolution.
        uniform = self.to_device(bits.astype(np.float32)).add_(0.5).mul_(2.0**-32).clamp_(max=LARGEST_UNIFORM)
        return uniform.neg_().log1p_().neg_().log_().neg_()


def group_peaks(logits: Tensor) -> Tensor:
    whole = logits.shape[1] // ID_GROUP * ID_GROUP
    peaks = logits[:, :whole].view(len(logits), whole // ID_GROUP, ID_GROUP).amax(2)
    if whole == logits.shape[1]:
        return peaks
    return torch.cat([peaks, logits[:, whole:].amax(1, keepdim=True)], dim=1)


def _mix(bits: NDArray[np.uint32]) -> None:
    bits ^= bits >> 16
    bits *= MIX_FIRST
    bits ^= bits >> 13
    bits *= MIX_SECOND
    bits ^= bits >> 16
