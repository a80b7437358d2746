"""Constraints and truncation, as each HTTP dialect asks for them."""

import json
import re
from typing import Literal

import pytest
import transformers
from pydantic import BaseModel, Field

MESSAGES = [{"role": "user", "content": "hello"}]
FLAGS = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
SEMICOLON = {"x-guidance": {"item_separator": ";"}}


class Step(BaseModel):
    note: str = Field(max_length=8)
    sound: bool


class Verdict(BaseModel):
    steps: list[Step] = Field(min_length=1, max_length=2)
    grade: Literal["pass", "fail"] | None
    score: int = Field(ge=0, le=5)


def test_openais_parse(cluster, openai_client):
    asked = {"model": cluster.model, "messages": MESSAGES, "response_format": Verdict, "seed": 1}
    reply = openai_client.chat.completions.parse(**asked, n=3, logprobs=True)
    assert all(isinstance(choice.message.parsed, Verdict) for choice in reply.choices)
    assert sum(len(choice.logprobs.content) for choice in reply.choices) == reply.usage.completion_tokens
    with openai_client.chat.completions.stream(**asked) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == reply.choices[0].message.parsed


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object"}, "max_tokens": 1}, r"\{"),
        ({"structured_outputs": {"json_object": True}, "max_tokens": 1}, r"\{"),
        ({"structured_outputs": {"json": FLAGS, "disable_any_whitespace": True}}, r"\[(true|false),(true|false)\]"),
        ({"structured_outputs": {"json": json.dumps(FLAGS), "whitespace_pattern": " "}}, r"\[[a-z ]+,[a-z ]+\]"),
        ({"structured_outputs": {"json": FLAGS, "whitespace_pattern": ""}}, r"\[(true|false),(true|false)\]"),
        ({"structured_outputs": {"json": FLAGS | SEMICOLON, "disable_any_whitespace": True}}, r"\[[a-z]+;[a-z]+\]"),
        ({"structured_outputs": {"choice": ["up", "down"], "json": None}}, "up|down"),
        ({"structured_outputs": {"choice": [f"{at:04}" for at in range(2500)]}}, r"([01]\d|2[0-4])\d\d"),
        ({"structured_outputs": {"choice": ["", "a\x7f"]}}, r"|a\x7f"),
        ({"structured_outputs": {"grammar": '?start: "a" | "b"'}}, "a|b"),
        ({"structured_outputs": {"regex": r"a\\"}}, r"a\\"),
        ({"structured_outputs": {"regex": "[0-9]{3}"}, "response_format": {"type": "text"}}, r"\d{3}"),
        ({"structured_outputs": {"grammar": 'root ::= "a" "b"?'}}, "ab?"),
        ({"allowed_token_ids": [65, 66], "bad_words": ["bb"], "max_tokens": 20}, "(a|ba|b$)+"),
    ],
)
def test_vllms_fields(cluster, fields, pattern):
    for choice in cluster.complete(**{"prompt": "the", "max_tokens": 99, "n": 6, "seed": 0} | fields).json()["choices"]:
        assert re.fullmatch(pattern, choice["text"])


def test_each_kind_of_tokenizer_spells_the_text_that_the_grammar_asks_for(any_cluster):
    for text in (" the  dog é", "🙂 <eos> fox\n"):
        reply = any_cluster.complete(prompt="the", structured_outputs={"choice": [text]}, n=8, seed=0, max_tokens=40)
        assert {choice["text"] for choice in reply.json()["choices"]} == {text}


def test_sglangs_fields_for_each_prompt(cluster):
    params = [{"json_schema": json.dumps(FLAGS)}, {"regex": "x{4}", "ebnf": ""}, {"ebnf": 'root ::= "q"'}]
    body = {"text": ["a", "b", "c"], "sampling_params": [each | {"max_new_tokens": 300} for each in params]}
    first, *others = (each["text"] for each in cluster.http.post("/generate", json=body).json())
    assert [type(each) for each in json.loads(first)] == [bool, bool] and others == ["xxxx", "q"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": {"type": "json_schema"}}, "go together"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ({"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, "one constraint"),
        ({"structured_outputs": {"json": {"type": "nothing"}}}, "nothing"),
        ({"structured_outputs": {"json": FLAGS, "disable_additional_properties": True}}, "disable_additional"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "are for JSON"),
        ({"structured_outputs": {"json": FLAGS, "whitespace_pattern": " ", "disable_any_whitespace": True}}, "exclude"),
        ({"structured_outputs": {"regex": "a\\"}}, "ends in a backslash"),
        ({"structured_outputs": {"grammar": "root ::= absent"}}, "'absent' not found"),
        ({"structured_outputs": {"choice": []}}, "choice"),
        ({"allowed_token_ids": []}, "is empty"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": -1, "max_tokens": -5}, "max_tokens is -5"),
    ],
)
def test_refusals(cluster, fields, cause):
    reply = cluster.complete(prompt="the", **fields)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("keep", "repeats"), [(1, 1), (7, 1), (500, 1), (40, 3000), (-1, 3000)])
def test_a_prompt_is_truncated_as_transformers_truncates(any_cluster, side, keep, repeats):
    text = "the quick brown fox says é to the other dog. " * repeats
    tokenizer = transformers.AutoTokenizer.from_pretrained(any_cluster.model, truncation_side=side)
    length = 1024 - 4 if keep == -1 else keep
    asked = {"max_tokens": 4, "truncate_prompt_tokens": keep, "truncation_side": side, "return_token_ids": True}
    ids = tokenizer.encode(text)
    of_text, of_ids = (any_cluster.complete(prompt=each, **asked).json()["choices"][0] for each in (text, ids))
    assert of_text["prompt_token_ids"] == tokenizer.encode(text, truncation=True, max_length=length)
    assert of_ids["prompt_token_ids"] == (ids[-length:] if side == "left" else ids[:length])


def test_a_conversation_loses_its_start(cluster):
    body = {"messages": MESSAGES * 2000, "max_tokens": 1, "truncate_prompt_tokens": 30, "return_token_ids": True}
    whole = cluster.http.post("/tokenize", json={"messages": MESSAGES * 9}).json()["tokens"]
    assert cluster.http.post("/v1/chat/completions", json=body).json()["prompt_token_ids"] == whole[-30:]
