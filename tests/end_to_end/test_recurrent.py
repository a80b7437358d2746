"""Recurrent layers with everything else: ranks, chunks, the cache, choices and retraction."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from common.engine import memory
from splitfill import Sampling, ScoreOptions
from tests.end_to_end.test_exactness import check_mixed_batch
from tests.support import oracle
from tests.support.bits import bits_of, generation_bits
from tests.support.clusters import in_process, processes
from tests.support.engines import logits_of, prefill_parts

SCORED = {"prompt_scores": ScoreOptions(), "output_scores": ScoreOptions()}


@pytest.mark.parametrize(
    ("family", "cp", "chunk_tokens"),
    [
        *(("qwen3.5", *topology) for topology in [(1, 0), (2, 29), (3, 29), (8, 29)]),
        *(("qwen3.5-moe", *topology) for topology in [(1, 29), (3, 0), (8, 29)]),
        *(("qwen3-next", *topology) for topology in [(1, 0), (3, 29), (8, 29)]),
    ],
)
def test_every_topology_new_and_cached(tiny, family, cp, chunk_tokens):
    prompts = [oracle.random_prompt(length, 0) for length in (1, 2, 7, 29, 30, 140)]
    with in_process(tiny(family), cp=cp, chunk_tokens=chunk_tokens, overlap=cp % 2 == 1) as cluster:
        for _ in range(2):
            check_mixed_batch(cluster, prompts, [oracle.random_prompt(length, 1) for length in (1, 3, 47)])


@pytest.mark.parametrize("cp", [1, 3])
def test_endings_sent_together_compute_their_context_once(tiny, cp):
    model, contexts = tiny("qwen3.5"), [oracle.random_prompt(101 + n, 0) for n in range(3)]
    prompts = [[*context, end, *oracle.random_prompt(9, end)] for end in range(1, 5) for context in contexts]
    with in_process(model, cp=cp, chunk_tokens=40) as cluster:
        generations = cluster.client.generate_batch(prompts, Sampling(max_tokens=3, seed=1), **SCORED)
        assert sum(each.usage.cached_tokens for each in generations) == 3 * sum(map(len, contexts))
        for generation in generations:
            oracle.assert_generation_matches(generation, model)
        # A conversation goes on from the end of its last prompt.
        longer = cluster.client.generate(prompts[0] + [5] * 20, Sampling(max_tokens=3, seed=1), **SCORED)
        assert longer.usage.cached_tokens == len(prompts[0])
        oracle.assert_generation_matches(longer, model)


def test_choices_that_outnumber_the_states_and_retractions_change_no_bit(tiny, monkeypatch):
    def run(cluster):
        def generate(number):
            sampling = Sampling(max_tokens=50, n=[7, 1, 2, 3][number], seed=number, ignore_eos=True)
            return cluster.client.generate(oracle.random_prompt(30 + number, 0), sampling, **SCORED)

        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(generate, range(4)))

    with in_process(tiny("qwen3.5")) as cluster:
        roomy = run(cluster)
    monkeypatch.setattr(memory, "MOST_STATES", 4)
    with in_process(tiny("qwen3.5"), cp=2, kv_tokens=160, overlap=True) as cluster:
        assert list(map(generation_bits, run(cluster))) == list(map(generation_bits, roomy))
        assert cluster.status()["retractions"] > 0
    for generation in roomy:
        oracle.assert_generation_matches(generation, tiny("qwen3.5"))


@pytest.mark.slow
def test_a_rollout_equals_its_rescoring_in_real_processes(tiny):
    prompt = oracle.random_prompt(70, 0)
    with processes(tiny("qwen3.5-moe"), cp=2, chunk_tokens=32, kv_tokens=2048) as cluster:
        generation = cluster.client.generate(prompt, Sampling(max_tokens=40, n=2, seed=1, ignore_eos=True), **SCORED)
        for choice in generation.choices:
            rescored = cluster.client.score(prompt + choice.token_ids.tolist(), ScoreOptions(start=len(prompt)))
            assert bits_of(rescored) == bits_of(choice.scores)
    oracle.assert_generation_matches(generation, tiny("qwen3.5-moe"))


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe"])
def test_inside_the_multimodal_wrapper(tiny, tmp_path, family):
    text, prompt = oracle.reference_model(tiny(family)), oracle.random_prompt(50, 0)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
    kind = text.config.model_type.removesuffix("_text")
    config = transformers.AutoConfig.for_model(kind, text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(tmp_path)
    assert "vision_config" in json.loads((tmp_path / "config.json").read_text())
    ours = logits_of(prefill_parts(tmp_path).engine, prompt)
    torch.testing.assert_close(ours, oracle.logits(tiny(family), prompt), atol=oracle.TOLERANCE, rtol=0)
