"""What TRL, slime and prime-rl read and send, apart from changing the server. TRL's own clients make its calls."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from packaging.version import Version

from common.checkpoint import Checkpoint
from router.service import _served_model
from splitfill import Sampling, ScoreOptions, Settings, StartupError
from tests.support import oracle
from tests.support.clusters import in_process, wait_until
from tests.support.oracle import random_prompt
from tests.support.replies import assert_alike, assert_prompt_logprobs, ok, refusal, true_logprobs, true_scores

FLAGS = {"logprobs_mode": "processed_logprobs", "temper_prompt_logprobs": True, "return_sampling_mask": True}


@pytest.fixture(scope="module")
def for_trainers(tiny):
    with in_process(tiny("llama"), cp=2, decode_ranks=2, allow_updates=True, **FLAGS) as handle:
        yield handle


@pytest.fixture
def trl_client(for_trainers, monkeypatch):
    """It wants vLLM to be installed, but uses it only to send weights."""
    from trl.generation import vllm_client

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    monkeypatch.setattr(vllm_client, "_HAS_GENERATE_LOGPROBS", True)
    client = vllm_client.VLLMClient(for_trainers.http_url)
    with client.session:
        yield client


def output_scores(cluster, **body):
    """The reply's, and the tokens with the prompt."""
    choice = ok(cluster.complete(prompt=[4, 5], max_tokens=5, logprobs=0, return_token_ids=True, **body))["choices"][0]
    return choice["logprobs"]["token_logprobs"], [4, 5, *choice["token_ids"]]


def test_the_flag_is_the_default_mode_of_vllms_routes_alone(for_trainers, cluster):
    for server, asked, temperature in [
        (for_trainers, None, 0.5),
        (for_trainers, "raw_logprobs", 1),
        (cluster, None, 1),
        (cluster, "processed_logprobs", 0.5),
    ]:
        found, tokens = output_scores(server, temperature=0.5, logprobs_mode=asked)
        assert_alike(found, true_scores(server.model, tokens, temperature)[2:])
    options = {"prompt_scores": ScoreOptions(), "output_scores": ScoreOptions()}
    result = for_trainers.client.generate([4, 5], Sampling(max_tokens=3, temperature=0.5), **options)
    oracle.assert_generation_matches(result, for_trainers.model)


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits"])
def test_logits_are_refused(cluster, splitfill, mode):
    with pytest.raises(StartupError, match="--logprobs-mode"):
        Settings("m", logprobs_mode=mode)
    assert "processed_logprobs" in splitfill("serve", cluster.model, "--logprobs-mode", mode, status=2).output
    assert "logprobs_mode" in refusal(cluster.complete(prompt=[1], logprobs_mode=mode))


def test_a_model_that_denoises_refuses_the_flags_for_sampling(tiny):
    for flag in ("logprobs_mode", "return_sampling_mask"):
        settings = Settings(tiny("diffusion"), **{flag: FLAGS[flag]})
        with pytest.raises(StartupError, match=flag.replace("_", "-")):
            _served_model(Checkpoint(settings), settings)


def test_temperature_reaches_prompt_scores_only_when_asked(for_trainers, cluster):
    prompt = random_prompt(70, 1)
    for server, asked, temperature, applied in [
        (cluster, None, 2, 1),
        (cluster, True, 2, 2),
        (for_trainers, None, 2, 2),
        (for_trainers, False, 2, 1),
        (for_trainers, None, 0, 1),
    ]:
        body = {"temperature": temperature, "temper_prompt_logprobs": asked, "echo": True, "logprobs": 0}
        choice = ok(server.complete(prompt=prompt, max_tokens=0, **body))["choices"][0]
        assert_alike(choice["logprobs"]["token_logprobs"], true_scores(server.model, prompt, applied))


def test_trls_teacher(trl_client, for_trainers):
    sequences = [random_prompt(12, 1), random_prompt(9, 2)]
    found = trl_client.get_sequence_logprobs(sequences, [4, 2], top_logprobs=30, temperature=2.0)
    for index, (sequence, start) in enumerate(zip(sequences, [4, 2], strict=True)):
        rows = true_logprobs(for_trainers.model, sequence, 2.0)[start:-1]
        assert_alike(found["logprobs"][index], (-np.sort(-rows)[:, :30]).tolist())
        assert_alike(
            found["logprobs"][index], np.take_along_axis(rows, np.array(found["logprob_token_ids"][index]), 1).tolist()
        )
        assert_alike(found["actual_logprobs"][index], rows[range(len(rows)), sequence[start:], None].tolist())


