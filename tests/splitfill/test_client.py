import subprocess
import sys

import grpc
import numpy as np
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from splitfill import AsyncClient, Client, InvalidRequestError, ModelInfo, Sampling, ScoreOptions, UnavailableError
from splitfill.v1 import inference_pb2 as pb
from splitfill.v1.inference_pb2_grpc import InferenceStub
from tests.support import oracle
from tests.support.checkpoints import MAX_LEN, VOCAB_SIZE, edited
from tests.support.clusters import Services, in_process, run_async
from tests.support.streams import SeededRequest, assert_same, joined

SCORES = {"prompt_scores": ScoreOptions(top_k=2), "output_scores": ScoreOptions(top_k=2)}


@pytest.mark.parametrize(("module", "also"), [("splitfill.cli", {"common", "router"}), ("router.service", set())])
def test_it_imports_neither_torch_nor_other_services(module, also):
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True)
    assert not {"torch", "ray", "prefill_worker", "decode_worker", *also} & set(loaded.split())


def test_results_are_numpy_columns(cluster):
    scores = cluster.client.score(np.array([5, 6, 7], np.int16), ScoreOptions(top_k=2, rank=True))
    assert (scores.logprobs.dtype, scores.top_ids.dtype, scores.top_ids.shape) == (np.float32, np.int32, (3, 2))
    assert scores.entropies is scores.named_logprobs is scores.texts is None
    assert scores.total_logprob == pytest.approx(scores.logprobs[1] + scores.logprobs[2])
    assert scores.perplexity == pytest.approx(np.exp(-scores.total_logprob / 2))
    assert np.isnan(cluster.client.score([5]).perplexity)
    assert cluster.client.describe() == ModelInfo(cluster.model, MAX_LEN, VOCAB_SIZE, True)


def test_a_stream_joins_to_the_plain_reply_in_both_clients(cluster):
    request = SeededRequest(3, max_tokens=25)
    plain = joined([cluster.client.generate(request.prompt, request.sampling, **SCORES)])

    async def in_asyncio():
        async with AsyncClient(cluster.grpc_address) as client:
            with pytest.raises(InvalidRequestError, match="empty"):
                await client.score([])
            await client.flush_cache()
            assert (await client.describe()).has_tokenizer
            oracle.assert_scores_match(await client.score(request.prompt), cluster.model, request.prompt)
            (ending,), (label,) = (
                await client.score_continuations([1], [[2]]),
                await client.score_labels([1], [[]], [2]),
            )
            assert ending.total_logprob == pytest.approx(label.logprobs[0], abs=1e-5)
            streamed = [update async for update in client.stream(request.prompt, request.sampling, **SCORES)]
            return streamed, [await client.generate(request.prompt, request.sampling, **SCORES)]

    for updates in (request.stream(cluster.client), *run_async(in_asyncio())):
        assert_same(joined(updates), plain)


def test_a_server_that_is_not_there_is_named():
    with Services() as services, Client(address := services.address()) as client:
        with pytest.raises(UnavailableError, match=address):
            client.score([1])
        with pytest.raises(InvalidRequestError, match="list of prompts"):
            client.score_batch("one string")


def test_the_http_address_is_told_from_the_grpc_one(cluster):
    with pytest.raises(InvalidRequestError, match="gRPC port"):
        Client(cluster.http_url)
    with Client(cluster.http_url.removeprefix("http://")) as client, pytest.raises(UnavailableError, match="HTTP port"):
        client.describe()


@pytest.mark.parametrize("prompts", [["the dog", "a fox", "hello"], [[1, 2], [3, 4, 5]]])
def test_a_batch_from_an_iterator_loses_no_prompt(cluster, prompts):
    results, expected = cluster.client.score_batch(iter(prompts)), map(cluster.client.score, prompts)
    assert [each.token_ids.tolist() for each in results] == [each.token_ids.tolist() for each in expected]


def test_tempered_scores_do_not_take_the_checkpoints_sampling_temperature(tiny, tmp_path):
    model, prompt = edited(tiny("llama"), tmp_path, "generation_config.json", temperature=0.5), [5, 6, 7]
    with in_process(model, decode=0) as cluster:
        oracle.assert_scores_match(cluster.client.score(prompt, ScoreOptions(mode="tempered")), tiny("llama"), prompt)


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        ("score", [b"text"], "A prompt .*bytes"),
        ("score", [{3, 2}], "A prompt .*set"),
        ("score_batch", [{"text": "a"}], "list of prompts, not one dict"),
        ("score_continuations", ["a", {"b", "c"}], "list of prompts, not one set"),
        ("score", ["a", {"top_k": 2}], "as ScoreOptions"),
        ("score", ["a", ScoreOptions(top_k=1.5)], "^top_k"),
        ("score", ["a", ScoreOptions(named_ids=["yes"])], "^named_ids"),
        ("generate", ["a", ScoreOptions()], "as Sampling"),
        ("generate", ["a", Sampling(seed=2**64)], "^seed"),
        ("score_labels", ["a", ["b"], ["yes", "no"]], "^label_ids"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(cluster, method, arguments, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        getattr(cluster.client, method)(*arguments)


def test_a_stock_client_finds_and_calls_the_service(cluster):
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        reflected = ProtoReflectionDescriptorDatabase(channel)
        assert {"splitfill.v1.Inference", "grpc.health.v1.Health"} <= set(reflected.get_services())
        assert reflected.FindFileContainingSymbol("splitfill.v1.Inference").service[0].method[0].name == "Score"
        request = pb.ScoreRequest(prompts=[pb.Prompt(text="the lazy dog")], return_text=True)
        parts = [part for reply in InferenceStub(channel).Score(request) for part in reply.parts]
    assert "".join(text for part in parts for text in part.prompt.texts) == "the lazy dog"
    logprobs = [value for part in parts for value in part.prompt.logprobs]
    np.testing.assert_allclose(logprobs, cluster.client.score("the lazy dog").logprobs, atol=1e-5)
    assert parts[-1].usage.prompt_tokens == len(logprobs)
