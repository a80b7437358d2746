"""Kernels over rows of float32 logits: the summary, the top ids, and the sampler's cutoff and noise."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from common.engine.backends.reference import logits as reference
from common.engine.backends.reference.logits import RowSummary

_GROUP = tl.constexpr(reference.ID_GROUP)
_GROUPS_AT_ONCE = tl.constexpr(64)
_MIX_FIRST, _MIX_SECOND = tl.constexpr(reference.MIX_FIRST), tl.constexpr(reference.MIX_SECOND)
_LARGEST_UNIFORM = tl.constexpr(reference.LARGEST_UNIFORM)
_NOISE_BLOCK = tl.constexpr(2048)
_SEARCH_BLOCK, _UNIT_MASS = tl.constexpr(8192), tl.constexpr(reference.UNIT_MASS)
_ID_BITS = tl.constexpr(2**31 - 1)
# Sorts below every logit, and reads as id 0.
_TAKEN = tl.constexpr(-(2**63) + 2**31 - 1)


@triton.jit(do_not_specialize=["targets"])
def _summarise(
    logits: tl.tensor,
    targets: tl.tensor,
    summaries: tl.tensor,
    ranks: tl.tensor,
    group_peaks: tl.tensor,
    vocab_size: tl.tensor,
) -> None:
    """Always computes every column: memory is the limit, and one program means one rounding for all requests."""
    row = tl.program_id(0).to(tl.int64)
    group_count = tl.cdiv(vocab_size, _GROUP)
    logits += row * vocab_size
    target = tl.load(targets + row).to(tl.int32)
    own = tl.load(logits + target)
    # Each lane sums every so many groups, relative to its own peak.
    lanes = tl.arange(0, _GROUPS_AT_ONCE)
    peaks = tl.full((_GROUPS_AT_ONCE,), -3e38, tl.float32)
    totals, moments = tl.zeros_like(peaks), tl.zeros_like(peaks)
    ahead = tl.zeros((_GROUPS_AT_ONCE, _GROUP), tl.int32)
    for first in range(0, group_count, _GROUPS_AT_ONCE):
        groups = first + lanes
        ids = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
        values = tl.load(logits + ids, ids < vocab_size, -float("inf"))
        highest = tl.max(values, 1)
        tl.store(group_peaks + row * group_count + groups, highest, groups < group_count)
        ahead += tl.where(ids < target, values >= own, values > own).to(tl.int32)
        new_peaks = tl.maximum(peaks, highest)
        totals, moments = _lower(totals, moments, peaks - new_peaks)
        shifted = values - new_peaks[:, None]
        weights = tl.exp(shifted)
        totals += tl.sum(weights, 1)
        moments += tl.sum(weights * tl.maximum(shifted, -1e30), 1)
        peaks = new_peaks
    peak = tl.max(peaks, 0)
    totals, moments = _lower(totals, moments, peaks - peak)
    total = tl.sum(totals, 0)
    tl.store(summaries + 3 * row, peak)
    tl.store(summaries + 3 * row + 1, tl.log(total))
    tl.store(summaries + 3 * row + 2, tl.log(total) - tl.sum(moments, 0) / total)
    tl.store(ranks + row, tl.sum(tl.sum(ahead, 1), 0) + 1)


@triton.jit
def _lower(totals: tl.tensor, moments: tl.tensor, shift: tl.tensor) -> tl.tuple:
    """The sums of exp(x) and of x exp(x), after every x has moved by `shift`."""
    decay = tl.exp(shift)
    return totals * decay, (moments + totals * tl.maximum(shift, -1e30)) * decay


def summarise(logits: Tensor, targets: Tensor, rank: bool, entropy: bool) -> RowSummary:
    rows, vocab_size = logits.shape
    summaries, ranks = logits.new_empty(rows, 3), logits.new_empty(rows, dtype=torch.int32)
    group_peaks = logits.new_empty(rows, triton.cdiv(vocab_size, reference.ID_GROUP))
    _summarise[(rows,)](logits.contiguous(), targets, summaries, ranks, group_peaks, vocab_size, num_warps=8)
    peak, log_sum, entropies = summaries.unbind(1)
    return RowSummary(peak, log_sum, group_peaks, ranks if rank else None, entropies if entropy else None)


@triton.jit
def _sort_keys(values: tl.tensor, ids: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Integers that sort as the values do, and then by falling id."""
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))  # -0.0 equals 0.0
    keys = ((bits ^ ((bits >> 31) & _ID_BITS)).to(tl.int64) << 32) | (ids ^ _ID_BITS).to(tl.int64)
    return tl.where(real, keys, _TAKEN)


