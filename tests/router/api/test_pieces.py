"""Parsing in pieces gives what parsing at once gives."""

import json
from array import array
from unittest.mock import patch

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.api import grpc_messages
from router.requests.model import ServedModel
from router.requests.validation import prepare
from router.text import json_pieces
from splitfill import InvalidRequestError
from splitfill.v1 import inference_pb2 as pb
from tests.support.replies import assert_alike, ok

TEXTS = st.text('a,"\\[]{}: é🦊\n', max_size=30)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**40), 2**40) | st.just(0.5) | TEXTS | st.lists(st.integers(-9, 999)),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(TEXTS, inner, max_size=4),
    max_leaves=20,
)
MODEL = ServedModel("m", 50_000, 200, {}, None)


def same_in_pieces(data, piece):
    try:
        expected = orjson.dumps(orjson.loads(data))
    except orjson.JSONDecodeError:
        expected = None
    with patch.object(json_pieces, "PIECE_BYTES", piece):
        if expected is None:
            with pytest.raises(InvalidRequestError):
                json_pieces.load(data, len(data))
        else:
            assert orjson.dumps(json_pieces.load(data, len(data)), array.tolist) == expected


@settings(max_examples=300)
@given(VALUES, st.booleans(), st.sampled_from([None, 7]), st.integers(24, 60), st.data())
def test_json_whole_or_damaged(value, escaped, indent, piece, more):
    data = json.dumps([value, value], ensure_ascii=escaped, indent=indent).encode()
    same_in_pieces(data, piece)
    at, instead = (
        more.draw(st.integers(0, len(data))),
        more.draw(st.sampled_from([b"", *(b"%c" % c for c in b',"]}\\')])),
    )
    same_in_pieces(data[:at] + instead + data[at + 1 :], piece)


@pytest.mark.parametrize("end", [b",]", b",,1]", b",true]", b',"",[]]', b"}", b"]]", b"", b",1.5]", b",01]", b", 1 2]"])
def test_json_that_changes_at_the_end_of_any_piece(end):
    for count in range(10, 30):
        same_in_pieces(b"[" + b"1," * count + b"1" + end, 24)
        same_in_pieces(b"[" + b"[1]," * count + b"[]" + end, 24)


@given(st.lists(st.integers(0, 10).flatmap(lambda digits: st.integers(0, 10**digits)), min_size=30), st.booleans())
def test_ids_of_any_length(ids, spaced):
    same_in_pieces(json.dumps(ids).encode() if spaced else orjson.dumps(ids), 40)


def test_a_template_gets_lists_and_a_prompt_an_array():
    data = orjson.dumps({"prompt": [7] * 50_000, "chat_template_kwargs": {"x": [7] * 50_000}})
    content = json_pieces.load(data, len(data))
    assert (type(content["prompt"]), type(content["chat_template_kwargs"]["x"])) == (array, list)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": [[5] * 30, [6]], "echo": True, "logprobs": 1, "max_tokens": 0}),
        (
            "/generate",
            {
                "input_ids": [[5] * 30, [6]],
                "return_logprob": [True, True],
                "top_logprobs_num": [1] * 2,
                "token_ids_logprob": [[3] * 20, [4]],
                "sampling_params": {"max_new_tokens": 1, "temperature": 0},
            },
        ),
        ("/v1/score", {"query": [5] * 30, "items": [[6] * 20, []], "label_token_ids": [[3] * 20, [4]]}),
    ],
)
def test_routes_take_arrays_as_they_take_lists(cluster, route, body):
    def answer():
        ok(cluster.http.post("/flush_cache"))
        reply = ok(cluster.http.post(route, json=body, headers={"x-request-id": "same"}))
        return reply if isinstance(reply, list) else reply.get("choices") or reply["scores"]

    whole = answer()
    with patch.object(json_pieces, "PIECE_BYTES", 32):
        assert_alike(answer(), whole)


def jobs_of(data):
    query = grpc_messages.Received(pb.GenerateRequest, data, MODEL).query()
    jobs = [each.job for each in prepare([query], MODEL, None, "name", 0)]
    return [
        (j.tokens.tolist(), j.sampling, j.prompt_scoring.named_ids.tolist(), j.output_scoring.columns) for j in jobs
    ]


@pytest.mark.parametrize("piece", [1, 7, 100])
def test_a_grpc_message(piece):
    ids = [number**2 for number in range(100)]
    data = pb.GenerateRequest(
        prompts=[{"tokens": {"ids": ids}}, {"tokens": {"ids": ids[::-1]}}],
        sampling={"seed": -1, "temperature": 0.5, "logit_bias": {3: 1.0, 9: -2.0}, "stop_token_ids": ids},
        prompt_scores={"start": 1, "named_ids_by_position": [{"ids": ids[:count]} for count in range(99)]},
        output_scores={},
    ).SerializeToString()
    whole = jobs_of(data)
    with patch.object(grpc_messages, "_PIECE_BYTES", piece):
        assert jobs_of(data) == whole
        with pytest.raises(InvalidRequestError, match="valid"):
            jobs_of(data[:-7])
