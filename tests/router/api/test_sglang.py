import numpy as np
import pytest

from tests.support import oracle
from tests.support.checkpoints import EOS, VOCAB_SIZE
from tests.support.oracle import random_prompt
from tests.support.replies import assert_alike, events, ok, refusal, true_logprobs


def generate(cluster, **body):
    return cluster.http.post("/generate", json=body)


def triples(row, ids):
    return [[float(row[token]), int(token), None] for token in ids]


@pytest.mark.parametrize("start", [0, 37, 69, 70])
def test_input_lists_begin_with_a_null_at_their_start(cluster, start):
    prompt = random_prompt(70, start)
    options = {"return_logprob": True, "logprob_start_len": start, "top_logprobs_num": 2, "token_ids_logprob": [4, 3]}
    reply = ok(generate(cluster, input_ids=prompt, sampling_params={"max_new_tokens": 0}, **options))
    meta, rows, scored = reply["meta_info"], true_logprobs(cluster.model, prompt), range(start + 1, 70)
    null = [None] * (start < 70)
    own = [[None, token, None] for token in prompt[start : start + 1]]
    assert_alike(meta["input_token_logprobs"], own + [triples(rows[at], [prompt[at]])[0] for at in scored])
    assert_alike(meta["input_top_logprobs"], null + [triples(rows[at], np.argsort(-rows[at])[:2]) for at in scored])
    assert_alike(meta["input_token_ids_logprobs"], null + [triples(rows[at], [4, 3]) for at in scored])
    assert (reply["text"], reply["output_ids"], meta["output_token_logprobs"]) == ("", [], [])
    assert (meta["finish_reason"], meta["prompt_tokens"]) == ({"type": "length", "length": 0}, 70)


def test_one_list_of_ids_for_each_position(cluster):
    prompt, named = random_prompt(8, 1), [[1, 2], [], [3], [4, 5, 6]]
    options = {"return_logprob": True, "logprob_start_len": 3, "token_ids_logprob_rows": named}
    meta = ok(generate(cluster, input_ids=prompt, sampling_params={"max_new_tokens": 0}, **options))["meta_info"]
    rows = true_logprobs(cluster.model, prompt)[4:-1]
    expected = [triples(row, ids) or None for row, ids in zip(rows, named, strict=True)]
    assert_alike(meta["input_token_ids_logprobs"], [None, *expected])
    assert [token for _, token, _ in meta["input_token_logprobs"]] == prompt[3:]


def test_a_batch_with_options_for_each_prompt(cluster):
    prompts, temperatures = [random_prompt(9, 2), random_prompt(5, 3)], [0.5, 0]
    params = [{"temperature": each, "top_k": 3, "max_new_tokens": 4, "ignore_eos": True} for each in temperatures]
    options = {"return_logprob": True, "logprob_start_len": [-1, 2], "rid": ["a", "b"]}
    replies = ok(generate(cluster, input_ids=prompts, sampling_params=params, **options))
    for reply, prompt, temperature in zip(replies, prompts, temperatures, strict=True):
        output = reply["output_ids"]
        # Tempered but not truncated, and raw when greedy.
        rows = true_logprobs(cluster.model, prompt + output, temperature or 1)[len(prompt) : -1]
        expected = [triples(row, [token])[0] for row, token in zip(rows, output, strict=True)]
        assert_alike(reply["meta_info"]["output_token_logprobs"], expected)
    assert replies[1]["output_ids"] == oracle.greedy(cluster.model, prompts[1], 4)
    metas = [reply["meta_info"] for reply in replies]
    assert [(meta["id"], len(meta["input_token_logprobs"])) for meta in metas] == [("a", 0), ("b", 3)]


def test_streamed_events_are_cumulative(cluster):
    params = {"max_new_tokens": 40, "n": 2, "sampling_seed": 4}
    body = {"text": ["the dog", "fox"], "sampling_params": params, "return_logprob": True, "rid": "r"}
    plain, streamed = ok(generate(cluster, **body)), events(generate(cluster, stream=True, **body))
    assert len(plain) == 4
    for index, reply in enumerate(plain):
        *earlier, last = (event for event in streamed if event["index"] == index)
        assert all(
            reply["text"].startswith(each["text"]) and not each["meta_info"]["finish_reason"] for each in earlier
        )
        reply["meta_info"]["cached_tokens"] = last["meta_info"]["cached_tokens"]
        assert_alike(last, reply | {"index": index})


