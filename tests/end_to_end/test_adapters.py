"""LoRA adapters in a cluster, against PEFT."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import openai
import pytest

from common.engine.engine import Engine
from splitfill import AsyncClient, InvalidRequestError, NotFoundError, Sampling, ScoreOptions
from tests.support import oracle
from tests.support.adapters import write_adapter
from tests.support.bits import bits_of, generation_bits
from tests.support.clusters import in_process, run_async, wait_until

OPTIONS = ScoreOptions(top_k=2, entropy=True)
SCORES = {"prompt_scores": OPTIONS, "output_scores": OPTIONS}
SAMPLED = Sampling(max_tokens=100, n=2, seed=1, ignore_eos=True)
PROMPT = oracle.random_prompt(70, 0)
MIXED = [("a", PROMPT), (None, PROMPT), ("org/b", PROMPT[:2]), ("a", PROMPT[9:20]), ("org/b", PROMPT)]


class Decoding:
    """Watches the steps of decode, and makes them crawl until `released`, so that no stream ends early."""

    def __init__(self, monkeypatch):
        self.released, self.adapters, forward = threading.Event(), set(), Engine.forward

        def watched(engine, sequences, *args, **kwargs):
            if sequences and sequences[0].window_pages:
                self.adapters.add(frozenset(each.adapter for each in sequences))
                self.released.wait(0.3)
            return forward(engine, sequences, *args, **kwargs)

        monkeypatch.setattr(Engine, "forward", watched)


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    """For the oracle, by the name that a request gives."""
    model, folder = tiny("llama-biased"), tmp_path_factory.mktemp("adapters")
    some = {"target_modules": ["v_proj", "up_proj", "down_proj"], "r": 9}
    return {
        None: model,
        "a": write_adapter(folder / "a", model),
        "org/b": write_adapter(folder / "b", model, 1, **some),
    }


@pytest.fixture(scope="module")
def served(folders):
    with in_process(folders[None], cp=3, chunk_tokens=50, allow_updates=True) as cluster:
        load_both(cluster, folders)
        yield cluster


def load_both(cluster, folders):
    cluster.client.load_adapter("a", folders["a"])
    body = {"lora_name": "org/b", "lora_path": folders["org/b"]}
    cluster.http.post("/v1/load_lora_adapter", json=body).raise_for_status()


def assert_a_mixed_batch_is_right(cluster, folders, decoding, together):
    """`together` is how many different adapters, or none, one rank's step must come to hold."""
    client = cluster.client
    client.pause("keep")
    with ThreadPoolExecutor(len(MIXED)) as threads:
        calls = [threads.submit(client.generate, prompt, SAMPLED, **SCORES, model=name) for name, prompt in MIXED]
        wait_until(lambda: cluster.status()["requests"] == len(MIXED))
        client.resume()
        wait_until(lambda: any(len(step) >= together for step in list(decoding.adapters)))
        decoding.released.set()
    for (name, prompt), call in zip(MIXED, calls, strict=True):
        oracle.assert_generation_matches(mixed := call.result(), folders[name])
        client.flush_cache()
        choice = mixed.choices[1]
        alone = client.score(prompt + choice.token_ids.tolist(), replace(OPTIONS, start=len(prompt)), model=name)
        assert bits_of(alone) == bits_of(choice.scores)
        client.flush_cache()
        assert bits_of(client.score(prompt, OPTIONS, model=name)) == bits_of(mixed.prompt_scores)


def test_a_mixed_batch_matches_peft_and_has_the_bits_of_each_rescoring(served, folders, monkeypatch):
    assert_a_mixed_batch_is_right(served, folders, Decoding(monkeypatch), together=3)


def test_rows_keep_their_adapters_on_the_way_to_divided_mlps(folders, monkeypatch):
    flags = {"cp": 2, "decode_ranks": 2, "shard_weights": True, "chunk_tokens": 100, "allow_updates": True}
    with in_process(folders[None], **flags) as cluster:
        load_both(cluster, folders)
        assert_a_mixed_batch_is_right(cluster, folders, Decoding(monkeypatch), together=2)


