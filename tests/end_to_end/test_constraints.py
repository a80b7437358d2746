"""Constrained output, against jsonschema, the regex library and transformers."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
import regex
import torch
import transformers

from splitfill import InvalidRequestError, Sampling, ScoreOptions, SplitfillError
from tests.support.checkpoints import EOS, VOCAB_SIZE
from tests.support.clusters import in_process, processes

WORD = {"type": "string", "maxLength": 6}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TREE = {"anyOf": [{"type": "null"}, {"type": "boolean"}, record(left={"$ref": "#/$defs/tree"}, name=WORD)]}
SCHEMAS = [
    record(
        verdict={"enum": ["good", "bad", "é 🙂", '"<eos>"']}, score={"type": "integer", "minimum": 1, "maximum": 10}
    ),
    {"type": "array", "items": WORD, "minItems": 2, "maxItems": 4},
    {"type": "string", "pattern": "^[a-f]{3}-[0-9]{2}$"},
    {"type": "integer", "minimum": -300, "exclusiveMaximum": 300, "multipleOf": 7},
    {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
    {"oneOf": [record(kind={"const": "a"}, on={"type": "boolean"}), record(kind={"const": "b"}, name=WORD)]},
    record(id={"type": "string", "format": "uuid"}, at={"type": "string", "format": "ipv4"}),
    record(a=WORD, b={"type": ["null", "boolean"]}) | {"required": ["b"]},
    {"type": "array", "prefixItems": [{"const": 1.5}, WORD], "items": False, "minItems": 2},
]
LONG = {"type": "array", "items": record(name=WORD, fox={"enum": ["quick", "lazy"]}), "minItems": 12, "maxItems": 12}


def texts(generation):
    return [choice.text for choice in generation.choices]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_samples_validate(cluster, schema):
    generation = cluster.client.generate("the", Sampling(json_schema=schema, n=8, seed=1, max_tokens=900))
    assert len(set(texts(generation))) > 1
    for choice in generation.choices:
        assert (choice.finish_reason, choice.token_ids[-1]) == ("stop", EOS)
        jsonschema.validate(json.loads(choice.text), schema, format_checker=jsonschema.FormatChecker())


def test_raw_scores_are_the_models_and_those_as_sampled_have_the_mask(cluster):
    pattern, prompt = r"(the|dog)( [a-z]{2,4}){2,4}\.", [5, 6, 7]
    tokenizer = transformers.AutoTokenizer.from_pretrained(cluster.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(cluster.model)
    sampling = Sampling(regex=pattern, seed=3, temperature=0.7)
    raw, sampled = (
        cluster.client.generate(prompt, sampling, output_scores=ScoreOptions(mode=mode)).choices[0]
        for mode in ("raw", "sampled")
    )
    ids = raw.token_ids.tolist()
    assert ids == sampled.token_ids.tolist()
    with torch.no_grad():
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    np.testing.assert_allclose(raw.scores.logprobs, logits.log_softmax(1)[range(len(ids)), ids], atol=1e-4)
    pieces = [tokenizer.decode([token]) for token in range(VOCAB_SIZE)]
    for at, row in enumerate(logits):
        before = tokenizer.decode(ids[:at])
        allowed = [bool(piece and regex.fullmatch(pattern, before + piece, partial=True)) for piece in pieces]
        allowed[EOS] = bool(regex.fullmatch(pattern, before))
        expected = (row / 0.7).masked_fill(~torch.tensor(allowed), -torch.inf).log_softmax(0)[ids[at]]
        assert sampled.scores.logprobs[at] == pytest.approx(float(expected), abs=1e-4)


def requests():
    yield from (Sampling(json_schema=schema, n=2, seed=2, max_tokens=200) for schema in SCHEMAS)
    yield from (Sampling(json_schema=LONG, n=3, seed=2, max_tokens=250, temperature=heat) for heat in (0, 1))
    yield Sampling(regex="(the quick (fox|dog), ){12}", seed=2, max_tokens=250)
    yield Sampling(allowed_token_ids=[65, 66], bad_words=["aaa", "`a`a"], seed=2, max_tokens=200)


def outcomes(cluster):
    def run(sampling):
        generation = cluster.client.generate("the lazy dog", sampling, output_scores=ScoreOptions(mode="sampled"))
        return [(choice.token_ids.tolist(), choice.scores.logprobs.tolist()) for choice in generation.choices]

    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(run, requests()))


@pytest.fixture(scope="module")
def undisturbed(tiny):
    with in_process(tiny("llama"), speculate="off") as plain:
        return outcomes(plain)


@pytest.mark.parametrize(
    "flags",
    [
        {"overlap": True, "speculate": "off", "cp": 3},
        {"speculate": "ngram"},
        {"overlap": True, "decode_ranks": 2},
        {"kv_tokens": 320, "max_model_len": 320},
    ],
    ids=["overlap", "drafts", "ranks", "retraction"],
)
def test_the_output_follows_from_the_log_alone(tiny, undisturbed, flags):
    with in_process(tiny("llama"), **flags) as cluster:
        assert outcomes(cluster) == undisturbed
        assert cluster.status()["retractions"] or "kv_tokens" not in flags
        if flags.get("speculate") == "ngram":
            [decode] = cluster.workers("decode")
            assert decode["drafted_tokens"] > decode["accepted_tokens"] > 0


@pytest.mark.slow
def test_a_sample_equals_itself_after_a_failover(tiny):
    schema = {"type": "array", "prefixItems": [*SCHEMAS[:4], LONG, LONG], "items": False, "minItems": 6}
    sampling = Sampling(json_schema=schema, n=8, seed=5, max_tokens=1000)
    with processes(tiny("llama")) as cluster:
        expected, resumed = texts(cluster.client.generate("the", sampling)), [""] * 8
        [[victim]] = [worker["pids"] for worker in cluster.workers("decode")]
        for update in cluster.client.stream("the", sampling):
            for choice in update.choices:
                resumed[choice.index] += choice.text
            if victim and len(resumed[0]) > 20:
                os.kill(victim, signal.SIGKILL)
                victim = None
        assert (resumed, cluster.status()["worker_losses"]) == (expected, 1)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"choice": ["yes", "no", 'a "b"\n\\', "日本"]}, r'yes|no|a "b"\n\\|日本'),
        ({"regex": r"^\d{2}/[xy]\n$"}, r"\d{2}/[xy]\n"),
        ({"regex": ""}, ""),
        ({"grammar": 'root ::= item ("," item)?\nitem ::= "a" | [0-9]'}, r"[a\d](,[a\d])?"),
        ({"grammar": 'start: "(" start ")" | NAME\nNAME: /[a-c]/'}, r"(\((?1)\)|[a-c])"),
    ],
)
def test_each_kind_of_constraint(cluster, constraint, pattern):
    for text in texts(cluster.client.generate("the", Sampling(n=12, seed=0, **constraint))):
        assert regex.fullmatch(pattern, text)


def test_the_first_token_is_constrained_without_a_decode_worker(tiny):
    with in_process(tiny("llama"), decode=0) as cluster:
        answers = texts(cluster.client.generate("the", Sampling(choice=["A", "B"], n=32, seed=0, max_tokens=1)))
    assert set(answers) == {"A", "B"}


def test_bad_words_are_banned_as_transformers_bans_them(cluster):
    tokenizer = transformers.AutoTokenizer.from_pretrained(cluster.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(cluster.model)
    allowed, words, prompt = tokenizer.encode("x y z"), ["zz", "xyx", "yy", "xx"], [5, 6]
    sampling = {"temperature": 0, "max_tokens": 60, "allowed_token_ids": allowed}
    free, ours = (cluster.client.generate(prompt, Sampling(**sampling, bad_words=each)) for each in ([], words))
    theirs = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=60,
        do_sample=False,
        bad_words_ids=[tokenizer.encode(space + word) for word in words for space in ("", " ")],
        prefix_allowed_tokens_fn=lambda *_: allowed,
    )
    assert ours.choices[0].token_ids.tolist() == theirs[0, 2:].tolist()
    assert any(word in free.text for word in words) and not any(word in ours.text for word in words)


def test_min_tokens_holds_under_a_grammar(cluster):
    for text in texts(cluster.client.generate("the", Sampling(regex="x{1,9}", min_tokens=7, n=8, seed=0))):
        assert 7 <= len(text) <= 9


@pytest.mark.parametrize("conflict", [{"min_tokens": 5}, {"bad_words": ["y"]}, {"allowed_token_ids": [9]}])
def test_a_dead_end_fails_its_request_alone_and_says_why(cluster, conflict):
    with pytest.raises(SplitfillError, match=r"No token can follow after [012] tokens"):
        cluster.client.generate("the", Sampling(regex="xy", **conflict))
    assert cluster.client.generate("the", Sampling(regex="xy")).text == "xy"


CHAIN = {f"d{at}": {"type": "array", "items": {"$ref": f"#/$defs/d{at + 1}"}} for at in range(3000)} | {"d3000": {}}
# Each pattern is checked against every other, which takes far longer than the limit.
SLOW = {"type": "object", "patternProperties": {f"^a{at}b.*": {"type": "integer"} for at in range(3000)}}


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": "[]"}, "must be an object"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json_schema": {"description": "x" * 300_000}}, "the limit is 262144"),
        ({"json_schema": {"$defs": CHAIN, "$ref": "#/$defs/d0"}}, "nest too deeply"),
        ({"json_schema": SLOW}, "to compile"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"grammar": "start: start"}, "no text matches"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": 'start: a\na[stop="x"]: /.*/'}, "stop="),
        ({"grammar": "root = 3"}, "nor GBNF"),
        ({"regex": "a", "choice": ["a"]}, "regex and choice"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"choice": "yes"}, "list of strings"),
        ({"allowed_token_ids": [VOCAB_SIZE]}, "outside the vocabulary"),
        ({"bad_words": [" "]}, "bad word"),
    ],
)
def test_a_bad_constraint_is_refused_with_its_cause(cluster, constraint, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        cluster.client.generate("the", Sampling(**constraint))
    fresh = str(time.monotonic_ns())
    assert cluster.client.generate("the", Sampling(choice=[fresh])).text == fresh
