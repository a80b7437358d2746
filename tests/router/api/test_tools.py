"""Tools and reasoning through OpenAI's client, on random models that have each format's markers and chat template."""

import contextlib
import json
import shutil

import jsonschema
import openai
import pytest
from pydantic import BaseModel

from splitfill import Sampling
from tests.support.chat_formats import FAMILIES, TOOLS, Trip, source_of, tokenizer_of
from tests.support.checkpoints import edited, write_checkpoint, write_tokenizer
from tests.support.clusters import in_process

QUESTION = [{"role": "user", "content": "Where to?"}]


class Answer(BaseModel):
    direct: bool


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tools"), "llama", max_position_embeddings=8192)


@contextlib.contextmanager
def served(weights, folder, name, special):
    """OpenAI's chat, and the cluster. A bias keeps the model from reasoning for long, and from stopping."""
    tokenizer, model = tokenizer_of(name, special), str(shutil.copytree(weights, folder / "model"))
    write_tokenizer(model, tokenizer, chat_template=source_of(name), eos_token=FAMILIES[name].stop, bos_token="<eos>")
    with in_process(model, kv_tokens=16384, allow_updates=True) as cluster:
        http = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=f"{cluster.http_url}/v1", api_key="no", max_retries=0, http_client=http) as client:
            ends = filter(None, map(tokenizer.token_to_id, ("</think>", "<channel|>", "<|end|>")))
            asked = {"model": model, "messages": QUESTION, "seed": 1, "logit_bias": dict.fromkeys(map(str, ends), 5)}
            yield client.chat.completions, asked, cluster


@pytest.fixture(scope="module")
def thinker(weights, tmp_path_factory):
    with served(weights, tmp_path_factory.mktemp("thinker"), "qwen3.5", special=False) as all_three:
        yield all_three


def essence(choice):
    message, calls = choice.message, choice.message.tool_calls or ()
    made = [(call.function.name, call.function.arguments) for call in calls]
    scores = [(each.token, each.logprob) for each in choice.logprobs.content]
    return getattr(message, "reasoning_content", None), message.content or None, made, choice.finish_reason, scores


@pytest.mark.parametrize("name", FAMILIES)
def test_a_forced_call_is_valid_and_the_same_when_streamed(weights, tmp_path, name):
    with served(weights, tmp_path, name, special=name in ("llama3", "gemma4", "gpt-oss")) as (chat, asked, _):
        choice = {"type": "function", "function": {"name": "trip"}}
        asked |= {"tools": TOOLS, "tool_choice": choice, "n": 2, "logprobs": True}
        reply = chat.create(**asked)
        for each in reply.choices:
            [call] = each.message.tool_calls
            jsonschema.validate(json.loads(call.function.arguments), Trip.model_json_schema())
            assert (call.function.name, each.message.content, each.finish_reason) == ("trip", None, "tool_calls")
        assert sum(len(each.logprobs.content) for each in reply.choices) == reply.usage.completion_tokens
        with chat.stream(**asked) as stream:
            assert list(map(essence, stream.get_final_completion().choices)) == list(map(essence, reply.choices))


def test_a_streamed_tool_loop_with_parallel_calls(thinker):
    chat, asked, cluster = thinker
    messages, tools, counts, ids = [*QUESTION], [openai.pydantic_function_tool(Answer)], [], []
    line_end = str(tokenizer_of("qwen3.5", False).token_to_id("Ċ"))
    asked = asked | {"logit_bias": dict.fromkeys(asked["logit_bias"], 2) | {line_end: 2}}
    for seed in range(12):
        with chat.stream(**asked | {"messages": messages, "seed": seed}, tools=tools, tool_choice="required") as stream:
            message = stream.get_final_completion().choices[0].message
        assert all(isinstance(call.function.parsed_arguments, Answer) for call in message.tool_calls)
        counts.append(len(message.tool_calls))
        messages.append(message)
        for call in message.tool_calls:  # ids are random, so in the prompt they would undo the seed
            messages.append({"role": "tool", "tool_call_id": call.id, "content": f"Result {len(ids)}."})
            ids.append(call.id)
        if len(counts) >= 3 and max(counts) > 1:
            break
    reply = chat.create(
        **asked | {"messages": messages}, tools=tools, max_tokens=1, extra_body={"return_token_ids": True}
    )
    prompt = cluster.http.post("/detokenize", json={"tokens": reply.prompt_token_ids}).json()["prompt"]
    assert max(counts) > 1 and len(set(ids)) == sum(counts) and all(f"Result {n}." in prompt for n in range(len(ids)))
    reasoned = [each for each in messages if hasattr(each, "reasoning")]
    assert reasoned and all(each.reasoning_content == each.reasoning and each.reasoning in prompt for each in reasoned)


def test_parse_with_one_call_from_the_allowed_tools(thinker):
    chat, asked, _ = thinker
    tools = [openai.pydantic_function_tool(each) for each in (Answer, Trip)]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "Trip"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    for each in chat.parse(**asked, tools=tools, tool_choice=choice, parallel_tool_calls=False, n=4).choices:
        assert [type(call.function.parsed_arguments) for call in each.message.tool_calls] == [Trip]


