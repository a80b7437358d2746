"""Paged attention by query position. One kernel serves packed prefill and, with contexts cut in parts, decode.

Keys are taken in blocks that start at multiples of the block size, and a block that a query cannot see leaves
its sums exactly as they were. So a query's bits do not depend on which others share its tile.
"""

import math
from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from common.engine.backends.cuda.soft_cap import tanh
from common.engine.backends.cuda.tiling import Chip, Tiling, attention_tiling, block_for
from common.engine.backends.device import Device
from common.engine.backends.reference.attention import Attend
from common.engine.batch import FixedVisibility, Visibility

_MOST_PARTS = 32
# Even a full batch is split, or the card would wait for the one program with the longest context.
_FEWEST_PARTS = 4
_SHORTEST_PART = tl.constexpr(128)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _attend_blocks(
    state: tl.tuple,
    seeing: tl.tuple,
    keys: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Online softmax, in base 2."""
    mixed, peak, total = state
    query, scale, first_keys, key_stops, lowest = seeing
    SLOT_STRIDE: tl.constexpr = LAYOUT[0]
    PAGE: tl.constexpr = LAYOUT[1]
    VALUE_OFFSET: tl.constexpr = LAYOUT[2]
    DIM: tl.constexpr = LAYOUT[3]
    CAP: tl.constexpr = LAYOUT[4]
    offsets, dims = tl.arange(0, BLOCK_KEYS), tl.arange(0, query.shape[1])[None, :]
    cells = offsets[:, None] * SLOT_STRIDE + dims
    for first in range(start, stop, BLOCK_KEYS):
        block = keys + (tl.load(table + first // PAGE) * PAGE + first % PAGE) * SLOT_STRIDE
        positions = first + offsets
        readable = dims < DIM
        if MASKED:  # an unused slot may hold NaN, which a weight of zero would not hide
            readable = readable & ((positions >= lowest) & (positions < stop))[:, None]
        scores = tl.dot(query, tl.trans(tl.load(block + cells, readable, 0.0)), input_precision="ieee")
        if CAP > 0:
            scores = CAP * tanh(scores / CAP)
        if MASKED:
            visible = (positions[None, :] >= first_keys[:, None]) & (positions[None, :] < key_stops[:, None])
            scores = tl.where(visible, scores, -float("inf"))
        # Fused by hand, so that the compiler cannot round the masked and the unmasked loop differently.
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
        decay = tl.exp2(peak - new_peak)
        total = tl.fma(total, decay, tl.sum(weights, 1))
        values = tl.load(block + VALUE_OFFSET + cells, readable, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak
    return mixed, peak, total


@triton.jit(do_not_specialize=["row_starts", "row_stops", "table_starts", "pages", "all_first_keys", "all_key_stops"])
def _attend(
    queries: tl.tensor,
    kv: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    log_totals: tl.tensor,
    row_starts: tl.tensor,
    row_stops: tl.tensor,
    table_starts: tl.tensor,
    pages: tl.tensor,
    all_first_keys: tl.tensor,
    all_key_stops: tl.tensor,
    scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    """A program has some queries of one sequence, with all their heads that share a KV head.

    With `log_totals`, it has one query and one part of its context. CAP bounds the scores before their scale.
    """
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    part, parts = tl.program_id(1), tl.num_programs(1)
    if log_totals is None:
        row_start, row_stop = tl.load(row_starts + tile), tl.load(row_stops + tile)
    else:
        row_start, row_stop = tile, tile + 1
    lanes, dims = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)[None, :]
    used = row_start + lanes // GROUP < row_stop
    rows, heads = tl.minimum(row_start + lanes // GROUP, row_stop - 1), kv_head * GROUP + lanes % GROUP
    query = tl.load(queries + (rows * QUERY_STRIDE + heads * DIM)[:, None] + dims, dims < DIM, 0.0)
    first_keys, key_stops = tl.load(all_first_keys + rows).to(tl.int32), tl.load(all_key_stops + rows).to(tl.int32)
    lowest, stop = tl.min(first_keys, 0), tl.max(key_stops, 0)
    start = lowest // BLOCK_KEYS * BLOCK_KEYS
    peak, total = tl.full((BLOCK_ROWS,), -1e30, tl.float32), tl.zeros((BLOCK_ROWS,), tl.float32)
    if sinks is not None:  # a key before all others, in the first part, which is never empty
        peak = tl.where(part == 0, tl.load(sinks + heads) * _LOG2_E, peak)
        total = tl.where(part == 0, 1.0, total)
    state = (tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32), peak, total)
    seeing = (query, scale, first_keys, key_stops, lowest)
    keys, table = kv + kv_head * DIM, pages + tl.load(table_starts + tile)
    LAYOUT: tl.constexpr = (SLOT_STRIDE, PAGE, KV_HEADS * DIM, DIM, CAP)
    if log_totals is None:
        seen_by_all = tl.where(tl.max(first_keys, 0) > 0, start, tl.min(key_stops, 0) // BLOCK_KEYS * BLOCK_KEYS)
        state = _attend_blocks(state, seeing, keys, table, start, seen_by_all, LAYOUT, BLOCK_KEYS, False)
        start = seen_by_all
    else:
        length = tl.cdiv(stop - start, parts * _SHORTEST_PART) * _SHORTEST_PART
        start += part * length
        stop = tl.minimum(stop, start + length)
    mixed, peak, total = _attend_blocks(state, seeing, keys, table, start, stop, LAYOUT, BLOCK_KEYS, True)
    places = (rows * (KV_HEADS * GROUP) + heads) * parts + part
    if log_totals is not None:
        total = tl.where(start < stop, total, 1.0)  # an empty part: zeros, which its peak gives no weight
        tl.store(log_totals + places, peak + tl.log2(total), used)
    tl.store(output + places[:, None] * DIM + dims, mixed / total[:, None], used[:, None] & (dims < DIM))


@triton.jit(do_not_specialize=["parts"])
def _merge_parts(
    partial_outputs: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    parts: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    head, part, dims = tl.program_id(0), tl.arange(0, BLOCK_PARTS), tl.arange(0, BLOCK_DIM)
    places, used = head * parts + part, part < parts
    logs = tl.load(log_totals + places, used, -float("inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    mixed = tl.load(partial_outputs + places[:, None] * DIM + dims[None, :], used[:, None] & (dims < DIM)[None, :], 0.0)
    tl.store(output + head * DIM + dims, tl.sum(mixed * weights[:, None], 0) / tl.sum(weights, 0), dims < DIM)


def _launch(
    grid: tuple[int, int],
    tensors: tuple[Tensor | None, ...],
    queries: Tensor,
    kv: Tensor,
    scale: float,
    cap: float,
    page_tokens: int,
    tiling: Tiling,
) -> None:
    (_, heads, dim), kv_heads = queries.shape, kv.shape[2]
    if page_tokens % tiling.columns:
        raise ValueError(f"A page of {page_tokens} positions does not hold whole blocks of {tiling.columns} keys.")
    _attend[grid[0] * kv_heads, grid[1]](
        *(queries, kv, *tensors, scale / math.log(2)),
        *(queries.stride(0), kv.stride(0), page_tokens, kv_heads, heads // kv_heads, dim),
        *(tiling.rows, tiling.columns, block_for(dim), cap / scale),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def _whole_tiling(chip: Chip, kv: Tensor, group: int) -> Tiling:
    tiling = attention_tiling(chip, kv.dtype, kv.shape[3])
    return tiling._replace(rows=max(tiling.rows, block_for(group)))


def _tiles(visibility: Visibility, tile_rows: int) -> NDArray[np.int64]:
    """[3, tiles]: first row, row stop and start of the page table. The longest go first, to end together."""
    starts, stops = np.array([(rows.start, rows.stop) for rows in visibility.blocks(tile_rows)]).T
    order = np.argsort(visibility.first_keys[starts] - visibility.key_stops[stops - 1])
    return np.stack([starts[order], stops[order], visibility.table_starts[starts[order]]])


def plan_packed(chip: Chip, device: Device, visibility: Visibility, seen: FixedVisibility) -> Attend:
    """For prefill: a tile has several queries of one sequence. `seen` is the visibility on the device."""

    @cache
    def tiles_of(tile_rows: int) -> tuple[Tensor, ...]:
        return device.to_device(_tiles(visibility, tile_rows)).unbind()

    def attend(queries: Tensor, kv: Tensor, scale: float, cap: float, sinks: Tensor | None) -> Tensor:
        rows, heads, dim = queries.shape
        tiling = _whole_tiling(chip, kv, group := heads // kv.shape[2])
        tiles, output = tiles_of(tiling.rows // group), queries.new_empty(rows, heads * dim)
        tensors = (sinks, output, None, *tiles, seen.pages, seen.first_keys, seen.key_stops)
        _launch((len(tiles[0]), 1), tensors, queries, kv, scale, cap, visibility.page_tokens, tiling)
        return output

    return attend


def plan_whole(chip: Chip, seen: FixedVisibility) -> Attend:
    """For decode with --same-bits: prefill's kernel and tiling, with one query in each tile and no split-KV."""
    bounds = torch.arange(len(seen.key_stops) + 1, device=seen.key_stops.device)

    def attend(queries: Tensor, kv: Tensor, scale: float, cap: float, sinks: Tensor | None) -> Tensor:
        rows, heads, dim = queries.shape
        tiling, output = _whole_tiling(chip, kv, heads // kv.shape[2]), queries.new_empty(rows, heads * dim)
        tiles = bounds[:-1], bounds[1:], seen.table_starts
        tensors = (sinks, output, None, *tiles, seen.pages, seen.first_keys, seen.key_stops)
        _launch((rows, 1), tensors, queries, kv, scale, cap, seen.page_tokens, tiling)
        return output

    return attend


def attend_in_parts(
    chip: Chip, seen: FixedVisibility, queries: Tensor, kv: Tensor, scale: float, cap: float, sinks: Tensor | None
) -> Tensor:
    """Split-KV, for decode. The grid depends on the number of rows alone, so a graph can replay it at any lengths."""
    (rows, heads, dim), kv_heads = queries.shape, kv.shape[2]
    parts = min(max(4 * chip.multiprocessors // (rows * kv_heads), _FEWEST_PARTS), _MOST_PARTS)
    tiling = attention_tiling(chip, kv.dtype, dim)._replace(rows=block_for(heads // kv_heads), warps=4)
    partial_outputs = queries.new_empty(rows, heads, parts, dim, dtype=torch.float32)
    log_totals = queries.new_empty(rows, heads, parts, dtype=torch.float32)
    tiles = None, None, seen.table_starts
    tensors = (sinks, partial_outputs, log_totals, *tiles, seen.pages, seen.first_keys, seen.key_stops)
    _launch((rows, parts), tensors, queries, kv, scale, cap, seen.page_tokens, tiling)
    output = queries.new_empty(rows, heads * dim)
    _merge_parts[(rows * heads,)](partial_outputs, log_totals, output, parts, dim, _MOST_PARTS, block_for(dim))
    return output
