import socketserver
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from benchmarks.targets import OpenAiServer
from splitfill import AsyncClient, Client, UnavailableError
from splitfill._addresses import is_loopback
from tests.support.clusters import run_async


@pytest.fixture
def proxied(monkeypatch):
    """The request lines that reach the environment's proxy, which refuses them all."""
    lines = []

    class Refuse(socketserver.StreamRequestHandler):
        def handle(self):
            lines.append(self.rfile.readline().decode())
            self.wfile.write(b"HTTP/1.0 502 Bad Gateway\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Refuse) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        for name in ("http_proxy", "https_proxy", "grpc_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.server_address[1]}")
        for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        yield lines
        proxy.shutdown()


async def describe(address):
    async with AsyncClient(address, timeout=10) as client:
        return await client.describe()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "dns:///localhost", "ipv4:127.0.0.1"])
def test_clients_reach_loopback_directly(cluster, proxied, host):
    address = cluster.grpc_address.replace("127.0.0.1", host)
    with Client(address, timeout=10) as client:
        assert client.describe() == run_async(describe(address)) == cluster.client.describe()
    assert not proxied


def test_commands_examples_and_benchmarks_reach_loopback_directly(cluster, proxied, splitfill):
    assert "is ready" in splitfill("status", "--url", cluster.http_url).stdout
    assert "perplexity" in splitfill("score", "the dog", "--url", cluster.http_url).stdout
    assert OpenAiServer(cluster.http_url).score([[1, 2, 3]], 1)[0] < 0
    example = Path(__file__).parents[2] / "examples" / "grpc_from_proto.py"
    assert "dog" in subprocess.check_output([sys.executable, example, "the dog", cluster.grpc_address], text=True)
    assert not proxied


def test_score_reaches_the_model_that_it_starts(tiny, proxied, splitfill):
    assert "perplexity" in splitfill("score", "the dog", "--model", tiny("llama"), "--device", "cpu").stdout
    assert not proxied


def test_other_hosts_go_through_the_proxy(cluster, proxied, splitfill):
    with Client("one.invalid:8001", timeout=10) as client, pytest.raises(UnavailableError):
        client.describe()
    with pytest.raises(UnavailableError):
        run_async(describe("two.invalid:8001"))
    splitfill("status", "--url", "http://three.invalid:8000", status=1)
    targets = {line.split()[1] for line in proxied}
    assert targets == {"one.invalid:8001", "two.invalid:8001", "http://three.invalid:8000/status"}


def test_which_hosts_are_loopback():
    assert all(map(is_loopback, ["127.8.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", "LocalHost.", "a.localhost"]))
    assert not any(map(is_loopback, ["10.0.0.1", "fd00::1", "notlocalhost", "localhost.example", "127.0.0.1.example"]))
