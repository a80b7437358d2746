"""All experts' products as one launch. The grid depends on the number of rows alone, so the host never waits.

The same kernel widens quantised weights, tile by tile, so it also takes the dense products that cuBLAS cannot.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from common.engine.backends.cuda.tiling import expert_tiling
from common.engine.backends.formats import BLOCK_COLUMNS
from common.engine.backends.reference.gemm import ExpertBiases, Matrix

_DEPTH, _SCALED_RUN = tl.constexpr(64), tl.constexpr(BLOCK_COLUMNS)


@triton.jit
def _widen(
    codes: tl.tensor,
    scales: tl.tensor,
    depth: tl.tensor,
    CODES: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """A float32 tile, from the rows that begin at `codes` and `scales`.

    Ampere has no narrow floats. Moved to float16's places, their bits are their value over a power of two.
    """
    if CODES == "e4m3":
        at = depth + tl.arange(0, _DEPTH)[None, :]
        bits = (tl.load(codes + at, at < WIDTH, 0).to(tl.int8, bitcast=True).to(tl.int32) << 7) & 0xBF80
        values, factor = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32), 256.0
    else:
        at = depth // 2 + tl.arange(0, _DEPTH // 2)[None, :]
        both = tl.load(codes + at, at < (WIDTH + 1) // 2, 0).to(tl.int32)
        code = tl.interleave(both & 15, both >> 4)
        if CODES == "int4":
            values, factor = (code - 8).to(tl.float32), 1.0
        else:
            bits = (code & 8) << 12 | (code & 7) << 9
            values, factor = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32), 16384.0
    firsts = depth + _SCALED_RUN * tl.arange(0, _DEPTH // _SCALED_RUN)[None, :]
    scale = tl.load(scales + firsts // SCALE_INPUTS, firsts < WIDTH, 0)
    if scale.dtype == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    runs = tl.reshape(values, (values.shape[0], _DEPTH // _SCALED_RUN, _SCALED_RUN))
    return tl.reshape(runs * (scale.to(tl.float32) * factor)[:, :, None], values.shape)


@triton.jit(do_not_specialize=["row_count"])
def _expert_product(
    inputs: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    output: tl.tensor,
    visits: tl.tensor,
    bounds: tl.tensor,
    topk_weights: tl.tensor,
    row_count: tl.tensor,
    VISITS_PER_INPUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    CODES: tl.constexpr,
    SCALE_OUTPUTS: tl.constexpr,
    SCALE_INPUTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """A visit is one row at one of its experts. Expert e has visits[bounds[e] : bounds[e + 1]], cut into tiles.

    Without `visits`, there is one matrix, which all rows visit.
    """
    COLUMN_TILES: tl.constexpr = (OUTPUTS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    tile = tl.program_id(0) // COLUMN_TILES
    if visits is None:
        expert = tl.zeros((), tl.int64)
    else:
        experts = tl.arange(0, BLOCK_EXPERTS)
        starts = tl.load(bounds + experts, experts < EXPERTS, 0)
        tiles = tl.cdiv(tl.load(bounds + experts + 1, experts < EXPERTS, 0) - starts, BLOCK_ROWS)
        earlier = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(earlier.to(tl.int64), 0)
    if expert < EXPERTS:
        if visits is None:
            rows = tile.to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
            used = rows < row_count
            rows = tl.where(used, rows, 0)
        else:
            first = tl.load(bounds + expert) + (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * BLOCK_ROWS
            places = first + tl.arange(0, BLOCK_ROWS)
            used = places < tl.load(bounds + expert + 1)
            rows = tl.load(visits + places, used, 0)
        columns = tl.program_id(0) % COLUMN_TILES * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        left = inputs + (rows // VISITS_PER_INPUT * WIDTH)[:, None]
        right = weights + ((expert * OUTPUTS + columns % OUTPUTS) * ROW_STRIDE)[:, None]
        if scales is not None:
            blocks = expert * ((OUTPUTS + SCALE_OUTPUTS - 1) // SCALE_OUTPUTS) + columns % OUTPUTS // SCALE_OUTPUTS
            own_scales = scales + (blocks * ((WIDTH + SCALE_INPUTS - 1) // SCALE_INPUTS))[:, None]
        sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for depth in range(0, WIDTH, _DEPTH):
            at = depth + tl.arange(0, _DEPTH)[None, :]
            if scales is None:
                matrix = tl.load(right + at, at < WIDTH, 0.0)
            else:
                matrix = _widen(right, own_scales, depth, CODES, WIDTH, SCALE_INPUTS).to(inputs.dtype.element_ty)
            sums = tl.dot(tl.load(left + at, at < WIDTH, 0.0), tl.trans(matrix), sums, input_precision="ieee")
        if biases is not None:
            sums += tl.load(biases + expert * OUTPUTS + columns % OUTPUTS)[None, :]
        if topk_weights is not None:
            sums *= tl.load(topk_weights + rows)[:, None]
        tl.store(
            output + rows[:, None] * OUTPUTS + columns[None, :], sums, used[:, None] & (columns < OUTPUTS)[None, :]
        )


def mix_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Matrix,
    gate: Callable[[Tensor], Tensor],
    down: Matrix,
    biases: ExpertBiases,
) -> Tensor:
    experts, visits = topk_ids.flatten().sort()
    bounds = torch.searchsorted(experts, torch.arange(len(down.data) + 1, device=x.device))
    inner = gate(product(x.contiguous(), gate_up, biases[0], visits, bounds))
    return product(inner, down, biases[1], visits, bounds, topk_weights.contiguous()).view(*topk_ids.shape, -1).sum(1)


def product(
    inputs: Tensor,
    matrix: Matrix,
    biases: Tensor | None,
    visits: Tensor | None = None,
    bounds: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> Tensor:
    """With one matrix, or with a stack and its visits."""
    tiling, rows = expert_tiling(inputs.dtype), len(inputs if visits is None else visits)
    output, experts = inputs.new_empty(rows, matrix.outputs), 1 if visits is None else len(matrix.data)
    if not rows:
        return output
    most_tiles = (rows - 1) // tiling.rows + min(experts, rows)
    _expert_product[(most_tiles * triton.cdiv(matrix.outputs, tiling.columns),)](
        *(inputs, matrix.data, matrix.scales, biases, output, visits, bounds, topk_weights, rows, rows // len(inputs)),
        *(experts, matrix.outputs, matrix.inputs, matrix.data.shape[-1], *(matrix.format or (None, 1, 1))[:3]),
        *(triton.next_power_of_2(experts), tiling.rows, tiling.columns),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return output
