"""Each tuned CPU kernel against its plain twin."""

import platform
import shutil

import numpy as np
import pytest
import torch

from common.engine.batch import SequenceRows, causal
from common.engine.kernels.cpu import compiler, cpu_kernels
from common.engine.kernels.cpu.native import NativeKernels
from common.engine.kernels.cpu.portable import PortableKernels
from common.engine.kernels.plain import Kernels, Norm

PLAIN = Kernels(torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module", params=["portable", "native", "native, baseline instructions"])
def make_kernels(request, tmp_path_factory):
    if request.param == "portable":
        return PortableKernels
    if not shutil.which("gcc"):
        pytest.skip("the native kernels need gcc")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", "gcc")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        if "baseline" in request.param and platform.machine() == "x86_64":
            patch.setattr(compiler, "_FLAGS", [*compiler._FLAGS, "-march=x86-64-v3"])
        library = compiler.native_library.__wrapped__()
    assert library
    library.use_threads(3)
    return lambda few_rows: NativeKernels(few_rows, library)


@pytest.fixture
def kernels(make_kernels):
    torch.manual_seed(0)
    return make_kernels(False)


def close(got, expected):
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("few_rows", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("outputs", "inputs"), [(333, 64), (16, 32), (70, 1536), (48, 50)])
def test_linear_has_the_accuracy_of_float32(make_kernels, few_rows, dtype, outputs, inputs):
    torch.manual_seed(0)
    weight, bias = (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype), torch.randn(outputs)
    linear = make_kernels(few_rows).linear(weight, bias)
    for rows in (*range(1, 11), 16, 17, 33, 300, 800):
        x = torch.randn(rows, inputs)
        exact = x.double() @ weight.double().T + bias
        assert (linear(x) - exact).abs().max() < 1e-5
        x[0] = torch.nan
        assert linear(x)[0].isnan().all() and linear(x)[1:].isfinite().all()


@pytest.mark.parametrize("rows", [1, 700])
def test_norm_and_gate(kernels, rows):
    residual, delta, norm = torch.randn(rows, 72), torch.randn(rows, 72), Norm(torch.randn(72), 1e-5)
    for added in (delta, None):
        ours, theirs = residual.clone(), residual.clone()
        close(kernels.add_norm(ours, added, norm), PLAIN.add_norm(theirs, added, norm))
        close(ours, theirs)
    gate_up = torch.randn(rows, 140) * 4
    gate_up[0, :4] = torch.tensor([-200.0, 200.0, -88.0, 0.0])
    close(kernels.gate(gate_up.clone()), PLAIN.gate(gate_up))


@pytest.mark.parametrize("few_rows", [False, True])
@pytest.mark.parametrize("gate", ["gate", "gelu_gate"])
@pytest.mark.parametrize("ends_in_norm", [False, True])
def test_a_chain_gives_the_bits_of_its_stages(make_kernels, few_rows, gate, ends_in_norm):
    torch.manual_seed(0)
    kernels, shapes = make_kernels(few_rows), [(64, 96), (320, 64), (64, 160), (75, 64)]
    weights = [(torch.randn(shape) * shape[1] ** -0.5).bfloat16() for shape in shapes]
    biases, norms = [None, torch.randn(320), None, torch.randn(75)], [Norm(torch.randn(64), eps) for eps in (0.1, 0.5)]

    def stages(kernels):
        out, gate_up, down, qkv = map(kernels.linear, weights, biases)
        return [out, norms[0], gate_up, getattr(kernels, gate), down, norms[1], qkv][: 7 - ends_in_norm]

    chains = kernels.chain(*stages(kernels)), Kernels.chain(kernels, *stages(kernels)), PLAIN.chain(*stages(PLAIN))
    kernels.chain(kernels.linear(torch.ones(999, 32)))  # a wider one, made later
    for rows in (1, 4, 8, 17, 32, 33):
        x, residuals = torch.randn(rows, 100)[:, :96], torch.randn(rows, 64).repeat(3, 1, 1)
        fused, one_by_one, plain = (chain(x, residual) for chain, residual in zip(chains, residuals, strict=True))
        chains[0](x + 1, torch.zeros(rows, 64))  # must not overwrite the result
        assert torch.equal(fused, one_by_one) and torch.equal(residuals[0], residuals[1])
        close(fused, plain)
        close(residuals[0], residuals[2])


@pytest.mark.parametrize("with_norm", [False, True])
def test_rotate_and_store(kernels, with_norm):
    qkv, rotation = torch.randn(5, 10 * 24), torch.polar(torch.ones(1), torch.randn(5, 1, 12))
    norm, slots = Norm(torch.randn(8, 24), 1e-6) if with_norm else None, torch.tensor([7, 0, 3, 4, 9])
    ours, theirs = (torch.zeros(10, 3, 2, 24)[:, :2] for _ in range(2))
    queries = kernels.rotate_and_store(qkv.clone(), rotation, norm, ours, slots)
    close(queries, PLAIN.rotate_and_store(qkv, rotation, norm, theirs, slots))
    close(ours, theirs)


@pytest.mark.parametrize("window", [None, 1, 40])
def test_attention_reads_no_slot_that_it_should_not(kernels, window):
    queries = [range(9), range(50, 51), range(1), range(0), range(3, 900, 3), range(20, 23), range(77, 78)]
    free = np.random.default_rng(0).permutation(80).tolist()
    kv, sequences = torch.full((80 * 16, 2, 2, 24), torch.nan), []
    for positions in queries:
        length = positions[-1] + 1 if positions else 5
        sequences.append(SequenceRows(positions, length, [free.pop() for _ in range(-(-length // 16))]))
        kv[[sequences[-1].pages[at // 16] * 16 + at % 16 for at in range(length)]] = torch.randn(length, 2, 2, 24)
    visibility, rows = causal(sequences, 16, window), torch.randn(sum(map(len, queries)), 8, 24)[:, :6]
    attend = kernels.plan_attention(visibility)
    for _ in range(2):  # a plan serves every layer
        close(attend(rows, kv, 0.3), PLAIN.plan_attention(visibility)(rows, kv, 0.3))


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (2, 2, 80), (4, 1, 6)])
@pytest.mark.parametrize(("window", "cap"), [(None, 0.0), (70, 2.0)])
def test_a_row_of_attention_does_not_depend_on_its_neighbours(kernels, heads, kv_heads, dim, window, cap):
    torch.manual_seed(0)
    kv, rows = torch.randn(704, 2, kv_heads, dim), torch.randn(700, heads, dim)

    def attend(kernels, positions):
        visibility = causal([SequenceRows(positions, 700, list(range(44)))], 16, window)
        return kernels.plan_attention(visibility)(rows[positions], kv, 0.3, cap)

    whole = attend(kernels, range(700))
    close(whole, attend(PLAIN, range(700)))
    for positions in (range(1, 700, 3), range(333, 342), range(698, 700)):
        part = attend(kernels, positions)
        close(part, whole[positions])
        assert torch.equal(part, whole[positions]) or not isinstance(kernels, NativeKernels)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (2, 2, 80), (4, 1, 16), (2, 1, 6)])
@pytest.mark.parametrize(("window", "cap"), [(None, 0.0), (70, 2.0)])
def test_attention_with_one_query_for_each_sequence(kernels, heads, kv_heads, dim, window, cap):
    free, kv, sequences = list(range(60)), torch.full((60 * 16, 2, kv_heads, dim), torch.nan), []
    for length in (1, 63, 64, 65, 500, 17):
        pages = [free.pop() for _ in range(-(-length // 16))]
        sequences.append(SequenceRows(range(length - 1, length), length, pages))
        kv[[pages[at // 16] * 16 + at % 16 for at in range(length)]] = torch.randn(length, 2, kv_heads, dim)
    visibility, rows = causal(sequences, 16, window), torch.randn(len(sequences), heads, dim)
    close(*(each.plan_attention(visibility)(rows, kv, 0.3, cap) for each in (kernels, PLAIN)))


def test_summary_with_ties_and_impossible_tokens(kernels):
    logits, targets = torch.randint(-3, 4, (9, 70_001)).float(), torch.randint(70_001, (9,))
    logits[1, ::2] = -torch.inf
    for ours, theirs in zip(*(each.summarise(logits, targets, True, True) for each in (kernels, PLAIN)), strict=True):
        close(ours, theirs)
    close(kernels.sort_descending(logits), PLAIN.sort_descending(logits))


@pytest.mark.parametrize(("vocab_size", "k"), [(1, 1), (64, 64), (333, 1), (333, 70), (333, 333), (5000, 1024)])
def test_top_ids_with_ties_impossible_tokens_and_nan(kernels, vocab_size, k):
    logits = torch.randn(6, vocab_size)
    logits[1], logits[2], logits[3, 1:], logits[4] = logits[1].round(), logits[2].sort().values, -torch.inf, torch.nan
    logits[5, -1] = -torch.tensor(torch.nan)
    summary = kernels.summarise(logits, torch.zeros(6, dtype=torch.int64), False, False)
    ids = kernels.top_ids(logits, summary.group_peaks, k)
    assert torch.equal(ids[:4], logits[:4].sort(descending=True, stable=True).indices[:, :k])
    assert kernels.best_ids(logits).tolist() == PLAIN.best_ids(logits).tolist() == [*ids[:4, 0].tolist(), -1, -1]
    assert summary.log_sum.isnan().tolist() == [False] * 4 + [True] * 2


def test_without_a_compiler_torch_operators_serve(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr("common.engine.kernels.cpu.native_library", compiler.native_library.__wrapped__)
    assert type(cpu_kernels(True)) is PortableKernels
    assert "Install gcc" in caplog.text


def test_without_the_private_operators_a_public_one_serves(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    monkeypatch.setattr(torch.ops, "quantized", None)
    weight, x = torch.randn(8, 32).bfloat16(), torch.randn(3, 32)
    close(PortableKernels(True).linear(weight)(x), x @ weight.float().T)
