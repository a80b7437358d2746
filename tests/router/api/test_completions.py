from itertools import accumulate

import openai
import pytest

from tests.support import oracle
from tests.support.checkpoints import EOS, MAX_LEN, VOCAB_SIZE
from tests.support.oracle import random_prompt
from tests.support.replies import assert_alike, events, joined_choices, ok, refusal, true_logprobs, true_scores


def choices(cluster, stream=False, **body):
    response = cluster.complete(stream=stream, **body)
    return joined_choices(events(response)) if stream else ok(response)["choices"]


def assert_text_is_exact(choice):
    logprobs = choice["logprobs"]
    assert "".join(logprobs["tokens"]) == choice["text"]
    assert logprobs["text_offset"] == list(accumulate(map(len, logprobs["tokens"]), initial=0))[:-1]
    assert len({len(column) for column in logprobs.values()}) == 1


def test_echo_scores_every_position(cluster, openai_client):
    prompt = random_prompt(130, 1)
    reply = openai_client.completions.create(
        model=cluster.model, prompt=prompt, echo=True, logprobs=3, max_tokens=4, temperature=0
    )
    sequence = prompt + oracle.greedy(cluster.model, prompt, 4)
    logprobs = reply.choices[0].logprobs
    assert_alike(logprobs.token_logprobs, true_scores(cluster.model, sequence))
    assert logprobs.top_logprobs[0] is None
    for top, row in zip(logprobs.top_logprobs[1:], true_logprobs(cluster.model, sequence)[1:], strict=False):
        assert_alike(list(top.values())[:3], sorted(row.tolist(), reverse=True)[:3])
    for own, top in zip(logprobs.token_logprobs[130:], logprobs.top_logprobs[130:], strict=True):
        assert own == max(top.values())  # lm-eval's test for a greedy token
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (130, 4, 134)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("text", ["你好，世界", "naïve 東京 🦊", " two  spaces\n", "a<eos>b"])
def test_echoed_tokens_join_to_the_prompt(any_cluster, text, stream):
    (choice,) = choices(any_cluster, stream, prompt=text, echo=True, logprobs=20, max_tokens=0)
    assert choice["text"] == text
    assert_text_is_exact(choice)
    assert {len(top) for top in choice["logprobs"]["top_logprobs"][1:]} <= {20, 21}


