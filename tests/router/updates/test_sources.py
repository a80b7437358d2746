"""Updates from each source, on 3 ranks with divided weights, under streams in each mode of pause."""

import itertools
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import safetensors.torch
import torch

from decode_worker.strategies.plain import PlainDecoding
from splitfill import AbortedError, AsyncClient, InvalidRequestError, Sampling, ScoreOptions
from tests.support import oracle, trainer
from tests.support.bits import bits_of, generation_bits
from tests.support.clusters import Services, in_process, run_async, wait_until

LAYOUT = {"cp": 3, "decode_ranks": 3, "shard_weights": True, "chunk_tokens": 48}
FULL = ScoreOptions(top_k=3, rank=True, entropy=True)
PROMPT, TOKENS = oracle.random_prompt(70, 1), 40
labels = map("v{}".format, itertools.count())


@pytest.fixture(scope="module")
def live(trained):
    with in_process(trained(1), allow_updates=True, **LAYOUT) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def fresh(trained):
    """By seed: servers that started on those weights."""
    with ExitStack() as stack:
        yield {seed: stack.enter_context(in_process(trained(seed), **LAYOUT)).client for seed in (1, 2)}


@pytest.fixture(scope="module")
def broadcast(live):
    with trainer.trainer_process() as process, Services() as services:

        def run(function, *arguments, **named):
            return process.submit(function, live.http_url, *arguments, **named).result()

        def join(name):
            assert run(trainer.join, services.port(), name)[0] == 200

        join("slime-pp_0")
        run.join = join
        yield run


@pytest.fixture
def old(live, trained):
    """The server has the weights of seed 1, under this version."""
    yield live.client.update_weights(trained(1), next(labels))
    live.http.post("/resume")


@pytest.fixture
def hurry(monkeypatch):
    """Until this is set, decode slows down ever more, so that a stream is still running when the test acts."""
    event, launch, began = threading.Event(), PlainDecoding.launch, time.monotonic()

    def crawl(*arguments):
        event.wait(min(0.05 + (time.monotonic() - began) / 5, 3))
        return launch(*arguments)

    monkeypatch.setattr(PlainDecoding, "launch", crawl)
    yield event
    event.set()


def tensors_of(folder):
    return safetensors.torch.load_file(f"{folder}/model.safetensors")


def sampling(seed, **changes):
    return Sampling(**{"max_tokens": TOKENS, "seed": seed, "ignore_eos": True} | changes)


def rollout(client, seed=0, prompt=PROMPT, **changes):
    return client.generate(prompt, sampling(seed, **changes), prompt_scores=FULL, output_scores=FULL)


def assert_serves(client, fresh_client):
    assert generation_bits(rollout(client, max_tokens=9)) == generation_bits(rollout(fresh_client, max_tokens=9))


@contextmanager
def until_decoding(cluster, count):
    """Decode says that a prompt has arrived together with its first token."""

    def arrived():
        return float(re.search(r"(?m)^splitfill_kv_transfers_total (\S+)", cluster.http.get("/metrics").text)[1])

    before = arrived()
    yield
    wait_until(lambda: arrived() >= before + count)


