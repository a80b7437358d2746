"""A field or a file's setting means what it means to the clients of OpenAI, vLLM and SGLang."""

import logging
from pathlib import Path

import openai
import pytest

from common.checkpoint import Checkpoint
from router.requests.defaults import read_defaults
from splitfill import Settings, StartupError
from tests.support import oracle
from tests.support.checkpoints import CANVAS, EOS, MAX_LEN, byte_level_tokenizer, edited, write_tokenizer
from tests.support.clusters import in_process
from tests.support.replies import assert_alike, ok, refusal, true_scores

PROMPT = oracle.random_prompt(9, 0)
DEFAULTS = {"temperature": 0.6, "top_k": 3, "top_p": 0.95, "min_p": 0.1, "repetition_penalty": 1.5}
DEFAULTS |= {"presence_penalty": 1.5, "frequency_penalty": 1.0}
TURN_END = byte_level_tokenizer().get_vocab_size()
USER = [{"role": "user", "content": "the dog"}]


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    """Its sampling has defaults, only tokenizer_config.json names its end of a turn, and its template is a flag's."""
    folder = tmp_path_factory.mktemp("tuned")
    model = edited(
        tiny("llama"), folder, "generation_config.json", lambda _: DEFAULTS, max_new_tokens=20, suppress_tokens=[5]
    )
    write_tokenizer(model, byte_level_tokenizer(), eos_token="<|im_end|>")
    (folder / "own.jinja").write_text("the {{ messages[0].content }}{{ eos_token }}")
    with in_process(model, chat_template=str(folder / "own.jinja"), max_model_len=64) as handle:
        yield handle


def completed(cluster, **fields):
    body = {"prompt": PROMPT, "return_token_ids": True} | fields
    return ok(cluster.complete(**body))["choices"][0]


def test_only_openais_routes_take_the_checkpoints_sampling_defaults(cluster, tuned):
    def rollouts(server):
        common = {"temperature": 1, "ignore_eos": True}
        params = common | {"max_new_tokens": 20, "sampling_seed": 3}
        sglang = ok(server.http.post("/generate", json={"input_ids": PROMPT, "sampling_params": params}))
        params = common | {"max_tokens": 20, "seed": 3, "top_k": None}
        vllm = ok(server.http.post("/inference/v1/generate", json={"token_ids": PROMPT, "sampling_params": params}))
        return sglang["output_ids"], vllm["choices"][0]["token_ids"]

    assert rollouts(tuned) == rollouts(cluster)
    body = {"max_tokens": 20, "seed": 3, "ignore_eos": True, "logprobs": 0, "logprobs_mode": "processed_logprobs"}
    body |= {"logit_bias": {7: 4, 8: 4, 5: -100}, "return_tokens_as_token_ids": True}
    ours, explicit = completed(tuned, **body), completed(cluster, **body, **DEFAULTS)
    unpenalised = completed(tuned, **body, presence_penalty=0, frequency_penalty=0)
    assert ours["logprobs"]["token_logprobs"] == explicit["logprobs"]["token_logprobs"]
    assert ours["logprobs"]["token_logprobs"] != unpenalised["logprobs"]["token_logprobs"]


def test_as_many_tokens_as_fit_is_capped_by_the_checkpoint_only_where_vllm_caps_it(tuned):
    params = {"max_new_tokens": None, "ignore_eos": True}
    assert (
        len(ok(tuned.http.post("/generate", json={"input_ids": PROMPT, "sampling_params": params}))["output_ids"]) == 55
    )
    reply = tuned.http.post("/v1/chat/completions", json={"messages": USER, "ignore_eos": True})
    assert ok(reply)["usage"]["completion_tokens"] == 20


def test_a_suppressed_token_is_never_drawn_and_keeps_its_raw_score(cluster, tuned):
    body = {"logit_bias": {5: 100}, "max_tokens": 1, "logprobs": 0, "logprob_token_ids": [5], "temperature": 0}
    free, held = (completed(server, return_tokens_as_token_ids=True, **body) for server in (cluster, tuned))
    assert free["token_ids"] == [5] != held["token_ids"]
    assert held["logprobs"]["top_logprobs"][0]["token_id:5"] == free["logprobs"]["token_logprobs"][0]