@pytest.mark.parametrize("top_k", [0, 6])
def test_trls_rollouts(trl_client, for_trainers, top_k):
    prompts, stops = [random_prompt(5, 1), random_prompt(8, 2)], {"stop_token_ids": [7]}
    settings = {"n": 2, "temperature": 0.7, "top_k": top_k, "max_tokens": 6}
    found = trl_client.generate(prompts, **settings, generation_kwargs=stops, return_sampling_mask=top_k > 0)
    assert found["prompt_ids"] == prompts and len(found["completion_ids"]) == 4
    for index, output in enumerate(found["completion_ids"]):
        rows = true_logprobs(for_trainers.model, prompts[index // 2] + output, 0.7)[-1 - len(output) : -1]
        expected = rows[range(len(output)), output]
        if top_k:
            masks = np.array(found["sampling_mask"][index])
            kept = np.take_along_axis(rows, masks, 1)
            assert_alike(np.sort(kept).tolist(), np.sort(rows)[:, -top_k:].tolist())
            expected = expected - np.log(np.exp(kept).sum(1))
        assert_alike(found["logprobs"][index], expected[:, None].tolist())


def test_trls_tools_reach_the_chat_template(tiny, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ tools[0].function.name }} {{ messages[0].content }}")
    body = {"messages": [{"role": "user", "content": "dog"}], "max_tokens": 1, "return_token_ids": True}
    body["tools"] = [{"type": "function", "function": {"name": "lazy"}}]
    with in_process(tiny("llama"), decode=0, chat_template=str(template)) as server:
        reply = ok(server.http.post("/v1/chat/completions", json=body | {"tool_choice": "none"}))
        assert reply["prompt_token_ids"] == server.client.score("lazy dog").token_ids.tolist()
        assert "tool_choice" in refusal(server.http.post("/v1/chat/completions", json=body))


def test_what_trl_reads_at_its_start(trl_client, for_trainers, cluster):
    from trl.generation.async_vllm_client import AsyncVLLMClient

    assert (trl_client.model, trl_client.get_world_size()) == (for_trainers.model, 1)
    with pytest.raises(RuntimeError, match="no weight-transfer engine"):
        trl_client.init_communicator("cpu")
    for server, expected in [(for_trainers, ("processed_logprobs", True)), (cluster, ("raw_logprobs", False))]:
        client = AsyncVLLMClient(server.http_url)
        config = client.get_server_info()
        assert (config["model_config"]["logprobs_mode"], config["model_config"]["return_sampling_mask"]) == expected
        assert (config["lora_config"] is None) == (server is cluster)  # which takes no adapters
        assert config["parallel_config"]["data_parallel_size"] == 1
        assert client.get_dtype() == "torch.float32"
    assert Version(ok(cluster.http.get("/version"))["version"]) >= Version("0.28")


def test_what_slime_reads_at_its_start_holds_no_secret(tiny):
    with in_process(tiny("llama"), cp=2, decode=0, api_key="key-1234") as server:
        assert server.http.get("/server_info").status_code == 401
        server.http.headers["Authorization"] = "Bearer key-1234"
        reply = server.http.get("/server_info")
        assert ok(reply) == ok(server.http.get("/get_server_info")) and "1234" not in reply.text.replace(
            server.model, ""
        )
    expected = {"tp_size": 1, "pp_size": 1, "num_gpus": 1, "dtype": "float32", "enable_memory_saver": False}
    assert expected.items() <= reply.json().items()


def test_slime_aborts_until_there_is_no_load(for_trainers):
    def load():
        return sum(each["num_reqs"] for each in ok(for_trainers.http.get("/v1/loads?include=core"))["loads"])

    params = {"top_p": 0.9, "custom_params": {"return_top_p_token_ids": True}}
    body = {"input_ids": [[1], [2]], "sampling_params": params, "return_logprob": True}
    for_trainers.client.pause()
    with ThreadPoolExecutor() as threads:
        try:
            held = threads.submit(for_trainers.http.post, "/generate", json=body)
            wait_until(lambda: load() == 2)
            ok(for_trainers.http.post("/abort_request", json={"abort_all": True}))
            wait_until(lambda: load() == 0)
        finally:
            for_trainers.client.resume()
    for meta in (reply["meta_info"] for reply in ok(held.result())):
        assert meta["finish_reason"]["type"] == "abort"
        assert (meta["top_p_token_ids"], base64.b64decode(meta["top_p_token_offsets"])) == ("", bytes(4))


def test_slimes_teacher(for_trainers):
    tokens, params = random_prompt(30, 1), {"temperature": 0, "max_new_tokens": 0, "skip_special_tokens": False}
    body = {"input_ids": tokens, "sampling_params": params, "return_logprob": True, "logprob_start_len": 0}
    found = ok(for_trainers.http.post("/generate", json=body))["meta_info"]["input_token_logprobs"]
    assert_alike([each[0] for each in found], true_scores(for_trainers.model, tokens))
    assert "return_routed_experts" in refusal(
        for_trainers.http.post("/generate", json=body | {"return_routed_experts": True})
    )


def test_prime_rls_rollout_and_teacher(for_trainers):
    def post(token_ids, **params):
        body = {"model": for_trainers.model, "token_ids": token_ids, "sampling_params": params, "cache_salt": "3"}
        return ok(for_trainers.http.post("/inference/v1/generate", json=body))

    prompt = random_prompt(10, 4)
    params = {"temperature": 0.6, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "max_tokens": 5, "stop_token_ids": [9]}
    params |= {"return_token_ids": True, "logprobs": 1, "skip_special_tokens": False, "routed_experts_prompt_start": 6}
    (choice,) = post(prompt, **params)["choices"]
    content, tokens = choice["logprobs"]["content"], prompt + choice["token_ids"]
    assert [entry["token"] for entry in content] == [f"token_id:{token}" for token in tokens[10:]]
    assert_alike([entry["logprob"] for entry in content], true_scores(for_trainers.model, tokens, 0.6)[10:])
    teacher = post(tokens, max_tokens=1, temperature=1.0, top_p=1.0, prompt_logprobs=1)
    assert_prompt_logprobs(teacher["prompt_logprobs"], for_trainers.model, tokens, 1)
