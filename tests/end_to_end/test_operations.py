"""Cancellation, deadlines, overload, draining and identity."""

import asyncio
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from common.engine.engine import Engine
from common.net import links
from common.runtime import worker
from prefill_worker import service
from splitfill import (
    AsyncClient,
    Client,
    DeadlineExceededError,
    OverloadedError,
    Sampling,
    ScoreOptions,
    StartupError,
    UnavailableError,
)
from splitfill.settings import Assignment
from tests.support import oracle
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.clusters import Services, in_process, run_async, wait_until
from tests.support.streams import SeededRequest, assert_same, joined

ENDLESS = Sampling(max_tokens=800, ignore_eos=True)


@pytest.fixture
def gate(monkeypatch):
    """While it is clear, every step waits before its first layer."""
    is_open, forward = threading.Event(), Engine.forward
    monkeypatch.setattr(Engine, "forward", lambda *given, **named: (is_open.wait(60), forward(*given, **named))[1])
    yield is_open
    is_open.set()


def test_clients_that_leave_at_every_moment_leak_nothing(cluster):
    async def come_and_go():
        async with AsyncClient(cluster.grpc_address) as client:
            for round_number in range(40):
                prompts = [oracle.random_prompt(150, 100 * round_number + at) for at in range(4)]
                burst = [asyncio.create_task(client.generate(prompt, replace(ENDLESS, n=2))) for prompt in prompts]
                await asyncio.sleep(0.002 * round_number)
                for task in burst:
                    task.cancel()
                await asyncio.gather(*burst, return_exceptions=True)

    run_async(come_and_go())
    cluster.wait_until_idle()
    prompt = oracle.random_prompt(150, 0)
    scored = {"prompt_scores": ScoreOptions(), "output_scores": ScoreOptions()}
    oracle.assert_generation_matches(cluster.client.generate(prompt, Sampling(max_tokens=9), **scored), cluster.model)
    assert cluster.status()["worker_losses"] == 0


def test_deadlines_reach_every_stage(tiny, gate):
    with in_process(tiny("llama"), request_timeout=1.0) as cluster:
        with Client(cluster.grpc_address, timeout=0.2) as impatient, pytest.raises(DeadlineExceededError):
            impatient.generate([1, 2, 3], ENDLESS)
        with pytest.raises(DeadlineExceededError, match="--request-timeout"):
            cluster.client.generate([4, 5, 6], ENDLESS)
        # Decode's reservations are back. Prefill's pages wait for the step that names them.
        wait_until(lambda: [each["kv_pages_used"] for each in cluster.status()["workers"]] == [1, 0])
        gate.set()


def test_a_full_queue_refuses_and_then_recovers(tiny, gate):
    with in_process(tiny("llama"), max_requests=3) as cluster, ThreadPoolExecutor() as threads:
        waiting = threads.submit(cluster.client.score_batch, [[1, 2], [3, 4], [5, 6]])
        wait_until(lambda: cluster.status()["requests"] == 3)
        with pytest.raises(OverloadedError, match="--max-requests"):
            cluster.client.score([7, 8])
        refused = cluster.complete(prompt=[7, 8])
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        gate.set()
        assert len(waiting.result()) == 3 and len(cluster.client.score([7, 8])) == 2


