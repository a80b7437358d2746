"""The model's files change under a server, and then one of its processes is killed."""

import json
import os
import shutil
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest

from splitfill import Client, Sampling, ScoreOptions
from splitfill._launch.versions import MOST_RESTARTS, VersionKeeper
from tests.support import oracle
from tests.support.checkpoints import edited, write_checkpoint
from tests.support.clusters import processes, wait_until

AGREED = "The cluster has one version of the model again"


@pytest.mark.slow
def test_the_cluster_comes_to_the_new_files_and_says_so(tiny, tmp_path, caplog):
    served = shutil.copytree(tiny("llama"), tmp_path / "served")
    retrained = write_checkpoint(tmp_path / "retrained", "llama", seed=1)
    reconfigured = edited(retrained, tmp_path, rms_norm_eps=0.1)
    tokenizer = Path(reconfigured, "tokenizer.json")
    tokenizer.write_text(json.dumps(json.loads(tokenizer.read_text()) | {"normalizer": {"type": "Lowercase"}}))

    def change(source, names, pid):
        caplog.clear()
        for name in names:
            os.replace(shutil.copy(Path(source, name), tmp_path), served / name)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: AGREED in caplog.text, 120)
        wait_until(is_ready, 60)
        with Client(cluster.grpc_address, timeout=60) as client:
            scores = {"prompt_scores": ScoreOptions(), "output_scores": ScoreOptions()}
            generation = client.generate("The Dog", Sampling(max_tokens=4, ignore_eos=True), **scores)
        oracle.assert_generation_matches(generation, source)
        assert f"{AGREED}: weight_version {generation.usage.weight_version}." in caplog.text
        return generation.prompt_scores.token_ids.tolist()

    def is_ready():
        with suppress(httpx.TransportError):
            return cluster.status()["ready"]

    with processes(str(served)) as cluster:
        router = next(
            child
            for child in psutil.Process().children()
            if str(served) in child.cmdline()[-1] and "router" in child.cmdline()
        )
        tokens = change(retrained, ["model.safetensors"], cluster.workers("decode")[0]["pids"][0])
        assert "files have changed (weights). Restarting prefill_worker" in caplog.text and router.is_running()

        assert change(reconfigured, ["config.json", "tokenizer.json"], router.pid) != tokens
        assert caplog.text.count("files have changed (tokenizer, config)") == 2
        assert caplog.text.count("Restarting in") <= 2  # after the kill, and at most once over the mismatch


@dataclass(eq=False)
class Member:
    label: str
    version: dict
    start_at_s: float = 0
    restarts: int = 0

    def restart(self):
        self.version, self.restarts = {}, self.restarts + 1


def test_a_worker_with_a_new_config_restarts_all_others_but_only_once_it_has_loaded():
    old = {"config": "a", "weights": "a"}
    members = [Member("router", {"config": "a"}), Member("prefill", old), Member("decode", {}, start_at_s=1)]
    keeper = VersionKeeper()
    keeper.reconcile(members)
    assert not any(member.restarts for member in members)
    members[2].version = old | {"config": "b"}
    for _ in range(2):
        keeper.reconcile(members)
    assert [member.restarts for member in members] == [1, 1, 0]


def test_a_new_router_does_not_hide_that_workers_differ():
    members = [Member("old", {"weights": "a"}), Member("new", {"weights": "b"}, 1), Member("router", {"config": ""}, 2)]
    VersionKeeper().reconcile(members)
    assert [member.restarts for member in members] == [1, 0, 0]


def test_nodes_with_different_files_do_not_restart_each_other_for_ever(caplog):
    members, keeper = [Member(node, {}) for node in "ab"], VersionKeeper()
    for now_s in range(50):
        for member in members:
            if not member.version:
                member.version, member.start_at_s = {"weights": member.label}, now_s
        keeper.reconcile(members)
    assert [member.restarts for member in members] == [MOST_RESTARTS] * 2
    assert caplog.text.count("Give every node the same files") == 1