@pytest.mark.parametrize(
    ("family", "targets", "flags"),
    [
        ("llama", "all-linear", {"cp": 4, "shard_weights": True}),  # a rank has no share of the MLPs
        ("qwen3-next", ["in_proj_qkvz", "q_proj", "shared_expert.down_proj"], {"cp": 2, "shard_weights": True}),
        ("deepseek", ["q_b_proj", "kv_b_proj", "wk"], {"cp": 3}),
        ("gpt2", "all-linear", {"cp": 3, "model_impl": "transformers"}),
    ],
    ids=["empty-share", "recurrent", "mla", "hosted"],
)
def test_other_layers_on_ranks_with_and_without_rows(tiny, tmp_path, family, targets, flags):
    folder = write_adapter(tmp_path, tiny(family), target_modules=targets)
    with in_process(tiny(family), allow_updates=True, **flags) as cluster:
        cluster.client.load_adapter("a", folder)
        for prompt in PROMPT[:1], PROMPT:
            generation = cluster.client.generate(prompt, replace(SAMPLED, max_tokens=5), **SCORES, model="a")
            oracle.assert_generation_matches(generation, folder)


def test_the_prefix_cache_keeps_adapters_apart(served, folders):
    prompt, more = oracle.random_prompt(200, 1), ScoreOptions(top_k=30)  # more than is stored, so the head runs again
    served.client.flush_cache()
    for options, cached in (OPTIONS, False), (OPTIONS, True), (more, True):
        for name, folder in folders.items():
            scores = served.client.score(prompt, options, model=name)
            oracle.assert_scores_match(scores, folder, prompt)
            assert (scores.usage.cached_tokens > 0) == cached


def test_an_adapter_is_replaced_under_an_open_stream(served, folders, tmp_path, monkeypatch):
    client, decoding, sampling = served.client, Decoding(monkeypatch), replace(SAMPLED, n=1)
    old, new = (write_adapter(tmp_path / str(seed), folders[None], seed) for seed in (3, 4))
    client.load_adapter("policy", old)
    with ThreadPoolExecutor(2) as threads:
        base, policy = (threads.submit(client.generate, PROMPT, sampling, **SCORES, model=n) for n in (None, "policy"))
        wait_until(lambda: any(len(step) == 2 for step in list(decoding.adapters)))
        client.load_adapter("policy", new)
        decoding.released.set()
    (choice,) = policy.result().choices
    tokens = PROMPT + choice.token_ids.tolist()
    for (_, start, end), folder in zip(choice.weight_versions, [old, new], strict=True):
        expected = oracle.logits(folder, tokens).log_softmax(1)[len(PROMPT) - 1 : -1, choice.token_ids].diag()
        np.testing.assert_allclose(choice.scores.logprobs[start:end], expected[start:end], atol=oracle.TOLERANCE)
    assert generation_bits(base.result()) == generation_bits(client.generate(PROMPT, sampling, **SCORES))
    oracle.assert_scores_match(client.score(PROMPT, model="policy"), new, PROMPT)
    client.unload_adapter("policy")


def test_an_unloaded_adapter_finishes_its_stream_and_takes_no_other(served, folders, tmp_path, monkeypatch):
    client, decoding, folder = served.client, Decoding(monkeypatch), write_adapter(tmp_path, folders[None], 2)
    client.load_adapter("old", folder)
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(client.generate, PROMPT, SAMPLED, **SCORES, model="old")
        wait_until(lambda: decoding.adapters)
        served.http.post("/v1/unload_lora_adapter", json={"lora_name": "old"}).raise_for_status()
        assert "old" not in client.describe().adapters
        with pytest.raises(NotFoundError):
            client.score(PROMPT, model="old")
        decoding.released.set()
    assert [len(choice.token_ids) for choice in call.result().choices] == [SAMPLED.max_tokens] * 2
    oracle.assert_generation_matches(call.result(), folder)


def test_an_adapter_that_is_refused_leaves_the_old_one_serving(served, folders, tmp_path):
    with pytest.raises(InvalidRequestError, match="DoRA"):
        served.client.load_adapter("a", write_adapter(tmp_path, folders[None], use_dora=True))
    oracle.assert_scores_match(served.client.score(PROMPT[5:], model="a"), folders["a"], PROMPT[5:])


