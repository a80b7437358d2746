import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

import splitfill
from splitfill import Client, Sampling
from splitfill.cli import app
from tests.support.clusters import processes, wait_until

CHECKOUT = str(Path(splitfill.__file__).parent.parent)


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def freeze(process):
    """Threads stop one by one, and the kernel hangs up on an orphan only if all had stopped."""
    process.suspend()
    wait_until(lambda: all(psutil.Process(each.id).status() == psutil.STATUS_STOPPED for each in process.threads()))


@contextlib.contextmanager
def serve(model, cwd, *flags):
    """Gives the launcher, its children and the gRPC address. When the block ends, none of them may be left."""
    command = [sys.executable, "-m", "splitfill", "serve", model, "--port=0", "--grpc-port=0", "--device=cpu", *flags]
    environment = os.environ | {"PYTHONPATH": CHECKOUT}
    with subprocess.Popen(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            address = re.search(r"gRPC (\S+)", launcher.stdout.readline())[1]
            children = psutil.Process(launcher.pid).children(recursive=True)
            yield launcher, children, address
            launcher.wait(60)
            wait_until(lambda: not any(map(alive, children)))
        finally:
            launcher.kill()


def test_a_killed_launcher_leaves_nothing_behind_and_listened_on_loopback_only(tiny, tmp_path):
    # The caller's own modules must not shadow the services'.
    (tmp_path / "common.py").write_text("raise SystemExit('the wrong common')")
    (tmp_path / "router").mkdir()
    (tmp_path / "router" / "__init__.py").write_text("raise SystemExit('the wrong router')")
    with serve(tiny("gpt2"), tmp_path, "--cp=2", "--served-model-name=tiny") as (launcher, children, address):
        with Client(address) as client:
            assert client.describe().name == "tiny" and len(children) == 4
            assert len(client.generate("hello", Sampling(max_tokens=4, ignore_eos=True)).choices[0].token_ids) == 4
        listeners = [each for child in children for each in child.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in listeners} == {"127.0.0.1"}
        freeze(children[-1])  # so that it cannot notice by itself
        launcher.kill()


def test_sigterm_lets_a_stream_finish(tiny, tmp_path):
    with serve(tiny("gpt2"), tmp_path) as (launcher, _, address), Client(address) as client:
        stream = client.stream([1], Sampling(max_tokens=1000, ignore_eos=True))
        next(stream)
        launcher.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.output_tokens == 1000
    assert launcher.returncode == 0


def test_the_router_reads_configs_through_transformers_without_torch(tiny):
    with processes(tiny("gpt2"), decode=0) as cluster:
        worker = psutil.Process(cluster.workers("prefill")[0]["pids"][0])
        port = cluster.http_url.rpartition(":")[2]
        (router,) = [
            each for each in worker.parent().children() if "router" in each.cmdline() and port in each.cmdline()[-1]
        ]
        loads_torch = [any("libtorch" in each.path for each in own.memory_maps()) for own in (worker, router)]
    assert loads_torch == [True, False]


def refusal(*arguments):
    before = set(psutil.Process().children())
    result = CliRunner().invoke(app, ["serve", "--port=0", "--grpc-port=0", *map(str, arguments)])
    assert result.exit_code == 1 and set(psutil.Process().children()) <= before
    return result.output


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_in_use(tiny, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert re.search(rf"port {port}: Address already in use.*another {flag}", refusal(tiny("gpt2"), flag, port))


def test_settings_that_cannot_work(tiny, tmp_path):
    assert "--cp is 129; it must be at most 128" in refusal(tiny("gpt2"), "--cp=129")
    assert "Raise --kv-tokens or lower --max-model-len" in refusal(tiny("gpt2"), "--kv-tokens=64", "--max-model-len=99")
    assert "Raise --kv-tokens" in refusal(tiny("gpt2"), "--kv-tokens=3", "--decode=0", "--device=cpu")
    assert "Found no config.json" in refusal(tmp_path, "--decode=0")
    assert "neither a folder nor" in refusal(tmp_path / "nowhere", "--decode=0")