def test_what_a_trainer_sends(cluster):
    params = {"logit_bias": {EOS: 100}, "no_stop_trim": True, "skip_special_tokens": False, "stop": None, "top_k": -1}
    params |= {"spaces_between_special_tokens": False, "json_schema": None}
    reply = ok(generate(cluster, text="a", sampling_params=params, return_logprob=True, return_text_in_logprobs=True))
    assert (reply["text"], reply["meta_info"]["finish_reason"]) == ("<eos>", {"type": "stop", "matched": EOS})
    assert reply["meta_info"]["output_token_logprobs"][0][1:] == [EOS, "<eos>"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "text or input_ids"),
        ({"text": "a", "input_ids": [1]}, "text or input_ids"),
        ({"text": []}, "number of prompts"),
        ({"text": ["a", "b"], "return_logprob": [True]}, "1 entries for 2 prompts"),
        ({"text": ["a", "b"], "rid": ["a"]}, "1 entries for 2 prompts"),
        ({"text": "a", "sampling_params": {"stop_regex": "a+"}}, "stop_regex"),
        ({"text": "a", "sampling_params": [{"stop_regex": "a+"}]}, "stop_regex"),
        ({"text": "a", "sampling_params": [{"top_p": "high"}]}, "sampling_params.0.top_p: "),
        ({"text": "a", "sampling_params": {"max_tokens": 3}}, "max_tokens"),
        ({"text": "a", "token_ids_logprob_rows": [[1]]}, "logprob_start_len"),
        ({"input_ids": [1], "return_logprob": True, "logprob_start_len": 2}, "start"),
    ],
)
def test_a_bad_request_is_told_why(cluster, body, cause):
    assert cause in refusal(generate(cluster, **body))


@pytest.mark.parametrize("item_first", [False, True])
def test_label_scores_of_text(any_cluster, item_first):
    query, items, labels = "the la", ["zy dog", "", " fox"], [7, 9, 200]
    body = {"query": query, "items": items, "label_token_ids": labels, "item_first": item_first}
    reply = ok(any_cluster.http.post("/v1/score", json=body))
    prompts = [any_cluster.client.score(item + query if item_first else query + item).token_ids for item in items]
    expected = [true_logprobs(any_cluster.model, prompt)[-1, labels].tolist() for prompt in prompts]
    assert_alike(np.log(reply["scores"]).tolist(), expected)
    assert (reply["object"], reply["usage"]["prompt_tokens"]) == ("scoring", sum(map(len, prompts)))


def test_label_scores_of_ids_normalised_for_each_item(cluster):
    query, items, labels = random_prompt(100, 4), [[5], [6, 7]], [[1, 2, 3], [4, 5]]
    body = {"query": query, "items": items, "label_token_ids": labels, "apply_softmax": True, "temperature": 2}
    scores = ok(cluster.http.post("/v1/score", json=body))["scores"]
    for row, item, its_labels in zip(scores, items, labels, strict=True):
        weights = np.exp(true_logprobs(cluster.model, query + item)[-1, its_labels] / 2)
        assert_alike(row, (weights / weights.sum()).tolist())


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"items": []}, "number of items"),
        ({"items": [[1]]}, "both be text"),
        ({"label_token_ids": []}, "empty"),
        ({"label_token_ids": [VOCAB_SIZE]}, "outside the vocabulary"),
        ({"label_token_ids": [[1], [2]]}, "2 lists"),
        ({"temperature": 2}, "apply_softmax"),
    ],
)
def test_bad_label_requests(cluster, body, cause):
    body = {"query": "a", "items": ["b"], "label_token_ids": [1]} | body
    assert cause in refusal(cluster.http.post("/v1/score", json=body))
