"""The kernels in c/, on tensors. Whatever they get must be contiguous, the pool's slots apart."""

import ctypes
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from common.engine.batch import Visibility
from common.engine.kernels.cpu.chain import native_stages
from common.engine.kernels.cpu.packing import PackedLinear, WeightPacker
from common.engine.kernels.cpu.portable import PortableKernels
from common.engine.kernels.plain import ID_GROUP, Attention, Chain, Linear, Norm, RowSummary, Stage

# As in c/.
_TILE_ROWS, _FEW_ROWS = 16, 4
# With more rows than this, Python's share of a chain is small, and its scratch would not be.
_CHAIN_ROWS = 32


class NativeKernels(PortableKernels):
    def __init__(self, few_rows: bool, library: ctypes.CDLL) -> None:
        super().__init__(few_rows)
        self._library, self._packer = library, WeightPacker()
        library.use_threads(torch.get_num_threads())
        self._has_tiles = bool(library.has_tiles())
        self._chain_scratch = torch.empty(2, 0)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        if (packed := self._packer.pack(weight)) is None:
            return super().linear(weight, bias)
        return PackedLinear(self._multiply, packed, len(weight), None if bias is None else self.parameter(bias))

    def head(self, weight: Tensor) -> Linear:
        if (packed := self._packer.pack(weight)) is None:
            return super().head(weight)
        tile = self._logits_tile(len(weight))
        return lambda hidden: self._multiply(hidden, packed, tile.narrow(0, 0, len(hidden)))

    def _multiply(self, x: Tensor, packed: Tensor, out: Tensor) -> Tensor:
        x, (rows, inputs) = x.contiguous(), x.shape
        arguments = x.data_ptr(), packed.data_ptr(), out.data_ptr(), rows, inputs, out.shape[1]
        if self._uses_tiles(rows):
            scratch = torch.empty(rows + -rows % _TILE_ROWS, 3 * inputs, dtype=torch.bfloat16)
            self._library.linear_tiles(*arguments, scratch.data_ptr())
        else:
            self._library.linear_vectors(*arguments)
        return out

    def _uses_tiles(self, rows: int) -> bool:
        return self._has_tiles and rows > (_FEW_ROWS if self._few_rows else 0)

    def chain(self, *stages: Stage) -> Chain:
        one_by_one = super().chain(*stages)
        if (native := native_stages(stages, self.gate)) is None:
            return one_by_one
        count, outputs, half = len(native), native[-1].outputs, _CHAIN_ROWS * max(stage.outputs for stage in native)
        if half > self._chain_scratch.shape[1]:
            self._chain_scratch = torch.empty(2, half)
        scratch = self._chain_scratch

        def run(x: Tensor, residual: Tensor) -> Tensor:
            rows, inputs = x.shape
            if rows > _CHAIN_ROWS or self._uses_tiles(rows):
                return one_by_one(x, residual)
            x, out = x.contiguous(), torch.empty(rows, outputs)
            pointers = x.data_ptr(), residual.data_ptr(), out.data_ptr(), scratch.data_ptr()
            self._library.run_chain(native, *pointers, count, rows, inputs, half)
            return out

        return run

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        out, added = torch.empty_like(residual), None if delta is None else delta.data_ptr()
        self._library.add_norm(residual.data_ptr(), added, norm.weight.data_ptr(), out.data_ptr(), *out.shape, norm.eps)
        return out

    def rotate_and_store(
        self, qkv: Tensor, rotation: Tensor, head_norm: Norm | None, kv: Tensor, slots: Tensor
    ) -> Tensor:
        (rows, width), (_, _, kv_heads, dim) = qkv.shape, kv.shape
        heads = width // dim - 2 * kv_heads
        queries = torch.empty(rows, heads, dim)
        weight, eps = (head_norm.weight.data_ptr(), head_norm.eps) if head_norm else (None, 0.0)
        pointers = qkv.data_ptr(), rotation.data_ptr(), weight, kv.data_ptr(), slots.data_ptr(), queries.data_ptr()
        self._library.rotate_and_store(*pointers, rows, heads, kv_heads, dim, kv.stride(0), eps)
        return queries

    def gate(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape
        out = torch.empty(rows, width // 2)
        self._library.gate(gate_up.data_ptr(), out.data_ptr(), rows, width // 2)
        return out

    def plan_attention(self, visibility: Visibility) -> Attention:
        row_starts, first_keys, key_stops, tables, page_tokens = visibility
        pages, page_starts = np.fromiter(chain(*tables), np.int64), np.cumsum([0, *map(len, tables)])
        indexes = [torch.from_numpy(each) for each in (row_starts, first_keys, key_stops, pages, page_starts)]

        def attend(queries: Tensor, kv: Tensor, scale: float, cap: float = 0.0) -> Tensor:
            queries, (rows, heads, dim) = queries.contiguous(), queries.shape
            out = torch.empty(rows, heads * dim)
            pointers = [tensor.data_ptr() for tensor in (queries, kv, out, *indexes)]
            self._library.attend(*pointers, len(tables), page_tokens, heads, kv.shape[2], dim, kv.stride(0), scale, cap)
            return out

        return attend

    def summarise(self, logits: Tensor, targets: Tensor, rank: bool, entropy: bool) -> RowSummary:
        logits, targets, (rows, vocab_size) = logits.contiguous(), targets.long().contiguous(), logits.shape
        peak, log_sum, entropies = torch.empty(3, rows)
        group_peaks = torch.empty(rows, -(-vocab_size // ID_GROUP))
        ranks = torch.empty(rows, dtype=torch.int32) if rank else None
        tensors = logits, targets, peak, log_sum, group_peaks, ranks, entropies
        self._library.summarise(*(None if each is None else each.data_ptr() for each in tensors), rows, vocab_size)
        return RowSummary(peak, log_sum, group_peaks, ranks, entropies if entropy else None)

    def top_ids(self, logits: Tensor, group_peaks: Tensor, k: int) -> Tensor:
        logits, ids = logits.contiguous(), torch.empty(len(logits), k, dtype=torch.int64)
        self._library.top_ids(logits.data_ptr(), group_peaks.data_ptr(), ids.data_ptr(), *logits.shape, k)
        return ids
