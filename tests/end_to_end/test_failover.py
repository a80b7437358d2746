"""Retraction and lost workers, with real processes: a request goes on as if nothing had happened."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from splitfill import Sampling, UnavailableError
from tests.support.clusters import processes, wait_until
from tests.support.streams import SeededRequest, assert_same, joined


@pytest.fixture(scope="module")
def fragile(tiny):
    """The decode pool holds two of the requests at their full length, so the rest are retracted."""
    with processes(tiny("llama"), cp=2, kv_tokens=640, chunk_tokens=32) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def requests(fragile):
    """Each with its results when it runs alone. The first ends on a stop string of several tokens."""
    batch = [SeededRequest(seed, max_tokens=200) for seed in range(0, 70, 7)]
    text = batch[0].run(fragile.client)[0][2]
    batch[0] = SeededRequest(0, max_tokens=200, stop=text[-40:-30])
    alone = [request.run(fragile.client) for request in batch]
    assert alone[0][0][2] == text[:-40] + "stop"
    return list(zip(batch, alone, strict=True))


def run_together(cluster, requests, mid_stream=lambda: None):
    has_output = threading.Event()

    def watched(request):
        for update in request.stream(cluster.client):
            if update.choices:
                has_output.set()
            yield update

    with ThreadPoolExecutor(len(requests)) as threads:
        runs = [threads.submit(joined, watched(request)) for request, _ in requests]
        assert has_output.wait(60)
        mid_stream()
        for run, (_, alone) in zip(runs, requests, strict=True):
            assert_same(run.result(), alone)
    cluster.wait_until_idle(60)


def test_retracted_requests_equal_the_same_alone(fragile, requests):
    before = fragile.status()["retractions"]
    run_together(fragile, requests)
    assert fragile.status()["retractions"] > before


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize(("role", "rank"), [("decode", 0), ("prefill", 0), ("prefill", 1)])
def test_a_lost_process_is_replaced_and_loses_nothing(fragile, requests, role, rank, how):
    pids, losses = fragile.workers(role)[0]["pids"], fragile.status()["worker_losses"]
    run_together(fragile, requests, lambda: os.kill(pids[rank], how))
    assert fragile.status()["worker_losses"] == losses + 1
    assert not set(pids) & set(fragile.workers(role)[0]["pids"]) and not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_workers_drop_the_requests_of_a_lost_router(fragile, requests, how):
    workers = [worker["pids"] for worker in fragile.status()["workers"]]
    router = next(
        child
        for child in psutil.Process(workers[0][0]).parent().children()
        if "router" in child.cmdline() and fragile.http_url.rpartition(":")[2] in child.cmdline()[-1]
    )
    streams = [fragile.client.stream([seed, 2], Sampling(max_tokens=600, ignore_eos=True)) for seed in range(1, 5)]
    next(streams[0])
    router.send_signal(how)
    with pytest.raises(UnavailableError):
        list(streams[0])

    def serves():
        try:
            return fragile.client.describe() and fragile.status()["ready"]
        except UnavailableError:
            return False

    wait_until(serves, 60)
    fragile.wait_until_idle()
    assert [worker["pids"] for worker in fragile.status()["workers"]] == workers
    request, alone = requests[1]
    assert_same(request.run(fragile.client), alone)