def test_ten_thousand_waiting_requests_are_ordinary(tiny):
    prompts = [[1 + number % 100, 1 + number // 100] for number in range(10_000)]
    with in_process(tiny("llama"), decode=0) as cluster, ThreadPoolExecutor(4) as threads:
        batches = threads.map(cluster.client.score_batch, [prompts[at : at + 2500] for at in range(0, 10_000, 2500)])
        results = [scores for batch in batches for scores in batch]
    expected = [oracle.logits(cluster.model, [first])[0].log_softmax(0).numpy() for first in range(1, 101)]
    errors = [abs(scores.logprobs[1] - expected[a - 1][b]) for (a, b), scores in zip(prompts, results, strict=True)]
    assert max(errors) < oracle.TOLERANCE


def test_a_slow_reader_holds_up_nobody(cluster):
    sampling, everything = Sampling(max_tokens=150, n=32, ignore_eos=True), ScoreOptions(top_k=VOCAB_SIZE)
    unread = cluster.client.stream([1, 2, 3], sampling, output_scores=everything)  # 13 MB
    updates = [next(unread)]
    wait_until(
        lambda: not cluster.workers("decode")[0]["kv_pages_used"] and cluster.workers("decode")[0]["progress"], 100
    )
    assert len(cluster.client.generate([4, 5], Sampling(max_tokens=3, ignore_eos=True)).choices[0].token_ids) == 3
    assert [len(tokens) for tokens, _, _ in joined([*updates, *unread]).values()] == [150] * 32


def test_a_long_step_is_not_a_freeze(tiny, gate, monkeypatch):
    monkeypatch.setattr(links, "SILENCE_LIMIT_S", 2.5)
    with in_process(tiny("llama"), cp=2) as cluster:
        threading.Timer(4, gate.set).start()
        oracle.assert_scores_match(cluster.client.score([1, 2, 3]), cluster.model, [1, 2, 3])
        assert cluster.status()["worker_losses"] == 0


class Parts(Services):
    """A cluster whose workers may have settings of their own."""

    def build(self, settings, prefill, decode):
        addresses = [self.address() for _ in (*prefill, *decode)]
        self.prefills = [self.prefill(own, at) for own, at in zip(prefill, addresses, strict=False)]
        self.decodes = [self.decode(own, at) for own, at in zip(decode, addresses[len(prefill) :], strict=True)]
        self.routers = self.router(settings, addresses[: len(prefill)], addresses[len(prefill) :])
        self.wait_until_ready([each for group in (*self.prefills, *self.decodes, self.routers) for each in group])
        return self.handle(settings)


def grpc_health(cluster):
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status


def test_a_worker_that_makes_no_progress_stops_and_health_shows_it(tiny, gate, monkeypatch):
    monkeypatch.setattr(worker, "STALL_LIMIT_S", 1.5)
    with Parts() as parts:
        settings = parts.settings(tiny("llama"), max_worker_losses=0)
        cluster = parts.build(settings, [settings], [])
        assert grpc_health(cluster) == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(UnavailableError, match="lost 1 worker"):
            cluster.client.score([1, 2, 3])
        assert (cluster.http.get("/health").status_code, cluster.http.get("/live").status_code) == (503, 200)
        wait_until(lambda: grpc_health(cluster) == health_pb2.HealthCheckResponse.NOT_SERVING)


def test_requests_go_on_elsewhere_and_a_stopping_worker_drains(tiny):
    request = SeededRequest(1, max_tokens=300)
    with Parts() as parts:
        settings = parts.settings(tiny("llama"))
        cluster = parts.build(settings, [settings], [settings] * 3)
        alone = request.run(cluster.client)
        for losses, end in enumerate([lambda task, _: parts.stop(task), lambda _, life: run_async(stopping(life))], 1):
            cluster.wait_until_idle()
            stream = request.stream(cluster.client)
            updates = [next(stream)]
            busy = wait_until(lambda: [at for at, each in enumerate(cluster.workers("decode")) if each["running"]])
            end(*parts.decodes[busy[0]][0])
            assert_same(joined([*updates, *stream]), alone)
            wait_until(parts.decodes[busy[0]][0][0].done)
            wait_until(lambda losses=losses: cluster.status()["worker_losses"] == losses)


async def stopping(lifecycle):
    lifecycle.stopping.set()


def test_a_stopping_router_finishes_its_requests_and_takes_no_more(tiny, gate):
    with Parts() as parts, ThreadPoolExecutor() as threads:
        settings = parts.settings(tiny("llama"))
        cluster = parts.build(settings, [settings], [settings])
        running = threads.submit(cluster.client.generate, [1, 2, 3], Sampling(max_tokens=20, ignore_eos=True))
        wait_until(lambda: cluster.status()["requests"])
        run_async(stopping(parts.routers[0][1]))
        wait_until(lambda: cluster.http.get("/ready").status_code == 503)
        with pytest.raises(UnavailableError, match="stopping"):
            cluster.client.score([1, 2])
        gate.set()
        assert len(running.result().choices[0].token_ids) == 20
        wait_until(parts.routers[0][0].done)


@pytest.mark.parametrize("field", ["weights", "config.rope_parameters", "tokenizer"])
def test_a_worker_that_differs_is_refused_by_name(tiny, tmp_path, field):
    other = shutil.copytree(tiny("llama"), tmp_path / "other")
    if field == "weights":
        write_checkpoint(other, "llama", seed=1)
    elif field == "tokenizer":
        (other / "tokenizer.json").unlink()
    else:
        config = json.loads((other / "config.json").read_text())
        config["rope_parameters"]["rope_theta"] *= 2
        (other / "config.json").write_text(json.dumps(config))
    with Parts() as parts:
        settings = parts.settings(tiny("llama"))
        cluster = parts.build(settings, [settings], [replace(settings, model=str(other))])
        refusal = cluster.http.get("/ready")
        assert refusal.status_code == 503 and f"{field} differs" in refusal.text
        with Client(cluster.grpc_address, timeout=0.5) as client, pytest.raises(DeadlineExceededError):
            client.generate([1, 2], Sampling(max_tokens=2))
        assert cluster.workers("decode")[0]["progress"] == 0


def test_ranks_that_differ_do_not_form_a_group(tiny, tmp_path):
    with Services() as services:
        settings, address = services.settings(tiny("llama"), cp=2), services.address()
        other = replace(settings, model=write_checkpoint(tmp_path, "llama", seed=1))
        leader = services.start(service, Assignment(settings, address, 0))
        services.start(service, Assignment(other, address, 1))
        with pytest.raises(StartupError, match="Ranks 0 and 1 cannot work together: weights differs"):
            services.wait_until_ready([leader])
