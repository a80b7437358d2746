"""Each C kernel against the reference, and against itself with other rows beside it."""

import platform
from functools import partial

import numpy as np
import pytest
import torch

from common.engine.backends.cpu import compiler, native_backend
from common.engine.backends.reference.delta_rule import DeltaShape
from common.engine.backends.reference.rowwise import HeadNorms
from common.engine.batch import SequenceRows, bidirectional, causal
from tests.support import delta_rule, sparse
from tests.support.engines import REFERENCE
from tests.support.operators import QUANTISED, matrix_of, random_quantised

PLAIN = REFERENCE.ops
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
# Other processors' vector widths, without their instructions.
BUILDS = {"native": [], "16 lanes": ["-DLANES=16", "-O1"], "4 lanes": ["-DLANES=4", "-O1"]}
if platform.machine() == "x86_64":
    BUILDS["16 lanes"].append("-mno-avx512f")
    BUILDS["4 lanes"].append("-march=x86-64-v2")
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        BUILDS["AVX2"] = ["-mno-avx512f", "-O1"]


@pytest.fixture(scope="module", params=BUILDS)
def library(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "_FLAGS", [*compiler._FLAGS, *BUILDS[request.param]])
        library = compiler.native_library.__wrapped__() if BUILDS[request.param] else compiler.native_library()
    library.use_threads(3)
    return library


@pytest.fixture(scope="module")
def backend(library):
    return native_backend(library)


@pytest.fixture
def ops(backend):
    torch.manual_seed(0)
    return backend.ops


def close(got, expected):
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=2e-5)


def assert_rows_are_independent(work, *inputs):
    whole = work(*(each.clone() for each in inputs))
    for count in (*range(1, 12), 17, 33):
        assert torch.equal(work(*(each[-count:].clone() for each in inputs)), whole[-count:]), count
    return whole


@each_dtype
@pytest.mark.parametrize(("outputs", "inputs"), [(333, 64), (16, 32), (70, 1536), (48, 50)])
def test_linear_has_the_accuracy_of_float32_and_the_same_bits_for_any_rows(ops, dtype, outputs, inputs):
    weight, bias = (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype), torch.randn(outputs)
    linear, x = partial(ops.gemm.linear, matrix=matrix_of(ops, weight), bias=bias), torch.randn(300, inputs)
    assert (assert_rows_are_independent(linear, x) - (x.double() @ weight.double().T + bias)).abs().max() < 1e-5
    x[1] = torch.nan
    for rows in (3, 300):
        assert linear(x[:rows]).isnan().any(1).nonzero().tolist() == [[1]]


@pytest.mark.parametrize(("outputs", "inputs"), [(333, 64), (16, 32), (70, 1536), (48, 50)])
def test_a_bfloat16_product_rounds_its_factors_as_torch_does_and_nothing_else(library, outputs, inputs):
    """With the processor's instructions, or else with plain C that does what they do."""
    torch.manual_seed(0)
    ops = native_backend(library, torch.bfloat16).ops
    weight, bias, x = torch.randn(outputs, inputs) * inputs**-0.5, torch.randn(outputs), torch.randn(300, inputs)
    x[-1, :2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # ties
    linear = partial(ops.gemm.linear, matrix=matrix_of(ops, weight), bias=bias)
    expected = x.bfloat16().double() @ weight.bfloat16().double().T + bias
    for count in (*range(1, 12), 17, 33, 300):
        assert (linear(x[-count:]) - expected[-count:]).abs().max() < 1e-5, count
    x.view(torch.int32)[1, 3] = 0x7FFFFFFF  # a NaN that rounding could turn into a zero
    for rows in (3, 300):
        assert linear(x[:rows]).isnan().any(1).nonzero().tolist() == [[1]]


@pytest.mark.parametrize("format", QUANTISED, ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(333, 64), (70, 416), (48, 50)])
def test_a_quantised_product_has_the_bits_of_the_multiplied_out_matrix_for_any_rows(ops, format, outputs, inputs):
    (matrix, weight), bias = random_quantised(ops, format, outputs, inputs), torch.randn(outputs)
    linear, x = partial(ops.gemm.linear, matrix=matrix, bias=bias), torch.randn(300, inputs)
    assert torch.equal(assert_rows_are_independent(linear, x), ops.gemm.linear(x, matrix_of(ops, weight), bias))
    matrix, weight = random_quantised(PLAIN, format, outputs, inputs)
    close(PLAIN.gemm.linear(x, matrix, bias), x @ weight.T + bias)


