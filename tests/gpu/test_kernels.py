"""Every Triton kernel against its plain twin."""

import numpy as np
import pytest
import torch

from common.cache.pages import Shard
from common.engine.batch import FixedVisibility, SequenceRows, bidirectional, causal, join_tables
from common.engine.kernels.plain import Kernels, Norm
from tests.gpu.backends import DTYPES, needs_card_or_interpreter, open_kernels
from tests.support import sparse

pytestmark = [pytest.mark.gpu, needs_card_or_interpreter]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
PAGE = 64


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def twins(dtype, **options):
    kernels = open_kernels(dtype, **options)
    return kernels, Kernels(kernels.device, dtype)


def noise(kernels, *shape):
    return torch.randn(shape).to(kernels.device, kernels.dtype)


def assert_close(actual, expected):
    """Two roundings of the type, and for float32 the error of a sum."""
    tolerance = max(2 * torch.finfo(expected.dtype).eps, 2e-5)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


@each_dtype
@pytest.mark.parametrize("adds", [False, True])
def test_add_norm(dtype, adds):
    kernels, plain = twins(dtype)
    residual, norm = noise(kernels, 3, 200), Norm(noise(kernels, 200), 1e-2)
    delta, plain_residual = noise(kernels, 3, 200) if adds else None, residual.clone()
    assert_close(kernels.add_norm(residual, delta, norm), plain.add_norm(plain_residual, delta, norm))
    assert torch.equal(residual, plain_residual)


@each_dtype
def test_gate(dtype):
    kernels, plain = twins(dtype)
    gate_up = noise(kernels, 3, 2 * 2100)
    gate_up[0, :2] = torch.tensor([-200, 200])
    assert_close(kernels.gate(gate_up.clone()), plain.gate(gate_up))
    assert_close(kernels.gelu_gate(gate_up.clone()), plain.gelu_gate(gate_up))


@each_dtype
def test_experts(dtype):
    """Expert 0 has no rows, and expert 1 has all of them, which is more than a tile."""
    kernels, plain = twins(dtype)
    matrices = [(noise(kernels, 2 * 70, 72) / 12, noise(kernels, 72, 70) / 12) for _ in range(5)]
    rows, shares = noise(kernels, 67, 72), noise(kernels, 67, 2).float().softmax(1)
    rows[5] = torch.nan
    chosen = torch.stack([torch.randint(2, 5, (67,)), torch.tensor(1).expand(67)], 1).to(kernels.device)
    mixed = kernels.experts(matrices, plain.gate)(rows, chosen, shares)
    assert mixed.isnan().any(1).nonzero().tolist() == [[5]]
    assert_close(mixed, plain.experts(matrices, plain.gate)(rows, chosen, shares))


