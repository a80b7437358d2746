"""Every Triton kernel against the reference."""

from functools import partial

import numpy as np
import pytest
import torch

from common.cache.pages import Shard
from common.engine.backends.backend import reference_backend
from common.engine.backends.reference.delta_rule import DeltaShape
from common.engine.backends.reference.rowwise import HeadNorms
from common.engine.batch import SequenceRows, bidirectional, causal
from tests.gpu.backends import DTYPES, needs_card_or_interpreter, open_triton
from tests.support import delta_rule, sparse
from tests.support.operators import QUANTISED, matrix_of, random_quantised

pytestmark = [pytest.mark.gpu, needs_card_or_interpreter]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
PAGE = 64


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def twins(dtype, **options):
    """The back end, its operators, and the reference's."""
    backend = open_triton(dtype, **options)
    return backend, backend.ops, reference_backend(backend.device, dtype).ops


def noise(backend, *shape):
    return torch.randn(shape).to(backend.device.torch, backend.ops.dtype)


def assert_close(actual, expected):
    """Two roundings of the type, and for float32 the error of a sum."""
    tolerance = max(2 * torch.finfo(expected.dtype).eps, 2e-5)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


@each_dtype
@pytest.mark.parametrize("weighted", [False, True])
def test_rms_norm(dtype, weighted):
    backend, ops, plain = twins(dtype)
    arguments = noise(backend, 3, 210)[:, 10:], noise(backend, 200).float() if weighted else None, 1e-2
    assert_close(ops.rowwise.rms_norm(*arguments), plain.rowwise.rms_norm(*arguments))


@each_dtype
def test_gate(dtype):
    backend, ops, plain = twins(dtype)
    gate_up = noise(backend, 3, 2 * 2100)
    gate_up[0, :2] = torch.tensor([-200, 200])
    for function in ("silu", "gelu_tanh"):
        assert_close(ops.rowwise.gate(gate_up, function), plain.rowwise.gate(gate_up, function))


@each_dtype
@pytest.mark.parametrize("biased", [False, True])
def test_experts(dtype, biased):
    """Expert 0 has no rows, and expert 1 has all of them, which is more than a tile."""
    backend, ops, plain = twins(dtype)
    gate_up, down = (matrix_of(ops, noise(backend, 5, *shape) / 12) for shape in [(2 * 70, 72), (72, 70)])
    experts = gate_up, partial(plain.rowwise.gate, function="silu"), down
    experts += ((noise(backend, 5, 2 * 70) / 4, noise(backend, 5, 72) / 4),) if biased else ()
    rows, shares = noise(backend, 67, 72), noise(backend, 67, 2).float().softmax(1)
    rows[5] = torch.nan
    chosen = torch.stack([torch.randint(2, 5, (67,)), torch.tensor(1).expand(67)], 1).to(backend.device.torch)
    mixed = ops.gemm.experts(rows, chosen, shares, *experts)
    assert mixed.isnan().any(1).nonzero().tolist() == [[5]]
    assert_close(mixed, plain.gemm.experts(rows, chosen, shares, *experts))


@each_dtype
@pytest.mark.parametrize("format", QUANTISED, ids=str)
def test_quantised_products(dtype, format):
    backend, ops, plain = twins(dtype)
    (matrix, weight), bias = random_quantised(ops, format, 140, 166), noise(backend, 140)
    rows = noise(backend, 67, 166)
    product = ops.gemm.linear(rows, matrix, bias)
    assert_close(product, plain.gemm.linear(rows, matrix_of(plain, weight), bias))
    assert torch.equal(ops.gemm.linear(rows[-2:], matrix, bias), product[-2:])

    gate, routing = partial(plain.rowwise.gate, function="silu"), noise(backend, 3, 3).float().softmax(1).topk(2)
    given = noise(backend, 3, 72), routing.indices, routing.values
    (gate_up, first), (down, second) = (
        random_quantised(ops, format, 3, 40, 72),
        random_quantised(ops, format, 3, 72, 20),
    )
    expected = plain.gemm.experts(*given, matrix_of(plain, first), gate, matrix_of(plain, second))
    assert_close(ops.gemm.experts(*given, gate_up, gate, down), expected)