@pytest.mark.parametrize("format", QUANTISED, ids=str)
def test_quantised_experts_have_the_bits_of_multiplied_out_ones(ops, format):
    gate, biases = partial(ops.rowwise.gate, function="silu"), (torch.randn(6, 80), torch.randn(6, 70))
    given = torch.randn(40, 70), torch.rand(40, 5).argsort(1)[:, :3] + 1, torch.rand(40, 3)
    (gate_up, first), (down, second) = (
        random_quantised(ops, format, 6, 80, 70),
        random_quantised(ops, format, 6, 70, 40),
    )
    plain = ops.gemm.experts(*given, matrix_of(ops, first), gate, matrix_of(ops, second), biases)
    assert torch.equal(ops.gemm.experts(*given, gate_up, gate, down, biases), plain)


@each_dtype
def test_a_matrix_keeps_its_type_and_is_written_in_parts(ops, dtype):
    weight = torch.randn(100, 50).to(dtype)
    weight[0, :2] = torch.tensor([1e-7, -6e4])
    matrix = matrix_of(ops, torch.zeros_like(weight))
    for first, stop in ((32, 64), (0, 7), (7, 32), (64, 100)):
        ops.gemm.write(matrix, first, weight[first:stop].double())
    ids, bucket = torch.randperm(100), torch.randn(1 + 16 * 64).to(dtype)
    assert torch.equal(
        ops.gemm.embed(ids % 16, matrix_of(ops, part := bucket[1:].view(16, 64))), part[ids % 16].float()
    )
    assert matrix.data.dtype == dtype and torch.equal(ops.gemm.embed(ids, matrix, 3.0), 3 * weight[ids].float())


@each_dtype
def test_the_other_products(ops, dtype):
    table, heads = (torch.randn(333, 50) / 7).to(dtype), torch.randn(5, 20, 12).to(dtype)
    gate_up, down = (torch.randn(6, 80, 50) / 7).to(dtype), (torch.randn(6, 50, 40) / 7).to(dtype)

    biases = torch.randn(6, 80), torch.randn(6, 50)

    def products(ops):
        gemm, gate, out = (
            ops.gemm,
            partial(ops.rowwise.gate, function="silu"),
            partial(torch.empty, dtype=torch.float32),
        )
        matrices = [matrix_of(ops, weight) for weight in (table, heads, gate_up, down)]
        return [
            lambda shares: gemm.mix_embeddings(shares, matrices[0]),
            lambda hidden: gemm.logits(hidden, matrices[0], 2.0, out(len(hidden), 333)),
            lambda x: gemm.by_head(x, matrices[1]),
            lambda x, chosen, shares: gemm.experts(x, chosen, shares, matrices[2], gate, matrices[3]),
            lambda x, chosen, shares: gemm.experts(x, chosen, shares, matrices[2], gate, matrices[3], biases),
        ]

    routing = torch.rand(40, 5).argsort(1)[:, :3] + 1, torch.rand(40, 3)
    inputs = [
        [torch.randn(40, 333).softmax(1)],
        [torch.randn(40, 50)],
        [torch.randn(40, 5, 12)],
        [torch.randn(40, 50), *routing],
        [torch.randn(40, 50), *routing],
    ]
    for ours, theirs, given in zip(products(ops), products(PLAIN), inputs, strict=True):
        close(assert_rows_are_independent(ours, *given), theirs(*given))


def test_rowwise_operators(ops):
    x, weight, bias = 4 * torch.randn(700, 70), torch.randn(70), torch.randn(70)
    x[-1, :4] = torch.tensor([-200.0, 200.0, -88.0, 0.0])
    works = [
        lambda ops, x: ops.add(x, x.flip(1)),
        lambda ops, x: ops.rms_norm(x, weight, 1e-5),
        lambda ops, x: ops.rms_norm(x, None, 0.5),
        lambda ops, x: ops.layer_norm(x + 3, weight, bias, 1e-5),
        lambda ops, x: ops.cos_sin((x[:, 0] * 1000).abs().long(), weight.abs(), 1.5),
    ]
    for function in ("silu", "gelu_tanh", "gelu", "sigmoid"):
        works += [lambda ops, x, f=function: ops.activate(x, f), lambda ops, x, f=function: ops.gate(x, f)]
    for work in works:
        close(assert_rows_are_independent(partial(work, ops.rowwise), x), work(PLAIN.rowwise, x.clone()))