def test_both_clients_choose_an_adapter(served, folders):
    async def continuation():
        async with AsyncClient(served.grpc_address) as client:
            return (await client.score_continuations(PROMPT[:9], [PROMPT[9:12]], model="a"))[0]

    expected = oracle.logits(folders["a"], PROMPT[:12]).log_softmax(1)
    (labels,) = served.client.score_labels(PROMPT[:9], [PROMPT[9:12]], [5, 6], model="a")
    np.testing.assert_allclose(labels.logprobs, expected[-1, [5, 6]], atol=oracle.TOLERANCE)
    np.testing.assert_allclose(run_async(continuation()).logprobs, expected[8:11, PROMPT[9:12]].diag(), atol=1e-3)
    assert {"a", "org/b"} <= set(served.client.describe().adapters)
    with pytest.raises(NotFoundError, match=r"'c' is not served here.*'a' or 'org/b'"):
        served.client.score_continuations(PROMPT, [[5]], model="c")


def test_every_dialect_chooses_an_adapter_and_repeats_its_name(served, folders):
    def post(path, **body):
        return served.http.post(path, json=body).raise_for_status().json()

    def assert_next(logprob, name, prompt, token):
        assert logprob == pytest.approx(oracle.logits(folders[name], prompt)[-1].log_softmax(0)[token].item(), abs=1e-3)

    reply = post("/v1/completions", model="a", prompt=PROMPT, max_tokens=0, echo=True, logprobs=0)
    assert_next(reply["choices"][0]["logprobs"]["token_logprobs"][-1], reply["model"], PROMPT[:-1], PROMPT[-1])

    messages = [{"role": "user", "content": "hello"}]
    reply = post(
        "/v1/chat/completions", model="a", messages=messages, max_tokens=1, logprobs=True, return_token_ids=True
    )
    (choice,), prompt = reply["choices"], post("/tokenize", model="a", messages=messages)["tokens"]
    assert_next(choice["logprobs"]["content"][0]["logprob"], reply["model"], prompt, choice["token_ids"][0])

    params = {"max_tokens": 1, "logprobs": 0}
    reply = post("/inference/v1/generate", model="org/b", token_ids=PROMPT, sampling_params=params)
    (choice,) = reply["choices"]
    assert_next(choice["logprobs"]["content"][0]["logprob"], reply["model"], PROMPT, choice["token_ids"][0])

    reply = post("/v1/score", model="a", query=PROMPT[:9], items=[PROMPT[9:]], label_token_ids=[5])
    assert_next(np.log(reply["scores"][0][0]), reply["model"], PROMPT, 5)

    body = {"input_ids": [PROMPT] * 3, "sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
    for lora_path, names in (list(folders), list(folders)), ("a", ["a"] * 3):
        for name, reply in zip(names, post("/generate", lora_path=lora_path, **body), strict=True):
            ((logprob, token, _),) = reply["meta_info"]["output_token_logprobs"]
            assert_next(logprob, name, PROMPT, token)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"model": "c", "prompt": [5]}),
        ("/generate", {"lora_path": ["a", "c"], "input_ids": [[5], [6]]}),
        ("/v1/score", {"model": "c", "query": [5], "items": [[6]], "label_token_ids": [7]}),
        ("/detokenize", {"model": "c", "tokens": [5]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unknown_name_gets_a_404_with_those_that_are_served(served, path, body):
    reply = served.http.post(path, json=body)
    assert reply.status_code == 404 and f"{served.model!r} or 'a' or 'org/b'" in reply.json()["error"]["message"]


def test_sglangs_scores_take_any_name_only_where_it_cannot_be_an_adapters(cluster):
    body = {"model": "policy", "query": [5], "items": [[6]], "label_token_ids": [7]}
    assert cluster.http.post("/v1/score", json=body).json()["model"] == cluster.model
    with in_process(cluster.model, allow_updates=True, decode=0) as updatable:
        assert updatable.http.post("/v1/score", json=body).status_code == 404


def test_openais_client_lists_adapters_under_their_parent(served):
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{served.http_url}/v1", api_key="unused", http_client=http) as client:
        cards = [(card.id, card.parent) for card in client.models.list()]
        assert cards[:3] == [(served.model, None), ("a", served.model), ("org/b", served.model)]
        assert client.models.retrieve("org/b").id == "org/b"