@each_dtype
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(4, 2, 16), (7, 1, 80), (2, 2, 256), (16, 8, 128)])
def test_rotate_and_store(dtype, normed, heads, kv_heads, dim):
    kernels, plain = twins(dtype)
    qkv, angles = noise(kernels, 3, (heads + 2 * kv_heads) * dim), 3 * noise(kernels, 3, 1, dim // 2).float()
    rotation = torch.polar(torch.full_like(angles, 1.1), angles)
    norm = Norm(noise(kernels, heads + kv_heads, dim), 1e-2) if normed else None
    pool, slots = noise(kernels, 9, 3, kv_heads, dim), kernels.to_device(np.array([7, 0, 4]))
    plain_pool = pool.clone()
    queries = kernels.rotate_and_store(qkv.clone(), rotation, norm, pool[:, :2], slots)
    assert_close(queries, plain.rotate_and_store(qkv, rotation, norm, plain_pool[:, :2], slots))
    assert_close(pool, plain_pool)


def paged(kernels, positions, kv_heads, dim, window):
    """Scattered pages, with NaN in every slot that no query sees."""
    free = np.random.default_rng(0).permutation(24).tolist()
    kv, sequences = noise(kernels, len(free) * PAGE, 2, kv_heads, dim).fill_(torch.nan), []
    for own in positions:
        pages = [free.pop() for _ in range(own[-1] // PAGE + 1)]
        seen = range(max(0, own[0] + 1 - window) if window else 0, own[-1] + 1)
        kv[kernels.to_device(Shard().slots(seen, pages, PAGE))] = noise(kernels, len(seen), 2, kv_heads, dim)
        sequences.append(SequenceRows(own, own[-1] + 1, pages))
    return kv, sequences


@each_dtype
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "window"), [(4, 2, 16, None), (7, 1, 80, 37), (1, 1, 256, None)])
def test_packed_attention(dtype, window, heads, kv_heads, dim):
    kernels, plain = twins(dtype)
    positions = [range(1), range(66), range(101, 140, 3), range(63, 64)]
    kv, sequences = paged(kernels, positions, kv_heads, dim, window)
    visibility = causal(sequences, PAGE, window)
    queries = noise(kernels, sum(map(len, positions)), 3, heads, dim)[:, 0]
    output = kernels.plan_attention(visibility)(queries, kv, dim**-0.5)
    assert output.isfinite().all()
    assert_close(output, plain.plan_attention(visibility)(queries, kv, dim**-0.5))


@each_dtype
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "window"), [(4, 2, 16, None), (7, 1, 80, 150), (1, 1, 256, None)])
def test_split_attention(dtype, window, heads, kv_heads, dim):
    kernels, plain = twins(dtype)
    kv, sequences = paged(kernels, [range(at, at + 1) for at in (0, 128, 530)], kv_heads, dim, window)
    visibility = causal(sequences, PAGE, window)
    arrays = visibility.first_keys, visibility.key_stops, *join_tables(visibility.page_tables)
    seen, queries = FixedVisibility(*map(kernels.to_device, arrays), PAGE), noise(kernels, 3, heads, dim)
    output = kernels.plan_fixed_attention(seen)(queries, kv, dim**-0.5)
    assert output.isfinite().all()
    assert_close(output, plain.plan_fixed_attention(seen)(queries, kv, dim**-0.5))


@each_dtype
@pytest.mark.parametrize(("dim", "cap"), [(16, 2.0), (16, 50.0), (512, 0.0)])
def test_attention_of_a_canvas_and_with_a_cap(dtype, dim, cap):
    kernels, plain = twins(dtype)
    kv, sequences = paged(kernels, [range(62, 70), range(8)], 1, dim, 20)
    visibility, queries = bidirectional(sequences, PAGE, 20), noise(kernels, 16, 2, dim)
    expected = plain.plan_attention(visibility)(queries, kv, dim**-0.5, cap)
    assert expected.isfinite().all()
    assert_close(kernels.plan_attention(visibility)(queries, kv, dim**-0.5, cap), expected)


@pytest.mark.parametrize(
    ("dtype", "fp8"), [(dtype, dtype != torch.float32) for dtype in DTYPES] + [(torch.float16, False)], ids=str
)
def test_selection(dtype, fp8):
    """The budget holds the scores of three rows at a time."""
    kernels, plain = twins(dtype)
    kernels.selection_bytes = 3 * 4 * 2112
    visibility, search, keys = sparse.problem(kernels, [range(1), range(19, 23, 3), range(2100, 2101)], fp8)
    assert torch.equal(kernels.plan_selection(visibility)(search, keys), plain.plan_selection(visibility)(search, keys))


@each_dtype
@pytest.mark.parametrize(("heads", "value_dim", "dim"), [(35, 24, 32), (2, 512, 576)])
def test_attention_to_selected_keys(dtype, heads, value_dim, dim):
    kernels, plain = twins(dtype)
    latents, selected = sparse.selected_latents(kernels, dim, [1, 17, 40])
    arguments = noise(kernels, 3, heads, dim), latents, selected, value_dim, dim**-0.5
    assert kernels.attend_selected(*arguments).isfinite().all()
    assert_close(kernels.attend_selected(*arguments), plain.attend_selected(*arguments))


