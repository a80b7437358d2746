"""The delta rule's scan, for prefill and decode alike. A program keeps a strip of one memory in its registers."""

import triton
import triton.language as tl
from torch import Tensor

from common.engine.backends.reference.delta_rule import NORM_EPS, DeltaRuleOps, DeltaShape, Segments

_STRIP = 16


@triton.jit(do_not_specialize=["starts", "stops", "sources", "targets", "page_stride"])
def _scan_strip(
    mixed: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,
    output: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    page_stride: tl.tensor,
    EPS: tl.constexpr,
    WORDS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    sequence, value_head = tl.program_id(0), tl.program_id(1)
    head, member = value_head // GROUP, value_head % GROUP
    dims, columns = tl.arange(0, BLOCK_KEY), tl.program_id(2) * STRIP + tl.arange(0, STRIP)
    known, used = dims < KEY_DIM, columns < VALUE_DIM
    cells = states + head * WORDS + (member * KEY_DIM + dims[None, :]) * VALUE_DIM + columns[:, None]
    source, inside = tl.load(sources + sequence), known[None, :] & used[:, None]
    memory = tl.load(cells + source * page_stride, inside & (source >= 0), 0.0)
    for row in range(tl.load(starts + sequence), tl.load(stops + sequence)):
        given, at = mixed + (row * HEADS + head) * (2 * KEY_DIM + GROUP * VALUE_DIM), row * HEADS * GROUP + value_head
        query, key = tl.load(given + dims, known, 0.0), tl.load(given + KEY_DIM + dims, known, 0.0)
        query *= tl.rsqrt((tl.sum(query * query, 0) + EPS) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key, 0) + EPS)
        value = tl.load(given + 2 * KEY_DIM + member * VALUE_DIM + columns, used, 0.0)
        memory *= tl.load(gates + 2 * at + 1)
        error = (value - tl.sum(memory * key[None, :], 1)) * tl.load(gates + 2 * at)
        memory += error[:, None] * key[None, :]
        tl.store(output + at * VALUE_DIM + columns, tl.sum(memory * query[None, :], 1), used)
    tl.store(cells + tl.load(targets + sequence) * page_stride, memory, inside)


class TritonDeltaRule(DeltaRuleOps):
    def _scan(
        self, mixed: Tensor, gates: Tensor, shape: DeltaShape, states: Tensor, segments: Segments, output: Tensor
    ) -> None:
        heads = mixed.shape[1]
        _scan_strip[len(segments.starts), heads * shape.group, triton.cdiv(shape.value_dim, _STRIP)](
            *(mixed.contiguous(), gates, states, output, *segments, states.stride(0), NORM_EPS, shape.words),
            *(heads, *shape[:3], triton.next_power_of_2(shape.key_dim), _STRIP),
            num_warps=1,
        )
