"""Clients that stall, idle or are web pages."""

import contextlib
import json
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from router.budget import Claim
from router.requests import sizes
from splitfill import Sampling, Settings, StartupError
from splitfill.v1 import inference_pb2 as pb
from tests.support.clusters import in_process, processes, wait_until
from tests.support.oracle import random_prompt
from tests.support.replies import ok, refusal

MIB = 1 << 20
PAGE = "https://app.example"
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture(scope="module")
def tight(tiny):
    flags = {"memory_budget_mib": 64, "stall_timeout": 0.4, "idle_timeout": 1.0, "allowed_origins": f"{PAGE}:443"}
    with in_process(tiny("llama"), **flags) as handle:
        handle.http.headers["Connection"] = "close"
        yield handle
        wait_until(lambda: not budget(handle, "used_bytes"))


def budget(cluster, name):
    lines = cluster.http.get("/metrics").text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"splitfill_memory_budget_{name} "))


def connected(cluster, data=b"", port=None):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", port or cluster.http.base_url.port))
    connection.sendall(data)
    return connection


def all_of(connection):
    pieces = []
    with connection, contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(MIB):
            pieces.append(piece)
    return b"".join(pieces)


def most_charged(cluster):
    """Until nothing is. Small requests are served meanwhile."""
    seen = [wait_until(lambda: budget(cluster, "used_bytes"))]
    ok(cluster.complete(prompt=[1, 2], max_tokens=1))
    assert len(cluster.client.score([1, 2])) == 2
    wait_until(lambda: seen.append(budget(cluster, "used_bytes")) or not seen[-1], 120)
    return max(seen)


def test_uploads_that_stall_stay_within_the_budget_and_get_408(tight):
    with ThreadPoolExecutor(40) as threads:
        replies = threads.map(lambda _: all_of(connected(tight, HEAD % (4 * MIB) + b" " * (4 * MIB - 9))), range(40))
        assert most_charged(tight) <= budget(tight, "bytes") == 64 * MIB
        assert all(reply.startswith(b"HTTP/1.1 408") and b"--stall-timeout" in reply for reply in replies)


def test_clients_that_never_read_stay_within_the_budget_and_are_dropped(tight):
    body = json.dumps({"prompt": random_prompt(1000, 0), "prompt_logprobs": 333, "max_tokens": 0}).encode()
    connections = [connected(tight, HEAD % len(body) + body) for _ in range(8)]
    assert 8 * MIB < most_charged(tight) <= 64 * MIB
    for reply in map(all_of, connections):
        assert reply.startswith(b"HTTP/1.1 200") and not reply.endswith(b"0\r\n\r\n")


def test_grpc_clients_that_never_read_or_never_send_are_dropped(tight):
    request = pb.ScoreRequest(prompts=[{"tokens": {"ids": random_prompt(1000, 0)}}] * 8, options={"top_k": 333})
    ended = threading.Event()
    with grpc.insecure_channel(tight.grpc_address, [("grpc.http2.bdp_probe", 0)]) as channel:
        score = channel.stream_stream("/splitfill.v1.Inference/Score")
        deaf = score(iter([request.SerializeToString()]))
        assert most_charged(tight) > 20 * MIB
        mute = score(iter(ended.wait, True))
        for call in (deaf, mute):
            with pytest.raises(grpc.RpcError, match="--stall-timeout"):
                list(call)
        ended.set()


def test_more_work_than_the_budget_holds_just_queues(tight):
    prompts = [[random_prompt(200, 0)] * 24] * 12
    with ThreadPoolExecutor(12) as threads:
        options = {"echo": True, "logprobs": 100, "max_tokens": 0, "prompt_logprob_start": 150}
        replies = list(threads.map(lambda batch: tight.complete(prompt=batch, n=1, **options).status_code, prompts))
    assert replies == [200] * 12
    assert ok(tight.complete(prompt=[1], max_tokens=0, metadata="x" * (20 * MIB)))["usage"]["prompt_tokens"] == 1


