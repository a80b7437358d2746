"""`serve --ray` and `scale`, as commands, on real Ray clusters that stay on loopback."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pyarrow as pa
import pytest
from pyarrow import parquet

from splitfill import InvalidRequestError, Sampling, ScoreOptions
from splitfill._launch.ray.connection import offline_variables
from tests.deploy import manifests
from tests.deploy.commands import COMMAND, ROOT, alive
from tests.support import oracle
from tests.support.checkpoints import EOS, write_checkpoint
from tests.support.clusters import Handle, Services, wait_until
from tests.support.replies import assert_alike, true_scores
from tests.support.streams import SeededRequest, assert_same, joined

pytestmark = pytest.mark.ray
FLAGS = "--port=0", "--grpc-port=0", "--kv-tokens=2048", "--served-model-name=tiny"


@pytest.fixture
def two_nodes(monkeypatch, tmp_path_factory):
    """A head with three CPUs, and a second node with two."""
    for name, value in offline_variables(tmp_path_factory.mktemp("home")).items():
        monkeypatch.setenv(name, value)
    import ray  # it reads those variables now
    from ray.cluster_utils import Cluster

    on_sigterm, cluster = signal.getsignal(signal.SIGTERM), Cluster(shutdown_at_exit=False)
    try:
        cluster.add_node(num_cpus=3, num_gpus=0, resources={"head": 1}, include_dashboard=False)
        cluster.add_node(num_cpus=2, num_gpus=0, resources={"second": 1})
        cluster.connect()
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()
        signal.signal(signal.SIGTERM, on_sigterm)


@contextlib.contextmanager
def serving(model, *flags, arguments=None, api_key=None, **streams):
    command = [*COMMAND, *(arguments or ["serve", model]), *FLAGS, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **streams) as launcher:
        try:
            url, address = next(
                filter(None, (re.search(r"at (\S+) and gRPC (\S+)", line) for line in launcher.stdout))
            ).groups()
            with contextlib.closing(Handle(model, address, url, api_key)) as cluster:
                yield launcher, cluster
                workers = [psutil.Process(pid) for worker in cluster.status()["workers"] for pid in worker["pids"]]
            children = psutil.Process(launcher.pid).children(recursive=True)
            launcher.terminate()
            assert launcher.wait(60) == 0
            wait_until(lambda: not any(map(alive, workers + children)))
        finally:
            launcher.kill()


def splitfill(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=120)


def nodes_of(worker):
    """The pid of the raylet above each of its processes."""
    return [next(up.pid for up in psutil.Process(pid).parents() if up.name() == "raylet") for pid in worker["pids"]]


def usable(cluster, role):
    return [worker for worker in cluster.workers(role) if not worker["problem"]]


@pytest.mark.slow
def test_a_group_spans_two_nodes_and_a_stream_outlives_one_of_them(tiny, two_nodes):
    import ray

    def occupy(node, cpus):
        group = ray.util.placement_group([{node: 1, "CPU": cpus}])
        assert group.wait(30)
        return lambda: ray.util.remove_placement_group(group)

    (second,) = two_nodes.worker_nodes
    head_pid, second_pid = (node.all_processes["raylet"][0].process.pid for node in (two_nodes.head_node, second))
    free_head, free_second = occupy("head", 2), occupy("second", 1)  # so that no node has room for both ranks
    on_ray = "--ray", two_nodes.address
    with serving(tiny("llama"), "--cp=2", "--decode=0", "--chunk-tokens=32", *on_ray) as (_, cluster):
        (group,) = cluster.workers("prefill")
        assert sorted(nodes_of(group)) == sorted([head_pid, second_pid])
        prompt = oracle.random_prompt(150, 1)
        oracle.assert_scores_match(cluster.client.score(prompt), cluster.model, prompt)

        free_second()
        assert "1 decode worker" in splitfill("scale", "tiny", "--decode=1", *on_ray).stdout
        (decode,) = wait_until(lambda: usable(cluster, "decode"), 90)
        assert nodes_of(decode) == [second_pid]
        request = SeededRequest(1, max_tokens=600)
        alone = request.run(cluster.client)

        free_head()
        stream = request.stream(cluster.client)
        updates = [next(stream)]
        while not updates[-1].choices:
            updates.append(next(stream))
        lost = psutil.Process(decode["pids"][0])
        lost.suspend()  # or the stream could end before its node does
        assert cluster.status()["requests"] == 1
        two_nodes.remove_node(second, allow_graceful=False)
        assert_same(joined([*updates, *stream]), alone)
        assert cluster.status()["worker_losses"] == 2
        assert [nodes_of(*usable(cluster, role)) for role in ("prefill", "decode")] == [[head_pid] * 2, [head_pid]]
        assert not set(group["pids"]) & set(usable(cluster, "prefill")[0]["pids"]) and not alive(lost)


@pytest.mark.deploy
def test_a_decode_group_spans_two_nodes_restarts_whole_and_is_scaled_away(tiny, two_nodes):
    on_ray = "--ray", two_nodes.address
    with serving(tiny("qwen3-moe"), "--decode-ranks=4", "--shard-weights", *on_ray) as (_, cluster):
        (group,) = cluster.workers("decode")
        assert len(group["pids"]) == 4 and len(set(nodes_of(group))) == 2
        prompts = [oracle.random_prompt(50, seed) for seed in range(4)]
        for generation in cluster.client.generate_batch(prompts, Sampling(max_tokens=20), output_scores=ScoreOptions()):
            oracle.assert_generation_matches(generation, cluster.model)

        request = SeededRequest(1, max_tokens=300)
        alone, stream = request.run(cluster.client), request.stream(cluster.client)
        updates = [next(stream)]
        os.kill(group["pids"][2], signal.SIGKILL)
        assert_same(joined([*updates, *stream]), alone)
        assert cluster.status()["worker_losses"] == 1 and not any(map(psutil.pid_exists, group["pids"]))

        ranks = [psutil.Process(pid) for pid in usable(cluster, "decode")[0]["pids"]]
        assert splitfill("scale", "tiny", "--decode=0", *on_ray).returncode == 0
        wait_until(lambda: not cluster.workers("decode") and not any(map(alive, ranks)))


@pytest.mark.deploy
def test_a_local_ray_restarts_a_group_whole_and_drains_what_it_scales_away(tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN")  # as for a user who has never run Ray
    monkeypatch.setenv("HOME", str(tmp_path))
    with serving(tiny("llama"), "--ray", "--cp=2", stderr=subprocess.PIPE) as (launcher, cluster):
        address = next(filter(None, (re.search(r"Started Ray at (\S+)\.", line) for line in launcher.stderr)))[1]
        processes = psutil.Process(launcher.pid).children(recursive=True)
        sockets = [each for process in filter(alive, processes) for each in process.net_connections()]
        assert {end.ip.removeprefix("::ffff:") for each in sockets for end in (each.laddr, each.raddr) if end} == {
            "127.0.0.1"
        }
        (raylet,) = (process for process in processes if process.name() == "raylet")
        assert os.path.exists(f"{raylet.environ()['HOME']}/ray_bootstrap_config.yaml")

        request = SeededRequest(2, max_tokens=300)
        alone, pids = request.run(cluster.client), cluster.workers("prefill")[0]["pids"]
        os.kill(pids[1], signal.SIGKILL)
        assert_same(request.run(cluster.client), alone)
        assert not any(map(psutil.pid_exists, pids))

        assert "It serves tiny" in splitfill("scale", "other", "--decode=0", "--ray", address).stderr
        decode = psutil.Process(cluster.workers("decode")[0]["pids"][0])
        assert splitfill("scale", "tiny", "--decode=0", "--ray", address).returncode == 0
        wait_until(lambda: not cluster.workers("decode") and not alive(decode))
        with pytest.raises(InvalidRequestError, match="no decode worker"):
            cluster.client.generate([1, 2], Sampling(max_tokens=5))


@pytest.mark.deploy
def test_workers_on_ray_outlive_a_pause_and_come_to_one_version(tiny, tmp_path):
    model = str(shutil.copytree(tiny("llama"), tmp_path / "served"))
    retrained = write_checkpoint(tmp_path / "retrained", "llama", seed=1)
    with serving(model, "--ray") as (launcher, cluster):
        everyone = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
        for process in everyone:
            process.suspend()
        time.sleep(12)
        for process in everyone:
            process.resume()
            time.sleep(0.1)
        time.sleep(2)
        assert cluster.status()["ready"] and cluster.status()["worker_losses"] == 0

        os.replace(shutil.copy(f"{retrained}/model.safetensors", tmp_path), f"{model}/model.safetensors")
        os.kill(cluster.workers("decode")[0]["pids"][0], signal.SIGKILL)
        scored = cluster.client.generate([3, 4, 5], Sampling(max_tokens=4), output_scores=ScoreOptions())
        oracle.assert_generation_matches(scored, retrained)


@pytest.mark.deploy
def test_a_worker_that_cannot_start_on_ray_says_why(tiny):
    refusal = splitfill("serve", tiny("llama"), *FLAGS, "--decode=0", "--dtype=float16", "--device=cpu", "--ray")
    assert refusal.returncode == 1 and "Error: --dtype is float16" in refusal.stderr


@pytest.mark.deploy
def test_the_kuberay_job_runs_with_the_variables_of_its_head(tiny, two_nodes, monkeypatch):
    job, objects = manifests.kuberay()
    (container,) = manifests.of_kind(objects, "Pod")[0]["spec"]["containers"]
    variables = manifests.environment_of(manifests.Pod("head", {}, container, None), "", objects)
    ours = {"SPLITFILL_MODEL": tiny("llama"), "SPLITFILL_DEVICE": "cpu", "SPLITFILL_HOST": "127.0.0.1"}
    for name, value in (variables | ours | {"RAY_ADDRESS": two_nodes.address}).items():
        monkeypatch.setenv(name, value)
    arguments = job["spec"]["entrypoint"].removeprefix("splitfill ").split()
    with serving(tiny("llama"), arguments=arguments, api_key=manifests.SECRET["api-key"]) as (_, cluster):
        assert [len(worker["pids"]) for worker in cluster.status()["workers"]] == [2, 2]
        oracle.assert_scores_match(cluster.client.score([3, 4, 5]), cluster.model, [3, 4, 5])


def test_addresses_that_are_no_ray_cluster(tiny):
    with Services() as services:
        assert "No Ray answers" in splitfill("serve", tiny("llama"), *FLAGS, "--ray", services.address()).stderr
    assert "HOST:PORT of Ray's head" in splitfill("scale", "any", "--ray", "ray://127.0.0.1:10001").stderr
    assert (
        "ray"
        not in subprocess.check_output(
            [sys.executable, "-c", "import sys, splitfill.cli; print(*sys.modules)"], cwd=ROOT, text=True
        ).split()
    )


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_ray_data_example_goes_from_parquet_to_parquet(two_nodes, cluster, tmp_path):
    rows = [{"id": at, "ids": oracle.random_prompt(5 + at, at)} for at in range(40)]
    (tmp_path / "in").mkdir()
    for part in range(2):
        parquet.write_table(pa.Table.from_pylist(rows[part::2]), tmp_path / f"in/{part}.parquet")
    example = [sys.executable, ROOT / "examples/ray_data.py", tmp_path / "in", tmp_path / "out", cluster.grpc_address]
    subprocess.run(example, env=os.environ | {"RAY_ADDRESS": two_nodes.address}, cwd=ROOT, check=True)
    scored = parquet.read_table(tmp_path / "out").sort_by("id")
    assert scored.drop_columns("splitfill").to_pylist() == rows
    expected = [sum(true_scores(cluster.model, [EOS, *row["ids"]])[1:]) for row in rows]
    assert_alike([result["total_logprob"] for result in scored["splitfill"].to_pylist()], expected)
