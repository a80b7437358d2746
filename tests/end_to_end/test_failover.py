"""Retraction and lost workers, with real processes: a request goes on as if nothing had happened."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from splitfill import Sampling, ScoreOptions, UnavailableError
from tests.support.clusters import processes, wait_until
from tests.support.streams import SeededRequest, assert_same, joined


class MaskedRequest(SeededRequest):
    """Its sampling masks stand in for its text, so they are compared too."""

    def stream(self, client):
        sampling, scores = replace(self.sampling, top_p=0.8), ScoreOptions(top_k=2, sampling_mask=True)
        for update in client.stream(self.prompt, sampling, output_scores=scores):
            texts = ["".join(str(ids.tolist()) for ids in each.scores.sampling_masks) for each in update.choices]
            choices = [replace(each, text=text) for each, text in zip(update.choices, texts, strict=True)]
            yield replace(update, choices=choices)


@pytest.fixture(scope="module")
def fragile(tiny):
    """The decode pool holds two of the requests at their full length, so the rest are retracted."""
    with processes(tiny("llama"), cp=2, kv_tokens=640, chunk_tokens=32) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def requests(fragile):
    """Each with its results when it runs alone. The first ends on a stop string of several tokens."""
    batch = [SeededRequest(seed, max_tokens=200) for seed in range(0, 63, 7)] + [MaskedRequest(63, max_tokens=200)]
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


def assert_outlives_a_loss(cluster, requests, role, rank, how):
    pids, losses = cluster.workers(role)[0]["pids"], cluster.status()["worker_losses"]

    def lose():
        os.kill(pids[rank], how)
        assert cluster.status()["requests"]

    run_together(cluster, requests, lose)
    assert cluster.status()["worker_losses"] == losses + 1
    successors = cluster.workers(role)[0]["pids"]
    assert len(successors) == len(pids) and not set(pids) & set(successors) and not any(map(psutil.pid_exists, pids))


@pytest.mark.slow
def test_retracted_requests_equal_the_same_alone(fragile, requests):
    before = fragile.status()["retractions"]
    run_together(fragile, requests)
    assert fragile.status()["retractions"] > before


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize(("role", "rank"), [("decode", 0), ("prefill", 0), ("prefill", 1)])
@pytest.mark.slow
def test_a_lost_process_is_replaced_and_loses_nothing(fragile, requests, role, rank, how):
    assert_outlives_a_loss(fragile, requests, role, rank, how)


@pytest.fixture(scope="module")
def sharded(tiny):
    """A decode group that divides the experts, and requests for both of its ranks with their results alone."""
    with processes(tiny("qwen3-moe"), decode_ranks=2, shard_weights=True, kv_tokens=4096) as cluster:
        batch = [SeededRequest(seed, max_tokens=120) for seed in range(4)]
        yield cluster, [(request, request.run(cluster.client)) for request in batch]


@pytest.mark.slow
def test_status_and_metrics_show_every_rank_of_a_decode_group(sharded, splitfill):
    cluster, _ = sharded
    (group,) = cluster.workers("decode")
    assert [json.loads(psutil.Process(pid).cmdline()[-1])["rank"] for pid in group["pids"]] == [0, 1]
    assert "2 × 4,096" in splitfill("status", "--url", cluster.http_url).stdout
    metrics, labels = cluster.http.get("/metrics").text, f'{{address="{group["address"]}",role="decode"}}'
    assert f"splitfill_worker_ranks{labels} 2.0" in metrics
    assert f"splitfill_worker_kv_pages{labels} {4096 / group['kv_page_tokens']}" in metrics


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("rank", [0, 1], ids=["leader", "follower"])
@pytest.mark.slow
def test_a_decode_group_that_loses_a_rank_comes_back_whole_and_loses_nothing(sharded, rank, how):
    assert_outlives_a_loss(*sharded, "decode", rank, how)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.slow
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
