"""Every kernel in plain torch: the interface, the fallback, and the twin that tuned kernels are tested against."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from common.engine.batch import FixedVisibility, Visibility
from common.engine.kernels.index_keys import IndexKeys, Search

Linear: TypeAlias = Callable[[Tensor], Tensor]
Gate: TypeAlias = Callable[[Tensor], Tensor]
# (rows, each row's experts [rows, k], their shares [rows, k] in float32) -> the weighted sum of their outputs
Experts: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]
# -> int32 [rows, top_k]: the slots of each row's best keys by position, then -1. Ties go to the earlier position.
Selection: TypeAlias = Callable[[Search, IndexKeys], Tensor]

# The head finds a row's top k within the k runs of this many ids that have the largest maxima.
ID_GROUP = 64
# The multipliers of MurmurHash3's finalizer.
MIX_FIRST, MIX_SECOND = 0x85EBCA6B, 0xC2B2AE35
LARGEST_UNIFORM = 1 - 2.0**-24


class Attention(Protocol):
    def __call__(self, queries: Tensor, kv: Tensor, scale: float, cap: float = 0.0) -> Tensor:
        """[rows, heads, dim] over [slots, 2, kv_heads, dim] gives [rows, heads * dim]. A cap squashes the scores."""
        ...


class Norm(NamedTuple):
    weight: Tensor
    eps: float


Stage: TypeAlias = Linear | Norm
# (rows, residual) -> rows
Chain: TypeAlias = Callable[[Tensor, Tensor], Tensor]


class RowSummary(NamedTuple):
    """A token's logprob is (logit - peak) - log_sum."""

    peak: Tensor
    log_sum: Tensor
    group_peaks: Tensor  # [rows, ceil(vocabulary / ID_GROUP)]
    ranks: Tensor | None  # int32
    entropies: Tensor | None


