"""Keys, TLS and logs, on real processes: the guard of the ports between services belongs to a process."""

import contextlib
import logging
import queue
import shutil

import grpc
import httpx
import psutil
import pytest
import trustme
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from common.net import security
from splitfill import AuthenticationError, Client, LocalCluster, Sampling, Settings, StartupError, UnavailableError
from splitfill._internal.cluster_pb2_grpc import IntakeStub, WorkerStub
from splitfill._internal.group_pb2_grpc import GroupStub
from tests.support import oracle
from tests.support.clusters import Handle, in_process
from tests.support.replies import ok, refusal

KEY = "the-key-of-this-test"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Paths of an authority's certificate, and of a certificate and key for each name."""
    folder, authority = tmp_path_factory.mktemp("pem"), trustme.CA()
    blobs = {"ca": authority.cert_pem, "other ca": trustme.CA().cert_pem}
    for name in ("127.0.0.1", "splitfill"):
        issued = authority.issue_cert(name)
        blobs |= {f"{name} cert": issued.cert_chain_pems[0], f"{name} key": issued.private_key_pem}
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    return {name: str(folder / name) for name in blobs}


@pytest.fixture(scope="module")
def guarded(tiny, pem):
    public = {"api_key": KEY, "tls_cert": pem["127.0.0.1 cert"], "tls_key": pem["127.0.0.1 key"]}
    inner = {"cluster_tls_cert": pem["splitfill cert"], "cluster_tls_key": pem["splitfill key"]}
    settings = Settings(tiny("llama"), port=0, grpc_port=0, device="cpu", cluster_tls_ca=pem["ca"], **public, **inner)
    with LocalCluster(settings) as cluster:
        handle = Handle(settings.model, cluster.grpc_address, cluster.http_url, KEY, pem["ca"])
        handle.secret = cluster.settings.cluster_secret
        with contextlib.closing(handle):
            yield handle


def test_with_the_key_everything_works_over_tls(guarded, splitfill, pem):
    prompt = oracle.random_prompt(20, 0)
    generation = guarded.client.generate(prompt, Sampling(max_tokens=5, temperature=0, ignore_eos=True))
    assert generation.choices[0].token_ids.tolist() == oracle.greedy(guarded.model, prompt, 5)
    assert ok(guarded.complete(prompt=prompt, max_tokens=2, ignore_eos=True))["usage"]["completion_tokens"] == 2
    reach = ["--url", guarded.http_url, "--tls-ca", pem["ca"]]
    assert "perplexity" in splitfill("score", "the lazy dog", *reach, "--api-key", KEY).stdout
    assert "API key" in splitfill("status", *reach, status=1).stderr


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer wrong", f"Basic {KEY}", f"Bearer {KEY}x", KEY])
def test_http_wants_the_key_on_every_route_but_the_probes(guarded, authorization):
    paths = {*ok(guarded.http.get("/openapi.json"))["paths"], "/openapi.json", "/docs", "/nothing"}
    assert {"/v1/completions", "/generate", "/metrics", "/status", "/flush_cache"} < paths
    for path in paths:
        if path in ("/health", "/health_generate", "/ready", "/live"):
            ok(guarded.http.get(path, headers={"Authorization": authorization}))
        else:
            for method in ("GET", "POST"):
                reply = guarded.http.request(method, path, headers={"Authorization": authorization})
                assert "API key" in refusal(reply, 401)


@pytest.mark.parametrize("key", [None, "wrong"])
def test_grpc_wants_the_key_on_every_call_but_health(guarded, pem, key):
    with Client(guarded.grpc_address, api_key=key, tls_ca=pem["ca"]) as client:
        for call in (client.describe, client.flush_cache, lambda: client.score([1, 2])):
            with pytest.raises(AuthenticationError, match="API key"):
                call()
        assert HealthStub(client._channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING


def test_tls_is_not_optional_and_is_verified(guarded, pem):
    for trust in ({}, {"tls_ca": pem["other ca"]}):
        with Client(guarded.grpc_address, api_key=KEY, **trust) as client, pytest.raises(UnavailableError):
            client.describe()
    with pytest.raises(httpx.TransportError):
        httpx.get(guarded.http_url.replace("https", "http") + "/live", trust_env=False)


def test_the_ports_between_services_want_a_certificate_and_the_secret(guarded, pem):
    def outcome(call, address, *pair, secret="wrong"):
        with contextlib.ExitStack() as files:
            ca, *pair = (files.enter_context(open(pem[name], "rb")).read() for name in ("ca", *pair))
        options = [("grpc.ssl_target_name_override", security.CLUSTER_NAME)]
        with grpc.secure_channel(address, grpc.ssl_channel_credentials(ca, *pair), options) as channel:
            commands = queue.SimpleQueue()  # it stays open, as a service's stream does
            stream = call(channel)(
                iter(commands.get, None), timeout=30, metadata=[("authorization", f"Bearer {secret}")]
            )
            try:
                return next(stream)
            except grpc.RpcError as error:
                return error.code()
            finally:
                stream.cancel()
                commands.put(None)

    prefill, decode = (guarded.workers(role)[0]["address"] for role in ("prefill", "decode"))
    attach, pair = lambda channel: WorkerStub(channel).Attach, ("splitfill key", "splitfill cert")
    join, deliver = lambda channel: GroupStub(channel).Join, lambda channel: IntakeStub(channel).Deliver
    for call, address in ((attach, prefill), (attach, decode), (join, prefill), (deliver, decode)):
        assert outcome(call, address, *pair) == grpc.StatusCode.UNAUTHENTICATED
        assert outcome(call, address, *pair, secret=KEY) == grpc.StatusCode.UNAUTHENTICATED
        assert outcome(call, address, secret=guarded.secret) == grpc.StatusCode.UNAVAILABLE
    report = outcome(attach, decode, *pair, secret=guarded.secret)
    assert report.identity.pids == guarded.workers("decode")[0]["pids"]


def test_secrets_are_on_no_command_line(guarded):
    lines = [" ".join(child.cmdline()) for child in psutil.Process().children()]
    assert sum(guarded.model in line for line in lines) >= 3 and len(guarded.secret) >= 32
    assert not any(secret in line for line in lines for secret in (KEY, guarded.secret))
    assert KEY not in repr(Settings("model", api_key=KEY))


def test_unusable_certificates_are_named_at_the_start(pem):
    with pytest.raises(StartupError, match="--tls-cert and --tls-key"):
        security.public_guard(Settings("m", tls_cert=pem["127.0.0.1 cert"], tls_key=pem["splitfill key"]))
    with pytest.raises(StartupError, match="go together"):
        Settings("m", tls_cert=pem["127.0.0.1 cert"])


def test_logs_have_request_ids_and_no_prompts(tiny, caplog):
    private = "a private matter"
    with caplog.at_level(logging.INFO), in_process(tiny("llama"), log_requests=True) as cluster:
        named = cluster.http.post("/v1/completions", json={"prompt": private}, headers={"X-Request-Id": "mine-1"})
        refused = cluster.complete(prompt=private, **{private: 1})
        odd = cluster.http.post("/v1/completions", json={"prompt": private, "request_id": "two\nlines"})
    assert named.headers["x-request-id"] == "mine-1" and ok(named)["id"] == "cmpl-mine-1"
    assert "Request mine-1 finished" in caplog.text
    assert f"Request {refused.headers['x-request-id']} refused" in caplog.text
    assert f"Request {odd.headers['x-request-id']} finished" in caplog.text
    assert private not in caplog.text and "two\nlines" not in caplog.text


def test_pickled_weights_are_not_loaded(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="safetensors"), in_process(str(folder)):
        pass
