"""Whole clusters on the Triton kernels. Sizes are small enough for the interpreter."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from common.cache.state import StateLayout
from common.checkpoint import Checkpoint
from common.engine.batch import SequenceRows
from common.engine.engine import Engine
from common.engine.loading.loader import load_model
from common.engine.pool import KvPool
from splitfill import Sampling, ScoreOptions, Settings
from tests.gpu.backends import NARROW, needs_card_or_interpreter, needs_hopper, open_triton, serving
from tests.support import denoising, oracle
from tests.support.bits import bits_of
from tests.support.checkpoints import edited
from tests.sweep import tiny as any_tiny

pytestmark = [pytest.mark.gpu, needs_card_or_interpreter]
EVERYTHING = ScoreOptions(top_k=2, rank=True, entropy=True, named_ids=[7, 3])


@pytest.mark.parametrize(
    ("family", "length"),
    [
        ("qwen3", 12),
        ("mistral", 24),
        ("gpt2", 5),
        ("gemma2", 4),
        ("deepseek", 10),
        ("gemma4", 3),
        ("gpt-oss", 3),
        ("deepseek-v3", 3),
        ("glm", 9),
        ("qwen3.5", 3),
    ],
)
def test_scores_and_decoding_match_transformers(tiny, family, length):
    """Three choices leave a padding row in their bucket. Mistral's prompt is longer than its window,
    and DeepSeek's than its top-k."""
    prompt, sampling = oracle.random_prompt(length, 0), Sampling(max_tokens=3, n=3, seed=1, ignore_eos=True)
    with serving(tiny(family), "float32", overlap=True) as cluster:
        generation = cluster.client.generate(prompt, sampling, prompt_scores=ScoreOptions(), output_scores=EVERYTHING)
    assert [len(choice.token_ids) for choice in generation.choices] == [3, 3, 3]
    oracle.assert_generation_matches(generation, tiny(family))


def test_a_grammar_follows_tokens_that_are_still_on_the_card(tiny):
    prompt, sampling = oracle.random_prompt(3, 0), Sampling(choice=["qxz", "zqx"], n=2, seed=1)
    with serving(tiny("llama"), "float32", overlap=True) as cluster:
        generation = cluster.client.generate(prompt, sampling, prompt_scores=ScoreOptions(), output_scores=EVERYTHING)
    assert all(choice.text in sampling.choice for choice in generation.choices)
    oracle.assert_generation_matches(generation, tiny("llama"))


@pytest.mark.parametrize(("family", "format"), [("llama", "fp8, 128"), ("gpt-oss", "mxfp4")])
def test_a_quantised_checkpoint_matches_its_twin(twins, family, format):
    quantised, dequantised = twins(family, format)
    sampling, scores = Sampling(max_tokens=2, seed=1, ignore_eos=True), ScoreOptions()
    with serving(quantised, "float32") as cluster:
        generation = cluster.client.generate([5, 6, 7], sampling, prompt_scores=scores, output_scores=scores)
    oracle.assert_generation_matches(generation, dequantised)


@torch.inference_mode()
def test_a_family_on_the_layers_of_transformers(tmp_path):
    """Without a cluster, whose stand-in for cuBLAS would also take the place of transformers' products."""
    settings, backend = Settings(any_tiny.write(tmp_path, "mixtral", num_hidden_layers=1)), open_triton(torch.float32)
    model, prompt = load_model(Checkpoint(settings), backend, settings), oracle.random_prompt(22, 0)
    layout, device = StateLayout(model.layer_states), backend.device.torch
    engine = Engine(backend, model, KvPool(layout, dict.fromkeys(layout.windows, 1), backend.limits.page_slots, device))
    hidden = engine.forward([SequenceRows(range(22), 22, [0])], torch.tensor(prompt, device=device))
    expected = oracle.logits(settings.model, prompt)
    torch.testing.assert_close(engine.head.logits(hidden).cpu(), expected, atol=oracle.TOLERANCE, rtol=0)


def test_a_denoised_block_matches_transformers(tiny, tmp_path):
    model = edited(tiny("diffusion"), tmp_path, "generation_config.json", max_denoising_steps=2)
    prompt, sampling = oracle.random_prompt(3, 0), Sampling(max_tokens=8, seed=1, ignore_eos=True)
    with serving(model, "float32") as cluster:
        generation = cluster.client.generate(
            prompt, sampling, prompt_scores=ScoreOptions(), output_scores=ScoreOptions()
        )
    oracle.assert_scores_match(generation.prompt_scores, model, prompt)
    denoising.assert_choices_match(generation, model, sampling)


@pytest.mark.parametrize(
    ("family", "indexer_dtype"), [("deepseek", "fp8"), ("diffusion", "auto"), ("gemma4", "auto"), ("gpt-oss", "auto")]
)
def test_the_hard_families_in_a_narrow_type(tiny, tmp_path, family, indexer_dtype):
    """Rounding may swap a key or an expert at a position, so only the typical error is bounded."""
    model = edited(tiny(family), tmp_path, "generation_config.json", max_denoising_steps=2)
    prompt, sampling = oracle.random_prompt(10, 0), Sampling(max_tokens=2, seed=1, ignore_eos=True)
    with serving(model, NARROW, indexer_dtype=indexer_dtype) as cluster:
        generation = cluster.client.generate(prompt, sampling, prompt_scores=ScoreOptions())
    expected = oracle.logits(model, prompt).log_softmax(1)[range(9), prompt[1:]].numpy()
    assert (
        np.median(abs(generation.prompt_scores.logprobs[1:] - expected)) < 16 * torch.finfo(getattr(torch, NARROW)).eps
    )
    assert len(generation.choices[0].token_ids) == 2


@needs_hopper
def test_our_kernels_give_the_same_bits_alone_and_in_a_batch_of_chunks_across_ranks(tiny):
    """In the interpreter, exact products stand in for cuBLAS. So only a card shows this of a whole model."""
    prompt, other = oracle.random_prompt(70, 0), oracle.random_prompt(9, 1)
    asked = [(prompt, ScoreOptions(start=60, top_k=2, rank=True, entropy=True)), (other, ScoreOptions())]
    with serving(tiny("qwen2"), NARROW, decode=0) as cluster:
        alone = [bits_of(cluster.client.score(*request)) for request in asked]
    with serving(tiny("qwen2"), NARROW, decode=0, cp=3, chunk_tokens=47) as cluster, ThreadPoolExecutor() as threads:
        together = list(threads.map(lambda request: bits_of(cluster.client.score(*request)), asked))
    assert together == alone


@needs_hopper
def test_with_same_bits_our_kernels_give_a_rollout_its_rescoring(tiny):
    prompt, sampling = oracle.random_prompt(3, 0), Sampling(max_tokens=3, n=2, seed=1, ignore_eos=True)
    with serving(tiny("llama"), NARROW, same_bits=True) as cluster:
        for choice in cluster.client.generate(prompt, sampling, output_scores=ScoreOptions()).choices:
            rescored = cluster.client.score(prompt + choice.token_ids.tolist(), ScoreOptions(start=len(prompt)))
            assert bits_of(rescored) == bits_of(choice.scores)


@pytest.mark.parametrize(
    "family", ["qwen3-moe", "deepseek", "diffusion", "gemma4", "gpt-oss", "deepseek-v3", "qwen3-next"]
)
def test_a_rank_without_rows_runs_the_model(tiny, family):
    with serving(tiny(family), "float32", cp=2, decode=0) as cluster:
        oracle.assert_scores_match(cluster.client.score([5, 6]), tiny(family), [5, 6])
