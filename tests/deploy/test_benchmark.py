"""The context-parallel benchmark at toy size, wherever it can run, and its cost model's byte counts."""

import json
import shlex
import subprocess
import sys

import pytest

from benchmarks.context_parallel import cost
from benchmarks.context_parallel.report import Turn
from splitfill import Sampling
from tests.deploy.commands import COMMAND, ROOT
from tests.deploy.network import Network
from tests.support import oracle
from tests.support.clusters import in_process


def sweep(model, folder, *flags):
    command = [sys.executable, "-m", "benchmarks.context_parallel", "--model", model, "--rounds=1", "--chunk-tokens=64"]
    command += ["--lengths", "100", "512", f"--json={folder}/cp.json", f"--plot={folder}/cp.png", *flags]
    subprocess.run(command, check=True, cwd=ROOT, timeout=240)
    turns = [Turn(**turn) for turn in json.loads((folder / "cp.json").read_text())]
    assert [(turn.ranks, turn.tokens) for turn in turns] == [(1, 100), (1, 512), (2, 100), (2, 512)]
    for turn in turns:
        assert [rank["stored_bytes"] * turn.ranks for rank in turn.work] == [
            turn.tokens * turn.token_bytes
        ] * turn.ranks
        assert 0 < turn.total("compute_s") / turn.ranks < turn.first_token_s
        assert (turn.total("exchange_s") > 0) == (turn.ranks > 1)
    assert (folder / "cp.png").read_bytes().startswith(b"\x89PNG")
    return turns


@pytest.mark.parametrize("ranks", [3, 16])
def test_the_cost_model_knows_every_gathered_byte(tiny, ranks):
    prompt = oracle.random_prompt(1000, ranks)
    with in_process(tiny("llama"), cp=ranks, decode=0, chunk_tokens=20 * ranks, kv_tokens=1024) as cluster:
        oracle.assert_scores_match(cluster.client.score(prompt[:300]), cluster.model, prompt[:300])
        cluster.wait_until_idle()
        before = cluster.workers("prefill")[0]["ranks"]
        cluster.client.generate(prompt[::-1], Sampling(max_tokens=1))
        cluster.wait_until_idle()
        (group,) = cluster.workers("prefill")
    shape = cost.shape_of(cluster.model, group["kv_bytes_per_token"])
    machine = cost.H100._replace(chunk_tokens=20, page_slots=group["kv_page_tokens"] // ranks)
    gathered = [new["gathered_bytes"] - old["gathered_bytes"] for old, new in zip(before, group["ranks"], strict=True)]
    assert gathered == [cost.predict(shape, machine, len(prompt), ranks).gathered_bytes] * ranks


@pytest.mark.deploy
@pytest.mark.ray
@pytest.mark.parametrize("flags", [(), ("--ray",)], ids=["one host", "ray"])
def test_a_sweep_on_this_machine(tiny, tmp_path, flags):
    sweep(tiny("llama"), tmp_path, *flags)


@pytest.mark.deploy
def test_a_sweep_on_given_hosts(tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    with Network(3) as network:
        where = f"--shell=ip netns exec {network.prefix}{{host}} sh -c", f"--program={shlex.join(COMMAND)}"
        turns = sweep(tiny("llama"), tmp_path, "--decode", *where, "--hosts", *network.hosts)
        assert all(turn.total("shipped_bytes") > turn.tokens * turn.token_bytes for turn in turns)
        for host in network.hosts:
            assert not subprocess.check_output(["ip", "netns", "pids", network.prefix + host])
