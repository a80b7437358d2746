"""Sparse attention: score every key, pick each row's best, attend to those. No grid depends on a context's length."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from common.engine.backends.cuda.tiling import Chip, block_for, latent_tiling
from common.engine.backends.index_keys import IndexKeys, Search
from common.engine.batch import FixedVisibility

_SCORED_KEYS, _PICKED_KEYS = tl.constexpr(64), tl.constexpr(2048)
_MOST_PARTS = 128


@triton.jit(do_not_specialize=["key_stops", "table_starts", "pages"])
def _score_keys(
    queries: tl.tensor,
    head_weights: tl.tensor,
    keys: tl.tensor,
    scales: tl.tensor,
    scores: tl.tensor,
    key_stops: tl.tensor,
    table_starts: tl.tensor,
    pages: tl.tensor,
    score_stride: tl.tensor,
    KEY_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A row's programs take its blocks of keys in turn."""
    row = tl.program_id(0).to(tl.int64)
    heads, dims = tl.arange(0, BLOCK_HEADS), tl.arange(0, BLOCK_DIM)[None, :]
    query = tl.load(queries + (row * HEADS + heads)[:, None] * DIM + dims, (heads < HEADS)[:, None] & (dims < DIM), 0.0)
    weights = tl.load(head_weights + row * HEADS + heads, heads < HEADS, 0.0)
    stop, table = tl.load(key_stops + row).to(tl.int32), pages + tl.load(table_starts + row)
    for first in range(tl.program_id(1) * _SCORED_KEYS, stop, tl.num_programs(1) * _SCORED_KEYS):
        positions = first + tl.arange(0, _SCORED_KEYS)
        seen = positions < stop
        slots = tl.load(table + positions // PAGE, seen, 0) * PAGE + positions % PAGE
        block = tl.load(keys + slots[:, None] * KEY_STRIDE + dims, seen[:, None] & (dims < DIM), 0)
        if scales is not None:  # Ampere has no fp8. Its bits, moved to float16's places, are its value over 256.
            block = ((block.to(tl.int32) << 7) & 0xBF80).to(tl.int16).to(tl.float16, bitcast=True).to(query.dtype)
        products = tl.dot(block, tl.trans(query), input_precision="ieee")
        total = tl.sum(tl.maximum(products, 0.0) * weights[None, :], 1)
        if scales is not None:
            total *= tl.load(scales + slots * SCALE_STRIDE, seen, 0.0)
        tl.store(scores + row * score_stride + positions, total, seen)


@triton.jit
def _ranked(scores: tl.tensor, positions: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Integers of 32 bits that sort as the scores do, and -1 past the end."""
    score = tl.load(scores + positions, positions < stop, 0.0)
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # -0.0 ties with 0.0
    return tl.where(positions < stop, (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) + 0x80000000, -1)


@triton.jit(do_not_specialize=["key_stops", "table_starts", "pages"])
def _pick_keys(
    all_scores: tl.tensor,
    selected: tl.tensor,
    key_stops: tl.tensor,
    table_starts: tl.tensor,
    pages: tl.tensor,
    score_stride: tl.tensor,
    PAGE: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """Finds the k-th best score a byte at a time, then writes the slots of all that reach it."""
    row, offsets, bins = tl.program_id(0).to(tl.int64), tl.arange(0, _PICKED_KEYS), tl.arange(0, 256)
    stop, table = tl.load(key_stops + row).to(tl.int32), pages + tl.load(table_starts + row)
    scores, wanted, threshold = all_scores + row * score_stride, tl.minimum(stop, TOP_K), row * 0
    for byte in range(4):
        counts = tl.zeros((256,), tl.int32)
        for first in range(0, stop, _PICKED_KEYS):
            leading = _ranked(scores, first + offsets, stop) >> (24 - 8 * byte)
            counts += tl.histogram((leading & 255).to(tl.int32), 256, leading >> 8 == threshold)
        above = tl.sum(counts, 0) - tl.cumsum(counts, 0)
        digit = tl.sum((above >= wanted).to(tl.int32), 0)
        wanted -= tl.sum(tl.where(bins == digit, above, 0), 0)
        threshold = threshold * 256 + digit
    # What is still wanted comes from the ties, earliest first.
    written = stop * 0
    for first in range(0, stop, _PICKED_KEYS):
        positions = first + offsets
        ranked = _ranked(scores, positions, stop)
        tied = (ranked == threshold).to(tl.int32)
        taken = (ranked > threshold) | ((tied > 0) & (tl.cumsum(tied, 0) <= wanted))
        slots = tl.load(table + positions // PAGE, taken, 0) * PAGE + positions % PAGE
        tl.store(selected + row * TOP_K + written + tl.cumsum(taken.to(tl.int32), 0) - 1, slots, taken)
        wanted -= tl.sum(tied, 0)
        written += tl.sum(taken.to(tl.int32), 0)


@triton.jit(do_not_specialize=["key_stops", "table_starts", "pages"])
def _attend_latents(
    queries: tl.tensor,
    latents: tl.tensor,
    selected: tl.tensor,
    key_stops: tl.tensor,
    table_starts: tl.tensor,
    pages: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_TOP: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> None:
    """A program has some heads of one row. A latent is read once, as key and as value.

    It attends to the row's selected slots or, without any, to the whole context.
    """
    HEAD_TILES: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    row = (tl.program_id(0) // HEAD_TILES).to(tl.int64)
    heads = tl.program_id(0) % HEAD_TILES * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    front, rest = tl.arange(0, BLOCK_VALUE)[None, :], VALUE_DIM + tl.arange(0, BLOCK_REST)[None, :]
    query = queries + (row * HEADS + heads % HEADS) * DIM
    query_front, query_rest = tl.load(query + front, front < VALUE_DIM, 0.0), tl.load(query + rest, rest < DIM, 0.0)
    if selected is None:
        own, count = pages + tl.load(table_starts + row), tl.load(key_stops + row).to(tl.int32)
    else:  # a table of pages of one slot
        own, every = selected + row * TOP_K, tl.arange(0, BLOCK_TOP)
        count = tl.sum((tl.load(own + every, every < TOP_K, -1) >= 0).to(tl.int32), 0)
    mixed = tl.zeros((BLOCK_HEADS, BLOCK_VALUE), tl.float32)
    peak, total = tl.full((BLOCK_HEADS,), -1e30, tl.float32), tl.zeros((BLOCK_HEADS,), tl.float32)
    for first in range(0, count, BLOCK_KEYS):
        places = first + tl.arange(0, BLOCK_KEYS)
        used = places < count
        slots = tl.load(own + places // PAGE, used, 0).to(tl.int64) * PAGE + places % PAGE
        keys = latents + slots[:, None] * SLOT_STRIDE
        values = tl.load(keys + front, used[:, None] & (front < VALUE_DIM), 0.0)
        scores = tl.dot(
            query_rest, tl.trans(tl.load(keys + rest, used[:, None] & (rest < DIM), 0.0)), input_precision="ieee"
        )
        scores = tl.dot(query_front, tl.trans(values), scores, input_precision="ieee")
        scores = tl.where(used[None, :], scores * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak
    cells = output + (row * HEADS + heads) * VALUE_DIM + front
    tl.store(cells, mixed / total[:, None], (heads < HEADS) & (front < VALUE_DIM))


def select(
    chip: Chip, budget_bytes: int, seen: FixedVisibility, longest: int, search: Search, keys: IndexKeys
) -> Tensor:
    (rows, heads, dim), width = search.queries.shape, longest + -longest % 16
    queries, head_weights = search.queries.contiguous(), search.head_weights.contiguous()
    selected = queries.new_full((rows, search.top_k), -1, dtype=torch.int32)
    scores = head_weights.new_empty(min(rows, max(1, budget_bytes // (4 * width))), width)
    strides = keys.vectors.stride(0), 0 if keys.scales is None else keys.scales.stride(0)
    for first in range(0, rows, len(scores)):
        tile, count = slice(first, first + len(scores)), min(len(scores), rows - first)
        where = seen.key_stops[tile], seen.table_starts[tile], seen.pages, width
        parts = min(triton.cdiv(4 * chip.multiprocessors, count), triton.cdiv(width, _SCORED_KEYS.value), _MOST_PARTS)
        _score_keys[count, parts](
            *(queries[tile], head_weights[tile], *keys, scores, *where),
            *(*strides, seen.page_tokens, heads, dim, block_for(heads), block_for(dim)),
            num_stages=1 if queries.dtype == torch.float32 else 3,
        )
        _pick_keys[(count,)](scores, selected[tile], *where, seen.page_tokens, search.top_k, num_warps=8)
    return selected


def attend_latents(
    queries: Tensor, latents: Tensor, seen: Tensor | FixedVisibility, value_dim: int, scale: float
) -> Tensor:
    """`seen` is each row's selected slots, or a visibility without a window."""
    (rows, heads, dim), tiling = queries.shape, latent_tiling(queries.dtype)
    where: tuple[Tensor | None, ...]
    if isinstance(seen, Tensor):
        where, page_tokens, top_k = (seen, None, None, None), 1, seen.shape[1]
    else:
        where, page_tokens, top_k = (None, seen.key_stops, seen.table_starts, seen.pages), seen.page_tokens, 0
    output = queries.new_empty(rows, heads, value_dim)
    _attend_latents[(rows * triton.cdiv(heads, tiling.rows),)](
        *(queries.contiguous(), latents, *where, output, scale / math.log(2)),
        *(latents.stride(0), page_tokens, top_k, heads, dim, value_dim),
        *(block_for(top_k), tiling.rows, tiling.columns, block_for(value_dim), block_for(dim - value_dim)),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return output
