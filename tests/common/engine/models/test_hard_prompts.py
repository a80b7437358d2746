"""Prompt scores of DeepSeek V3.2 and DiffusionGemma, where ranks lack rows and prefixes come from the cache.

All cases cut their prompts from the same few, and a prompt must have the same bits in all of them.
"""

import pytest

from splitfill import Sampling, ScoreOptions
from tests.support import denoising, oracle
from tests.support.bits import generation_bits
from tests.support.clusters import in_process

EVERYTHING = ScoreOptions(top_k=3, rank=True, entropy=True, named_ids=[7, 3])
FIRST, SECOND, SHORT = (oracle.random_prompt(length, seed) for seed, length in enumerate([300, 300, 2]))
CHUNK = 64
SAMPLING = {
    "deepseek": Sampling(max_tokens=4, temperature=0, ignore_eos=True),
    "diffusion": Sampling(max_tokens=4, seed=1, ignore_eos=True),
}
SEEN = {}


def check(cluster, family, prompts, salt):
    """Returns how many tokens of each prompt came from the cache."""
    model, sampling = cluster.model, SAMPLING[family]
    generations = cluster.client.generate_batch(
        prompts, sampling, prompt_scores=EVERYTHING, output_scores=ScoreOptions(top_k=2), cache_salt=salt
    )
    for prompt, generation in zip(prompts, generations, strict=True):
        oracle.assert_scores_match(generation.prompt_scores, model, prompt, named_ids=EVERYTHING.named_ids)
        assert generation_bits(generation) == SEEN.setdefault((model, *prompt), generation_bits(generation))
        if family == "diffusion":
            denoising.assert_choices_match(generation, model, sampling)
        else:
            oracle.assert_greedy(generation, model, sampling.max_tokens)
    return [generation.usage.cached_tokens for generation in generations]


@pytest.mark.parametrize("cp", [1, 3, 8])
@pytest.mark.parametrize("family", SAMPLING)
def test_chunked_and_cached(tiny, family, cp):
    with in_process(tiny(family), cp=cp, chunk_tokens=CHUNK, overlap=cp == 3) as cluster:
        assert check(cluster, family, [FIRST, SHORT, SECOND], "batch") == [0, 0, 0]
        assert check(cluster, family, [FIRST, SHORT, SECOND], "batch") == [300, 2, 300]
        for last_chunk in range(1, 8):
            assert check(cluster, family, [FIRST[: CHUNK + last_chunk]], f"last chunk of {last_chunk}") == [0]
        assert check(cluster, family, [FIRST[: CHUNK + 10]], "last chunk of 7") == [CHUNK + 7]
        scores = cluster.client.score(FIRST[:150], EVERYTHING, cache_salt="last chunk of 1")
        assert scores.usage.cached_tokens == CHUNK + 1
        oracle.assert_scores_match(scores, cluster.model, FIRST[:150], named_ids=EVERYTHING.named_ids)


@pytest.mark.parametrize("family", SAMPLING)
def test_a_request_absent_from_most_ranks_anywhere_in_its_batch(tiny, family):
    with in_process(tiny(family), cp=8, chunk_tokens=1024) as cluster:
        for order, batch in enumerate([[SHORT, FIRST, SECOND], [FIRST, SHORT, SECOND], [FIRST, SECOND, SHORT]]):
            assert check(cluster, family, batch, f"order {order}") == [0, 0, 0]