def test_a_stream_joins_to_the_plain_reply(any_cluster):
    body = {"prompt": ["the dog 東", "hello"], "n": 2, "echo": True, "logprobs": 2, "max_tokens": 20, "seed": 3}
    plain = choices(any_cluster, **body)
    assert_alike(choices(any_cluster, stream=True, **body), plain)
    assert [choice["index"] for choice in plain] == [0, 1, 2, 3]
    for choice in plain:
        assert choice["text"].startswith(body["prompt"][choice["index"] // 2])
        assert_text_is_exact(choice)


def test_the_openai_client_streams_with_usage(cluster, openai_client):
    body = {"model": cluster.model, "prompt": "the lazy", "max_tokens": 9, "temperature": 0}
    plain = openai_client.completions.create(**body)
    *chunks, last = openai_client.completions.create(**body, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == plain.choices[0].text
    assert (last.choices, last.usage.total_tokens) == ([], plain.usage.total_tokens)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_that_starts_inside_a_token(any_cluster, stream):
    the = int(any_cluster.client.score("dog the").token_ids[-1])
    body = {"prompt": "dog", "logit_bias": {the: 100}, "logprobs": 1, "max_tokens": 9}
    (choice,) = choices(any_cluster, stream, stop="he t", **body)
    assert (choice["logprobs"]["tokens"], choice["finish_reason"]) == ([" t", ""], "stop")
    assert_text_is_exact(choice)
    (choice,) = choices(any_cluster, stream, stop="the", **body)
    assert (choice["logprobs"]["tokens"], choice["finish_reason"]) == ([" "], "stop")


def test_eos_as_first_token_keeps_its_entry_and_min_tokens_delays_it(cluster):
    body = {"prompt": [5, 6, 7], "logit_bias": {EOS: 100}, "logprobs": 1, "echo": True, "max_tokens": 8}
    (choice,) = choices(cluster, **body)
    assert choice["finish_reason"] == "stop"
    assert_alike(choice["logprobs"]["token_logprobs"], true_scores(cluster.model, [5, 6, 7, EOS]))
    assert ok(cluster.complete(min_tokens=3, **body))["usage"]["completion_tokens"] == 4


def test_choices_of_neighbouring_seeds_differ(cluster):
    body = {"prompt": [9], "n": 2, "max_tokens": 12, "ignore_eos": True}
    seven, again, eight = ([c["text"] for c in choices(cluster, seed=seed, **body)] for seed in (7, 7, 8))
    assert seven == again
    assert len({*seven, *eight}) == 4


@pytest.mark.parametrize("length", [1, 2, MAX_LEN])
def test_max_tokens_0_generates_nothing(cluster, length):
    prompt = random_prompt(length, 2)
    reply = ok(cluster.complete(prompt=prompt, echo=True, logprobs=0, max_tokens=0))
    assert reply["usage"]["completion_tokens"] == 0
    assert reply["choices"][0]["finish_reason"] == "length"
    assert_alike(reply["choices"][0]["logprobs"]["token_logprobs"], true_scores(cluster.model, prompt))
    (silent,) = choices(cluster, prompt=prompt, logprobs=0, max_tokens=0)
    assert (silent["text"], silent["logprobs"]["tokens"]) == ("", [])


def test_prompt_scores_ignore_sampling_and_json_stays_strict(cluster):
    prompt = random_prompt(20, 3)
    body = {"temperature": 0.3, "top_k": 1, "repetition_penalty": 2, "logprobs_mode": "processed_logprobs"}
    (choice,) = choices(cluster, prompt=prompt, echo=True, logprobs=2, max_tokens=1, **body)
    assert_alike(choice["logprobs"]["token_logprobs"], [*true_scores(cluster.model, prompt), 0.0])
    assert list(choice["logprobs"]["top_logprobs"][-1].values()) == [0, -9999]


def test_ids_beyond_the_tokenizer_render(cluster):
    (choice,) = choices(cluster, prompt=[5, VOCAB_SIZE - 1], echo=True, logprobs=0, max_tokens=0)
    assert list(choice["logprobs"]["top_logprobs"][1]) == [f"token_id:{VOCAB_SIZE - 1}"]


def test_defaults_that_clients_send_change_nothing(cluster):
    defaults = {"suffix": None, "best_of": 1, "use_beam_search": False, "stop": "", "user": "me", "logit_bias": {}}
    defaults |= {"early_stopping": False, "truncation_side": "left", "kv_transfer_params": {}, "top_k": -1}
    body = {"prompt": "dog", "temperature": 0, "n": 2}
    assert choices(cluster, **body, **defaults) == choices(cluster, **body)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "no prompts"),
        ({"prompt": [[1], []]}, "Prompt 1 is empty"),
        ({"prompt": None}, "prompt must be"),
        ({"prompt": [1, "a"]}, "prompt must be"),
        ({"prompt": [1.5]}, "prompt must be"),
        ({"prompt": [VOCAB_SIZE]}, "outside the vocabulary"),
        ({"prompt": [-1]}, "outside the vocabulary"),
        ({"prompt": [2**63]}, "far outside the vocabulary"),
        ({"prompt": [1] * (MAX_LEN + 1)}, "--max-model-len"),
        ({"max_tokens": MAX_LEN}, "lower max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"logprobs": VOCAB_SIZE + 1}, "logprobs"),
        ({"min_tokens": 17}, "max_tokens is 16"),
        ({"n": 0}, "n is 0"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"stop": [""]}, "stop string"),
        ({"suffix": "x"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"guided_regex": "a+"}, "guided_regex"),
    ],
)
def test_a_bad_request_is_told_why(cluster, body, cause):
    assert cause in refusal(cluster.complete(**{"prompt": [1]} | body))


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}'])
def test_a_body_that_is_no_json_object(cluster, content):
    assert "JSON" in refusal(cluster.http.post("/v1/completions", content=content))


def test_the_openai_client_gets_its_own_errors(cluster, openai_client):
    with pytest.raises(openai.NotFoundError, match="is not served here"):
        openai_client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.BadRequestError, match="empty"):
        openai_client.completions.create(model=cluster.model, prompt="", stream=True)
