"""vLLM's extensions to completions, and its own routes."""

import base64
import io

import numpy as np
import pytest
import transformers

from tests.support import oracle
from tests.support.checkpoints import EOS, MAX_LEN, VOCAB_SIZE
from tests.support.oracle import random_prompt
from tests.support.replies import (
    assert_alike,
    assert_prompt_logprobs,
    events,
    joined_choices,
    ok,
    refusal,
    true_logprobs,
    true_scores,
)


def generate(cluster, token_ids, stream=False, **params):
    body = {"token_ids": token_ids, "sampling_params": params, "stream": stream}
    return cluster.http.post("/inference/v1/generate", json=body)


@pytest.mark.parametrize("top_k", [0, 5, 128])
def test_prompt_logprobs(cluster, top_k):
    prompts = [random_prompt(101, top_k), random_prompt(1, top_k)]
    body = {"prompt": prompts, "prompt_logprobs": top_k, "n": 2, "max_tokens": 3, "seed": 1, "return_token_ids": True}
    plain = ok(cluster.complete(**body))["choices"]
    for choice in plain:
        assert choice["prompt_token_ids"] == prompts[choice["index"] // 2]
        assert_prompt_logprobs(choice["prompt_logprobs"], cluster.model, choice["prompt_token_ids"], top_k)
    for streamed, choice in zip(joined_choices(events(cluster.complete(stream=True, **body))), plain, strict=True):
        assert_prompt_logprobs(streamed.pop("prompt_logprobs"), cluster.model, choice["prompt_token_ids"], top_k)
        assert streamed == {name: value for name, value in choice.items() if name != "prompt_logprobs"}


@pytest.mark.parametrize("start", [0, 50, 59])
def test_scores_begin_after_prompt_logprob_start(cluster, start):
    prompt = random_prompt(60, start)
    body = {"prompt_logprobs": 4, "prompt_logprob_start": start, "echo": True, "logprobs": 1, "max_tokens": 0}
    (choice,) = ok(cluster.complete(prompt=prompt, **body))["choices"]
    assert_prompt_logprobs(choice["prompt_logprobs"], cluster.model, prompt, 4, first=start + 1)
    expected = [None] * (start + 1) + true_scores(cluster.model, prompt)[start + 1 :]
    assert_alike(choice["logprobs"]["token_logprobs"], expected)
    assert all(len(top) <= 2 for top in choice["logprobs"]["top_logprobs"][start + 1 :])


def test_named_ids_at_the_output_and_tokens_as_ids(cluster):
    prompt, named = random_prompt(9, 5), [7, 300, 8]
    body = {"logprobs": 5, "logprob_token_ids": named, "return_tokens_as_token_ids": True, "temperature": 0}
    (choice,) = ok(cluster.complete(prompt=prompt, max_tokens=3, **body))["choices"]
    output = oracle.greedy(cluster.model, prompt, 3)
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in output]
    rows = true_logprobs(cluster.model, prompt + output)[9:-1].tolist()
    expected = [{f"token_id:{i}": row[i] for i in [*named, own]} for row, own in zip(rows, output, strict=True)]
    assert_alike(choice["logprobs"]["top_logprobs"], expected)


def test_what_stopped_a_choice_is_told_and_may_be_kept(cluster):
    the = int(cluster.client.score("dog the").token_ids[-1])

    def ending(token, **body):
        (choice,) = ok(cluster.complete(prompt="a", logit_bias={token: 100}, **body))["choices"]
        return choice["text"], choice["stop_reason"]

    assert ending(the, stop="e t", include_stop_str_in_output=True) == (" the t", "e t")
    assert ending(the, stop_token_ids=[the]) == ("", the)
    assert ending(the, stop_token_ids=[the], include_stop_str_in_output=True) == (" the", the)
    assert ending(EOS) == ("", None)


def test_usage_counts_cache_hits_and_may_stream(cluster):
    body = {"prompt": random_prompt(200, 6), "n": 4, "max_tokens": 5, "ignore_eos": True, "cache_salt": "usage"}
    fresh = ok(cluster.complete(**body))["usage"]
    assert (fresh["prompt_tokens"], fresh["completion_tokens"]) == (200, 20)
    assert fresh["prompt_tokens_details"] == {"cached_tokens": 0}
    options = {"include_usage": True, "continuous_usage_stats": True}
    usages = [chunk["usage"] for chunk in events(cluster.complete(stream=True, stream_options=options, **body))]
    assert usages[-1]["completion_tokens"] == 20
    assert usages[-1]["prompt_tokens_details"]["cached_tokens"] > 100