@each_dtype
@pytest.mark.parametrize("does", ["stores", "rotates", "norms", "norms values", "norms and turns a part"])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(4, 2, 16), (7, 1, 80), (2, 2, 256), (16, 8, 128)])
def test_rotate_and_store(dtype, does, heads, kv_heads, dim):
    backend, ops, plain = twins(dtype)
    qkv, angles = noise(backend, 3, (heads + 2 * kv_heads) * dim), 3 * noise(backend, 3, dim // 2).float()
    angles = angles[:, : dim // 8] if "part" in does else angles
    rotation = None if does == "stores" else 1.1 * torch.cat([angles.cos(), angles.sin()], 1)
    norms = HeadNorms(*noise(backend, 2, dim).float(), 1e-2, "values" in does) if "norms" in does else None
    pool, slots = noise(backend, 9, 3, kv_heads, dim), backend.device.to_device(np.array([7, 0, 4]))
    plain_pool = pool.clone()
    queries = ops.rowwise.rotate_and_store(qkv.clone(), norms, rotation, pool[:, :2], slots)
    assert_close(queries, plain.rowwise.rotate_and_store(qkv, norms, rotation, plain_pool[:, :2], slots))
    assert_close(pool, plain_pool)


@each_dtype
def test_delta_rule(dtype):
    delta_rule.check(open_triton(dtype), DeltaShape(2, 12, 20, 4), 5)


def paged(backend, positions, kv_heads, dim, window):
    """Scattered pages, with NaN in every slot that no query sees."""
    free = np.random.default_rng(0).permutation(24).tolist()
    kv, sequences = noise(backend, len(free) * PAGE, 2, kv_heads, dim).fill_(torch.nan), []
    for own in positions:
        pages = [free.pop() for _ in range(own[-1] // PAGE + 1)]
        seen = range(max(0, own[0] + 1 - window) if window else 0, own[-1] + 1)
        kv[backend.device.to_device(Shard().slots(seen, pages, PAGE))] = noise(backend, len(seen), 2, kv_heads, dim)
        sequences.append(SequenceRows(own, own[-1] + 1, pages))
    return kv, sequences


@each_dtype
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "window"), [(4, 2, 16, 0), (7, 1, 80, 37), (1, 1, 256, 0)])
def test_packed_attention(dtype, window, heads, kv_heads, dim):
    backend, ops, plain = twins(dtype)
    positions = [range(1), range(66), range(101, 140, 3), range(63, 64)]
    kv, sequences = paged(backend, positions, kv_heads, dim, window)
    visibility = causal(sequences, PAGE, window)
    queries = noise(backend, sum(map(len, positions)), 3, heads, dim)[:, 0]
    output = ops.attention.plan(visibility)(queries, kv, dim**-0.5)
    assert output.isfinite().all()
    assert_close(output, plain.attention.plan(visibility)(queries, kv, dim**-0.5))


@each_dtype
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "window"), [(4, 2, 16, 0), (7, 1, 80, 150), (1, 1, 256, 0)])
def test_split_attention(dtype, window, heads, kv_heads, dim):
    backend, ops, plain = twins(dtype)
    kv, sequences = paged(backend, [range(at, at + 1) for at in (0, 128, 530)], kv_heads, dim, window)
    visibility = causal(sequences, PAGE, window)
    seen, queries = visibility.on_device(backend.device), noise(backend, 3, heads, dim)
    output = ops.attention.plan_fixed(seen)(queries, kv, dim**-0.5)
    assert output.isfinite().all()
    assert_close(output, plain.attention.plan_fixed(seen)(queries, kv, dim**-0.5))


@pytest.mark.parametrize("window", [0, 70])
def test_with_same_bits_decode_attends_as_prefill_does(window):
    backend, ops, _plain = twins(torch.float16, same_bits=True)
    kv, (prompt,) = paged(backend, [range(140)], 2, 16, window)
    queries, decoded = noise(backend, 140, 4, 16), [0, 63, 64, 139]
    whole = ops.attention.plan(causal([prompt], PAGE, window))(queries, kv, 0.25)
    seen = causal([SequenceRows(range(at, at + 1), at + 1, prompt.pages) for at in decoded], PAGE, window)
    assert torch.equal(
        ops.attention.plan_fixed(seen.on_device(backend.device))(queries[decoded], kv, 0.25), whole[decoded]
    )


