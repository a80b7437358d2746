import json

import pytest
import transformers

from router.text.messages import for_template
from tests.support import oracle
from tests.support.checkpoints import BOS, EOS
from tests.support.replies import assert_alike, assert_prompt_logprobs, events, joined_choices, ok, refusal, true_scores

MESSAGES = [{"role": "system", "content": "the dog"}, {"role": "user", "content": "hello 東京 "}]


def chat(cluster, **body):
    return cluster.http.post("/v1/chat/completions", json={"messages": MESSAGES} | body)


def templated(model, **arguments):
    return transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(MESSAGES, **arguments)["input_ids"]


def test_the_openai_client(cluster, openai_client):
    body = {"model": cluster.model, "messages": MESSAGES, "max_completion_tokens": 6, "temperature": 0}
    reply = openai_client.chat.completions.create(**body, logprobs=True, top_logprobs=3)
    prompt = templated(cluster.model, add_generation_prompt=True)
    expected = true_scores(cluster.model, prompt + oracle.greedy(cluster.model, prompt, 6))[len(prompt) :]
    (choice,) = reply.choices
    assert_alike([each.logprob for each in choice.logprobs.content], expected)
    assert all(
        len(each.top_logprobs) == 3 and each.top_logprobs[0].token == each.token for each in choice.logprobs.content
    )
    assert (choice.message.role, choice.finish_reason, reply.usage.prompt_tokens) == (
        "assistant",
        "length",
        len(prompt),
    )
    with openai_client.chat.completions.stream(**body, stream_options={"include_usage": True}) as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == choice.message.content
        assert stream.current_completion_snapshot.usage.completion_tokens == 6


@pytest.mark.parametrize("ending", [{}, {"stop": ["\ufffd\ufffd", "e"]}, {"logit_bias": {EOS: 100}, "min_tokens": 4}])
def test_bytes_join_to_the_message_streamed_or_not(any_cluster, ending):
    body = {"n": 3, "seed": 2, "max_tokens": 30, "logprobs": True, "return_token_ids": True} | ending
    plain = ok(chat(any_cluster, **body))["choices"]
    for choice in plain:
        content = choice["logprobs"]["content"]
        joined = bytes(byte for each in content for byte in each["bytes"])
        assert joined.decode(errors="replace") == choice["message"]["content"]
        assert [each["top_logprobs"] for each in content] == [[]] * len(choice["token_ids"])
        choice["delta"] = choice.pop("message")
    assert_alike(joined_choices(events(chat(any_cluster, stream=True, **body))), plain)


def test_prompt_logprobs_are_at_the_top_and_bos_comes_once(bos_cluster):
    body = {"prompt_logprobs": 2, "return_token_ids": True, "max_tokens": 2}
    reply, prompt = ok(chat(bos_cluster, **body)), templated(bos_cluster.model, add_generation_prompt=True)
    assert (reply["prompt_token_ids"], prompt.count(BOS)) == (prompt, 1)
    assert_prompt_logprobs(reply["prompt_logprobs"], bos_cluster.model, prompt, 2)
    chunks = events(chat(bos_cluster, stream=True, **body))
    assert chunks[0]["prompt_token_ids"] == prompt
    streamed = [entry for chunk in chunks for entry in chunk.get("prompt_logprobs", ())]
    assert_prompt_logprobs(streamed, bos_cluster.model, prompt, 2)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"add_generation_prompt": False}, {}),
        ({"continue_final_message": True}, {"continue_final_message": True}),
        ({"chat_template_kwargs": {"mood": " lazy"}}, {"add_generation_prompt": True, "mood": " lazy"}),
    ],
)
def test_the_template_renders_as_in_transformers(any_cluster, ours, theirs):
    in_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in MESSAGES]
    reply = ok(any_cluster.http.post("/tokenize", json={"messages": in_parts} | ours))
    assert reply["tokens"] == templated(any_cluster.model, **theirs)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": []}, "no messages"),
        ({"messages": [{"content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "cat", "content": "a"}]}, "There is no role cat"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "Only text"),
        ({"messages": [{"role": "user", "text": "a"}]}, "has no content"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "exclude each other"),
    ],
)
def test_a_bad_request_is_told_why(cluster, body, cause):
    assert cause in refusal(chat(cluster, **body))


@pytest.mark.parametrize(
    ("arguments", "parsed"),
    [('{"a": 1}', True), ("[" * 300 + "]" * 300, True), ('"\\ud800"', False)],
    ids=["plain", "deep", "half a character"],
)
def test_a_tool_calls_arguments_reach_the_template_parsed_or_as_they_are(arguments, parsed):
    message = for_template({"role": "assistant", "tool_calls": [{"function": {"arguments": arguments}}]})
    assert message["tool_calls"][0]["function"]["arguments"] == (json.loads(arguments) if parsed else arguments)
