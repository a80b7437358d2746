"""An update outlives any one process, and reaches every router and every worker that comes later."""

import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import safetensors.torch

from common.engine.models.base import Model
from common.net import bundles
from decode_worker.strategies.plain import PlainDecoding
from splitfill import InvalidRequestError, Sampling, ScoreOptions, Settings, StartupError, UnavailableError
from tests.support import oracle
from tests.support.clusters import Services, held_bundles, processes, wait_until

PROMPT = oracle.random_prompt(50, 3)
NORM = "model.norm.weight"


def tensors_of(folder):
    return safetensors.torch.load_file(f"{folder}/model.safetensors")


def rollout(client, tokens=6):
    sampling = Sampling(max_tokens=tokens, seed=1, ignore_eos=True)
    return client.generate(PROMPT, sampling, prompt_scores=ScoreOptions(), output_scores=ScoreOptions())


def assert_serves(client, folder, version):
    generation = rollout(client)
    oracle.assert_generation_matches(generation, folder)
    assert generation.choices[0].weight_versions == ((version, 0, 6),)


@pytest.mark.slow
def test_killing_workers_during_and_after_an_update_loses_nothing(trained, tmp_path):
    folders = {"1": trained(1), "2": trained(2), "3": trained(3)}
    with processes(trained(1), cp=2, allow_updates=True) as cluster, ThreadPoolExecutor() as threads:
        client, (prefill,), (decode,) = cluster.client, cluster.workers("prefill"), cluster.workers("decode")
        client.update_weights({NORM: tensors_of(trained(1))[NORM]}, "1")
        stream = client.stream(PROMPT, Sampling(max_tokens=400, ignore_eos=True), output_scores=ScoreOptions())
        updates = [next(stream)]
        client.pause("recompute")

        os.kill(prefill["pids"][1], signal.SIGSTOP)  # so that the update is still waiting for it when it dies
        updating = threads.submit(client.update_weights, tensors_of(trained(2)), "2")
        leader = psutil.Process(prefill["pids"][0])
        wait_until(lambda: len(held_bundles(leader)) == 2)
        os.kill(prefill["pids"][1], signal.SIGKILL)
        assert updating.result() == "2"
        client.resume()
        assert_serves(client, trained(2), "2")

        copy = shutil.copytree(trained(3), tmp_path / "step")
        client.update_weights(copy, "3")
        shutil.rmtree(copy)
        for pid in (cluster.workers("prefill")[0]["pids"][0], *decode["pids"]):
            os.kill(pid, signal.SIGKILL)
        updates += stream
        wait_until(lambda: cluster.status()["worker_losses"] >= 3)
        assert_serves(client, trained(3), "3")
        for worker in cluster.status()["workers"]:  # one file, which they share
            assert len(held_bundles(psutil.Process(worker["pids"][0]))) == 1

    pieces = [choice for update in updates for choice in update.choices]
    sequence = [*PROMPT, *(token for piece in pieces for token in piece.token_ids.tolist())]
    assert len(sequence) == len(PROMPT) + 400
    expected = {name: oracle.logits(folder, sequence).log_softmax(1) for name, folder in folders.items()}
    for piece in pieces:
        for version, start, end in piece.weight_versions:
            for at in range(start, end):
                row = expected[version][piece.scores.start + at - 1]
                assert piece.scores.logprobs[at] == pytest.approx(row[piece.token_ids[at]].item(), abs=1e-3)


@pytest.fixture
def apart(monkeypatch):
    """As if every service had a machine of its own."""
    monkeypatch.setattr(bundles, "_open_local", lambda *_: None)


class Cluster:
    def __init__(self, services, model):
        self.services, self.settings = services, services.settings(model, cp=2, allow_updates=True)
        self.addresses, self.started = {"prefill": services.address(), "decode": services.address()}, {}
        self.start("prefill")
        self.start("decode")

    def start(self, role, **changes):
        self.started[role] = getattr(self.services, role)(replace(self.settings, **changes), self.addresses[role])
        self.services.wait_until_ready(self.started[role])

    def router(self, name, **changes):
        settings = replace(self.settings, port=self.services.port(), grpc_port=self.services.port(), **changes)
        self.started[name] = self.services.router(settings, [self.addresses["prefill"]], [self.addresses["decode"]])
        self.services.wait_until_ready(self.started[name])
        return self.services.handle(settings)

    def stop(self, *names):
        for task, _ in (each for name in names for each in self.started.pop(name)):
            self.services.stop(task)