@each_dtype
def test_attention_with_sinks(dtype):
    """In decode, the first context leaves all parts but one empty, and the last has several."""
    backend, ops, plain = twins(dtype)
    kv, sequences = paged(backend, [range(1), range(300, 301)], 2, 16, 200)
    visibility, sinks = causal(sequences, PAGE, 200), backend.device.to_device(np.float32([4, -200, 200, 0.5]))
    arguments = noise(backend, 2, 4, 16), kv, 0.25, 0.0, sinks
    for attend in (ops.attention.plan(visibility), ops.attention.plan_fixed(visibility.on_device(backend.device))):
        assert_close(attend(*arguments), plain.attention.plan(visibility)(*arguments))


@each_dtype
@pytest.mark.parametrize(("heads", "value_dim", "dim"), [(35, 24, 32), (2, 512, 576)])
def test_attention_to_all_latents(dtype, heads, value_dim, dim):
    backend, ops, plain = twins(dtype)
    kv, sequences = paged(backend, [range(1), range(63, 70, 6)], 1, dim, 0)
    visibility = causal(sequences, PAGE, 0)
    arguments = noise(backend, 3, heads, dim), kv[:, 0, 0], value_dim, dim**-0.5
    expected = plain.attention.plan(visibility).over_latents(*arguments)
    assert expected.isfinite().all()
    assert_close(ops.attention.plan(visibility).over_latents(*arguments), expected)


@each_dtype
@pytest.mark.parametrize(("dim", "cap"), [(16, 2.0), (16, 50.0), (512, 0.0)])
def test_attention_of_a_canvas_and_with_a_cap(dtype, dim, cap):
    backend, ops, plain = twins(dtype)
    kv, sequences = paged(backend, [range(62, 70), range(8)], 1, dim, 20)
    visibility, queries = bidirectional(sequences, PAGE, 20), noise(backend, 16, 2, dim)
    expected = plain.attention.plan(visibility)(queries, kv, dim**-0.5, cap)
    assert expected.isfinite().all()
    assert_close(ops.attention.plan(visibility)(queries, kv, dim**-0.5, cap), expected)


@pytest.mark.parametrize(
    ("dtype", "fp8"), [(dtype, dtype != torch.float32) for dtype in DTYPES] + [(torch.float16, False)], ids=str
)
def test_selection(dtype, fp8):
    """The budget holds the scores of three rows at a time."""
    backend, ops, plain = twins(dtype)
    ops.attention.selection_bytes = 3 * 4 * 2112
    visibility, search, keys = sparse.problem(backend, [range(1), range(19, 23, 3), range(2100, 2101)], fp8)
    assert torch.equal(
        ops.attention.plan_selection(visibility)(search, keys), plain.attention.plan_selection(visibility)(search, keys)
    )


@each_dtype
@pytest.mark.parametrize(("heads", "value_dim", "dim"), [(35, 24, 32), (2, 512, 576)])
def test_attention_to_selected_keys(dtype, heads, value_dim, dim):
    backend, ops, plain = twins(dtype)
    latents, selected = sparse.selected_latents(backend, dim, [1, 17, 40])
    arguments = noise(backend, 3, heads, dim), latents, selected, value_dim, dim**-0.5
    assert ops.attention.attend_selected(*arguments).isfinite().all()
    assert_close(ops.attention.attend_selected(*arguments), plain.attention.attend_selected(*arguments))


def awkward_logits(backend, vocab_size):
    """Rows: ordinary, full of ties, nearly all impossible, zeros of both signs, and very peaked."""
    logits = 3 * noise(backend, 5, vocab_size)
    logits[1] = logits[1].round()
    logits[2, : vocab_size - 3] = -torch.inf
    logits[3] *= 0
    logits[4] *= 1000
    return logits