@pytest.mark.parametrize(
    "shape", [DeltaShape(2, 128, 128, 4), DeltaShape(3, 10, 37, 2), DeltaShape(1, 16, 8, 1)], ids=str
)
def test_the_delta_rule_has_the_same_bits_at_any_cut(backend, ops, shape):
    delta_rule.check(REFERENCE, shape, 5)
    for first, *others in delta_rule.check(backend, shape, 70):
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("normed", ["nothing", "queries and keys", "values too"])
@pytest.mark.parametrize("turning", [0, 6, 24])
def test_rotate_and_store(ops, normed, turning):
    qkv, rotation, slots = (
        torch.randn(5, 10 * 24),
        torch.randn(5, turning) if turning else None,
        torch.tensor([7, 0, 3, 4, 9]),
    )
    norms = None if normed == "nothing" else HeadNorms(torch.randn(24), torch.randn(24), 1e-6, normed == "values too")
    ours, theirs = (torch.zeros(10, 3, 2, 24)[:, :2] for _ in range(2))
    queries = ops.rowwise.rotate_and_store(qkv.clone(), norms, rotation, ours, slots)
    close(queries, PLAIN.rowwise.rotate_and_store(qkv, norms, rotation, theirs, slots))
    close(ours, theirs)


@pytest.mark.parametrize("window", [0, 1, 40])
def test_attention_reads_no_slot_that_it_should_not(ops, window):
    queries = [range(9), range(50, 51), range(1), range(0), range(3, 900, 3), range(20, 23), range(77, 78)]
    free = np.random.default_rng(0).permutation(80).tolist()
    kv, sequences = torch.full((80 * 16, 2, 2, 24), torch.nan), []
    for positions in queries:
        length = positions[-1] + 1 if positions else 5
        sequences.append(SequenceRows(positions, length, [free.pop() for _ in range(-(-length // 16))]))
        kv[[sequences[-1].pages[at // 16] * 16 + at % 16 for at in range(length)]] = torch.randn(length, 2, 2, 24)
    visibility, rows = causal(sequences, 16, window), torch.randn(sum(map(len, queries)), 8, 24)[:, :6]
    attend = ops.attention.plan(visibility)
    for _ in range(2):  # a plan serves every layer
        close(attend(rows, kv, 0.3), PLAIN.attention.plan(visibility)(rows, kv, 0.3))


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (2, 2, 80), (4, 1, 16), (4, 1, 6)])
@pytest.mark.parametrize(("window", "cap", "has_sinks"), [(0, 0.0, False), (70, 2.0, False), (70, 0.0, True)])
def test_a_row_of_attention_has_the_same_bits_in_a_chunk_on_a_rank_and_in_decode(
    ops, heads, kv_heads, dim, window, cap, has_sinks
):
    kv, rows = torch.randn(704, 2, kv_heads, dim), torch.randn(700, heads, dim)
    sinks = torch.tensor([3.0, -200.0, 200.0, 0.0, 1.0, 5.0, -1.0, 9.0, 2.0])[:heads] if has_sinks else None

    def attend(ops, *runs, kv=kv):
        visibility = causal([SequenceRows(run, 700, range(44)) for run in runs], 16, window)
        return ops.attention.plan(visibility)(torch.cat([rows[run] for run in runs]), kv, 0.3, cap, sinks)

    whole = attend(ops, range(700))
    close(whole, attend(PLAIN, range(700)))
    for positions in (range(1, 700, 3), range(333, 342), range(698, 700)):
        assert torch.equal(attend(ops, positions), whole[positions])
    decoded = [0, 62, 63, 64, 499, 16, 699, 133]
    assert torch.equal(attend(ops, *(range(at, at + 1) for at in decoded)), whole[decoded])
    for at in decoded:
        seen, only_seen = slice(max(0, at + 1 - window) if window else 0, at + 1), torch.full_like(kv, torch.nan)
        only_seen[seen] = kv[seen]
        assert torch.equal(attend(ops, range(at, at + 1), kv=only_seen)[0], whole[at])


@pytest.mark.parametrize(
    ("mask", "window", "cap"), [(causal, 0, 2.0), (causal, 9, 50.0), (bidirectional, 9, 0), (bidirectional, 0, 0)]
)
def test_capped_and_bidirectional_attention(ops, mask, window, cap):
    sequences = [SequenceRows(range(30, 100), 100, range(7, 0, -1)), SequenceRows(range(1), 1, [0])]
    visibility, queries, kv = mask(sequences, 16, window), torch.randn(71, 6, 24), torch.randn(128, 2, 2, 24)
    kv[1:16] = torch.nan
    close(*(each.attention.plan(visibility)(queries, kv, 0.5, cap) for each in (ops, PLAIN)))


@pytest.mark.parametrize("fp8", [False, True])
def test_selection_with_ties_and_a_request_that_has_no_rows(ops, fp8):
    positions = [range(50), range(2, 2), range(1), range(2100, 2200, 3), range(20, 22)]
    visibility, search, keys = sparse.problem(REFERENCE, positions, fp8)
    assert torch.equal(*(each.attention.plan_selection(visibility)(search, keys) for each in (ops, PLAIN)))


def test_attention_to_selected_keys(ops):
    counts = [1, 17, 90] * 50
    queries, (latents, selected) = torch.randn(len(counts), 5, 40), sparse.selected_latents(REFERENCE, 40, counts)
    mixed = assert_rows_are_independent(
        lambda x, own: ops.attention.attend_selected(x, latents, own, 32, 0.3), queries, selected
    )
    close(mixed, PLAIN.attention.attend_selected(queries, latents, selected, 32, 0.3))


def test_attention_to_all_latents_has_the_same_bits_in_a_chunk_and_in_decode(ops):
    queries, latents = torch.randn(150, 5, 40), torch.full((160, 48), torch.nan)[:, :40]
    latents[:150] = torch.randn(150, 40)

    def attend(*runs):
        plan = ops.attention.plan(causal([SequenceRows(run, 150, range(10)) for run in runs], 16, 0))
        return plan.over_latents(torch.cat([queries[run] for run in runs]), latents, 32, 0.3)

    whole, earlier = attend(range(150)), torch.arange(150).repeat(150, 1).tril() - torch.ones(150, 150).triu(1).long()
    close(whole, PLAIN.attention.attend_selected(queries, latents, earlier, 32, 0.3))
    assert torch.equal(attend(range(1, 150, 3)), whole[1::3])
    assert torch.equal(attend(range(1), range(64, 65), range(149, 150)), whole[[0, 64, 149]])


def test_summary_with_ties_and_impossible_tokens(ops):
    logits, targets = torch.randint(-3, 4, (9, 70_001)).float(), torch.randint(70_001, (9,))
    logits[1, ::2] = -torch.inf
    for ours, theirs in zip(
        *(each.logits.summarise(logits, targets, True, True) for each in (ops, PLAIN)), strict=True
    ):
        close(ours, theirs)


def test_a_summary_and_noise_do_not_depend_on_other_rows(ops):
    def summarise(logits, targets):
        summary = ops.logits.summarise(logits, targets, False, True)
        return torch.stack([summary.log_sum, summary.entropies], 1)

    assert_rows_are_independent(summarise, 3 * torch.randn(40, 5003), torch.randint(5003, (40,)))
    assert_rows_are_independent(
        lambda keys: ops.logits.gumbel(keys.numpy().astype(np.uint32), 5003), torch.randint(2**32, (40, 2))
    )


@pytest.mark.parametrize(("vocab_size", "k"), [(1, 1), (64, 64), (333, 1), (333, 70), (333, 333), (5000, 1024)])
def test_top_ids_with_ties_impossible_tokens_and_nan(ops, vocab_size, k):
    logits = torch.randn(6, vocab_size)
    logits[1], logits[2], logits[3, 1:], logits[4] = logits[1].round(), logits[2].sort().values, -torch.inf, torch.nan
    logits[5, -1] = -torch.tensor(torch.nan)
    for each in (ops.logits, PLAIN.logits):
        summary = each.summarise(logits, torch.zeros(6, dtype=torch.int64), False, False)
        ids = each.top_ids(logits, summary.group_peaks, k)
        assert torch.equal(ids[:4], logits[:4].sort(descending=True, stable=True).indices[:, :k])
        assert each.best_ids(logits).tolist() == [*ids[:4, 0].tolist(), -1, -1]
        assert summary.log_sum.isnan().tolist() == [False] * 4 + [True] * 2


@pytest.mark.parametrize("uses_torch", [False, True])
def test_captured_work_is_replayed_in_c_unless_torch_does_some_of_it(backend, ops, uses_torch):
    x, matrix, runs = torch.randn(3, 64), matrix_of(ops, torch.randn(128, 64).bfloat16()), []

    def work():
        runs.append(None)
        hidden = ops.rowwise.rms_norm(x, None, 1e-5)
        for _ in range(3):
            delta = ops.rowwise.gate(ops.gemm.linear(hidden, matrix), "silu")
            hidden = ops.rowwise.add(hidden, delta.tanh_() if uses_torch else delta)
        return hidden

    replay = backend.device.capture(work)
    for _ in range(3):
        x.normal_()
        assert torch.equal(replay(), work())
    assert len(runs) == 3 + (3 if uses_torch else 1)