def test_a_format_applies_after_the_reasoning(thinker):
    chat, asked, _ = thinker
    messages = [each.message for each in chat.parse(**asked, response_format=Answer, n=4).choices]
    assert all(each.parsed for each in messages) and any(getattr(each, "reasoning", None) for each in messages)
    direct = chat.parse(**asked, response_format=Answer, reasoning_effort="none").choices[0].message
    assert direct.parsed and not hasattr(direct, "reasoning")


def test_a_raw_prompt_is_constrained_at_once_unless_it_ends_in_reasoning(thinker):
    _, asked, cluster = thinker
    prompts = [
        "Q <think>So",
        "<|im_start|>assistant\n<think>\n",
        "Q <think>So</think>",
        "<think><|im_start|>assistant\n",
    ]
    fields = {"structured_outputs": {"choice": ["yes"]}, "logit_bias": asked["logit_bias"], "max_tokens": 500}
    texts = [each["text"] for each in cluster.complete(prompt=prompts, seed=1, **fields).json()["choices"]]
    assert all(text.endswith("</think>\n\nyes") for text in texts[:2]) and texts[2:] == ["yes", "yes"]
    sampling = Sampling(choice=["yes"], logit_bias={int(k): v for k, v in asked["logit_bias"].items()}, max_tokens=500)
    assert cluster.client.generate(prompts[0], sampling).text.endswith("</think>\n\nyes")


def test_every_token_is_in_some_event_and_reasoning_can_come_whole(thinker):
    chat, asked, _ = thinker
    asked = asked | {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "logprobs": True}
    asked |= {"logit_bias": dict.fromkeys(asked["logit_bias"], 2)}
    whole = chat.create(**asked, extra_body={"return_token_ids": True}).choices[0]
    extra = {"return_token_ids": True, "stream_reasoning": False}
    events = [chunk.choices[0] for chunk in chat.create(**asked, stream=True, extra_body=extra)]
    assert [token for each in events for token in each.token_ids] == whole.token_ids
    assert [score for each in events for score in each.logprobs.content] == whole.logprobs.content
    assert [each.delta.reasoning for each in events if hasattr(each.delta, "reasoning")] == [whole.message.reasoning]
    assert [each.finish_reason for each in events] == [None] * (len(events) - 1) + ["tool_calls"]


@pytest.mark.parametrize(("fields", "reason"), [({"max_tokens": 40}, "length"), ({"stop": "zip"}, "stop")])
def test_a_call_that_is_cut_short_is_content(thinker, fields, reason):
    chat, asked, _ = thinker
    asked = asked | {"tools": TOOLS[:1], "tool_choice": "required", "reasoning_effort": "none"}
    [choice] = chat.create(**asked | fields).choices
    assert (choice.finish_reason, choice.message.tool_calls) == (reason, None)
    assert choice.message.content.lstrip().startswith("<tool_call>\n<function=trip>\n<parameter=")


def test_an_abort_gives_out_what_was_held_back(thinker):
    chat, asked, cluster = thinker
    slow = {"name": "f", "parameters": {"properties": {"a": {"type": "string", "minLength": 7000}}, "required": ["a"]}}
    asked = asked | {"tools": [{"type": "function", "function": slow}], "tool_choice": "required"}
    events, count = [], 0
    for chunk in chat.create(**asked, reasoning_effort="none", stream=True, logprobs=True):
        events.append(chunk.choices[0])
        if count < 60 <= (count := count + len(events[-1].logprobs.content)):
            cluster.http.post("/abort_request", json={"abort_all": True}).raise_for_status()
    assert events[-1].finish_reason == "abort" and "<parameter=a>" in events[-1].delta.content


def test_tokenize_counts_the_tools_as_chat_does(thinker):
    chat, asked, cluster = thinker
    reply = chat.create(**asked, tools=TOOLS, max_tokens=1, extra_body={"return_token_ids": True})
    assert (
        cluster.http.post("/tokenize", json={"messages": QUESTION, "tools": TOOLS}).json()["tokens"]
        == reply.prompt_token_ids
    )
    assert cluster.http.post("/tokenize", json={"prompt": "a", "tools": TOOLS}).status_code == 400


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_forced(thinker):
    chat, asked, _ = thinker
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "not": {"maxItems": 1}}}}}
    chat.create(**asked, tools=[{"type": "function", "function": function}], tool_choice="required", max_tokens=1)
    with pytest.raises(openai.BadRequestError, match="not"):
        chat.create(**asked, tools=[{"type": "function", "function": function | {"strict": True}}])


def test_the_flag_chooses_a_format(tiny, tmp_path):
    template = "{{ tools | tojson }}{{ messages[0].content }}"
    model = edited(tiny("llama"), tmp_path, "tokenizer_config.json", chat_template=template)
    body = {"messages": QUESTION, "tools": TOOLS[1:], "tool_choice": "required", "seed": 0}
    with in_process(model, response_template="llama3") as cluster:
        [call] = cluster.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "trip-count.v2", "arguments": "{}"}
