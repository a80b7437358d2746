"""On the CPU a rollout's scores are those of its rescoring, so an importance ratio is exactly 1."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from splitfill import Sampling, ScoreOptions
from tests.support import oracle
from tests.support.bits import bits_of
from tests.support.checkpoints import SMOLLM, write_checkpoint
from tests.support.clusters import in_process, processes

RAW = ScoreOptions(top_k=3, rank=True, entropy=True, named_ids=[7, 3])
MODES = [
    # The sampling temperature, the rollout's scores, and those of its rescoring.
    (1.0, ScoreOptions(), ScoreOptions()),
    (0.7, RAW, RAW),
    (0.7, replace(RAW, mode="tempered"), replace(RAW, mode="tempered", temperature=0.7)),
    (1.3, replace(RAW, mode="sampled"), replace(RAW, mode="tempered", temperature=1.3)),
    (1.0, replace(RAW, mode="sampled"), RAW),
]


def assert_rollouts_equal_their_rescoring(roller, scorer, prompts, max_tokens):
    """All modes share the steps of one batch, which shrinks as they end."""

    def roll(number):
        temperature, options, _ = MODES[number]
        sampling = Sampling(max_tokens=max_tokens - number, seed=number, temperature=temperature, n=2, ignore_eos=True)
        return roller.client.generate_batch(prompts, sampling, output_scores=options)

    with ThreadPoolExecutor(len(MODES)) as threads:
        rollouts = list(threads.map(roll, range(len(MODES))))
    for generations, (_, _, options) in zip(rollouts, MODES, strict=True):
        for generation in generations:
            prompt = generation.prompt_token_ids.tolist()
            for choice in generation.choices:
                again = scorer.client.score(prompt + choice.token_ids.tolist(), replace(options, start=len(prompt)))
                assert len(again) > max_tokens - len(MODES) and bits_of(again) == bits_of(choice.scores)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama-biased", dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)]
    + [("gemma2", torch.bfloat16), ("gpt2", torch.float32), ("qwen3-moe", torch.bfloat16), ("deepseek", torch.float32)]
    + [(family, torch.bfloat16) for family in ("gemma4", "gemma4-moe", "gpt-oss", "deepseek-v3", "glm")],
    ids=str,
)
def test_every_kind_of_model_weight_and_score(tmp_path, family, dtype):
    model, prompts = write_checkpoint(tmp_path, family, dtype=dtype), [oracle.random_prompt(n, 0) for n in (1, 55, 120)]
    with in_process(model) as roller, in_process(model, cp=3, chunk_tokens=50, decode=0) as scorer:
        assert_rollouts_equal_their_rescoring(roller, scorer, prompts, 16)
        oracle.assert_scores_match(scorer.client.score(prompts[-1], RAW), model, prompts[-1])


@pytest.mark.slow
def test_a_seeded_rollout_of_smollm_in_real_processes(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with processes(SMOLLM, kv_tokens=4096) as cluster:
        assert_rollouts_equal_their_rescoring(cluster, cluster, ["The lighthouse keeper counted the steps, and"], 60)


@pytest.mark.parametrize("family", ["llama", "qwen3-moe"])
def test_truncated_scores_as_sampled_do_not_depend_on_the_batch(tiny, family):
    settings = [
        {"top_p": 0.8},
        {"top_k": 7, "temperature": 0.6},
        {"min_p": 0.05, "frequency_penalty": 1},
        {"temperature": 0},
    ]

    def run(number):
        sampling = Sampling(max_tokens=30, seed=number, ignore_eos=True, **settings[number % 4])
        generation = cluster.client.generate(
            oracle.random_prompt(9, number), sampling, output_scores=replace(RAW, mode="sampled")
        )
        return bits_of(generation.choices[0].scores)

    with in_process(tiny(family)) as cluster, ThreadPoolExecutor(8) as threads:
        assert list(threads.map(run, range(8))) == list(map(run, range(8)))