@pytest.mark.parametrize("vocab_size", [40, 333, 8320])
def test_summary_and_top_ids(vocab_size):
    backend, ops, plain = twins(torch.float32)
    logits, targets = (
        awkward_logits(backend, vocab_size),
        backend.device.to_device(np.array([0, 17, 5, 30, vocab_size - 1])),
    )
    summary, expected = (
        each.summarise(logits, targets, rank=True, entropy=True) for each in (ops.logits, plain.logits)
    )
    for column in ("peak", "group_peaks", "ranks"):
        assert torch.equal(getattr(summary, column), getattr(expected, column)), column
    assert_close(summary.log_sum, expected.log_sum)
    assert_close(summary.entropies, expected.entropies)
    for k in (1, 9):
        assert torch.equal(
            ops.logits.top_ids(logits, summary.group_peaks, k), plain.logits.top_ids(logits, expected.group_peaks, k)
        )


def test_a_row_that_is_not_finite_shows_and_harms_no_other():
    backend, ops, _ = twins(torch.float32)
    logits = noise(backend, 4, 333)
    logits[0, 200], logits[1], logits[2, 3] = torch.nan, torch.nan, torch.inf
    summary = ops.logits.summarise(logits, backend.device.to_device(np.zeros(4, np.int64)), rank=False, entropy=False)
    assert summary.log_sum.isfinite().tolist() == [False, False, False, True]
    ids = ops.logits.top_ids(logits, summary.group_peaks, 7)
    assert ids.min() >= 0 and ids.max() < 333


@pytest.mark.parametrize(("dtype", "hopper"), [(dtype, True) for dtype in DTYPES] + [(torch.float16, False)], ids=str)
@pytest.mark.parametrize(("rows", "vocab_size", "width"), [(2, 512, 100), (131, 333, 136), (2060, 257, 16)])
def test_head(dtype, hopper, rows, vocab_size, width):
    if dtype == torch.float32:  # a quarter of the rows make as many of its tiles
        rows = -(-rows // 4)
    backend, ops, _plain = twins(dtype, hopper=hopper)
    weight, hidden = noise(backend, vocab_size, width) * width**-0.5, noise(backend, rows, width)
    hidden[0, 1] = torch.nan
    targets = torch.randint(vocab_size, (rows,)).to(backend.device.torch)
    check_head(ops, hidden, weight, targets, 0.0)


@each_dtype
@pytest.mark.parametrize("cap", [2.0, 30.0])
def test_capped_head(dtype, cap):
    backend, ops, _plain = twins(dtype)
    weight, hidden, targets = (
        noise(backend, 333, 64),
        noise(backend, 5, 64),
        backend.device.to_device(np.arange(5) * 83),
    )
    check_head(ops, hidden, weight, targets, cap)


def check_head(ops, hidden, weight, targets, cap):
    matrix, logits = matrix_of(ops, weight), hidden.float() @ weight.float().T
    logits = cap * (logits / cap).tanh() if cap else logits
    assert_close(ops.gemm.logits(hidden, matrix, cap, torch.empty_like(logits)), logits)
    own = ops.gemm.fused_head(matrix, cap).logprobs(hidden, targets)
    assert_close(own, logits.log_softmax(1).gather(1, targets[:, None])[:, 0])


def test_keep_share():
    backend, ops, plain = twins(torch.float32)
    logits = 2 * torch.randn(6, 9001, generator=torch.Generator().manual_seed(0)).to(backend.device.torch)
    logits[1], logits[2, 5:], logits[3] = logits[1].round().clamp_max(0), -torch.inf, logits[3] - 20
    weights, expected = (logits - logits.amax(1, keepdim=True)).exp(), logits.clone()
    shares = logits.new_tensor([[0.9], [0.9], [0.99], [0.5], [1e-30], [2]], dtype=torch.float64)
    ops.logits.keep_share(logits, weights, shares)
    plain.logits.keep_share(expected, weights, shares)
    assert torch.equal(logits, expected) and logits[4:].isfinite().sum(1).tolist() == [1, 9001]


def test_gumbel():
    _backend, ops, plain = twins(torch.float32)
    # With keys of zero, id 0 draws the smallest uniform number that there is.
    keys = np.array([[0, 0], [2**32 - 5, 2**31], [123456789, 987654321]], np.uint32)
    torch.testing.assert_close(ops.logits.gumbel(keys, 5000), plain.logits.gumbel(keys, 5000), atol=1e-6, rtol=1e-6)
    noise = ops.logits.gumbel(keys, 5000)
    ids = torch.randint(5000, (3, 20), device=noise.device)
    assert torch.equal(ops.logits.gumbel_at(keys, ids), noise.gather(1, ids))
