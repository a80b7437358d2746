"""HTTP calls that end early: the client leaves, the model fails, or time runs out."""

import asyncio
import json

import pytest
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_checkpoint
from tests.support.clusters import in_process, run_async
from tests.support.oracle import random_prompt
from tests.support.replies import assert_alike, events, ok, refusal, true_scores


def finished(cluster):
    lines = cluster.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if '"finished"' in line)


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_at_every_moment_cancel_their_requests(cluster, stream):
    async def come_and_go(number):
        body = {"prompt": random_prompt(150, 900 + number), "max_tokens": 870, "n": 8, "ignore_eos": True}
        data = json.dumps(body | {"stream": stream}).encode()
        _, writer = await asyncio.open_connection("127.0.0.1", cluster.http.base_url.port)
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n" % len(data))
        writer.write(data if number else data[:100])
        await asyncio.sleep(0.004 * number)
        writer.close()
        await writer.wait_closed()

    cluster.wait_until_idle()
    before = finished(cluster)
    for number in range(15):
        run_async(come_and_go(number))
    prompt = random_prompt(150, 914)
    (choice,) = ok(cluster.complete(prompt=prompt, echo=True, logprobs=0, max_tokens=0))["choices"]
    assert_alike(choice["logprobs"]["token_logprobs"], true_scores(cluster.model, prompt))
    cluster.wait_until_idle()
    assert finished(cluster) == before + 1


def test_a_failure_has_its_status_or_ends_the_stream(tmp_path):
    model = write_checkpoint(tmp_path, "llama")
    weights = load_file(f"{model}/model.safetensors")
    weights["model.embed_tokens.weight"][5] = float("nan")
    save_file(weights, tmp_path / "poisoned", {"format": "pt"})
    (tmp_path / "poisoned").replace(tmp_path / "model.safetensors")
    with in_process(model) as cluster:
        body = {"prompt": [7, 5, 6], "max_tokens": 3}
        assert "NaN" in refusal(cluster.complete(**body), 500)
        assert "NaN" in refusal(cluster.complete(stream=True, **body), 500)
        # Token 5 stays out of reach for a while, and then the penalty on repeating token 9 lets it in.
        body = {"prompt": [7], "logit_bias": {9: 100, 5: 60}, "frequency_penalty": 0.25, "temperature": 0}
        *chunks, last = events(cluster.complete(stream=True, max_tokens=900, **body))
        assert chunks and not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
        assert (last["error"]["code"], "NaN" in last["error"]["message"]) == (500, True)


def test_a_request_that_runs_out_of_time_gets_504(tiny):
    with in_process(tiny("llama"), request_timeout=0.01) as cluster:
        assert "--request-timeout" in refusal(cluster.complete(prompt=[1], max_tokens=1000, ignore_eos=True), 504)
