"""Real use fits the limits. Past one, a request is refused before memory is spent on it."""

import asyncio
import itertools
import json
import socket
import threading
import time

import grpc
import numpy as np
import pytest

from router.api.http import encoding
from router.requests.limits import MAX_BODY_BYTES, MAX_CHOICES, MAX_PROMPTS, MAX_TOP_K
from router.text.json_pieces import MAX_CONTAINERS, MAX_NESTING
from splitfill import InvalidRequestError, ScoreOptions
from splitfill.v1 import inference_pb2 as pb
from splitfill.v1.inference_pb2_grpc import InferenceStub
from tests.support import oracle
from tests.support.checkpoints import write_checkpoint
from tests.support.clusters import in_process, run_async
from tests.support.replies import ok, refusal

LONGEST = 32_768


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A short window keeps long prompts cheap."""
    sizes = {"max_position_embeddings": LONGEST, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    model = write_checkpoint(tmp_path_factory.mktemp("roomy"), "mistral", **sizes)
    with in_process(model, kv_tokens=LONGEST) as handle:
        yield handle


def test_a_stock_client_gets_top_128_over_32768_positions(roomy):
    prompt = oracle.random_prompt(LONGEST, 0)
    request = pb.ScoreRequest(prompts=[pb.Prompt(tokens=pb.TokenIds(ids=prompt))], options=pb.ScoreOptions(top_k=128))
    with grpc.insecure_channel(roomy.grpc_address) as channel:
        spans = [part.prompt for reply in InferenceStub(channel).Score(request) for part in reply.parts]
    assert [token for span in spans for token in span.token_ids] == prompt
    top = np.concatenate([np.asarray(span.top_logprobs) for span in spans]).reshape(LONGEST, 128)
    assert (np.diff(top[1:]) <= 0).all()
    expected = oracle.logits(roomy.model, prompt[:299]).log_softmax(-1).topk(128).values
    np.testing.assert_allclose(top[1:300], expected, atol=oracle.TOLERANCE, rtol=0)


def test_256_prompts_of_4000_tokens(roomy):
    context = oracle.random_prompt(3999, 0)
    prompts = [[*context, last] for last in range(1, 257)]
    reply = ok(roomy.complete(prompt=prompts, echo=True, logprobs=0, max_tokens=0, prompt_logprob_start=3998))
    assert reply["usage"]["prompt_tokens"] == 256 * 4000
    last_scores = [choice["logprobs"]["token_logprobs"][-1] for choice in reply["choices"]]
    expected = oracle.logits(roomy.model, context)[-1].log_softmax(-1)[1:257]
    np.testing.assert_allclose(last_scores, expected, atol=oracle.TOLERANCE, rtol=0)


def test_a_long_reply_is_rendered_in_slices_that_let_others_run(roomy, monkeypatch):
    """With a clock that always says that time is up, the slices show how much is rendered between two looks at it."""
    sizes, probes, rendering = [], [], threading.Event()
    slices = encoding.in_slices

    async def watched(pieces):
        async for piece in slices(pieces):
            sizes.append(len(piece))
            if len(sizes) == 20:  # the reply goes on only if the server answers others meanwhile
                rendering.set()
                while not probes:
                    await asyncio.sleep(0.01)
            yield piece

    monkeypatch.setattr(encoding, "_SLICE_S", -1)
    monkeypatch.setattr("router.api.http.dialect.in_slices", watched)
    prober = threading.Thread(target=lambda: rendering.wait(60) and probes.append(roomy.http.get("/health")))
    prober.start()
    reply = ok(roomy.complete(prompt=oracle.random_prompt(8000, 1), echo=True, logprobs=20, max_tokens=0))
    prober.join()
    assert all(len(entry) >= 20 for entry in reply["choices"][0]["logprobs"]["top_logprobs"][1:])
    assert probes[0].status_code == 200
    assert max(sizes) < sum(sizes) / 40


def test_slices_give_the_event_loop_a_turn():
    async def turns_between_slices():
        turns = itertools.count()

        async def other_work():
            while True:
                await asyncio.sleep(0)
                next(turns)

        def slow_pieces():
            for _ in range(10):
                time.sleep(2 * encoding._SLICE_S)
                yield b"x"

        task = asyncio.create_task(other_work())
        pieces = [piece async for piece in encoding.in_slices(slow_pieces())]
        task.cancel()
        return pieces, next(turns)

    pieces, turns = run_async(turns_between_slices())
    assert pieces == [b"x"] * 10 and turns >= 9


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"prompt": [[1]] * (MAX_PROMPTS + 1)}, "number of prompts"),
        ({"prompt": [1], "n": MAX_CHOICES + 1}, "n is"),
        ({"prompt": [[1]] * 1024, "n": 128}, "prompts times n"),
        ({"prompt": [1], "logprobs": MAX_TOP_K + 1}, "logprobs"),
        ({"prompt": [1], "n": 128, "logprobs": 300, "max_tokens": 30_000}, "positions × alternatives"),
        ({"prompt": [[1] * 30_000] * 4, "echo": True, "logprobs": 300}, "positions × alternatives"),
        ({"prompt": [1], "stop": ["x"] * 65}, "stop strings"),
        ({"prompt": "x" * 10**7}, "characters"),
        ({"prompt": [1], "metadata": [[]] * (MAX_CONTAINERS + 1)}, "arrays and objects"),
        ({"prompt": [""] * (MAX_CONTAINERS + 1)}, "number of strings"),
    ],
)
def test_past_a_limit(roomy, body, named):
    assert named in refusal(roomy.complete(**body))
    assert roomy.status()["requests"] == 0


def test_nesting_is_counted_outside_strings_only(roomy):
    def nested(depth):
        return roomy.http.post("/v1/completions", content=f'{{"prompt": [1], "metadata": {"[" * depth}{"]" * depth}}}')

    ok(nested(MAX_NESTING - 1))
    for depth in (MAX_NESTING, 100_000):
        assert "nesting" in refusal(nested(depth))
    text = '\\"' + "[{" * 100 + "\\"
    assert ok(roomy.complete(prompt=text, echo=True, max_tokens=0))["choices"][0]["text"] == text


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(roomy):
    with socket.create_connection(("127.0.0.1", roomy.http.base_url.port), timeout=30) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 1000000000000\r\n\r\n")
        assert connection.recv(1024).startswith(b"HTTP/1.1 413")


def test_a_body_of_unknown_length_is_cut_off(roomy):
    chunks = itertools.repeat(b" " * (1 << 20), (MAX_BODY_BYTES >> 20) + 1)
    assert "64 MiB" in refusal(roomy.http.post("/v1/completions", content=chunks), 413)
    assert json.loads(roomy.complete(prompt=[1], max_tokens=1).text)["usage"]["total_tokens"] == 2


def test_grpc_has_the_same_limits(roomy):
    with pytest.raises(InvalidRequestError, match="positions × alternatives"):
        roomy.client.score_batch([[1] * 30_000] * 4, ScoreOptions(top_k=300))
    with pytest.raises(InvalidRequestError, match="64 MiB"):  # not "overloaded", which would invite a retry
        roomy.client.score("x" * (MAX_BODY_BYTES + 1))
