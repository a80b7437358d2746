"""A real model that is good enough for applications' work."""

import json

import cohere
import openai
import pytest

from tests.support.clusters import in_process

pytestmark = pytest.mark.slow
GRANITE = "ibm-granite/granite-4.0-350m"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}


@pytest.fixture(scope="module")
def granite():
    with in_process(GRANITE, max_model_len=2048, kv_tokens=4096) as handle:
        yield handle


def test_it_calls_a_tool_and_uses_the_answer(granite):
    messages = [{"role": "user", "content": "What is the weather in Lisbon right now?"}]
    asked = {"model": GRANITE, "tools": [{"type": "function", "function": WEATHER}], "temperature": 0, "max_tokens": 48}
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{granite.http_url}/v1", api_key="unused", max_retries=0, http_client=http) as client:

        def turn():
            with client.chat.completions.stream(messages=messages, **asked) as stream:
                return stream.get_final_completion().choices[0]

        first = turn()
        [call] = first.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Lisbon"})
        assert first.finish_reason == "tool_calls" and not first.message.content
        messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23}'}]
        second = turn()
    assert "23" in second.message.content and second.finish_reason == "stop" and not second.message.tool_calls


@pytest.mark.parametrize("method", ["yes_no", "query_likelihood"])
def test_it_ranks_the_relevant_passage_first(granite, method):
    passages = [
        "Carson City is the capital city of the American state of Nevada.",
        "Capital punishment has existed in the United States since before it was a country.",
        "Washington, D.C. is the capital of the United States. It is a federal district.",
    ]
    client = cohere.ClientV2(api_key="unused", base_url=granite.http_url, httpx_client=granite.http)
    asked = {"query": "What is the capital of the United States?", "documents": passages}
    options = {"additional_body_parameters": {"method": method}}
    assert client.rerank(model=GRANITE, **asked, request_options=options).results[0].index == 2
