"""Pauses, and children that freeze or are slow while they start."""

import asyncio
import time

import pytest

from common.runtime import worker
from common.runtime.process import Lifecycle
from splitfill import LocalCluster, Settings, StartupError
from splitfill._launch import child, local
from splitfill.settings import Assignment
from tests.deploy.commands import served
from tests.support.clusters import wait_until
from tests.support.streams import SeededRequest, assert_same, joined


@pytest.mark.slow
def test_a_pause_of_all_processes_loses_nothing_though_the_launcher_wakes_first(tiny):
    with served(tiny("llama"), "--max-worker-losses=0") as (cluster, launcher):
        everyone = [launcher, *launcher.children()]
        request = SeededRequest(1, max_tokens=600)
        stream = request.stream(cluster.client)
        updates = [next(stream)]
        for process in reversed(everyone):
            process.suspend()
        time.sleep(child.SILENCE_LIMIT_S + 2)
        for process in everyone:  # each finds that those after it are still silent
            process.resume()
            time.sleep(0.4)
        assert cluster.status()["worker_losses"] == 0
        assert_same(joined([*updates, *stream]), request.run(cluster.client))
        assert set(launcher.children()) == set(everyone[1:])


def test_a_pause_in_mid_step_is_not_a_stall(monkeypatch):
    monkeypatch.setattr(worker, "STALL_LIMIT_S", 2)

    async def pause():
        shell = worker.Worker(lambda: 0, Lifecycle(), 0, None)
        shell._in_flight.append(None)
        watch = asyncio.create_task(shell._watch_progress())
        await asyncio.sleep(0)
        time.sleep(2.1)
        await asyncio.sleep(0.1)
        assert not watch.done()
        with pytest.raises(RuntimeError, match="no progress"):
            await watch

    asyncio.run(pause())


# Each takes far longer to start than the limits of these tests, or never does.
SERVICE = """
import asyncio, ctypes, os, pathlib, signal, sys, time
from common.runtime import process

def freezes():
    os.kill(os.getpid(), signal.SIGSTOP)

def freezes_once():
    with open(pathlib.Path(__file__).with_name("starts"), "a+") as starts:
        first = not starts.tell()
        starts.write("x")
    if first:
        freezes()

def waits_for_a_download():
    time.sleep(3)

def computes_without_letting_threads_run():
    sys.setswitchinterval(100)
    until = time.monotonic() + 3
    while time.monotonic() < until:
        pass

def hangs_without_letting_threads_run():
    ctypes.PyDLL(None).sleep(100)

async def serve(assignment, lifecycle):
    globals()[assignment.settings.name]()
    lifecycle.ready.set()
    await lifecycle.stopping.wait()

if __name__ == "__main__":
    process.run("starter")
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a cluster of one process, which runs the named function of SERVICE."""
    (tmp_path / "starter.py").write_text(SERVICE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(child, "SILENCE_LIMIT_S", 1.0)
    monkeypatch.setattr(child, "STARTING_SILENCE_LIMIT_S", 2.0)
    monkeypatch.setattr(local, "next_backoff_s", lambda *_: 0)
    monkeypatch.setattr(LocalCluster, "_lay_out", lambda own: [local.Unit("starter", [Assignment(own.settings, "")])])
    return lambda name: LocalCluster(Settings(str(tmp_path), served_model_name=name, port=0, grpc_port=0))


@pytest.mark.parametrize("name", ["waits_for_a_download", "computes_without_letting_threads_run"])
def test_a_slow_start_is_not_cut_off(start, caplog, name):
    with start(name):
        assert not caplog.messages


def test_a_process_that_freezes_while_it_starts_is_replaced_at_first_and_later(start, tmp_path, caplog):
    with start("freezes_once") as cluster:
        (unit,), starts = cluster._units, tmp_path / "starts"
        assert starts.read_text() == "xx"
        starts.write_text("")
        unit.children[0].process.kill()
        wait_until(lambda: starts.read_text() == "xx" and unit.ready)
    assert caplog.text.count("sent no heartbeat for 1 s while it started") == 2


@pytest.mark.parametrize(("name", "limit"), [("freezes", "1 s"), ("hangs_without_letting_threads_run", "2 s")])
def test_a_first_start_that_always_freezes_ends_with_the_cause(start, monkeypatch, name, limit):
    monkeypatch.setattr(local, "MOST_FREEZES_AT_START", 1)
    with pytest.raises(StartupError, match=f"no heartbeat for {limit} while it started"):
        start(name).start()