def test_routers_share_updates_pauses_and_aborts(trained, apart):
    with Services() as services, ThreadPoolExecutor() as threads:
        cluster = Cluster(services, trained(1))
        first, second = cluster.router("first"), cluster.router("second", allow_updates=False)
        first.client.pause("keep")
        wait_until(lambda: second.status()["paused"] == "keep")
        waiting = threads.submit(second.client.generate, PROMPT, Sampling(max_tokens=5))
        wait_until(lambda: second.status()["requests"])
        first.client.abort()
        assert waiting.result().choices[0].finish_reason == "abort"

        # In two parts, of which a later worker needs both.
        tensors = tensors_of(trained(2))
        first.client.update_weights({name: tensor for name, tensor in tensors.items() if name != NORM}, "most")
        cluster.stop("first")
        third = cluster.router("third")
        assert (third.status()["paused"], third.status()["weight_version"]) == ("keep", "most")
        third.client.update_weights({NORM: tensors[NORM]}, "all")
        third.client.resume()
        assert_serves(second.client, trained(2), "all")

        cluster.stop("third", "prefill")
        cluster.start("prefill")
        assert_serves(second.client, trained(2), "all")

        with pytest.raises(InvalidRequestError, match="--allow-updates"):
            second.client.pause()
        reply = second.http.post("/update_weights_from_disk", json={"model_path": trained(1)})
        assert reply.status_code == 404 and "--allow-updates" in reply.text
        assert "/pause" not in second.http.get("/openapi.json").json()["paths"]


def test_a_worker_whose_load_fails_midway_ends_and_catches_up(trained, monkeypatch):
    with Services() as services:
        cluster = Cluster(services, trained(1))
        router, load, (task, _) = cluster.router("router"), Model.load, cluster.started["decode"][0]

        def failing(model, name, tensor):
            if "layers.1" in name and not failed and threading.current_thread() is decode_thread:
                failed.append(name)
                raise OSError("The disk broke.")
            load(model, name, tensor)

        failed, launch = [], PlainDecoding.launch
        threads = []
        monkeypatch.setattr(
            PlainDecoding, "launch", lambda *a: (threads.append(threading.current_thread()), launch(*a))[1]
        )
        rollout(router.client)
        decode_thread = threads[0]
        monkeypatch.setattr(Model, "load", failing)
        router.client.update_weights(trained(2), "2")
        wait_until(task.done)
        assert "disk broke" in str(task.exception())
        # It comes back from other files, which no longer matter.
        cluster.start("decode", model=trained(3))
        assert_serves(router.client, trained(2), "2")


def test_a_worker_that_cannot_catch_up_serves_nothing_until_the_next_update(trained, monkeypatch):
    async def lost(digest, address):
        raise ConnectionError("gone")

    with Services() as services:
        cluster = Cluster(services, trained(1))
        router = cluster.router("router")
        router.client.update_weights(trained(2), "2")
        with monkeypatch.context() as patch:
            patch.setattr(bundles, "_fetch", lost)
            cluster.stop("decode")
            cluster.start("decode")
            wait_until(lambda: "cannot load the weights 2" in router.http.get("/health").text)
            with pytest.raises(UnavailableError, match="gone"):
                router.client.update_weights(trained(3), "3")
            assert router.client.score(PROMPT).usage.weight_version == "2"
        router.client.update_weights(trained(3), "3")
        assert_serves(router.client, trained(3), "3")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "10.1.2.3", "example"])
def test_updates_from_other_machines_need_a_key(host):
    with pytest.raises(StartupError, match="Add --api-key"):
        Settings("model", host=host, allow_updates=True)
    assert Settings("model", host=host, allow_updates=True, api_key="key").allow_updates
