"""A layer's work between its matrix products. Each kernel reads its input once and computes in float32."""

import triton
import triton.language as tl
from torch import Tensor

from common.engine.backends.reference.rowwise import Activation, HeadNorms, RowwiseOps

_GATE_BLOCK = 2048
_ROTATED_BLOCK = 2048


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, output: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    wide = tl.load(x + cells, inside, 0.0).to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide, 0) / WIDTH + eps)
    if weight is not None:
        normed *= tl.load(weight + columns, inside, 0.0)
    tl.store(output + cells, normed, inside)


@triton.jit(do_not_specialize=["slots"])
def _rotate_and_store(
    qkv: tl.tensor,
    rotation: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    queries: tl.tensor,
    kv: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    NORMS_VALUES: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Holds each head as pairs of components, x and y. The first PAIRS of them turn."""
    HALF: tl.constexpr = DIM // 2
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    known, turns, x_at, y_at = pairs < HALF, pairs < PAIRS, pairs, pairs + HALF
    if PAIRS < HALF:
        x_at, y_at = tl.where(turns, pairs, pairs + PAIRS), tl.where(turns, pairs + PAIRS, y_at)
    inside, is_query, is_value = (heads < HEADS + 2 * KV_HEADS) & known, heads < HEADS, heads >= HEADS + KV_HEADS
    given = qkv + row * ((HEADS + 2 * KV_HEADS) * DIM) + heads * DIM
    x, y = tl.load(given + x_at, inside, 0.0).to(tl.float32), tl.load(given + y_at, inside, 0.0).to(tl.float32)
    if query_weight is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1) / DIM + eps)[:, None]
        if not NORMS_VALUES:
            scale = tl.where(is_value, 1.0, scale)
        x *= scale * _head_weights(query_weight + x_at, key_weight + x_at, known, is_query, is_value)
        y *= scale * _head_weights(query_weight + y_at, key_weight + y_at, known, is_query, is_value)
    if rotation is not None:
        angles = rotation + row * (2 * PAIRS) + pairs
        cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + PAIRS, turns, 0.0)
        x, y = tl.where(is_value, x, x * cos - y * sin), tl.where(is_value, y, y * cos + x * sin)
    to_queries = queries + row * (HEADS * DIM) + heads * DIM
    tl.store(to_queries + x_at, x, inside & is_query)
    tl.store(to_queries + y_at, y, inside & is_query)
    to_kv = kv + tl.load(slots + row) * SLOT_STRIDE + (heads - HEADS) * DIM
    tl.store(to_kv + x_at, x, inside & ~is_query)
    tl.store(to_kv + y_at, y, inside & ~is_query)


@triton.jit
def _head_weights(
    of_queries: tl.tensor, of_keys: tl.tensor, known: tl.tensor, is_query: tl.tensor, is_value: tl.tensor
) -> tl.tensor:
    return tl.where(is_query, tl.load(of_queries, known, 0.0), tl.where(is_value, 1.0, tl.load(of_keys, known, 0.0)))


@triton.jit
def _gate(gate_up: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * (2 * WIDTH) + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + row * (2 * WIDTH) + WIDTH + columns, inside, 0.0).to(tl.float32)
    # GELU's tanh form is also x times a sigmoid: that of 2 sqrt(2 / pi) (x + 0.044715 x^3).
    opening = 1.5957691216057308 * gate * (1 + 0.044715 * gate * gate) if GELU else gate
    tl.store(output + row * WIDTH + columns, gate / (1 + tl.exp(-opening)) * up, inside)


class TritonRowwise(RowwiseOps):
    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        rows, width = x.shape
        output, block = x.new_empty(rows, width), triton.next_power_of_2(width)
        _rms_norm[(rows,)](x.contiguous(), weight, output, eps, width, block, num_warps=8 if block > 2048 else 4)
        return output

    def gate(self, gate_up: Tensor, function: Activation) -> Tensor:
        if function not in ("silu", "gelu_tanh"):
            return super().gate(gate_up, function)
        rows, width = len(gate_up), gate_up.shape[1] // 2
        output = gate_up.new_empty(rows, width)
        _gate[rows, triton.cdiv(width, _GATE_BLOCK)](gate_up, output, width, _GATE_BLOCK, function == "gelu_tanh")
        return output

    def rotate_and_store(
        self, qkv: Tensor, norms: HeadNorms | None, rotation: Tensor | None, kv: Tensor, slots: Tensor
    ) -> Tensor:
        _, _, kv_heads, dim = kv.shape
        if dim % 2:
            return super().rotate_and_store(qkv, norms, rotation, kv, slots)
        rows, all_heads = len(qkv), qkv.shape[1] // dim
        queries = qkv.new_empty(rows, all_heads - 2 * kv_heads, dim)
        block_half = triton.next_power_of_2(dim // 2)
        block_heads = _ROTATED_BLOCK // (2 * block_half)
        query_weight, key_weight, eps, of_values = norms or (None, None, 0.0, False)
        pairs = (dim if rotation is None else rotation.shape[1]) // 2
        _rotate_and_store[rows, triton.cdiv(all_heads, block_heads)](
            *(qkv, rotation, query_weight, key_weight, queries, kv, slots, eps, of_values),
            *(kv.stride(0), queries.shape[1], kv_heads, dim, pairs, block_heads, block_half),
        )
        return queries
