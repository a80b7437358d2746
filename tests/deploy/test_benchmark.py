"""The context-parallel benchmark at toy size, wherever it can run, and its cost model's byte counts."""

import json
import shlex
import subprocess
import sys
from itertools import product

import pytest

from benchmarks.context_parallel import cost
from benchmarks.context_parallel.report import Turn, summarize
from splitfill import Sampling
from tests.deploy.commands import COMMAND, ROOT
from tests.deploy.network import Network
from tests.support import oracle
from tests.support.clusters import in_process


def sweep(model, folder, *flags, sizes=(1, 2)):
    command = [sys.executable, "-m", "benchmarks.context_parallel", "--model", model, "--rounds=1", "--chunk-tokens=64"]
    command += ["--lengths", "100", "512", f"--json={folder}/cp.json", f"--plot={folder}/cp.png", *flags]
    subprocess.run(command, check=True, cwd=ROOT, timeout=240)
    turns = [Turn(**turn) for turn in json.loads((folder / "cp.json").read_text())]
    assert [(turn.ranks, turn.tokens) for turn in turns] == list(product(sizes, (100, 512)))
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


@pytest.mark.deploy
def test_a_sweep_with_sharded_weights_and_a_decode_group_that_shares_a_host(tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    with Network(3) as network:
        where = f"--shell=ip netns exec {network.prefix}{{host}} sh -c", f"--program={shlex.join(COMMAND)}"
        hosts = [host for host in network.hosts for _ in range(2)]
        flags = "--shard-weights", "--decode", "--decode-ranks=2", "--tolerance=0", "--ranks", "2", "4"
        turns = sweep(tiny("qwen3-moe"), tmp_path, *flags, *where, "--hosts", *hosts, sizes=(2, 4))
    assert all(turn.shard_weights for turn in turns)


def test_speed_ups_are_against_the_smallest_group():
    turns = [Turn(ranks, 100, seconds, 0, 64, 16, 1, []) for ranks, seconds in ((8, 2.0), (2, 6.0), (4, 3.0))]
    assert [(row.speedup, row.efficiency) for row in summarize(turns)] == [(1, 1), (2, 1), (3, 0.75)]