class ScoringHead(ABC):
    """A head that can also score known tokens without storing any logits."""

    # What `own_logprobs` takes for each row.
    row_bytes: int

    @abstractmethod
    def __call__(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def own_logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor: ...


class PeerMemory(ABC):
    """Device memory of another process."""

    nbytes: int

    @abstractmethod
    def copy_to(self, target: Tensor, offset: int) -> None:
        """Launches a copy that fills the target."""

    @abstractmethod
    def close(self) -> None: ...


class Kernels:
    page_slots = 16
    chunk_tokens = 512
    # For each rank of a group. Every step gathers the earlier steps' KV again, so a group takes fewer, larger ones.
    rank_chunk_tokens = 1024
    # All that the head holds at once: a tile of logits and the scratch to reduce it.
    head_budget_bytes = 42 << 20
    # All that selecting keys holds at once.
    selection_bytes = 8 << 20
    largest_head_dim: int | None = None
    # Whether decode should run over fixed buffers, through `capture`.
    captures = False
    # Whether `export_memory` and `import_memory` are worth trying.
    shares_memory = False
    # Names the card, among those of all machines.
    card_id = ""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        # Of all products made by `linear`. It sets the room that a step's activations need.
        self.widest_output = 0
        self.scratch_bytes = 0

    def reserve(self, row_width: int, scratch_bytes: int = 0) -> None:
        """A model's word that a step holds this much beside its products: elements for each row, and bytes in all."""
        self.widest_output = max(self.widest_output, row_width)
        self.scratch_bytes = max(self.scratch_bytes, scratch_bytes)

    def to_device(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array if array.flags.writeable else array.copy()).to(self.device)

    def to_host(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Starts a copy. Calling the result, from any thread, waits for it."""
        return tensor.cpu().numpy

    def fence(self) -> Callable[[], None]:
        """Calling the result, from any thread, waits for all that was launched before."""
        return lambda: None

    def outbound(self) -> AbstractContextManager[None]:
        """Work in this block follows all that was launched before it, and runs beside what comes after."""
        return nullcontext()

    def inbound(self) -> AbstractContextManager[None]:
        """Work in this block runs beside all that was launched before it, and what comes after follows it."""
        return nullcontext()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """The result repeats the work on whatever its tensors hold by then. The work may be run here too."""
        return work

    def export_memory(self, tensor: Tensor) -> bytes:
        """What another process of this machine gives to `import_memory`. Both raise OSError if they cannot."""
        raise OSError(f"{self.device.type} memory is not shared")

    def import_memory(self, exported: bytes) -> PeerMemory:
        raise OSError(f"{self.device.type} memory is not shared")

    def parameter(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype).contiguous()

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Takes a checkpoint's [outputs, inputs] matrix, in any type."""
        self.widest_output = max(self.widest_output, len(weight))
        return partial(F.linear, weight=self.parameter(weight), bias=None if bias is None else self.parameter(bias))

    def head(self, weight: Tensor) -> Linear:
        """Like `linear`, but accumulates and returns float32."""
        wide = self.parameter(weight).float()
        return lambda hidden: F.linear(hidden.float(), wide)

    def capped_head(self, weight: Tensor, cap: float) -> Linear:
        project = self.head(weight)
        return lambda hidden: soft_cap(project(hidden), cap)

    def experts(self, matrices: Iterable[tuple[Tensor, Tensor]], gate: Gate) -> Experts:
        """Takes each expert's gate and up matrices, one above the other, and its down matrix."""
        mlps = [(self.linear(gate_up), self.linear(down)) for gate_up, down in matrices]

        def mix(rows: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
            outputs, visits = rows.new_empty(chosen.numel(), rows.shape[1]), chosen.flatten()
            experts, counts = visits.unique(return_counts=True)
            for expert, own in zip(experts.tolist(), torch.split(visits.argsort(), counts.tolist()), strict=True):
                gate_up, down = mlps[expert]
                outputs.index_copy_(0, own, down(gate(gate_up(rows.index_select(0, own // chosen.shape[1])))))
            return outputs.view(*chosen.shape, -1).mul_(shares[:, :, None]).sum(1)

        return mix

    def head_tile_rows(self, vocab_size: int) -> int:
        return max(1, self.head_budget_bytes * 2 // 3 // (4 * vocab_size))

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        """Adds delta to the residual in place, and returns its RMS norm."""
        if delta is not None:
            residual += delta
        return F.rms_norm(residual.float(), residual.shape[-1:], norm.weight.float(), norm.eps).to(self.dtype)

    def chain(self, *stages: Stage) -> Chain:
        """Each stage takes what the one before gives. At a norm, that is the delta of an `add_norm`."""

        def run(rows: Tensor, residual: Tensor) -> Tensor:
            for stage in stages:
                rows = self.add_norm(residual, rows, stage) if isinstance(stage, Norm) else stage(rows)
            return rows

        return run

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

    def gelu_gate(self, gate_up: Tensor) -> Tensor:
        """Like `gate`, with GELU in its tanh form."""
        gate, up = gate_up.float().chunk(2, dim=1)
        return F.gelu(gate, approximate="tanh").mul_(up).to(self.dtype)

    def plan_attention(self, visibility: Visibility) -> Attention:
        """Called once a step; the result serves every layer with this visibility."""

        def attend(queries: Tensor, kv: Tensor, scale: float, cap: float = 0.0) -> Tensor:
            output = torch.empty_like(queries, memory_format=torch.contiguous_format)
            group = queries.shape[1] // kv.shape[2]
            for row, slots in enumerate(map(self.to_device, _visible_slots(visibility))):
                keys, values = kv[slots].float().repeat_interleave(group, dim=2).unbind(1)
                weights = soft_cap(torch.einsum("hd,khd->hk", queries[row].float(), keys) * scale, cap).softmax(1)
                output[row] = torch.einsum("hk,khd->hd", weights, values)
            return output.flatten(1)

        return attend

    def plan_fixed_attention(self, seen: FixedVisibility) -> Attention:
        """Like `plan_attention`, for work that is captured."""
        return self.plan_attention(_on_the_host(seen))

    def plan_selection(self, visibility: Visibility) -> Selection:
        """Like `plan_attention`. The visibility has no window."""

        def select(search: Search, keys: IndexKeys) -> Tensor:
            selected = torch.full((len(search.queries), search.top_k), -1, dtype=torch.int32, device=self.device)
            for row, slots in enumerate(map(self.to_device, _visible_slots(visibility))):
                scores = search.head_weights[row] @ (search.queries[row].float() @ keys.read(slots).T).relu()
                best = scores.argsort(descending=True, stable=True)[: search.top_k]
                selected[row, : len(best)] = slots[best.sort().values]
            return selected

        return select

    def plan_fixed_selection(self, seen: FixedVisibility, longest: int) -> Selection:
        """For work that is captured, and replayed on contexts of up to `longest` positions."""
        return self.plan_selection(_on_the_host(seen))

    def attend_selected(
        self, queries: Tensor, latents: Tensor, selected: Tensor, value_dim: int, scale: float
    ) -> Tensor:
        """Attention of [rows, heads, dim] over the selected slots of [slots, dim].

        A latent is the key of every head, and its first `value_dim` elements are the value.
        """
        output = queries.new_empty(*queries.shape[:2], value_dim)
        for row, slots in enumerate(selected):
            seen = latents[slots[slots >= 0]].float()
            output[row] = (queries[row].float() @ seen.T * scale).softmax(1) @ seen[:, :value_dim]
        return output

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


def soft_cap(scores: Tensor, cap: float) -> Tensor:
    """In place. A cap of 0 is none."""
    return scores.div_(cap).tanh_().mul_(cap) if cap else scores


def _visible_slots(visibility: Visibility) -> Iterable[NDArray[np.int64]]:
    """Row by row."""
    for sequence, pages in enumerate(visibility.page_tables):
        for row in range(*visibility.row_starts[sequence : sequence + 2]):
            seen = np.arange(visibility.first_keys[row], visibility.key_stops[row])
            page, offset = np.divmod(seen, visibility.page_tokens)
            yield np.asarray(pages)[page] * visibility.page_tokens + offset


def _on_the_host(seen: FixedVisibility) -> Visibility:
    tensors = seen.first_keys, seen.key_stops, seen.table_starts, seen.pages
    first_keys, key_stops, table_starts, pages = (tensor.cpu().numpy() for tensor in tensors)
    table_stops = table_starts - key_stops // -seen.page_tokens
    tables = [pages[start:stop].tolist() for start, stop in zip(table_starts, table_stops, strict=True)]
    return Visibility(np.arange(len(tables) + 1), first_keys, key_stops, tables, seen.page_tokens)


def group_peaks(logits: Tensor) -> Tensor:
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
