"""Steps over fixed buffers: recorded as on the CPU, and padded as on a card."""

import pytest
import torch

from common.engine.backends.backend import Limits
from common.engine.backends.cpu.kernels import RecordingDevice
from common.engine.batch import SequenceRows
from splitfill import Sampling, ScoreOptions
from splitfill.errors import StartupError
from tests.support import oracle
from tests.support.clusters import in_process
from tests.support.engines import decode_parts, logits_of, poison, prefill_parts


@pytest.fixture
def padded(monkeypatch):
    monkeypatch.setattr(RecordingDevice, "graph_rows", (1, 4, 8, 16))


@pytest.mark.parametrize("family", ["llama-biased", "qwen2", "qwen3", "gemma2", "gemma3", "gpt2"])
def test_a_dense_model_replays_without_python(tiny, family):
    engine, runs = prefill_parts(tiny(family)).engine, []
    engine.model.register_forward_hook(lambda *_: runs.append(None))
    for seed in range(3):
        prompt = oracle.random_prompt(40, seed)
        assert torch.equal(logits_of(engine, prompt[:30]), logits_of(engine, prompt)[:30])
    assert len(runs) == 1 + 3


@torch.inference_mode()
def test_padding_writes_to_the_spare_page_only(tiny, padded):
    engine, _, identity, *_ = decode_parts(tiny("llama"))
    for count in (17, 8, 5, 3):  # smaller steps must not repeat the rows of larger ones
        poison(engine.pool)
        progress, sequences = engine.progress, [SequenceRows(range(1), 1, [page]) for page in range(count)]
        hidden = engine.forward(sequences, torch.arange(count))
        assert hidden.shape == (count, engine.model.config.hidden_size) and hidden.isfinite().all()
        written = (engine.pool.stacks[0] != -1).any(2).any(0).nonzero()[:, 0].tolist()
        spare = [16 * identity.kv_pages] if count in (5, 3) else []
        assert written == [16 * page for page in range(count)] + spare
        assert engine.progress > progress


@pytest.mark.parametrize(
    ("family", "overlap"), [("qwen2", True), ("gpt2", False), ("deepseek", True), ("qwen3.5", True)]
)
def test_choices_that_come_and_go_match_transformers(tiny, padded, family, overlap):
    prompts = [oracle.random_prompt(length, 0) for length in (1, 15, 16, 31, 60)]
    sampling = Sampling(max_tokens=20, n=2, seed=3, stop_token_ids=range(20))
    with in_process(tiny(family), overlap=overlap) as cluster:
        generations = cluster.client.generate_batch(prompts, sampling, output_scores=ScoreOptions(top_k=2))
    assert len({len(choice.token_ids) for each in generations for choice in each.choices}) > 2
    for generation in generations:
        oracle.assert_generation_matches(generation, tiny(family))


def test_heads_too_large_for_the_kernels_are_refused_at_start(tiny, monkeypatch):
    monkeypatch.setattr(Limits, "largest_head_dim", 16)
    with pytest.raises(StartupError, match=r"heads of size 32, .* at most 16"):
        decode_parts(tiny("qwen3"))
