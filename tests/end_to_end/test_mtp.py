"""Drafts from the layer for multi-token prediction: they are transformers', and they change no result."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from common.engine.pool import KvPool
from decode_worker.batch import Batch
from decode_worker.plan import guessing
from splitfill import Sampling, ScoreOptions
from tests.end_to_end.test_speculation import SAMPLINGS, drafts, generate
from tests.support import oracle, trainer
from tests.support.adapters import write_adapter
from tests.support.bits import generation_bits
from tests.support.checkpoints import write_checkpoint
from tests.support.clusters import Services, in_process, wait_until
from tests.support.engines import poison
from tests.support.mtp import mtp_logits, write_with_mtp

GREEDY = Sampling(max_tokens=12, temperature=0, ignore_eos=True)


@pytest.fixture
def guesses(monkeypatch):
    """By position, the first choice's latest guess. Pools begin with NaN, so a row without KV leaves none."""
    seen, record, allocate = {}, Batch.record, KvPool.__init__

    def watch(batch, plan, results):
        own = [each for each in results if each.choice == guessing(0)]
        seen.update({each.positions.start: int(each.records["token_ids"][0]) for each in own})
        record(batch, plan, results)

    monkeypatch.setattr(Batch, "record", watch)
    monkeypatch.setattr(KvPool, "__init__", lambda pool, *sizes: allocate(pool, *sizes) or poison(pool))
    return seen


def check_guesses(cluster, guesses, prompt):
    guesses.clear()
    generation = cluster.client.generate(prompt, GREEDY)
    tokens = [*prompt, *generation.choices[0].token_ids]
    logits = mtp_logits(cluster.model, tokens)
    for position in range(len(prompt) + 2, len(tokens)):
        assert logits[position - 2, guesses[position]] > logits[position - 2].max() - oracle.TOLERANCE
    return tokens, generation.usage.cached_tokens


@pytest.mark.parametrize(
    ("family", "flags"),
    [("deepseek", {"cp": 3, "decode_ranks": 2, "shard_weights": True}), ("deepseek-v3", {"prefix_cache": False})],
)
def test_guesses_are_those_of_transformers(with_mtp, guesses, family, flags):
    with in_process(with_mtp(family), speculate="mtp", chunk_tokens=16, **flags) as cluster:
        check_guesses(cluster, guesses, oracle.random_prompt(2, 0))
        tokens, _ = check_guesses(cluster, guesses, oracle.random_prompt(41, 0))
        # A conversation goes on from decode's cache.
        check_guesses(cluster, guesses, tokens + oracle.random_prompt(9, 0))
        # Scoring leaves the layer no KV in prefill's cache.
        cluster.client.score(scored := oracle.random_prompt(70, 0), ScoreOptions())
        _, cached = check_guesses(cluster, guesses, scored[:60] + oracle.random_prompt(5, 0))
        assert cached == (60 if flags.get("prefix_cache", True) else 0)


def test_guesses_that_a_grammar_forbids_change_nothing(with_mtp):
    sampling, results = Sampling(regex="[a-m]{20}( [n-z]{3}){4}", n=2, seed=1), []
    for speculate in ("off", "mtp"):
        with in_process(with_mtp("deepseek-v3"), speculate=speculate) as cluster:
            generation = cluster.client.generate("the", sampling, output_scores=ScoreOptions(mode="sampled"))
            results.append([(choice.text, choice.scores.logprobs.tolist()) for choice in generation.choices])
            assert bool(cluster.workers("decode")[0]["drafted_tokens"]) == (speculate == "mtp")
    assert results[0] == results[1]


def test_rows_that_ran_without_guesses_have_their_kv(with_mtp, guesses, monkeypatch):
    with in_process(with_mtp("deepseek-v3"), speculate="mtp") as cluster:
        with monkeypatch.context() as patch:
            patch.setattr("decode_worker.speculation.Speculation.suits", lambda *_: False)
            generation = cluster.client.generate(prompt := oracle.random_prompt(20, 0), GREEDY)
            assert not guesses
        check_guesses(cluster, guesses, [*prompt, *generation.choices[0].token_ids, 7])


@pytest.mark.parametrize(
    "flags",
    [
        {"speculate": "mtp", "cp": 2, "decode_ranks": 2, "shard_weights": True},
        {"speculate": "auto", "overlap": True, "kv_tokens": 128, "max_model_len": 128},
    ],
    ids=["divided experts", "with n-grams, overlap and retraction"],
)
def test_speculation_equals_none(with_mtp, guesses, flags):
    model, seeds = with_mtp("deepseek-v3"), range(len(SAMPLINGS))
    with in_process(model, speculate="off") as cluster, ThreadPoolExecutor(len(seeds)) as threads:
        expected = list(threads.map(generate, [cluster.client] * len(seeds), seeds))
    with in_process(model, **flags) as cluster, ThreadPoolExecutor(len(seeds)) as threads:
        assert [generate(cluster.client, seed) for seed in (7, 2)] == [expected[7], expected[2]]
        assert list(threads.map(generate, [cluster.client] * len(seeds), seeds)) == expected
        wait_until(lambda: drafts(cluster)[0] > 10)
        assert guesses


def test_adapters_and_updates_that_lack_the_layer(with_mtp, tiny, tmp_path):
    model, results = with_mtp("deepseek-v3"), []
    adapter = write_adapter(tmp_path / "adapter", tiny("deepseek-v3"), target_modules=["q_b_proj", "o_proj"])
    newer = write_checkpoint(tmp_path / "newer", "deepseek-v3", seed=1)
    sampling = Sampling(max_tokens=12, seed=0, logit_bias={40: 40, 41: 37})
    for speculate in ("off", "mtp"):
        with in_process(model, speculate=speculate, allow_updates=True) as cluster:
            cluster.client.load_adapter("a", adapter)
            version = cluster.client.update_weights(newer)
            generation = cluster.client.generate([5, 6, 7], sampling, output_scores=ScoreOptions(), model="a")
            results.append((version, generation_bits(generation)))
            wait_until(lambda: (drafts(cluster)[0] > 0) == (speculate == "mtp"))  # noqa: B023
    assert results[0] == results[1]


def test_a_broadcast_may_send_the_layer_after_the_model_is_whole(with_mtp, guesses, tmp_path):
    newer = write_with_mtp(tmp_path / "newer", "deepseek-v3", seed=1)
    for name, in_layer in ("model", False), ("layer", True):
        (tmp_path / name).mkdir()
        part = {
            key: each
            for key, each in load_file(f"{newer}/model.safetensors").items()
            if key.startswith("model.layers.2.") == in_layer
        }
        save_file(part, tmp_path / name / "model.safetensors")
    with in_process(with_mtp("deepseek-v3"), allow_updates=True) as cluster, trainer.trainer_process() as process:
        with Services() as services:
            assert process.submit(trainer.join, cluster.http_url, services.port(), "g").result()[0] == 200
        for name in ("model", "layer"):
            replies = process.submit(trainer.broadcast, cluster.http_url, "g", tmp_path / name, "v1").result()
            assert {status for status, _ in replies} == {200} and cluster.status()["weight_version"] == "v1"
        cluster.http.post("/end_weight_update").raise_for_status()
        cluster.model = newer
        check_guesses(cluster, guesses, oracle.random_prompt(20, 0))
