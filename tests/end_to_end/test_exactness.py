"""Every topology gives what one float32 forward pass in transformers gives, and all give the same bits."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import transformers

from splitfill import Sampling, ScoreOptions
from tests.support import oracle
from tests.support.bits import bits_of, generation_bits
from tests.support.checkpoints import DISTILGPT2, SMOLLM
from tests.support.clusters import in_process, processes

EVERYTHING = ScoreOptions(top_k=5, rank=True, entropy=True, named_ids=[7, 3, 7])
GREEDY = Sampling(max_tokens=6, temperature=0, ignore_eos=True)
TEXT = (
    "The lighthouse keeper counted 214 steps each evening, and each evening the number surprised him. "
    "He wrote it in the log beside the wind, the tide and the ships: naïve 東京 🦊."
)
# By model and prompts: what the first topology gave.
SEEN = {}


def check_mixed_batch(cluster, prompts, generating):
    """Score-only, one-token and decoding requests, all at once."""
    client, model = cluster.client, cluster.model
    with ThreadPoolExecutor() as threads:
        scored = threads.submit(client.score_batch, prompts, EVERYTHING)
        one_token = threads.submit(client.generate_batch, generating, Sampling(max_tokens=1, temperature=0))
        generated = client.generate_batch(generating, GREEDY, prompt_scores=ScoreOptions(), output_scores=EVERYTHING)
    for prompt, scores in zip(prompts, scored.result(), strict=True):
        oracle.assert_scores_match(scores, model, prompt, named_ids=EVERYTHING.named_ids)
    for prompt, generation, first in zip(generating, generated, one_token.result(), strict=True):
        oracle.assert_generation_matches(generation, model)
        tokens = generation.choices[0].token_ids.tolist()
        # Each token is the best after those before it, which is what greedy decoding means.
        assert tokens == oracle.logits(model, prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist()
        assert len(tokens) == GREEDY.max_tokens
        assert first.choices[0].token_ids.tolist() == tokens[:1]
        rescored = client.score(prompt + tokens, replace(EVERYTHING, start=len(prompt)))
        assert bits_of(rescored) == bits_of(generation.choices[0].scores)
    bits = [*map(bits_of, scored.result()), *map(generation_bits, generated)]
    assert bits == SEEN.setdefault(repr([model, prompts, generating]), bits)


@pytest.mark.parametrize(
    ("family", "cp", "chunk_tokens"),
    [
        *itertools.product(["llama3", "mistral", "qwen2", "qwen3", "gpt2"], [1, 2, 3, 8], [0, 29]),
        *((family, *topology) for family in ("qwen3-moe", "gemma2", "gemma3") for topology in [(1, 0), (3, 29)]),
    ],
)
def test_families_at_every_topology(tiny, family, cp, chunk_tokens):
    with in_process(tiny(family), cp=cp, chunk_tokens=chunk_tokens, overlap=cp % 2 == 1) as cluster:
        prompts = [oracle.random_prompt(length, 0) for length in (1, 2, 7, 28, 29, 30, 59, 140)]
        check_mixed_batch(cluster, prompts, [oracle.random_prompt(length, 1) for length in (1, 3, 16, 47)])


@pytest.mark.parametrize(("cp", "chunk_tokens"), [(1, 0), (3, 29), (8, 29)])
@pytest.mark.parametrize("family", ["gemma4", "gemma4-moe", "gpt-oss", "deepseek-v3", "glm"])
@pytest.mark.slow
def test_shared_kv_sinks_and_latents_at_every_topology(tiny, family, cp, chunk_tokens):
    with in_process(tiny(family), cp=cp, chunk_tokens=chunk_tokens, overlap=cp == 3) as cluster:
        prompts = [oracle.random_prompt(length, 0) for length in (2, 30, 140)]
        check_mixed_batch(cluster, prompts, [oracle.random_prompt(length, 1) for length in (1, 16, 61)])
        branch = prompts[-1][:101] + prompts[1]
        generation = cluster.client.generate(branch, GREEDY, prompt_scores=ScoreOptions(), output_scores=ScoreOptions())
    assert generation.usage.cached_tokens == 101
    oracle.assert_greedy(generation, tiny(family), GREEDY.max_tokens)
    assert generation_bits(generation) == SEEN.setdefault(family, generation_bits(generation))


@pytest.mark.parametrize("family", ["llama-biased", "linear", "dynamic", "yarn", "longrope"])
def test_llama_variants(tiny, family):
    with in_process(tiny(family)) as cluster:
        check_mixed_batch(cluster, [oracle.random_prompt(500, 0)], [oracle.random_prompt(300, 1)])


@pytest.mark.parametrize(
    ("model", "cp", "chunk_tokens"),
    [(SMOLLM, 1, 0), (SMOLLM, 3, 20), (DISTILGPT2, 1, 20), (DISTILGPT2, 2, 0), (DISTILGPT2, 3, 0)],
)
@pytest.mark.slow
def test_real_models(model, cp, chunk_tokens):
    with in_process(model, cp=cp, chunk_tokens=chunk_tokens) as cluster:
        check_real_text(cluster)


@pytest.mark.parametrize(("model", "cp", "chunk_tokens"), [(SMOLLM, 2, 20), (SMOLLM, 8, 0), (DISTILGPT2, 8, 20)])
@pytest.mark.slow
def test_real_models_in_real_processes(model, cp, chunk_tokens):
    with processes(model, cp=cp, chunk_tokens=chunk_tokens, kv_tokens=2048) as cluster:
        assert len(set(cluster.workers("prefill")[0]["pids"])) == cp
        check_real_text(cluster)
        cluster.wait_until_idle()


def check_real_text(cluster):
    ids = transformers.AutoTokenizer.from_pretrained(cluster.model)(TEXT).input_ids
    check_mixed_batch(cluster, [ids, ids[5:7], ids[9:10]], [ids[1:24], ids[3:5]])
    scores = cluster.client.score(TEXT)
    assert scores.token_ids.tolist() == ids
    assert "".join(scores.texts) == TEXT


@pytest.mark.parametrize("chunk_tokens", [0, 64])
def test_request_absent_from_a_rank(tiny, chunk_tokens):
    """A chunk with fewer tokens than ranks leaves some ranks without that request."""
    with in_process(tiny("llama"), cp=8, chunk_tokens=chunk_tokens) as cluster:
        batches = [list(order) for order in sorted(set(itertools.permutations([300, 2, 300])))]
        batches += [[64 + last_chunk] for last_chunk in range(1, 9)] + [list(range(1, 18))]
        for seed, lengths in enumerate(batches):
            prompts = [oracle.random_prompt(length, 10 * seed + at) for at, length in enumerate(lengths)]
            sampling = Sampling(max_tokens=2, temperature=0)
            for generation in cluster.client.generate_batch(
                prompts, sampling, prompt_scores=EVERYTHING, output_scores=EVERYTHING
            ):
                oracle.assert_generation_matches(generation, cluster.model)
                bits = generation_bits(generation)
                assert bits == SEEN.setdefault(generation.prompt_token_ids.tobytes(), bits)


def test_lengths_around_chunk_and_page_sizes(cluster):
    chunk, page = 48, cluster.workers("prefill")[0]["kv_page_tokens"]
    for length in {edge + offset for edge in (16, page, chunk, 2 * page, 2 * chunk) for offset in (-1, 0, 1, 2)}:
        check_mixed_batch(cluster, [oracle.random_prompt(length, 2)], [oracle.random_prompt(length, 3)])