@pytest.mark.parametrize("mode", ["abort", "wait", "keep", "recompute", None])
@pytest.mark.parametrize("source", ["folder", "broadcast", "client"])
@pytest.mark.slow
def test_an_update_under_streams(live, fresh, trained, broadcast, old, hurry, source, mode):
    client, new = live.client, next(labels)
    with ThreadPoolExecutor(6) as threads:
        with until_decoding(live, 3):
            streams = [threads.submit(rollout, client, seed, PROMPT[seed:]) for seed in range(3)]
        if mode:
            pausing = threads.submit(client.pause, mode)
            wait_until(lambda: live.http.get("/is_paused").json()["is_paused"])
            if mode != "wait":
                pausing.result()
            hurry.set()
            pausing.result()
            queued = threads.submit(rollout, client, 7)
        if source == "broadcast":
            assert {status for status, _ in broadcast(trainer.broadcast, "slime-pp_0", trained(2), new)} == {200}
        else:
            assert client.update_weights(trained(2) if source == "folder" else tensors_of(trained(2)), new) == new
        assert live.http.get("/get_weight_version").json() == {"weight_version": new}
        hurry.set()
        if mode:
            assert not queued.done() and live.http.get("/health").status_code == 200
            client.resume()
            assert generation_bits(queued.result()) == generation_bits(rollout(fresh[2], 7))
            assert queued.result().choices[0].weight_versions == ((new, 0, TOKENS),)
        results = [stream.result() for stream in streams]

    for seed, result in enumerate(results):
        (choice,), prompt = result.choices, PROMPT[seed:]
        cut, undisturbed = choice.weight_versions[0].end, rollout(fresh[1], seed, prompt)
        assert bits_of(result.prompt_scores) == bits_of(undisturbed.prompt_scores)
        for name, column in bits_of(choice.scores).items():
            assert column[:cut] == bits_of(undisturbed.choices[0].scores)[name][:cut]
        if mode in ("abort", "wait"):
            assert choice.weight_versions == ((old, 0, len(choice.token_ids)),) and result.usage.weight_version == old
            assert (choice.finish_reason, cut == TOKENS) == (("abort", False) if mode == "abort" else ("length", True))
            continue
        assert choice.weight_versions == ((old, 0, cut), (new, cut, TOKENS)) and result.usage.weight_version == new
        sequence, after = [*prompt, *choice.token_ids.tolist()], choice.scores.logprobs[cut:]
        if mode == "keep":
            expected = with_old_kv(trained(1), trained(2), sequence, len(prompt) + cut - 1)
            np.testing.assert_allclose(after, expected, atol=1e-3)
        else:
            assert after.tobytes() == fresh[2].score(sequence).logprobs[len(prompt) + cut :].tobytes()
        # What was computed before, or with the old KV, is in no cache.
        again = generation_bits(rollout(client, 0, sequence, max_tokens=3))
        assert again == generation_bits(rollout(fresh[2], 0, sequence, max_tokens=3))
    assert_serves(client, fresh[2])


@torch.inference_mode()
def with_old_kv(old, new, sequence, stored):
    tokens = torch.tensor([sequence])
    cache = oracle.reference_model(old)(tokens[:, :stored]).past_key_values
    logits = oracle.reference_model(new)(tokens[:, stored:-1], cache=cache).logits[0]
    return logits.log_softmax(1).gather(1, tokens[0, stored + 1 :, None])[:, 0].numpy()


