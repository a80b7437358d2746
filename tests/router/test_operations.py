import pytest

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
    refusal(cluster.http.get("/v1/completions"), 405)