@triton.jit(do_not_specialize=["k"])
def _top_ids(
    logits: tl.tensor,
    group_peaks: tl.tensor,
    output: tl.tensor,
    vocab_size: tl.tensor,
    k: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Takes the best id of the best group, and lets that group's runner-up stand for it from then on."""
    row = tl.program_id(0).to(tl.int64)
    groups, group_count = tl.arange(0, BLOCK), tl.cdiv(vocab_size, _GROUP)
    peaks = tl.load(group_peaks + row * group_count + groups, groups < group_count, 0.0)
    contenders = _sort_keys(peaks, groups * _GROUP, groups < group_count)
    last = tl.full((), 2**63 - 1, tl.int64)
    for place in range(k):
        group = (~tl.max(contenders, 0) & _ID_BITS).to(tl.int32) // _GROUP
        ids = group * _GROUP + tl.arange(0, _GROUP)
        keys = _sort_keys(tl.load(logits + row * vocab_size + ids, ids < vocab_size, 0.0), ids, ids < vocab_size)
        last = tl.max(tl.where(keys < last, keys, _TAKEN), 0)
        tl.store(output + row * k + place, ~last & _ID_BITS)
        contenders = tl.where(groups == group, tl.max(tl.where(keys < last, keys, _TAKEN), 0), contenders)


def top_ids(logits: Tensor, group_peaks: Tensor, k: int) -> Tensor:
    rows, vocab_size = logits.shape
    output, block = logits.new_empty(rows, k, dtype=torch.int64), triton.next_power_of_2(group_peaks.shape[1])
    _top_ids[(rows,)](logits.contiguous(), group_peaks, output, vocab_size, k, block)
    return output


@triton.jit
def _keys_and_masses(logits: tl.tensor, weights: tl.tensor, ids: tl.tensor, vocab_size: tl.tensor) -> tl.tuple:
    """The best logit has the lowest key."""
    values, own = tl.load(logits + ids, ids < vocab_size, 0.0), tl.load(weights + ids, ids < vocab_size, 0.0)
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    return ~(bits ^ ((bits >> 31) & _ID_BITS)), (tl.where(own <= 1, own, 0.0) * _UNIT_MASS).to(tl.int64)


@triton.jit
def _mass_up_to(logits: tl.tensor, weights: tl.tensor, key: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    sums = tl.zeros((_SEARCH_BLOCK,), tl.int64)
    for first in range(0, vocab_size, _SEARCH_BLOCK):
        keys, own = _keys_and_masses(logits, weights, first + tl.arange(0, _SEARCH_BLOCK), vocab_size)
        sums += tl.where(keys <= key, own, 0)
    return tl.sum(sums, 0)


@triton.jit
def _keep_share(logits: tl.tensor, weights: tl.tensor, shares: tl.tensor, vocab_size: tl.tensor) -> None:
    """Finds the key of the last logit that stays, by bisection."""
    row = tl.program_id(0).to(tl.int64)
    logits, weights, share = logits + row * vocab_size, weights + row * vocab_size, tl.load(shares + row)
    if share <= 1:
        total = _mass_up_to(logits, weights, _ID_BITS, vocab_size)
        needed = tl.ceil(share * total.to(tl.float64)).to(tl.int64)
        last, step, ahead = tl.full((), -(2**31), tl.int64), tl.full((), 2**31, tl.int64), tl.zeros_like(total)
        for _ in range(32):
            mass = _mass_up_to(logits, weights, (last + step - 1).to(tl.int32), vocab_size)
            last, ahead = tl.where(mass < needed, last + step, last), tl.where(mass < needed, mass, ahead)
            step >>= 1
        for first in range(0, vocab_size, _SEARCH_BLOCK):
            ids = first + tl.arange(0, _SEARCH_BLOCK)
            keys, own = _keys_and_masses(logits, weights, ids, vocab_size)
            tied = tl.where(keys == last, own, 0)
            dropped = (keys > last) | ((keys == last) & (ahead + tl.cumsum(tied, 0) - tied >= needed))
            tl.store(logits + ids, -float("inf"), dropped & (ids < vocab_size))
            ahead += tl.sum(tied, 0)


def keep_share(logits: Tensor, weights: Tensor, shares: Tensor) -> None:
    assert logits.is_contiguous()
    _keep_share[(len(logits),)](logits, weights.contiguous(), shares.contiguous(), logits.shape[1], num_warps=16)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _MIX_FIRST
    bits = (bits ^ (bits >> 13)) * _MIX_SECOND
    return bits ^ (bits >> 16)


@triton.jit(do_not_specialize=["width"])
def _gumbel(keys: tl.tensor, given_ids: tl.tensor, output: tl.tensor, width: tl.tensor) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _NOISE_BLOCK + tl.arange(0, _NOISE_BLOCK)
    ids = columns if given_ids is None else tl.load(given_ids + row * width + columns, columns < width, 0)
    bits = _mix(ids.to(tl.uint32) + tl.load(keys + 2 * row).to(tl.uint32, bitcast=True))
    bits = _mix(bits ^ tl.load(keys + 2 * row + 1).to(tl.uint32, bitcast=True))
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _LARGEST_UNIFORM)
    # -log1p(-uniform): the quotient makes up for what the subtraction rounded away.
    rest = 1 - uniform
    exponential = tl.where(rest == 1, uniform, tl.log(rest) * (uniform / (rest - 1)))
    tl.store(output + row * width + columns, -tl.log(exponential), columns < width)


def gumbel(keys: Tensor, width: int, ids: Tensor | None = None) -> Tensor:
    """`keys` are [rows, 2], as int32. Without `ids` [rows, width], a column's number is its id."""
    output = keys.new_empty(len(keys), width, dtype=torch.float32)
    _gumbel[len(keys), triton.cdiv(width, _NOISE_BLOCK.value)](keys, ids, output, width)
    return output
