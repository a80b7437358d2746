"""The CPU's sparse, capped and bidirectional attention against the plain twins."""

import pytest
import torch

from common.engine.batch import SequenceRows, bidirectional, causal
from common.engine.kernels.cpu import cpu_kernels
from common.engine.kernels.cpu.portable import PortableKernels
from common.engine.kernels.plain import Kernels
from tests.support import sparse

PLAIN = Kernels(torch.device("cpu"), torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("fp8", [False, True])
def test_selection_with_ties_and_a_request_that_has_no_rows(fp8):
    positions = [range(50), range(2, 2), range(1), range(1100, 1200, 3), range(20, 22)]
    visibility, search, keys = sparse.problem(PLAIN, positions, fp8)
    selected = cpu_kernels(False).plan_selection(visibility)(search, keys)
    assert torch.equal(selected, PLAIN.plan_selection(visibility)(search, keys))


def test_attention_to_selected_keys():
    counts = [1, 17, 90] * 40
    arguments = torch.randn(len(counts), 5, 40), *sparse.selected_latents(PLAIN, 40, counts), 32, 0.3
    mixed = cpu_kernels(False).attend_selected(*arguments)
    torch.testing.assert_close(mixed, PLAIN.attend_selected(*arguments), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("make_kernels", [cpu_kernels, PortableKernels])
@pytest.mark.parametrize(
    ("sees", "window", "cap"), [(causal, None, 2.0), (causal, 9, 50.0), (bidirectional, 9, 0), (bidirectional, None, 0)]
)
def test_capped_and_bidirectional_attention(make_kernels, sees, window, cap):
    sequences = [SequenceRows(range(30, 100), 100, range(7, 0, -1)), SequenceRows(range(1), 1, [0])]
    visibility, queries, kv = sees(sequences, 16, window), torch.randn(71, 6, 24), torch.randn(128, 2, 2, 24)
    kv[1:16] = torch.nan
    ours, plain = (each.plan_attention(visibility)(queries, kv, 0.5, cap) for each in (make_kernels(False), PLAIN))
    torch.testing.assert_close(ours, plain, atol=2e-5, rtol=2e-5)