def test_more_grpc_calls_than_the_budget_holds_just_queue(tight):
    request = pb.ScoreRequest(prompts=[{"tokens": {"ids": [1] * 30}}], options={"top_k": 333}).SerializeToString()
    with grpc.insecure_channel(tight.grpc_address) as channel:
        calls = [channel.unary_stream("/splitfill.v1.Inference/Score")(request) for _ in range(300)]
        assert [list(map(pb.Reply.FromString, call))[-1].parts[-1].usage.prompt_tokens for call in calls] == [30] * 300


def test_a_long_output_is_charged_as_it_comes_and_read_in_pieces(tight, monkeypatch):
    sampling = Sampling(max_tokens=60, n=3, seed=1, ignore_eos=True, stop=["never"])
    expected = [choice.text for choice in tight.client.generate([1], sampling).choices]
    monkeypatch.setattr("router.requests.reading._READ_TOKENS", 1)
    monkeypatch.setattr(sizes, "RESERVED_TOKENS", 4)
    monkeypatch.setattr(sizes, "_TOKEN_TEXT_BYTES", MIB)
    charged, spend = [], Claim.spend
    monkeypatch.setattr("router.budget.Claim.spend", lambda claim, size: charged.append(size) or spend(claim, size))
    assert [choice.text for choice in tight.client.generate([1], sampling).choices] == expected
    assert max(charged) < 180 * MIB <= sum(charged)


def test_idle_connections_are_closed(tight):
    silent, half, done = (connected(tight, data) for data in (b"", HEAD[:30], b"GET /live HTTP/1.1\r\nHost: t\r\n\r\n"))
    of_grpc = connected(tight, port=int(tight.grpc_address.rpartition(":")[2]))
    assert all_of(silent) == all_of(half) == b"" and all_of(done).startswith(b"HTTP/1.1 200")
    all_of(of_grpc)  # raises if it stays open
    assert len(tight.client.score([1, 2])) == 2


@pytest.mark.slow
def test_the_limit_on_open_files_is_raised_and_running_out_is_logged(tiny, capfd):
    limits, others = resource.getrlimit(resource.RLIMIT_NOFILE), set(psutil.Process().children())
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        cluster = stack.enter_context(processes(tiny("llama"), decode=0))
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        for _ in range(1100):
            stack.enter_context(connected(cluster))
        ok(cluster.http.get("/live"))
        (router,) = (child for child in set(psutil.Process().children()) - others if "router" in child.cmdline())
        router.rlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        wait_until(lambda: "Out of open files" in capfd.readouterr().err)


def test_idle_connections_make_room_when_files_run_short(tiny, monkeypatch, caplog):
    monkeypatch.setattr("router.api.open_files.limit", lambda: 16)
    with in_process(tiny("llama"), decode=0) as cluster, contextlib.ExitStack() as stack:
        oldest, *_ = [stack.enter_context(connected(cluster)) for _ in range(20)]
        ok(cluster.http.get("/live"))
        assert all_of(oldest) == b"" and "Running out of open files" in caplog.text


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "http://rebound.example", "Host": "rebound.example"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
    ],
)
def test_a_page_of_another_origin_is_refused(cluster, tight, headers):
    for server in (cluster, tight):
        assert "--allowed-origins" in refusal(server.http.post("/flush_cache", headers=headers), 403)


def test_other_clients_and_our_own_page_are_served(cluster):
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert "--allowed-origins" in refusal(cluster.http.get("/flush_cache", headers=link), 403)
    for headers in ({"Origin": cluster.http_url}, {"Host": "proxy.example", "Sec-Fetch-Mode": "cors"}):
        ok(cluster.http.post("/flush_cache", headers=headers))


def test_an_allowed_origin_gets_cors(tight):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = tight.http.options("/v1/completions", headers={"Origin": PAGE, **asks})
    reply = tight.http.post("/v1/completions", json={"prompt": [1], "max_tokens": 1}, headers={"Origin": PAGE})
    for response in (preflight, reply):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, PAGE)
    with pytest.raises(StartupError, match="--allowed-origins"):
        Settings("model", allowed_origins=f"{PAGE}/path")
