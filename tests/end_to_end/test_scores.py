"""What each score means, through the gRPC API."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from common.engine.backends.backend import Limits
from common.engine.pool import KvPool
from splitfill import InvalidRequestError, Sampling, ScoreOptions, SplitfillError
from tests.support import oracle
from tests.support.bits import generation_bits
from tests.support.checkpoints import EOS, MAX_LEN, VOCAB_SIZE
from tests.support.clusters import in_process, processes
from tests.support.engines import poison

FULL = ScoreOptions(top_k=3, rank=True, entropy=True)
GREEDY = Sampling(max_tokens=5, temperature=0, ignore_eos=True)


@pytest.mark.parametrize("start", [0, 1, 2, 47, 48, 49, 99, 100])
def test_scores_from_any_start(cluster, start):
    prompt = oracle.random_prompt(100, start)
    scores = cluster.client.score(prompt, ScoreOptions(start=start, top_k=2))
    assert (scores.start, len(scores)) == (start, 100 - start)
    oracle.assert_scores_match(scores, cluster.model, prompt)


@pytest.mark.parametrize("max_tokens", [0, 4])
def test_a_list_of_named_ids_for_each_position(cluster, max_tokens):
    prompt = oracle.random_prompt(70, max_tokens)
    lists = [oracle.random_prompt(at % 4, at) for at in range(10, 74)]
    padded = np.array([ids + [-1] * (3 - len(ids)) for ids in lists])
    generation = cluster.client.generate(
        prompt,
        Sampling(max_tokens=max_tokens, ignore_eos=True),
        prompt_scores=ScoreOptions(start=10, named_ids_by_position=lists[:60]),
        output_scores=ScoreOptions(start=71, named_ids_by_position=lists[61 : 60 + max_tokens]),
    )
    oracle.assert_scores_match(generation.prompt_scores, cluster.model, prompt, named_ids=padded[:60])
    (choice,) = generation.choices
    assert len(choice.token_ids) == max_tokens == generation.usage.output_tokens
    if max_tokens:
        assert choice.scores.start == 71
        oracle.assert_scores_match(choice.scores, cluster.model, [*prompt, *choice.token_ids], named_ids=padded[61:])


def test_scores_are_raw_unless_the_request_asks(cluster):
    prompt = oracle.random_prompt(30, 5)
    sampling = Sampling(max_tokens=6, temperature=0.5, top_k=4, repetition_penalty=2, seed=1, ignore_eos=True)
    raw = cluster.client.generate(prompt, sampling, prompt_scores=FULL, output_scores=FULL)
    oracle.assert_generation_matches(raw, cluster.model)
    tempered = cluster.client.generate(
        prompt,
        sampling,
        prompt_scores=ScoreOptions(top_k=3, entropy=True, mode="tempered", temperature=3),
        output_scores=ScoreOptions(top_k=3, entropy=True, mode="tempered"),
    )
    tokens = tempered.choices[0].token_ids.tolist()
    assert tokens == raw.choices[0].token_ids.tolist()
    oracle.assert_scores_match(tempered.prompt_scores, cluster.model, prompt, temperature=3)
    oracle.assert_scores_match(tempered.choices[0].scores, cluster.model, prompt + tokens, temperature=0.5)


@pytest.mark.parametrize("overlap", [False, True])
def test_scores_as_sampled_are_those_of_transformers_processors(tiny, overlap):
    prompt, options = oracle.random_prompt(30, 6), ScoreOptions(top_k=6, mode="sampled")
    sampling = Sampling(max_tokens=12, temperature=0.8, top_k=5, top_p=0.9, repetition_penalty=1.5, ignore_eos=True)
    with in_process(tiny("llama"), overlap=overlap) as cluster:
        scores = cluster.client.generate(prompt, sampling, output_scores=options).choices[0].scores
        certain = cluster.client.generate(prompt, GREEDY, output_scores=options).choices[0].scores
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.5),
            transformers.TemperatureLogitsWarper(0.8),
            transformers.TopKLogitsWarper(5),
            transformers.TopPLogitsWarper(0.9),
        ]
    )
    for at, token in enumerate(scores.token_ids):
        before = prompt + scores.token_ids[:at].tolist()
        expected = processors(torch.tensor([before]), oracle.logits(cluster.model, before)[-1:]).log_softmax(1)[0]
        np.testing.assert_allclose(scores.top_logprobs[at], expected.topk(6).values, atol=oracle.TOLERANCE)
        assert scores.logprobs[at] == pytest.approx(float(expected[token]), abs=oracle.TOLERANCE)
    assert (certain.logprobs == 0).all() and (certain.top_logprobs[:, 1:] == -np.inf).all()


def test_unlike_requests_in_one_batch_equal_the_same_alone(cluster):
    kinds = [
        {},
        {"prompt_scores": ScoreOptions(top_k=20), "output_scores": ScoreOptions(top_k=VOCAB_SIZE)},
        {"prompt_scores": ScoreOptions(named_ids=[1, 2, 3]), "output_scores": ScoreOptions(named_ids=[9])},
        {"prompt_scores": ScoreOptions(rank=True), "output_scores": ScoreOptions(entropy=True)},
    ]

    def run(number):
        sampling = Sampling(max_tokens=number % 3 * 8, seed=number, top_p=0.9, n=1 + number % 2, ignore_eos=True)
        return cluster.client.generate(oracle.random_prompt(5 + 3 * number, 7), sampling, **kinds[number % 4])

    with ThreadPoolExecutor(24) as threads:
        together = list(threads.map(run, range(24)))
    for number, generation in enumerate(together):
        oracle.assert_generation_matches(generation, cluster.model)
        assert [each.token_ids.tolist() for each in generation.choices] == [
            each.token_ids.tolist() for each in run(number).choices
        ]
        assert generation.prompt_scores is None or generation_bits(generation) == generation_bits(run(number))


def test_stop_ids_eos_and_min_tokens(cluster):
    prompt = oracle.random_prompt(20, 8)

    def outcome(**settings):
        generation = cluster.client.generate(
            prompt, Sampling(max_tokens=6, temperature=0, **settings), output_scores=FULL
        )
        oracle.assert_generation_matches(generation, cluster.model)
        return generation.choices[0].token_ids.tolist(), generation.choices[0].finish_reason

    tokens = oracle.greedy(cluster.model, prompt, 6)
    assert outcome() == (tokens, "length")
    assert outcome(stop_token_ids=[tokens[2]]) == (tokens[:3], "stop")
    assert outcome(logit_bias={EOS: 100}) == ([EOS], "stop")
    assert outcome(logit_bias={EOS: 100}, min_tokens=3) == ([*tokens[:3], EOS], "stop")
    assert outcome(logit_bias={EOS: 100}, ignore_eos=True) == ([EOS] * 6, "length")


def test_choices_differ_and_each_prompt_is_prefilled_and_shipped_once(tiny, monkeypatch):
    written = []
    write = KvPool.write
    monkeypatch.setattr(
        KvPool,
        "write",
        lambda pool, stack, slots, *rest: (written.append(len(slots)), write(pool, stack, slots, *rest)),
    )
    prompts = [oracle.random_prompt(length, 9) for length in (37, 50)]
    with in_process(tiny("llama"), cp=2, prefix_cache=False) as cluster:
        sampling = Sampling(max_tokens=20, n=4, seed=3, ignore_eos=True)
        for generation in cluster.client.generate_batch(prompts, sampling, output_scores=FULL):
            oracle.assert_generation_matches(generation, cluster.model)
            assert len({tuple(choice.token_ids) for choice in generation.choices}) == 4
        assert sum(written) == 37 + 50


def test_the_checkpoints_generation_config_gives_the_defaults(tiny, tmp_path):
    model, prompt = shutil.copytree(tiny("llama"), tmp_path / "model"), oracle.random_prompt(9, 10)
    tokens = oracle.greedy(tiny("llama"), prompt, 7)
    # With a byte-order mark, as Windows editors save it.
    defaults = {"top_k": 1, "eos_token_id": [EOS, tokens[4]], "max_new_tokens": 7}
    (model / "generation_config.json").write_text(json.dumps(defaults), encoding="utf-8-sig")
    with in_process(str(model)) as cluster:
        assert cluster.client.generate(prompt).choices[0].token_ids.tolist() == tokens[:5]
        assert cluster.client.generate(prompt, Sampling(ignore_eos=True)).choices[0].token_ids.tolist() == tokens
        assert cluster.client.generate(prompt, Sampling(top_k=0, seed=0)).choices[0].token_ids.tolist() != tokens[:5]


def test_a_prompt_at_the_context_limit(cluster):
    prompt = oracle.random_prompt(MAX_LEN, 11)
    oracle.assert_scores_match(cluster.client.score(prompt), cluster.model, prompt)
    assert len(cluster.client.generate(prompt[:-2], Sampling(ignore_eos=True)).choices[0].token_ids) == 2


@pytest.mark.parametrize(
    ("prompts", "sampling", "options", "complaint"),
    [
        ([[1, VOCAB_SIZE]], {}, {}, f"token id {VOCAB_SIZE} at index 1.*0 to {VOCAB_SIZE - 1}"),
        ([[1], [-1]], {}, {}, "Prompt 1 has token id -1"),
        ([[2**70]], {}, {}, "wrong type or size"),
        ([[1.5]], {}, {}, "flat list of token ids"),
        ([], {}, {}, "no prompts"),
        ([[]], {}, {}, "empty"),
        ([""], {}, {}, "empty"),
        ([[1] * (MAX_LEN + 1)], {}, {}, f"{MAX_LEN + 1} tokens, but the limit is {MAX_LEN}.*Shorten"),
        ([[1] * MAX_LEN], {"max_tokens": 1}, {}, "lower max_tokens to 0"),
        ([[1]], {"temperature": float("nan")}, {}, "temperature is nan"),
        ([[1]], {"n": 0}, {}, "n is 0"),
        ([[1]], {"max_tokens": 2, "min_tokens": 3}, {}, "min_tokens is 3"),
        ([[1]], {"logit_bias": {VOCAB_SIZE: 1}}, {}, "logit_bias has token id"),
        ([[1]], {}, {"top_k": VOCAB_SIZE + 1}, f"between 0 and {VOCAB_SIZE}"),
        ([[1]], {}, {"named_ids": [VOCAB_SIZE]}, "named ids has token id"),
        ([[1, 2]], {}, {"named_ids_by_position": [[1]]}, "1 lists of named ids, but 2 positions"),
        ([[1, 2]], {}, {"start": 3}, "start of its scores is 3"),
        ([[1]], {}, {"mode": "sampled"}, "not sampled"),
        ([[1]], {}, {"temperature": 2}, "mode to tempered"),
    ],
)
def test_bad_input_is_refused_by_name_while_a_stream_goes_on(cluster, prompts, sampling, options, complaint):
    prompt = oracle.random_prompt(4, 12)
    stream = cluster.client.stream(prompt, GREEDY)
    updates = [next(stream)]
    with pytest.raises(InvalidRequestError, match=complaint):
        cluster.client.generate_batch(prompts, Sampling(**sampling), prompt_scores=ScoreOptions(**options))
    tokens = [token for update in [*updates, *stream] for choice in update.choices for token in choice.token_ids]
    assert tokens == oracle.greedy(cluster.model, prompt, 5)


@pytest.mark.parametrize("cp", [1, 3])
def test_a_nan_fails_its_own_request_and_no_other(tiny, tmp_path, monkeypatch, cp):
    """Token 5 has a NaN embedding, and the pools start out full of NaN."""
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    weights = safetensors.torch.load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][5] = torch.nan
    safetensors.torch.save_file(weights, tmp_path / "poisoned")
    (tmp_path / "poisoned").replace(model / "model.safetensors")
    build = KvPool.__init__
    monkeypatch.setattr(KvPool, "__init__", lambda pool, *arguments: (build(pool, *arguments), poison(pool))[0])
    clean, greedy = [token + 10 for token in oracle.random_prompt(60, 13, 300)], {"temperature": 0, "ignore_eos": True}
    with in_process(str(model), cp=cp) as cluster, ThreadPoolExecutor() as threads:
        client, sampling = cluster.client, Sampling(max_tokens=30, logit_bias={5: -100}, **greedy)
        failing = [
            threads.submit(client.score, [*clean[:40], 5, 6]),
            threads.submit(client.generate, [*clean[:20], 5, 6], sampling),
            threads.submit(client.generate, clean[:9], Sampling(max_tokens=9, logit_bias={5: 100}, **greedy)),
        ]
        generation = client.generate(clean, sampling, prompt_scores=FULL, output_scores=FULL)
        for future in failing:
            with pytest.raises(SplitfillError, match="NaN"):
                future.result()
        oracle.assert_generation_matches(generation, tiny("llama"))
        oracle.assert_scores_match(client.score([*clean[:40], 7, 8]), tiny("llama"), [*clean[:40], 7, 8])
        assert cluster.status()["worker_losses"] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler"])
@pytest.mark.slow
def test_unbounded_logits(tmp_path, monkeypatch, compiler):
    """At the context limit and unchunked, the logits of this prompt would take 1.6 GB."""
    monkeypatch.setenv("CC", compiler)
    config = transformers.LlamaConfig(
        vocab_size=100_000,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=4096,
    )
    config.save_pretrained(tmp_path)
    flags = {"random_weights": True, "chunk_tokens": 0, "decode": 0, "prefix_cache": False}
    with processes(str(tmp_path), **flags) as cluster:
        process = Path(f"/proc/{cluster.workers('prefill')[0]['pids'][0]}")

        def peak_bytes(options):
            (process / "clear_refs").write_text("5")
            scores = cluster.client.score(oracle.random_prompt(4096, 0, 100_000), options)
            assert np.isfinite(scores.logprobs[1:]).all()
            return 1024 * int((process / "status").read_text().partition("VmHWM:")[2].split()[0])

        unscored = peak_bytes(ScoreOptions(start=4095, top_k=20, rank=True, entropy=True))
        scored = peak_bytes(ScoreOptions(top_k=20, rank=True, entropy=True))
    assert scored - unscored <= Limits.head_bytes