@pytest.mark.parametrize(("ignore_eos", "expected"), [(False, [9]), (True, [9, 9, 9])])
def test_sglangs_ignore_eos_also_ignores_stop_tokens(cluster, ignore_eos, expected):
    params = {"max_new_tokens": 3, "logit_bias": {9: 100}, "stop_token_ids": [9], "ignore_eos": ignore_eos}
    assert ok(cluster.http.post("/generate", json={"text": "a", "sampling_params": params}))["output_ids"] == expected


def test_a_seed_of_minus_one_is_no_seed(cluster):
    first, second = (completed(cluster, seed=-1, temperature=100, ignore_eos=True)["token_ids"] for _ in range(2))
    assert first != second


@pytest.mark.parametrize("token", [TURN_END, EOS])
def test_the_tokenizers_end_of_a_turn_stops_as_the_configs_does(tuned, token):
    choice = completed(tuned, logit_bias={token: 100})
    assert (choice["token_ids"], choice["finish_reason"], choice["text"]) == ([token], "stop", "")


@pytest.mark.parametrize(("kept", "text"), [(False, ""), (True, "<|im_end|>")])
def test_a_stop_string_that_is_a_special_token(tuned, kept, text):
    body = {"stop": "<|im_end|>", "ignore_eos": True, "include_stop_str_in_output": kept}
    choice = completed(tuned, logit_bias={TURN_END: 100}, **body)
    assert (choice["token_ids"], choice["stop_reason"], choice["text"]) == ([TURN_END], "<|im_end|>", text)


def test_the_flags_template_replaces_the_models(tuned):
    tokens = ok(tuned.http.post("/tokenize", json={"messages": USER}))["tokens"]
    assert tokens == [*byte_level_tokenizer().encode("the the dog").ids, TURN_END]


def test_values_that_change_nothing_are_taken(cluster):
    def post(route, body, **fields):
        return cluster.http.post(route, json=body | fields)

    chat = "/v1/chat/completions", {"messages": USER, "temperature": 0, "max_tokens": 3}
    idle = {"prompt_cache_retention": "24h", "reasoning_effort": "none", "verbosity": "medium", "no_stop_trim": False}
    assert ok(post(*chat, **idle))["choices"] == ok(post(*chat))["choices"]
    generate = (
        "/generate",
        {"input_ids": PROMPT, "sampling_params": {"temperature": 0, "max_new_tokens": 3, "ebnf": ""}},
    )
    idle = {"return_prompt_token_ids": False, "return_indexer_topk": False, "routing_key": "a", "video_data": []}
    assert ok(post(*generate, **idle))["output_ids"] == ok(post(*generate))["output_ids"]
    for request, name, value in [
        (generate, "return_indexer_topk", True),
        (chat, "reasoning_effort", "high"),
        (chat, "do_sample", False),
    ]:
        assert name in refusal(post(*request, **{name: value}))


def test_the_routes_that_clients_call_first(cluster, openai_client):
    assert openai_client.models.retrieve(cluster.model) == openai_client.models.list().data[0]
    with pytest.raises(openai.NotFoundError):
        openai_client.models.retrieve("team/other")
    ok(cluster.http.get("/health_generate"))
    info, prompt = ok(cluster.http.get("/get_model_info")), oracle.random_prompt(200, 71)
    assert (info["model_path"], info["is_generation"]) == (cluster.model, True)
    assert info["weight_version"] == cluster.client.score(prompt).usage.weight_version
    assert cluster.client.score(prompt).usage.cached_tokens
    ok(cluster.http.get("/flush_cache"))
    assert not cluster.client.score(prompt).usage.cached_tokens


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": [1] * (MAX_LEN + 1)}),
        ("/v1/completions", {"prompt": "1," * 20_000}),
        ("/v1/completions", {"prompt": [1] * MAX_LEN, "max_tokens": 1, "stream": True}),
        ("/v1/chat/completions", {"messages": USER * 200}),
        ("/v1/chat/completions", {"messages": USER * 2000}),
        ("/generate", {"input_ids": [1] * MAX_LEN}),
        ("/v1/score", {"query": [1] * MAX_LEN, "items": [[1]], "label_token_ids": [1]}),
        ("/v1/score", {"query": [1] * (MAX_LEN - 1), "items": [[1]], "label_token_ids": [1]}),
    ],
)
def test_an_overflow_is_worded_as_clients_look_for_it(cluster, route, body):
    reply = cluster.http.post(route, json=body)
    assert refusal(reply).startswith(f"This model's maximum context length is {MAX_LEN} tokens.")
    assert reply.json()["error"]["code"] == "context_length_exceeded"


