"""All experts' products as one launch. The grid depends on the number of rows alone, so the host never waits."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from common.engine.backends.cuda.tiling import expert_tiling
from common.engine.backends.reference.gemm import ExpertBiases

_DEPTH = tl.constexpr(64)


@triton.jit
def _expert_product(
    inputs: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    output: tl.tensor,
    visits: tl.tensor,
    bounds: tl.tensor,
    shares: tl.tensor,
    VISITS_PER_INPUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """A visit is one row at one of its experts. Expert e has visits[bounds[e] : bounds[e + 1]], cut into tiles."""
    COLUMN_TILES: tl.constexpr = (OUTPUTS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    tile, experts = tl.program_id(0) // COLUMN_TILES, tl.arange(0, BLOCK_EXPERTS)
    starts, stops = tl.load(bounds + experts, experts < EXPERTS, 0), tl.load(bounds + experts + 1, experts < EXPERTS, 0)
    tiles = tl.cdiv(stops - starts, BLOCK_ROWS)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int64), 0)
    if expert < EXPERTS:
        first = tl.load(bounds + expert) + (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * BLOCK_ROWS
        places = first + tl.arange(0, BLOCK_ROWS)
        used = places < tl.load(bounds + expert + 1)
        rows = tl.load(visits + places, used, 0)
        columns = tl.program_id(0) % COLUMN_TILES * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        left = inputs + (rows // VISITS_PER_INPUT * WIDTH)[:, None]
        right = weights + ((expert * OUTPUTS + columns % OUTPUTS) * WIDTH)[:, None]
        sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for depth in range(0, WIDTH, _DEPTH):
            at = depth + tl.arange(0, _DEPTH)[None, :]
            matrix = tl.trans(tl.load(right + at, at < WIDTH, 0.0))
            sums = tl.dot(tl.load(left + at, at < WIDTH, 0.0), matrix, sums, input_precision="ieee")
        if biases is not None:
            sums += tl.load(biases + expert * OUTPUTS + columns % OUTPUTS)[None, :]
        if shares is not None:
            sums *= tl.load(shares + rows)[:, None]
        tl.store(
            output + rows[:, None] * OUTPUTS + columns[None, :], sums, used[:, None] & (columns < OUTPUTS)[None, :]
        )


def mix_experts(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    gate_up: Tensor,
    gate: Callable[[Tensor], Tensor],
    down: Tensor,
    biases: ExpertBiases,
) -> Tensor:
    experts, visits = chosen.flatten().sort()
    bounds = torch.searchsorted(experts, torch.arange(len(down) + 1, device=x.device))
    inner = gate(_product(x.contiguous(), gate_up, biases[0], visits, bounds, None))
    return _product(inner, down, biases[1], visits, bounds, shares.contiguous()).view(*chosen.shape, -1).sum(1)


def _product(
    inputs: Tensor, weights: Tensor, biases: Tensor | None, visits: Tensor, bounds: Tensor, shares: Tensor | None
) -> Tensor:
    (experts, outputs, width), tiling = weights.shape, expert_tiling(weights.dtype)
    output = inputs.new_empty(len(visits), outputs)
    most_tiles = len(visits) // tiling.rows + min(experts, len(visits))
    _expert_product[(most_tiles * triton.cdiv(outputs, tiling.columns),)](
        *(inputs, weights, biases, output, visits, bounds, shares, len(visits) // len(inputs), experts, outputs, width),
        *(triton.next_power_of_2(experts), tiling.rows, tiling.columns),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return output
