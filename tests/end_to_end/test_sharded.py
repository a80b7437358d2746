"""Groups that divide their weights, and decode workers of several ranks."""

import pytest

from splitfill import Sampling, ScoreOptions
from splitfill.errors import StartupError
from tests.support import oracle
from tests.support.bits import bits_of, generation_bits
from tests.support.checkpoints import write_checkpoint
from tests.support.clusters import Services, in_process, processes, wait_until
from tests.support.quantised import write_quantised

SCORES = {"prompt_scores": ScoreOptions(top_k=3), "output_scores": ScoreOptions(top_k=3, entropy=True)}
SAMPLED = Sampling(max_tokens=10, n=2, seed=1, ignore_eos=True)
BATCH = [oracle.random_prompt(length, at) for at, length in enumerate([300, 2, 300])]
ALONE = oracle.random_prompt(21, 0)
# By model: the bits of one rank in each worker.
UNDIVIDED = {}


def run(cluster):
    """The last request is alone, so that all decode ranks but one have no rows."""
    client = cluster.client
    return [*client.generate_batch(BATCH, SAMPLED, **SCORES), client.generate(ALONE, SAMPLED, **SCORES)]


def undivided_bits(model):
    if model not in UNDIVIDED:
        with in_process(model) as cluster:
            UNDIVIDED[model] = list(map(generation_bits, run(cluster)))
    return UNDIVIDED[model]


@pytest.mark.parametrize(
    ("family", "cp", "decode_ranks"),
    [
        ("qwen3.5-moe", 4, 2),
        ("qwen3.5-moe", 3, 1),
        ("qwen3-moe", 2, 6),  # more ranks than experts
        ("gemma4-moe", 3, 2),
        ("glm", 1, 3),
    ],
)
def test_experts_give_the_same_bits_in_any_number_of_shards(tiny, family, cp, decode_ranks):
    flags = {"cp": cp, "decode_ranks": decode_ranks, "chunk_tokens": 128, "overlap": cp % 2 == 0}
    with in_process(tiny(family), shard_weights=True, **flags) as cluster:
        generations = run(cluster)
    for generation in generations:
        oracle.assert_generation_matches(generation, tiny(family))
    assert list(map(generation_bits, generations)) == undivided_bits(tiny(family))


@pytest.mark.parametrize(
    ("family", "format", "cp", "decode_ranks"),
    [("deepseek", "fp8", 8, 8), ("gpt-oss", "mxfp4", 4, 2), ("gpt-oss", "mxfp4", 3, 1)],
)
@pytest.mark.slow
def test_published_formats_and_layouts_in_real_processes(twins, family, format, cp, decode_ranks):
    quantised, dequantised = twins(family, format)
    flags = {"cp": cp, "decode_ranks": decode_ranks, "chunk_tokens": 128, "kv_tokens": 4096}
    with processes(quantised, shard_weights=True, **flags) as cluster:
        generations = run(cluster)
        cluster.wait_until_idle()
    for generation in generations:
        oracle.assert_generation_matches(generation, dequantised)
    assert list(map(generation_bits, generations)) == undivided_bits(dequantised)


@pytest.mark.parametrize(
    ("family", "cp", "decode_ranks"),
    [("llama", 4, 2), ("llama", 3, 1), ("llama-biased", 2, 4), ("qwen3.5", 2, 2), ("gemma4", 3, 2)],
)
def test_dense_layers_match_transformers_in_any_number_of_shards(tiny, family, cp, decode_ranks):
    with in_process(tiny(family), shard_weights=True, cp=cp, decode_ranks=decode_ranks, overlap=cp == 2) as cluster:
        for generation in run(cluster):
            oracle.assert_generation_matches(generation, tiny(family))


@pytest.mark.parametrize("format", ["fp8, 128", "ct int4, channel"])
def test_with_equal_shards_a_dense_rollout_equals_its_rescoring(tmp_path, format):
    """The narrower MLP is cut inside its blocks."""
    plain = write_checkpoint(tmp_path / "plain", "llama", intermediate_size=200 if "fp8" in format else 3 * 128 + 40)
    quantised, model = write_quantised(plain, tmp_path, format)
    with in_process(quantised, shard_weights=True, cp=3, decode_ranks=3, chunk_tokens=50, same_bits=True) as cluster:
        generations = run(cluster)
        cluster.client.flush_cache()
        for generation in generations:
            oracle.assert_generation_matches(generation, model)
            prompt, choice = generation.prompt_token_ids.tolist(), generation.choices[1]
            options = ScoreOptions(top_k=3, entropy=True, start=len(prompt))
            assert bits_of(cluster.client.score(prompt + choice.token_ids.tolist(), options)) == bits_of(choice.scores)


@pytest.mark.parametrize(("family", "sharded"), [("diffusion", True), ("diffusion", False), ("gpt2", False)])
def test_any_model_decodes_in_a_group(tiny, family, sharded):
    with in_process(tiny(family), decode_ranks=2, shard_weights=sharded) as cluster:
        assert list(map(generation_bits, run(cluster))) == undivided_bits(tiny(family))


def test_every_rank_takes_requests_and_retracts_its_own(tiny):
    prompts, sampling = [oracle.random_prompt(30, seed) for seed in range(12)], Sampling(max_tokens=70, seed=2)
    flags = {"decode_ranks": 3, "shard_weights": True, "overlap": True}
    results = []
    for topology in ({}, flags | {"kv_tokens": 160}):
        with in_process(tiny("qwen3-moe"), **topology) as cluster:
            generations = cluster.client.generate_batch(prompts, sampling, output_scores=ScoreOptions())
            results.append(list(map(generation_bits, generations)))
    assert results[0] == results[1] and sum(each.usage.retractions for each in generations)


def test_same_bits_keeps_apart_groups_that_cut_dense_layers_differently(tiny):
    with Services() as services:
        settings = services.settings(tiny("llama"), cp=2, shard_weights=True, same_bits=True)
        prefill, decode = services.address(), services.address()
        services.wait_until_ready(services.prefill(settings, prefill) + services.decode(settings, decode))
        services.router(settings, [prefill], [decode])
        wait_until(lambda: services.accepts(settings.port))
        http = services.handle(settings).http
        wait_until(lambda: "dense MLPs in 2 shards" in http.get("/ready").text)


@pytest.mark.slow
def test_a_launcher_refuses_same_bits_for_such_groups(tiny):
    flags = {"decode_ranks": 2, "shard_weights": True, "same_bits": True}
    with pytest.raises(StartupError, match="--decode-ranks is 2"), processes(tiny("llama"), **flags):
        pass


@pytest.mark.parametrize(("family", "model_impl"), [("gpt2", "auto"), ("llama", "transformers")])
def test_a_model_that_cannot_be_divided_is_refused(tiny, family, model_impl):
    flags = {"cp": 2, "shard_weights": True, "model_impl": model_impl}
    with pytest.raises(StartupError, match="--shard-weights cannot divide"), in_process(tiny(family), **flags):
        pass
