"""Warm equals cold, and the work that the cache claims to save is not done."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from common.engine.engine import Engine
from common.engine.sampling.head import Head
from splitfill import InvalidRequestError, Sampling, ScoreOptions
from tests.support import oracle
from tests.support.clusters import in_process

FULL = ScoreOptions(top_k=5, rank=True, entropy=True)


@pytest.fixture(scope="module", params=[(1, False), (3, True)], ids=["1 rank", "3 ranks, overlapped"])
def cached(tiny, request):
    with in_process(tiny("llama"), cp=request.param[0], overlap=request.param[1], chunk_tokens=40) as cluster:
        yield cluster


@pytest.fixture
def work(monkeypatch):
    """work() gives the rows that went through the layers and through the head since the last call."""
    calls, forward, launch = [], Engine.forward, Head.launch

    def counted_forward(engine, sequences, tokens, *rest):
        calls.append(Counter(layers=len(tokens)))
        return forward(engine, sequences, tokens, *rest)

    def counted_launch(head, hidden, tokens, readouts):
        calls.append(Counter(head=sum(len(readout.rows) for readout in readouts)))
        return launch(head, hidden, tokens, readouts)

    monkeypatch.setattr(Engine, "forward", counted_forward)
    monkeypatch.setattr(Head, "launch", counted_launch)

    def take():
        total = sum(calls, Counter())
        calls.clear()
        return total["layers"], total["head"]

    return take


def test_a_branch_at_every_offset(cached):
    stem = oracle.random_prompt(101, 0)
    assert cached.client.score(stem, FULL).usage.cached_tokens == 0
    for offset in range(1, 101):
        prompt = [*stem[:offset], stem[offset] % 300 + 1, *oracle.random_prompt(1 + offset % 9, offset)]
        scores = cached.client.score(prompt, FULL)
        assert scores.usage.cached_tokens == offset
        oracle.assert_scores_match(scores, cached.model, prompt)
    oracle.assert_scores_match(cached.client.score(stem, FULL), cached.model, stem)


def test_a_repeat_costs_nothing_and_other_scores_cost_the_head_only(cached, work):
    prompt, client = oracle.random_prompt(201, 1), cached.client
    cold = client.score(prompt, FULL)
    assert work() == (200, 200)
    warm = client.score(prompt, ScoreOptions(top_k=2, rank=True))
    assert work() == (0, 0) and warm.usage.cached_tokens == 200
    assert warm.top_logprobs.tobytes() == cold.top_logprobs[:, :2].tobytes()
    for options, arguments in [
        (ScoreOptions(mode="tempered", temperature=2), {"temperature": 2}),
        (ScoreOptions(named_ids=[4, 2]), {"named_ids": [4, 2]}),
        (ScoreOptions(top_k=30), {}),
    ]:
        oracle.assert_scores_match(client.score(prompt, options), cached.model, prompt, **arguments)
        assert work() == (0, 200)
    oracle.assert_scores_match(client.score(prompt, ScoreOptions(top_k=20)), cached.model, prompt)
    assert work() == (0, 0)


def test_generating_and_scoring_serve_each_other(cached):
    prompt, sampling = oracle.random_prompt(77, 2), Sampling(max_tokens=9, temperature=0, ignore_eos=True)
    first = cached.client.generate(prompt, sampling)
    whole = prompt + first.choices[0].token_ids.tolist()
    for start in (77, 0):
        oracle.assert_scores_match(cached.client.score(whole, ScoreOptions(start=start, top_k=2)), cached.model, whole)
    again = cached.client.generate(prompt, sampling, prompt_scores=FULL, output_scores=FULL)
    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, 77)
    assert again.choices[0].token_ids.tolist() == whole[77:]
    oracle.assert_generation_matches(again, cached.model)


def test_continuations_compute_their_context_once(cached, work):
    context = oracle.random_prompt(90, 3)
    best = oracle.greedy(cached.model, context, 4)
    endings = [best, [best[0] % 300 + 1, 6, 7], [best[0] % 300 + 2]]
    results = cached.client.score_continuations(context, endings)
    assert work()[0] == 90 + 3 + 2
    assert [result.greedy for result in results] == [True, False, False]
    for ending, result in zip(endings, results, strict=True):
        expected = oracle.logits(cached.model, context + ending).log_softmax(1)[89:-1][range(len(ending)), ending]
        assert result.token_ids.tolist() == ending
        np.testing.assert_allclose(result.logprobs, expected, atol=oracle.TOLERANCE)
        assert result.total_logprob == pytest.approx(float(result.logprobs.sum()))


@pytest.mark.parametrize("labels", [[8, 9], [[8, 9], [3], [5, 6, 7]]])
def test_labels(cached, labels):
    context, items = oracle.random_prompt(50, 4), [[1, 2, 3], [], [4]]
    per_item = labels if isinstance(labels[0], list) else [labels] * 3
    for item, own, result in zip(items, per_item, cached.client.score_labels(context, items, labels), strict=True):
        logits = oracle.logits(cached.model, context + item)[-1]
        np.testing.assert_allclose(result.logprobs, logits.log_softmax(0)[own], atol=oracle.TOLERANCE)
        np.testing.assert_allclose(result.probabilities, logits[own].softmax(0), atol=oracle.TOLERANCE)
        assert result.usage.prompt_tokens == 50 + len(item)


def test_items_as_text_and_bad_items(cluster):
    client = cluster.client
    (result,) = client.score_continuations("the quick", [" brown fox"])
    np.testing.assert_allclose(
        result.logprobs, client.score("the quick brown fox").logprobs[-len(result.logprobs) :], atol=1e-4
    )
    for call, complaint in [
        (lambda: client.score_continuations("a", []), "number of items is 0"),
        (lambda: client.score_continuations("a", ["b", ""]), "Item 1 is empty"),
        (lambda: client.score_continuations("", ["b"]), "context is empty"),
        (lambda: client.score_labels("a", ["b"], [9999]), "token id 9999"),
        (lambda: client.score_labels("a", ["b"], []), "label ids is empty"),
        (lambda: client.score_labels("a", ["b"], [[1], [2]]), "2 lists of label ids for 1 items"),
    ]:
        with pytest.raises(InvalidRequestError, match=complaint):
            call()


def test_salts_and_flushing(cached):
    def cached_tokens(salt):
        return cached.client.score(oracle.random_prompt(41, 5), cache_salt=salt).usage.cached_tokens

    assert [cached_tokens(salt) for salt in ("a", "b", "", "a")] == [0, 0, 0, 40]
    cached.client.flush_cache()
    assert [cached_tokens("a"), cached_tokens("a")] == [0, 40]
    assert cached.http.post("/flush_cache").is_success
    body = {"prompt": oracle.random_prompt(41, 5), "max_tokens": 1, "cache_salt": "a"}
    usages = [cached.complete(**body).json()["usage"]["prompt_tokens_details"] for _ in range(2)]
    assert usages == [{"cached_tokens": 0}, {"cached_tokens": 41}]


def test_turned_off(tiny):
    with in_process(tiny("llama"), prefix_cache=False) as cluster:
        assert [cluster.client.score([1, 2, 3] * 20).usage.cached_tokens for _ in range(2)] == [0, 0]
        for _ in range(2):
            cluster.client.generate([1, 2, 3] * 20, Sampling(max_tokens=3, ignore_eos=True))
        status = cluster.status()
        assert not status["kv_saved_bytes"] and not any(worker["kv_pages_cached"] for worker in status["workers"])


def test_each_context_finds_its_group_again(tiny):
    contexts = [oracle.random_prompt(128, seed) for seed in range(6)]
    with in_process(tiny("llama"), prefill=2, decode=0) as cluster:
        for ending, expected in [([1, 2], 0), ([3, 4], 128)]:
            usages = [cluster.client.score(context + ending).usage for context in contexts]
            assert [usage.cached_tokens for usage in usages] == [expected] * 6
            contexts.reverse()
        cluster.wait_until_idle()
        assert all(group["kv_pages_cached"] for group in cluster.workers("prefill"))


@pytest.mark.parametrize("cp", [1, 3])
def test_under_eviction_retraction_and_abort(tiny, cp):
    stems = [oracle.random_prompt(100, seed) for seed in range(4)]
    with in_process(tiny("llama"), cp=cp, kv_tokens=288, chunk_tokens=32, overlap=cp == 1) as cluster:

        def run(seed):
            chance = random.Random(seed)
            prompt = chance.choice(stems)[: chance.randint(1, 100)] + oracle.random_prompt(chance.randint(0, 9), seed)
            sampling = Sampling(max_tokens=chance.choice([0, 1, 70]), seed=seed, ignore_eos=True)
            if seed % 5 == 0:
                stream = cluster.client.stream(prompt, sampling, prompt_scores=FULL)
                next(stream)
                stream.close()
            return cluster.client.generate(prompt, sampling, prompt_scores=FULL, output_scores=FULL)

        with ThreadPoolExecutor(12) as threads:
            generations = list(threads.map(run, range(48)))
        assert cluster.status()["retractions"] and sum(each.usage.cached_tokens for each in generations) > 200
        for generation in generations:
            oracle.assert_generation_matches(generation, cluster.model)