NORM, QUERY = "model.norm.weight", "model.layers.1.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model.layers.0.nonsense.weight": torch.ones(3)}, "no place for it"),
        ({"model.layers.9.mlp.up_proj.weight": torch.ones(3, 3)}, "has no tensor model.layers.9"),
        ({"policy.model.norm.weight": torch.ones(64)}, "has no tensor policy"),
        ({QUERY: torch.ones(3, 64)}, r"shape \(3, 64\)"),
        ({NORM: torch.ones(64, dtype=torch.int32)}, "holds integers"),
        ({NORM: torch.ones(64, dtype=torch.complex64)}, "complex64"),
        ({NORM: [1.0] * 64}, "is a list"),
    ],
)
def test_a_bad_update_changes_nothing(live, fresh, trained, old, change, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        live.client.update_weights(tensors_of(trained(2)) | change, "bad")
    assert live.status()["weight_version"] == old
    assert_serves(live.client, fresh[1])


def test_a_bad_folder_changes_nothing(live, fresh, trained, old, tmp_path):
    def refusal(edit):
        folder = shutil.copytree(trained(2), tmp_path / next(labels))
        edit(folder, folder / "model.safetensors")
        reply = live.http.post("/update_weights_from_disk", json={"model_path": str(folder)})
        assert reply.status_code == 400 and reply.json()["success"] is False
        return reply.json()["message"]

    def reconfigure(folder, _):
        path = folder / "config.json"
        path.write_text(path.read_text().replace('"silu"', '"gelu"'))

    lacking = {name: tensor for name, tensor in tensors_of(trained(2)).items() if name != QUERY}
    assert "no tensor layers.1.self_attn.q_proj" in refusal(lambda _, file: safetensors.torch.save_file(lacking, file))
    assert "not a whole safetensors file" in refusal(lambda _, file: file.write_bytes(file.read_bytes()[:-9]))
    assert "Pickles are never read" in refusal(lambda folder, file: file.rename(folder / "pytorch_model.bin"))
    assert "has hidden_act 'gelu'" in refusal(reconfigure)
    assert "is not a folder" in refusal(lambda folder, _: shutil.rmtree(folder))
    assert_serves(live.client, fresh[1])


def test_a_stream_that_breaks_off_changes_nothing(live, fresh, trained, old):
    def dying():
        yield from list(tensors_of(trained(2)).items())[:9]
        raise ZeroDivisionError

    async def by_the_async_client():
        async with AsyncClient(live.grpc_address) as client:
            with pytest.raises(ZeroDivisionError):
                await client.update_weights(dying())
            return await client.update_weights({NORM: tensors_of(trained(1))[NORM].numpy()}, 12)

    with pytest.raises(ZeroDivisionError):
        live.client.update_weights(dying())
    assert run_async(by_the_async_client()) == "12"
    assert_serves(live.client, fresh[1])


def test_part_of_a_broadcast_is_never_served(live, fresh, trained, old, broadcast):
    live.http.post("/pause_generation", json={}).raise_for_status()
    assert "Holding" in broadcast(trainer.broadcast, "slime-pp_0", trained(2), "cut", slice(2))[-1][1]["message"]
    reply = live.http.post("/continue_generation", json={})
    assert reply.status_code == 400 and "only 16 of the model's 21 tensors" in reply.json()["message"]
    assert_serves(live.client, fresh[1])

    replies = broadcast(trainer.broadcast, "slime-pp_0", trained(2), "bad", renamed={QUERY: "nonsense"})
    assert sorted(status for status, _ in replies) == [200, 200, 400]
    assert "a part of it failed" in live.http.post("/end_weight_update").json()["message"]
    assert_serves(live.client, fresh[1])

    broadcast.join("doomed")
    ((status, reply),) = broadcast(trainer.broadcast, "doomed", trained(2), "lost", slice(1), dies=True)
    assert status == 503 and "broke off" in reply["message"]
    assert live.status()["weight_version"] == old
    assert_serves(live.client, fresh[1])

    broadcast(trainer.broadcast, "slime-pp_0", trained(2), "good")
    assert_serves(live.client, fresh[2])


def test_two_broadcasts_without_a_version_are_not_mixed(live, fresh, trained, old, broadcast):
    second = list(tensors_of(trained(1)))[1]
    replies = broadcast(trainer.broadcast, "slime-pp_0", trained(3), "", renamed={second: "nonsense"})
    assert [status for status, _ in replies] == [400, 200, 200]
    broadcast(trainer.broadcast, "slime-pp_0", trained(2), "")
    assert_serves(live.client, fresh[2])


def test_a_broadcast_of_some_tensors_needs_its_end(live, trained, old, broadcast):
    before = live.client.score(PROMPT)
    broadcast(trainer.broadcast, "slime-pp_0", trained(2), "some", slice(1))
    assert live.client.score(PROMPT).usage.weight_version == old
    live.http.post("/end_weight_update").raise_for_status()
    after = live.client.score(PROMPT)
    assert after.usage.weight_version == "some" and after.total_logprob != before.total_logprob


def test_repeating_an_update_keeps_even_the_cache(live, trained, old):
    live.client.score(PROMPT)
    for _ in range(2):
        live.http.post("/update_weights", json={"weight_dir": trained(1), "weight_version": old}).raise_for_status()
    live.http.post("/update_weight_version", json={"new_version": 41}).raise_for_status()
    usage = live.client.score(PROMPT).usage
    assert (usage.cached_tokens, usage.weight_version) == (len(PROMPT) - 1, "41")


def test_the_dialects_report_spans_and_aborts(live, trained, old, hurry):
    own = {"max_new_tokens": TOKENS, "ignore_eos": True}
    sglang = {"input_ids": [PROMPT, PROMPT], "sampling_params": own, "rid": ["a", "b"], "return_logprob": True}
    own = {"max_tokens": TOKENS, "ignore_eos": True, "logprobs": 1}
    bodies = {
        "/generate": sglang,
        "/inference/v1/generate": {"token_ids": PROMPT, "sampling_params": own},
        "/v1/completions": {"prompt": PROMPT, "request_id": "c", "return_token_ids": True, **own},
    }
    with ThreadPoolExecutor(3) as threads:
        with until_decoding(live, 4):
            futures = [threads.submit(live.http.post, path, json=body) for path, body in bodies.items()]
        live.http.post("/pause?mode=keep&clear_cache=false").raise_for_status()
        live.http.post("/abort_request", json={"rid": "a"}).raise_for_status()
        live.http.post("/abort_requests", json={"request_ids": ["cmpl-c", "unknown"]}).raise_for_status()
        live.client.update_weights(trained(2), "new")
        hurry.set()
        live.http.post("/resume").raise_for_status()
        (aborted, spared), tokens, completion = (future.result().json() for future in futures)

    meta, count = aborted["meta_info"], len(aborted["output_ids"])
    assert (meta["finish_reason"], meta["weight_version"]) == ({"type": "abort"}, old)
    assert meta["weight_versions"] == [{"version": old, "start": 0, "end": count}]
    assert 0 < count == len(meta["output_token_logprobs"]) < TOKENS
    assert spared["meta_info"]["weight_version"] == "new"
    for first, second in (spared["meta_info"]["weight_versions"], tokens["choices"][0]["weight_versions"]):
        assert (first["version"], first["start"]) == (old, 0)
        assert second == {"version": "new", "start": first["end"], "end": TOKENS}
    (choice,) = completion["choices"]
    assert choice["finish_reason"] == "abort" and 0 < len(choice["token_ids"]) == len(choice["logprobs"]["tokens"])


def test_an_abort_ends_requests_that_wait(live, old):
    live.client.pause("keep")
    chat = {"messages": [{"role": "user", "content": "Hello"}], "logprobs": True, "n": 2}
    with ThreadPoolExecutor(4) as threads:
        scoring = threads.submit(live.client.score, PROMPT)
        generating = threads.submit(live.client.generate, PROMPT, sampling(0, stop="x"), output_scores=FULL)
        chatting = threads.submit(live.http.post, "/v1/chat/completions", json=chat)
        sglang = threads.submit(live.http.post, "/generate", json={"text": "Hello", "return_logprob": True})
        wait_until(lambda: live.status()["requests"] == 4)
        live.http.post("/abort_request", json={"abort_all": True}).raise_for_status()
    with pytest.raises(AbortedError, match="before its prompt was scored"):
        scoring.result()
    (choice,) = generating.result().choices
    assert (choice.finish_reason, len(choice.scores), choice.weight_versions) == ("abort", 0, ())
    assert [each["finish_reason"] for each in chatting.result().json()["choices"]] == ["abort", "abort"]
    assert sglang.result().json()["meta_info"]["output_token_logprobs"] == []


def test_a_stream_is_aborted_by_its_id(live, old, hurry):
    stream = live.client.stream(PROMPT, sampling(0))
    live.client.abort(next(stream).request_id)
    assert [choice.finish_reason for update in stream for choice in update.choices][-1] == "abort"