def test_token_ids_in_and_out(cluster):
    prompt = random_prompt(70, 7)
    params = {"max_tokens": 5, "temperature": 0, "logprobs": 2, "prompt_logprobs": 3, "detokenize": False}
    reply, output = ok(generate(cluster, prompt, **params)), oracle.greedy(cluster.model, prompt, 5)
    assert_prompt_logprobs(reply["prompt_logprobs"], cluster.model, prompt, 3)
    (choice,) = reply["choices"]
    assert (choice["token_ids"], choice["finish_reason"], reply["usage"]["total_tokens"]) == (output, "length", 75)
    content = choice["logprobs"]["content"]
    assert_alike([each["logprob"] for each in content], true_scores(cluster.model, prompt + output)[70:])
    for each, token in zip(content, output, strict=True):
        assert each["top_logprobs"][0] == {"token_id": token, "logprob": each["logprob"], "rank": each["rank"]}
    chunks = events(generate(cluster, prompt, stream=True, **params))
    assert_alike(joined_choices(chunks), [choice])
    streamed = [entry for chunk in chunks for entry in chunk.get("prompt_logprobs", ())]
    assert_prompt_logprobs(streamed, cluster.model, prompt, 3)


@pytest.mark.parametrize("start", [0, 3])
def test_named_ids_for_each_prompt_position(cluster, start):
    prompt = random_prompt(60, 8)
    rows = np.random.default_rng(start).integers(-1, 9, (59 - start, 4))
    params = {"prompt_logprob_token_ids": rows.tolist(), "prompt_logprob_start": start, "max_tokens": 1}
    scores = np.load(io.BytesIO(base64.b64decode(ok(generate(cluster, prompt, **params))["prompt_token_id_logprobs"])))
    expected = np.take_along_axis(true_logprobs(cluster.model, prompt)[start + 1 : -1], rows, axis=1)
    np.testing.assert_allclose(scores, np.where(rows < 0, -np.inf, expected), atol=oracle.TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"prompt_logprob_token_ids": [[1]]}, "must have 2 lists"),
        ({"prompt_logprob_token_ids": [[1], [VOCAB_SIZE]]}, "outside the vocabulary"),
        ({"prompt_logprob_token_ids": [[1], [2]], "stream": True}, "cannot stream"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"prompt_logprobs": 1, "prompt_logprob_start": 3}, "start"),
        ({"extra_args": {"x": 1}}, "extra_args"),
        ({"top_p": "most"}, "sampling_params.top_p"),
    ],
)
def test_bad_sampling_params(cluster, params, cause):
    assert cause in refusal(generate(cluster, [1, 2, 3], **params))


@pytest.mark.parametrize("special", [True, False])
def test_tokenize_and_detokenize_agree_with_transformers(any_cluster, special):
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(any_cluster.model), "the naïve 東京 dog"
    body = {"prompt": text, "add_special_tokens": special, "return_token_strs": True}
    ids = tokenizer.encode(text, add_special_tokens=special)
    names = tokenizer.convert_ids_to_tokens(ids)
    expected = {"count": len(ids), "max_model_len": MAX_LEN, "tokens": ids, "token_strs": names}
    assert ok(any_cluster.http.post("/tokenize", json=body)) == expected
    assert ok(any_cluster.http.post("/detokenize", json={"tokens": ids}))["prompt"].removeprefix("<bos>") == text


def test_tokenizing_nothing_or_nonsense(cluster):
    assert ok(cluster.http.post("/tokenize", json={"prompt": ""}))["tokens"] == []
    assert ok(cluster.http.post("/detokenize", json={"tokens": []})) == {"prompt": ""}
    assert "prompt or messages" in refusal(cluster.http.post("/tokenize", json={}))
    for token in (-1, VOCAB_SIZE, 2**63):
        assert "outside the vocabulary" in refusal(cluster.http.post("/detokenize", json={"tokens": [token]}))
