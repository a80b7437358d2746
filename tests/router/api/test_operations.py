import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import oracle
from tests.support.checkpoints import MAX_LEN
from tests.support.clusters import Services, wait_until
from tests.support.replies import ok, refusal


@pytest.mark.parametrize("path", ["/health", "/ready", "/live"])
def test_probes(cluster, path):
    assert ok(cluster.http.get(path))["status"] in ("ready", "live")


def test_a_router_without_workers_is_live_but_not_ready(tiny):
    with Services() as services:
        settings = services.settings(tiny("llama"))
        services.router(settings, [services.address()], [])
        handle = services.handle(settings)
        wait_until(lambda: Services.accepts(settings.port))
        ok(handle.http.get("/live"))
        for path in ("/health", "/ready"):
            assert "No prefill worker" in refusal(handle.http.get(path), 503)
        assert handle.status()["ready"] is False


def test_models(cluster, openai_client):
    (model,) = openai_client.models.list()
    assert (model.id, model.max_model_len) == (cluster.model, MAX_LEN)


def test_status_lists_the_workers(cluster):
    status = cluster.status()
    assert status["ready"]
    assert [(worker["role"], len(worker["pids"])) for worker in status["workers"]] == [("prefill", 2), ("decode", 1)]


def test_unknown_routes_answer_in_openais_shape(cluster):
    refusal(cluster.http.get("/tokenizer_info"), 404)  # lm-eval would switch to a tokenizer that drops BOS
    assert "no route /completions" in refusal(cluster.http.post("/completions"), 404)
    wrong_method = cluster.http.get("/v1/completions")
    assert ("takes POST" in refusal(wrong_method, 405), wrong_method.headers["allow"]) == (True, "POST")


def test_metrics_count_what_happened_in_the_whole_cluster(cluster):
    def read():
        families = text_string_to_metric_families(cluster.http.get("/metrics").text)
        return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}

    prompt = oracle.random_prompt(30, 77)
    cluster.wait_until_idle()
    before = read()
    for _ in range(2):
        ok(cluster.complete(prompt=prompt, max_tokens=5, ignore_eos=True, cache_salt="metrics"))
    refusal(cluster.complete(prompt=[]))
    cluster.wait_until_idle()
    after, (decode,) = read(), cluster.workers("decode")
    expected = {
        ("requests_total", "finished"): 2,
        ("requests_total", "refused"): 1,
        ("prompt_tokens_total",): 60,
        ("cached_tokens_total",): 30,
        ("output_tokens_total",): 10,
        ("kv_transfers_total",): 2,
        ("kv_transfer_bytes_total",): 30 * decode["kv_bytes_per_token"],
        ("kv_saved_bytes_total",): 30 * decode["kv_bytes_per_token"],
        ("time_to_first_token_seconds_count",): 2,
    }
    for (name, *labels), change in expected.items():
        key = (f"splitfill_{name}", *labels)
        assert after[key] - before[key] == change, key
    assert after["splitfill_worker_kv_pages", decode["address"], "decode"] == decode["kv_pages_total"]


def test_the_openapi_page_describes_every_body(cluster):
    described = ok(cluster.http.get("/openapi.json"))
    references = re.findall(r"#/components/schemas/(\w+)", json.dumps(described))
    assert set(references) <= described["components"]["schemas"].keys() and "SglangRequest" in references
    assert "prompt_logprobs" in described["components"]["schemas"]["CompletionRequest"]["properties"]
    assert "/openapi.json" in cluster.http.get("/docs").text