def test_diffusion_gemma_chats_past_one_canvas_and_scores_for_lm_eval(tiny, tmp_path, monkeypatch):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    model = edited(tiny("diffusion"), tmp_path, "generation_config.json", max_new_tokens=CANVAS)
    with in_process(model, max_model_len=48) as cluster:
        reply = ok(cluster.http.post("/v1/chat/completions", json={"messages": USER, "ignore_eos": True}))
        assert reply["usage"]["completion_tokens"] > CANVAS and reply["usage"]["total_tokens"] == 48
        client = LocalCompletionsAPI(model=model, base_url=f"{cluster.http_url}/v1/completions", max_retries=1)
        ((total, _),) = client._loglikelihood_tokens([(None, PROMPT[:5], PROMPT[5:])])
    assert_alike(total, sum(true_scores(model, PROMPT)[5:]))


def defaults_of(tiny, tmp_path, **stated):
    model = edited(tiny("llama"), tmp_path, "generation_config.json", lambda _: stated)
    return read_defaults(Checkpoint(Settings(model)), None)


def test_config_json_gives_the_end_of_sequence_ids_and_no_sampling_defaults(tiny, tmp_path):
    model = edited(tiny("llama"), tmp_path, top_k=50, eos_token_id=[4, 5])
    Path(model, "generation_config.json").unlink()
    assert read_defaults(Checkpoint(Settings(model)), 6) == {"eos_token_id": [4, 5, 6]}


@pytest.mark.parametrize(
    "stated", [{"temperature": "0.6"}, {"top_p": 95}, {"top_k": 1.5}, {"max_new_tokens": 0}, {"eos_token_id": "</s>"}]
)
def test_a_default_that_cannot_be_used_stops_the_start(tiny, tmp_path, stated):
    with pytest.raises(StartupError, match=f"generation.config.*{next(iter(stated))}"):
        defaults_of(tiny, tmp_path, **stated)


def test_settings_for_transformers_alone_are_named_at_start(tiny, tmp_path, caplog):
    stated = {"do_sample": True, "num_beams": 4, "typical_p": 1.0, "bad_words_ids": [[3]], "top_k": None}
    with caplog.at_level(logging.WARNING):
        assert defaults_of(tiny, tmp_path, **stated) == {"eos_token_id": [EOS]}
    assert "sets num_beams, bad_words_ids, which" in caplog.text


def test_the_repetition_penalty_of_sglang_spares_the_prompt(cluster):
    prompt = oracle.random_prompt(300, 0)  # it has most of the vocabulary

    def greedy(first_counted):
        tokens = list(prompt)
        for _ in range(12):
            logits, seen = oracle.logits(cluster.model, tokens)[-1], tokens[first_counted:]
            logits[seen] = logits[seen].div(9).where(logits[seen] > 0, logits[seen] * 9)
            tokens.append(int(logits.argmax()))
        return tokens[len(prompt) :]

    common = {"temperature": 0, "ignore_eos": True, "repetition_penalty": 9}
    body = {"input_ids": prompt, "sampling_params": common | {"max_new_tokens": 12}}
    assert ok(cluster.http.post("/generate", json=body))["output_ids"] == greedy(len(prompt)) != greedy(0)
    assert completed(cluster, prompt=prompt, max_tokens=12, **common)["token_ids"] == greedy(0)
