"""Decode over fixed buffers, on the CPU's kernels and without capture."""

import pytest
import torch

from common.engine.batch import SequenceRows
from common.engine.engine import Engine
from common.engine.graphs import MOST_ROWS
from common.engine.kernels.plain import Kernels
from splitfill import Sampling, ScoreOptions, Settings
from splitfill.errors import StartupError
from splitfill.settings import Assignment
from tests.support import oracle
from tests.support.clusters import in_process


@pytest.fixture(autouse=True)
def fixed_buffers(monkeypatch):
    monkeypatch.setattr(Kernels, "captures", True)


def decoder(model):
    return Engine(Assignment(Settings(model, device="cpu", kv_tokens=16 * (MOST_ROWS + 1)), ""), decodes=True)


@torch.inference_mode()
def test_padding_writes_to_the_spare_page_only(tiny):
    engine = decoder(tiny("llama"))
    for count in (MOST_ROWS + 1, 8, 5, 3):  # smaller steps must not repeat the rows of larger ones
        engine.pool.rows.fill_(-1)  # NaN
        progress, sequences = engine.progress, [SequenceRows(range(1), 1, [page]) for page in range(count)]
        hidden = engine.forward(sequences, torch.arange(count))
        assert hidden.shape == (count, engine.model.hidden_size) and hidden.isfinite().all()
        written = (engine.pool.rows != -1).any(2).any(0).nonzero()[:, 0].tolist()
        spare = [16 * engine.identity.kv_pages] if count in (5, 3) else []
        assert written == [16 * page for page in range(count)] + spare
        assert engine.progress > progress


@pytest.mark.parametrize(("family", "overlap"), [("qwen2", True), ("gpt2", False)])
def test_choices_that_come_and_go_match_transformers(tiny, family, overlap):
    prompts = [oracle.random_prompt(length, 0) for length in (1, 15, 16, 31, 60)]
    sampling = Sampling(max_tokens=20, n=2, seed=3, stop_token_ids=range(20))
    with in_process(tiny(family), overlap=overlap) as cluster:
        generations = cluster.client.generate_batch(prompts, sampling, output_scores=ScoreOptions(top_k=2))
    assert len({len(choice.token_ids) for each in generations for choice in each.choices}) > 2
    for generation in generations:
        oracle.assert_generation_matches(generation, tiny(family))


def test_heads_too_large_for_the_kernels_are_refused_at_start(tiny, monkeypatch):
    monkeypatch.setattr(Kernels, "largest_head_dim", 16)
    with pytest.raises(StartupError, match=r"heads of size 32, .* at most 16"):
        decoder(tiny("qwen3"))
