"""The head's product fused with log-sum-exp. Where only a token's own score is wanted, no logits leave the chip."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from common.engine.backends.cuda.soft_cap import tanh
from common.engine.backends.cuda.tiling import Chip, head_tiling

_DEPTH = tl.constexpr(64)
# This many tiles of rows pass over the weights together, and share them in the L2 cache.
_BAND = tl.constexpr(16)
_NORMALISED_ROWS = tl.constexpr(8)


@triton.jit(do_not_specialize=["row_count"])
def _reduce_product(
    hidden: tl.tensor,
    weight: tl.tensor,
    targets: tl.tensor,
    own_logits: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_IDS: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    """Leaves a peak and a sum of exponentials for each row and tile of ids."""
    ID_TILES: tl.constexpr = (VOCAB_SIZE + BLOCK_IDS - 1) // BLOCK_IDS
    band, place = tl.program_id(0) // (_BAND * ID_TILES), tl.program_id(0) % (_BAND * ID_TILES)
    height = tl.minimum(tl.cdiv(row_count, BLOCK_ROWS) - band * _BAND, _BAND)
    first_row, id_tile = (band * _BAND + place % height) * BLOCK_ROWS, place // height
    rows, ids = first_row + tl.arange(0, BLOCK_ROWS), id_tile * BLOCK_IDS + tl.arange(0, BLOCK_IDS)
    inside = rows < row_count
    logits = tl.zeros((BLOCK_ROWS, BLOCK_IDS), tl.float32)
    for depth in range(0, WIDTH, _DEPTH):
        if DESCRIPTORS:
            left, right = hidden.load([first_row, depth]), weight.load([id_tile * BLOCK_IDS, depth])
        else:
            columns = depth + tl.arange(0, _DEPTH)[None, :]
            known = inside[:, None] & (columns < WIDTH)
            left = tl.load(hidden + rows.to(tl.int64)[:, None] * WIDTH + columns, known, 0.0)
            known = (ids < VOCAB_SIZE)[:, None] & (columns < WIDTH)
            right = tl.load(weight + ids.to(tl.int64)[:, None] * WIDTH + columns, known, 0.0)
        logits = tl.dot(left, tl.trans(right), logits, input_precision="ieee")
    if CAP > 0:
        logits = CAP * tanh(logits / CAP)
    target = tl.load(targets + rows, inside, 0).to(tl.int32)
    own = tl.sum(tl.where(ids[None, :] == target[:, None], logits, 0.0), 1)
    tl.store(own_logits + rows, own, inside & (target // BLOCK_IDS == id_tile))
    if VOCAB_SIZE % BLOCK_IDS:
        logits = tl.where(ids[None, :] < VOCAB_SIZE, logits, -float("inf"))
    peak = tl.max(logits, 1)
    cells = partials + 2 * (rows * ID_TILES + id_tile)
    tl.store(cells, peak, inside)
    tl.store(cells + 1, tl.sum(tl.exp(logits - peak[:, None]), 1), inside)


@triton.jit(do_not_specialize=["row_count"])
def _normalise(
    own_logits: tl.tensor,
    partials: tl.tensor,
    logprobs: tl.tensor,
    row_count: tl.tensor,
    ID_TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, tiles = tl.program_id(0) * _NORMALISED_ROWS + tl.arange(0, _NORMALISED_ROWS), tl.arange(0, BLOCK)[None, :]
    cells, inside = partials + 2 * (rows[:, None] * ID_TILES + tiles), rows < row_count
    known = inside[:, None] & (tiles < ID_TILES)
    own, peaks = tl.load(own_logits + rows, inside, 0.0), tl.load(cells, known, -float("inf"))
    peak = tl.max(peaks, 1)
    total = tl.sum(tl.load(cells + 1, known, 0.0) * tl.exp(peaks - peak[:, None]), 1)
    tl.store(logprobs + rows, own - peak - tl.log(total), inside)


class OwnLogprobs:
    def __init__(self, weight: Tensor, chip: Chip, cap: float = 0.0) -> None:
        self._weight, self._tiling, self._cap = weight, head_tiling(chip, weight.dtype), float(cap)
        self._id_tiles = triton.cdiv(len(weight), self._tiling.columns)
        # Hopper's copy engine wants rows that start on 16-byte boundaries.
        self._descriptors = chip.hopper and weight.itemsize == 2 and weight[0].nbytes % 16 == 0
        self.row_bytes = weight[0].nbytes + 8 * self._id_tiles + 64

    def __call__(self, hidden: Tensor, targets: Tensor) -> Tensor:
        rows, tiling = len(hidden), self._tiling
        own_logits, logprobs = (hidden.new_empty(rows, dtype=torch.float32) for _ in range(2))
        partials = logprobs.new_empty(rows, self._id_tiles, 2)
        factors = [hidden.contiguous(), self._weight]
        if self._descriptors:
            blocks = zip(factors, (tiling.rows, tiling.columns), strict=True)
            factors = [TensorDescriptor.from_tensor(matrix, [height, _DEPTH.value]) for matrix, height in blocks]
        _reduce_product[(triton.cdiv(rows, tiling.rows) * self._id_tiles,)](
            *(*factors, targets, own_logits, partials, rows),
            *(*self._weight.shape, tiling.rows, tiling.columns, self._descriptors, self._cap),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        _normalise[(triton.cdiv(rows, _NORMALISED_ROWS.value),)](
            own_logits, partials, logprobs, rows, self._id_tiles, triton.next_power_of_2(self._id_tiles), num_warps=8
        )
        return logprobs
