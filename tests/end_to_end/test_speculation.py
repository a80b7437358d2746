"""Speculation changes no token and no bit of a score."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitfill import Sampling, ScoreOptions
from tests.support import oracle
from tests.support.bits import generation_bits
from tests.support.clusters import in_process, wait_until

# A random model seldom repeats itself, unless it may choose among a few tokens only.
FEW, TWO = {40: 30, 41: 30, 42: 30}, {40: 40, 41: 37}
SAMPLINGS = [
    {"temperature": 0, "logit_bias": FEW},
    {"temperature": 0},
    {"temperature": 1, "logit_bias": TWO, "n": 3},
    {"temperature": 0.6, "logit_bias": TWO, "top_k": 20, "top_p": 0.95},
    {"temperature": 1.3, "logit_bias": TWO, "repetition_penalty": 1.1, "frequency_penalty": 0.05},
    {"temperature": 0, "logit_bias": {40: 50}, "presence_penalty": 1.0, "frequency_penalty": 1.5},
    {"temperature": 0, "logit_bias": {40: 50}, "stop_token_ids": [40], "min_tokens": 9},
    {"temperature": 0, "logit_bias": {40: 50}, "stop": "H" * 23, "max_tokens": 47},
    {"temperature": 0, "logit_bias": {40: 50}, "max_tokens": 7},
]


def generate(client, seed):
    sampling = Sampling(**{"max_tokens": 50, "seed": seed, "ignore_eos": True} | SAMPLINGS[seed])
    scores = ScoreOptions(top_k=2, rank=True, entropy=True, mode="sampled" if seed % 2 else "raw")
    result = client.generate([*oracle.random_prompt(9 + 7 * seed, seed), 40, 40, 41], sampling, output_scores=scores)
    return generation_bits(result), [(choice.text, choice.finish_reason) for choice in result.choices]


def drafts(cluster):
    text = cluster.http.get("/metrics").text
    return [float(re.search(rf"worker_{name}_tokens_total\S+ (\S+)", text)[1]) for name in ("accepted", "drafted")]


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", {}),
        ("llama", {"overlap": True, "kv_tokens": 192, "max_model_len": 192}),
        ("gemma3", {"decode_ranks": 2}),
        ("deepseek", {}),
        ("gpt-oss", {"decode_ranks": 2, "cp": 2, "shard_weights": True}),
        ("qwen3", {"model_impl": "transformers"}),
    ],
    ids=["llama", "overlap and retraction", "windows", "sparse attention", "divided experts", "hosted"],
)
def test_speculation_equals_none(tiny, family, flags):
    seeds = range(len(SAMPLINGS))
    with in_process(tiny(family), speculate="off", **flags) as cluster, ThreadPoolExecutor(len(seeds)) as threads:
        expected = list(threads.map(generate, [cluster.client] * len(seeds), seeds))
        assert drafts(cluster) == [0, 0]
    with in_process(tiny(family), **flags) as cluster, ThreadPoolExecutor(len(seeds)) as threads:
        assert [generate(cluster.client, seed) for seed in seeds] == expected
        assert list(threads.map(generate, [cluster.client] * len(seeds), seeds)) == expected
        wait_until(lambda: 30 < drafts(cluster)[0] < drafts(cluster)[1])
