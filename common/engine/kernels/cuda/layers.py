"""A layer's work between its matrix products. Each kernel reads its input once and computes in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from common.engine.kernels.plain import Norm

_GATE_BLOCK = 2048
_ROTATED_BLOCK = 2048


@triton.jit
def _add_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    summed = tl.load(residual + cells, inside, 0.0)
    if delta is not None:
        summed = (summed.to(tl.float32) + tl.load(delta + cells, inside, 0.0).to(tl.float32)).to(summed.dtype)
    wide = summed.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide, 0) / WIDTH + eps)
    tl.store(output + cells, normed * tl.load(weight + columns, inside, 0.0).to(tl.float32), inside)
    if delta is not None:
        tl.store(residual + cells, summed, inside)


def add_norm(residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
    rows, width = residual.shape
    output, block = torch.empty_like(residual), triton.next_power_of_2(width)
    _add_norm[(rows,)](residual, delta, norm.weight, output, norm.eps, width, block, num_warps=8 if block > 2048 else 4)
    return output


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    rotation: tl.tensor,
    norm_weight: tl.tensor,
    queries: tl.tensor,
    kv: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    cells = heads * DIM + dims
    inside = (heads < HEADS + 2 * KV_HEADS) & (dims < DIM)
    turns = heads < HEADS + KV_HEADS
    given = tl.load(qkv + row * ((HEADS + 2 * KV_HEADS) * DIM) + cells, inside, 0.0).to(tl.float32)
    normed = given
    if norm_weight is not None:
        normed = given * tl.rsqrt(tl.sum(given * given, 1) / DIM + eps)[:, None]
        normed *= tl.load(norm_weight + cells, inside & turns, 0.0).to(tl.float32)
    real, imaginary = tl.split(tl.reshape(normed, (BLOCK_HEADS, BLOCK_DIM // 2, 2)))
    cos, sin = tl.split(tl.reshape(tl.load(rotation + row * DIM + dims, dims < DIM, 0.0), (1, BLOCK_DIM // 2, 2)))
    turned = tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos)
    result = tl.where(turns, tl.reshape(turned, (BLOCK_HEADS, BLOCK_DIM)), given)
    tl.store(queries + row * (HEADS * DIM) + cells, result, inside & (heads < HEADS))
    tl.store(kv + tl.load(slots + row) * SLOT_STRIDE + (cells - HEADS * DIM), result, inside & (heads >= HEADS))


def rotate_and_store(qkv: Tensor, rotation: Tensor, head_norm: Norm | None, kv: Tensor, slots: Tensor) -> Tensor:
    _, _, kv_heads, dim = kv.shape
    rows, all_heads = len(qkv), qkv.shape[1] // dim
    queries = qkv.new_empty(rows, all_heads - 2 * kv_heads, dim)
    block_dim = triton.next_power_of_2(dim)
    block_heads = _ROTATED_BLOCK // block_dim
    weight, eps = head_norm or (None, 0.0)
    _rotate_and_store[rows, triton.cdiv(all_heads, block_heads)](
        *(qkv, torch.view_as_real(rotation), weight, queries, kv, slots, eps),
        *(kv.stride(0), queries.shape[1], kv_heads, dim, block_heads, block_dim),
    )
    return queries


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


def gate(gate_up: Tensor, gelu: bool = False) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(rows, width)
    _gate[rows, triton.cdiv(width, _GATE_BLOCK)](gate_up, output, width, _GATE_BLOCK, gelu)
    return output