def awkward_logits(kernels, vocab_size):
    """Rows: ordinary, full of ties, nearly all impossible, zeros of both signs, and very peaked."""
    logits = 3 * noise(kernels, 5, vocab_size)
    logits[1] = logits[1].round()
    logits[2, : vocab_size - 3] = -torch.inf
    logits[3] *= 0
    logits[4] *= 1000
    return logits


@pytest.mark.parametrize("vocab_size", [40, 333, 8320])
def test_summary_and_top_ids(vocab_size):
    kernels, plain = twins(torch.float32)
    logits, targets = awkward_logits(kernels, vocab_size), kernels.to_device(np.array([0, 17, 5, 30, vocab_size - 1]))
    summary, expected = (each.summarise(logits, targets, rank=True, entropy=True) for each in (kernels, plain))
    for column in ("peak", "group_peaks", "ranks"):
        assert torch.equal(getattr(summary, column), getattr(expected, column)), column
    assert_close(summary.log_sum, expected.log_sum)
    assert_close(summary.entropies, expected.entropies)
    for k in (1, 9):
        assert torch.equal(
            kernels.top_ids(logits, summary.group_peaks, k), plain.top_ids(logits, expected.group_peaks, k)
        )


def test_a_row_that_is_not_finite_shows_and_harms_no_other():
    kernels = open_kernels(torch.float32)
    logits = noise(kernels, 4, 333)
    logits[0, 200], logits[1], logits[2, 3] = torch.nan, torch.nan, torch.inf
    summary = kernels.summarise(logits, kernels.to_device(np.zeros(4, np.int64)), rank=False, entropy=False)
    assert summary.log_sum.isfinite().tolist() == [False, False, False, True]
    ids = kernels.top_ids(logits, summary.group_peaks, 7)
    assert ids.min() >= 0 and ids.max() < 333


@pytest.mark.parametrize(("dtype", "hopper"), [(dtype, True) for dtype in DTYPES] + [(torch.float16, False)], ids=str)
@pytest.mark.parametrize(("rows", "vocab_size", "width"), [(2, 512, 100), (131, 333, 136), (2060, 257, 16)])
def test_head(dtype, hopper, rows, vocab_size, width):
    if dtype == torch.float32:  # a quarter of the rows make as many of its tiles
        rows = -(-rows // 4)
    kernels, plain = twins(dtype, hopper=hopper)
    weight, hidden = noise(kernels, vocab_size, width) * width**-0.5, noise(kernels, rows, width)
    hidden[0, 1] = torch.nan
    targets = torch.randint(vocab_size, (rows,)).to(kernels.device)
    head, logits = kernels.head(weight), plain.head(weight)(hidden)
    assert_close(head(hidden), logits)
    assert_close(head.own_logprobs(hidden, targets), logits.log_softmax(1).gather(1, targets[:, None])[:, 0])


@each_dtype
@pytest.mark.parametrize("cap", [2.0, 30.0])
def test_capped_head(dtype, cap):
    kernels, plain = twins(dtype)
    weight, hidden, targets = noise(kernels, 333, 64), noise(kernels, 5, 64), kernels.to_device(np.arange(5) * 83)
    head, logits = kernels.capped_head(weight, cap), cap * (plain.head(weight)(hidden) / cap).tanh()
    assert_close(head(hidden), logits)
    assert_close(head.own_logprobs(hidden, targets), logits.log_softmax(1).gather(1, targets[:, None])[:, 0])


def test_gumbel():
    kernels, plain = twins(torch.float32)
    # With keys of zero, id 0 draws the smallest uniform number that there is.
    keys = np.array([[0, 0], [2**32 - 5, 2**31], [123456789, 987654321]], np.uint32)
    torch.testing.assert_close(kernels.gumbel(keys, 5000), plain.gumbel(keys, 5000), atol=1e-6, rtol=1e-6)
