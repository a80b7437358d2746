"""A router, two prefill ranks, and two decode ranks that divide the experts, as plain role commands on five hosts."""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from splitfill import Sampling, ScoreOptions
from tests.deploy.commands import COMMAND, is_healthy, running
from tests.deploy.network import Network
from tests.support import oracle
from tests.support.clusters import Handle, in_process, wait_until
from tests.support.streams import SeededRequest, assert_same, joined

pytestmark = pytest.mark.deploy
REQUEST = SeededRequest(1, max_tokens=900)


@pytest.fixture(scope="module")
def site(tiny, tmp_path_factory):
    model, names = tiny("qwen3-moe"), tmp_path_factory.mktemp("names") / "hosts"
    with Network(5) as network, contextlib.ExitStack() as stack:
        hosts = dict(zip(("router", "rank0", "rank1", "decode0", "decode1"), network.hosts, strict=True))
        names.write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))
        worker = "--kv-tokens=4096 --device=cpu"
        rank = f"prefill --cp=2 --leader=rank0 --chunk-tokens=64 {worker}"
        decode = f"decode --decode-ranks=2 --leader=decode0 --shard-weights {worker}"
        lines = {
            "rank1": f"{rank} --rank=1",
            "router": f"router --host={hosts['router']} --prefill-workers=rank0 --decode-workers=decode0",
            "decode1": f"{decode} --rank=1",
            "decode0": f"{decode} --rank=0",
            "rank0": f"{rank} --rank=0",
        }
        for name, line in lines.items():
            command = network.on(hosts[name], [*COMMAND, *line.split(), f"--cluster-host={name}"], names)
            stack.enter_context(running(command, {"SPLITFILL_MODEL": model, "SPLITFILL_CLUSTER_SECRET": "sesame"}))
        wait_until(lambda: is_healthy(f"{hosts['router']}:8001"), 120)
        cluster = Handle(model, f"{hosts['router']}:8001", f"http://{hosts['router']}:8000")
        stack.callback(cluster.close)
        yield SimpleNamespace(network=network, hosts=hosts, names=names, cluster=cluster)


@pytest.fixture(scope="module")
def on_one_host(tiny):
    with in_process(tiny("qwen3-moe")) as cluster:
        return REQUEST.run(cluster.client)


def test_five_hosts_give_the_scores_of_one(site, on_one_host):
    assert_same(REQUEST.run(site.cluster.client), on_one_host)
    scores = dict.fromkeys(("prompt_scores", "output_scores"), ScoreOptions(top_k=3, rank=True))
    generation = site.cluster.client.generate(oracle.random_prompt(333, 0), Sampling(max_tokens=20), **scores)
    oracle.assert_generation_matches(generation, site.cluster.model)


def test_each_rank_ships_its_own_shard_and_counts_what_crosses_its_link(site):
    def counters():
        site.cluster.wait_until_idle()
        received = {name: site.network.received_bytes(host) for name, host in site.hosts.items()}
        return received, site.cluster.workers("prefill")[0]["ranks"]

    (received_before, ranks_before), prompt = counters(), oracle.random_prompt(1000, 1)
    site.cluster.client.generate(prompt, Sampling(max_tokens=2, ignore_eos=True))
    received, ranks = counters()
    kv_bytes = len(prompt) * site.cluster.workers("decode")[0]["kv_bytes_per_token"]
    for name, before, after in zip(("rank0", "rank1"), ranks_before, ranks, strict=True):
        gathered = after["gathered_bytes"] - before["gathered_bytes"]
        assert gathered < received[name] - received_before[name] < 1.1 * gathered  # the rest is headers and plans
        assert after["stored_bytes"] - before["stored_bytes"] == kv_bytes / 2
        assert after["shipped_bytes"] - before["shipped_bytes"] == pytest.approx(kv_bytes / 2, rel=0.01)
    other, owner = sorted(received[name] - received_before[name] for name in ("decode0", "decode1"))
    assert owner > kv_bytes and other < kv_bytes / 4
    assert received["router"] - received_before["router"] < kv_bytes / 4


def test_kv_goes_straight_to_the_decode_rank_that_owns_the_request(site):
    def received():
        return [site.network.received_bytes(site.hosts[name]) for name in ("decode0", "decode1")]

    before, prompts = received(), [oracle.random_prompt(1000, seed) for seed in (2, 3)]
    site.cluster.client.generate_batch(prompts, Sampling(max_tokens=2, ignore_eos=True))
    kv_bytes = 1000 * site.cluster.workers("decode")[0]["kv_bytes_per_token"]
    for old, new in zip(before, received(), strict=True):
        assert kv_bytes < new - old < 1.25 * kv_bytes


@pytest.mark.parametrize("name", ["rank1", "rank0", "decode1", "decode0"])
def test_a_request_outlives_a_cut_link(site, on_one_host, name):
    cluster, losses = site.cluster, site.cluster.status()["worker_losses"]
    stream, updates = REQUEST.stream(cluster.client), []
    if "decode" in name:  # in mid-stream; a prefill rank's link is cut as the prompt arrives
        updates.append(next(stream))
    site.network.cut(site.hosts[name])
    with ThreadPoolExecutor(1) as thread:
        rest = thread.submit(list, stream)
        try:
            wait_until(lambda: cluster.status()["worker_losses"] > losses, 60)
            assert cluster.http.get("/ready").status_code == 503 and not rest.done()
        finally:
            site.network.mend(site.hosts[name])
        assert_same(joined([*updates, *rest.result()]), on_one_host)
    cluster.wait_until_idle(60)


def test_a_service_beyond_loopback_needs_a_secret(site):
    command = site.network.on(site.hosts["rank1"], [*COMMAND, "decode", "any", "--cluster-host=rank1"], site.names)
    refusal = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert refusal.returncode == 1 and "SPLITFILL_CLUSTER_SECRET" in refusal.stderr
