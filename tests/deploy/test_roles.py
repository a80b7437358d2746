"""`splitfill router`, `prefill` and `decode`: their flags, and how they find each other."""

import os
import socket
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import replace

import psutil
import pytest
from typer.testing import CliRunner

from common.engine.backends.cuda.sharing import card_share
from common.runtime.process import PeerLostError
from prefill_worker import service as prefill_service
from router.fleet import discovery
from splitfill import Sampling, ScoreOptions, StartupError
from splitfill._cli.role import assignments_of
from splitfill.cli import app
from splitfill.settings import Assignment, RoleSettings, Settings
from tests.deploy.commands import COMMAND, alive, is_healthy, running
from tests.support import oracle
from tests.support.clusters import Services, wait_until
from tests.support.streams import SeededRequest, assert_same, joined


@pytest.fixture
def invoke(monkeypatch, tmp_path):
    """Gives the assignment that the command would run with, or its complaint. The model "m" is a folder."""
    (tmp_path / "m").mkdir()
    monkeypatch.chdir(tmp_path)
    started = []
    monkeypatch.setattr(os, "execve", lambda _, command, __: started.append(Assignment.from_json(command[-1])))

    def run(*arguments, **variables):
        result = CliRunner().invoke(app, arguments, env={f"SPLITFILL_{k.upper()}": v for k, v in variables.items()})
        return result.output if result.exit_code else started.pop()

    return run


def test_variables_stand_in_for_flags(invoke):
    rank = invoke("prefill", "--cp=4", model="m", cp="2", rank="3", leader="group-0.groups", prefix_cache="false")
    assert (rank.settings.model, rank.settings.cp, rank.settings.prefix_cache) == ("m", 4, False)
    assert (rank.rank, rank.address) == (3, "group-0.groups:8003")
    assert not invoke("decode", "m", "--no-prefix-cache").settings.prefix_cache
    router = invoke("router", "m", prefill_workers="a, [::1]:7,/list", decode_workers="none", port="tcp://10.0.0.1:80")
    assert (router.prefill_addresses, router.decode_addresses) == (("a:8003", "[::1]:7", "/list"), ())
    assert router.settings.port == 8000


def test_a_decode_rank_listens_on_the_port_of_its_group_plus_its_number(invoke):
    rank = invoke("decode", "m", "--decode-ranks=4", "--rank=3", "--cluster-host=127.0.0.2", shard_weights="true")
    assert (rank.address, rank.intake_address) == ("127.0.0.1:8004", "127.0.0.2:8007") and rank.settings.shard_weights
    rank = invoke("decode", "m", "--decode-ranks=2", "--rank=1", "--cluster-port=9000")
    assert (rank.address, rank.intake_address) == ("127.0.0.1:9000", "127.0.0.1:9001")


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_ranks_of_one_host_get_a_card_each(role):
    own = RoleSettings(rank=4, local_ranks=4, leader="localhost", health_port=8200)
    ranks = assignments_of(role, Settings("m", cp=8, decode_ranks=8), own)
    assert [(each.rank, *card_share(each, 4)) for each in ranks] == [(4, 0, 1), (5, 1, 1), (6, 2, 1), (7, 3, 1)]
    assert [each.health_address for each in ranks] == ["127.0.0.1:8200", None, None, None]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("prefill m --rank=2 --cp=2", "stay below --cp"),
        ("prefill m --rank=1 --cp=2 --leader=a:b", "--leader: 'a:b' is no address"),
        ("router m --decode-workers=http://a", "--decode-workers: 'http://a' is no address"),
        ("router m --prefill-workers=a,", "--prefill-workers: '' is no address"),
        ("decode m --cluster-host=0.0.0.0", "names no one address"),
        ("decode m --cluster-host=192.0.2.1", "no interface has that address"),
        ("decode m --health-port=0", "at least 1"),
        ("decode m --cp=2", "No such option"),
        ("decode m --rank=1", "stay below --decode-ranks"),
        ("prefill m --cp=4 --rank=2 --local-ranks=3", "--local-ranks is 3, but --cp is 4"),
        ("decode m --decode-ranks=2 --health-port=8005", "ports 8004 to 8005"),
        ("decode m --decode-ranks=2 --cluster-port=65535", "Lower --cluster-port"),
        ("decode m --decode-ranks=2 --rank=1 --leader=a", "cannot send this rank its KV"),
        ("serve m --ray-cpus=2", "Add --ray"),
        ("serve m --port=0 --grpc-port=0 --decode=0 --decode-ranks=2", "--decode is 0"),
        ("serve m --port=0 --grpc-port=0 --decode=0 --speculate=mtp", "--decode is 0"),
    ],
)
def test_flags_that_cannot_work(invoke, arguments, complaint):
    assert complaint in invoke(*arguments.split())


@pytest.mark.slow
def test_routers_follow_a_name_as_workers_come_and_go(tiny, monkeypatch):
    answers, look_up = {}, socket.getaddrinfo

    def dns(host, *arguments, **named):
        if host.endswith(".test") and not answers.get(host):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [found for each in answers.get(host, [host]) for found in look_up(each, *arguments, **named)]

    def listed(cluster):
        return {worker["address"].split(":")[0]: worker["problem"] for worker in cluster.workers("decode")}

    monkeypatch.setattr(socket, "getaddrinfo", dns)
    monkeypatch.setattr(discovery, "LOOKUP_S", 0.02)
    with Services() as services:
        prefill, port = services.address(), services.port()
        replicas = [services.settings(tiny("llama")) for _ in range(2)]
        for settings in replicas:
            services.router(settings, [prefill], [f"decode.test:{port}"])
            wait_until(lambda settings=settings: services.accepts(settings.port))
        one, other = map(services.handle, replicas)
        services.prefill(settings, prefill)
        wait_until(lambda: "decode.test" in (text := one.http.get("/ready").text) and "cannot be looked up" in text)

        request = SeededRequest(1, max_tokens=500)
        stream = request.stream(one.client)
        services.decode(settings, f"127.0.0.2:{port}")
        ((second, _),) = services.decode(settings, f"127.0.0.3:{port}")
        answers["decode.test"] = ["127.0.0.2"]
        updates = [next(stream)]
        answers["decode.test"] = ["127.0.0.3"]
        alone = request.run(other.client)
        assert_same(joined([*updates, *stream]), alone)
        wait_until(lambda: listed(one) == listed(other) == {"127.0.0.3": None})
        assert one.status()["worker_losses"] == 0  # the worker that left the list finished its stream

        answers.clear()
        assert_same(request.run(one.client), alone)  # DNS is down, and the worker is not
        services.stop(second)
        wait_until(lambda: list(listed(one)) == ["decode.test"])


def test_a_group_turns_away_a_second_rank_1_and_refuses_other_flags(tiny):
    with Services() as services:
        settings, address = services.settings(tiny("llama"), cp=2), services.address()
        group = services.prefill(settings, address)
        services.wait_until_ready(group)
        with pytest.raises(PeerLostError, match="already has a rank 1"):
            services.wait_until_ready([services.start(prefill_service, Assignment(settings, address, 1))])
        services.wait_until_ready(group)

        leader = services.start(prefill_service, Assignment(settings, address := services.address()))
        services.start(prefill_service, Assignment(replace(settings, prefix_cache=False), address, 1))
        with pytest.raises(StartupError, match="--prefix-cache differs"):
            services.wait_until_ready([leader])


@pytest.mark.slow
def test_ranks_start_in_any_order_and_a_leader_outlives_its_group(tiny):
    with Services() as services, ExitStack() as stack:
        settings, leader = services.settings(tiny("llama")), services.address()
        probes = [services.address() for _ in range(2)]

        def rank(number):
            variables = {"SPLITFILL_RANK": str(number), "SPLITFILL_HEALTH_PORT": probes[number].split(":")[1]}
            flags = "--cp=2", "--device=cpu", "--kv-tokens=2048", f"--cluster-port={leader.split(':')[1]}"
            return stack.enter_context(running([*COMMAND, "prefill", settings.model, *flags], variables))

        router = services.router(settings, [leader], [])
        second, first = rank(1), rank(0)
        wait_until(lambda: all(map(is_healthy, probes)), 120)
        services.wait_until_ready(router)
        cluster, prompt = services.handle(settings), oracle.random_prompt(90, 0)
        oracle.assert_scores_match(cluster.client.score(prompt), cluster.model, prompt)

        second.terminate()  # the group drains, and rank 0 then waits for a new one
        assert second.wait(60) == 0
        second = rank(1)
        oracle.assert_scores_match(cluster.client.score(prompt), cluster.model, prompt)
        assert cluster.workers("prefill")[0]["pids"] == [first.pid, second.pid]


def neighbouring_ports(services, count):
    """The first of that many, which are held for the test."""
    for _ in range(100):
        first = services.port()
        with suppress(OSError, OverflowError):
            for port in range(first + 1, first + count):
                held = services.enter_context(socket.socket())
                held.bind(("127.0.0.1", port))  # without SO_REUSEADDR, or it could share one that the test holds
                held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            return first
    pytest.fail(f"found no {count} free ports in a row")


@pytest.mark.slow
def test_a_decode_group_of_two_commands_restarts_whole_and_drains(tiny):
    """Ranks 0 and 1 are the children of one command, and rank 2 is a command by itself."""
    with Services() as services, ExitStack() as stack:
        settings, prefill = services.settings(tiny("qwen3-moe")), services.address()
        port, probe = neighbouring_ports(services, 3), services.port()
        command = [*COMMAND, "decode", settings.model, "--decode-ranks=3", "--shard-weights", f"--cluster-port={port}"]
        variables = {"SPLITFILL_DEVICE": "cpu", "SPLITFILL_KV_TOKENS": "2048"}
        last = stack.enter_context(running([*command, "--rank=2"], variables))
        first = stack.enter_context(running([*command, "--local-ranks=2", f"--health-port={probe}"], variables))
        services.prefill(settings, prefill)
        services.wait_until_ready(services.router(settings, [prefill], [f"127.0.0.1:{port}"]))
        cluster = services.handle(settings)

        def ranks():
            return [psutil.Process(pid) for pid in cluster.workers("decode")[0]["pids"]]

        scores = dict.fromkeys(("prompt_scores", "output_scores"), ScoreOptions(top_k=2))
        prompts = [oracle.random_prompt(50, seed) for seed in range(3)]
        for generation in cluster.client.generate_batch(prompts, Sampling(max_tokens=20), **scores):
            oracle.assert_generation_matches(generation, cluster.model)
        before = ranks()
        assert [each.ppid() for each in before[:2]] == [first.pid] * 2 and before[2].pid == last.pid
        for number, rank in enumerate(before):
            assert port + number in [each.laddr.port for each in rank.net_connections() if each.status == "LISTEN"]

        request = SeededRequest(1, max_tokens=200)
        alone = request.run(cluster.client)
        before[1].kill()
        assert_same(request.run(cluster.client), alone)
        after = ranks()
        assert not any(map(alive, before[:2])) and after[2].pid == last.pid and is_healthy(f"127.0.0.1:{probe}")

        stream = request.stream(cluster.client)
        updates = [next(stream)]
        first.terminate()
        assert_same(joined([*updates, *stream]), alone)
        assert first.wait(60) == 0 and not any(map(alive, after[:2]))


@pytest.mark.deploy
def test_two_hosts_of_local_ranks_replace_a_frozen_rank_in_mid_stream(tiny):
    """Each command watches only its own ranks, so the first learns of the loss through the group."""
    with Services() as services, ExitStack() as stack:
        settings, prefill = services.settings(tiny("qwen3-moe")), services.address()
        port = neighbouring_ports(services, 4)
        flags = f"--decode-ranks=4 --local-ranks=2 --shard-weights --cluster-port={port} --device=cpu --kv-tokens=2048"
        command = [*COMMAND, "decode", settings.model, *flags.split()]
        first, second = (stack.enter_context(running([*command, f"--rank={rank}"], {})) for rank in (0, 2))
        services.prefill(settings, prefill)
        services.wait_until_ready(services.router(settings, [prefill], [f"127.0.0.1:{port}"]))
        cluster, request = services.handle(settings), SeededRequest(1, max_tokens=200)

        def ranks():
            return [psutil.Process(pid) for pid in cluster.workers("decode")[0]["pids"]]

        alone, before, stream = request.run(cluster.client), ranks(), request.stream(cluster.client)
        updates = [next(stream)]
        before[3].suspend()
        assert cluster.status()["requests"] == 1
        assert_same(joined([*updates, *stream]), alone)
        assert not any(map(alive, before))
        assert [each.ppid() for each in ranks()] == [first.pid] * 2 + [second.pid] * 2


@pytest.mark.slow
def test_local_decode_ranks_take_same_bits_without_knowing_the_size_of_prefill(tiny):
    with Services() as services:
        port, probe = neighbouring_ports(services, 2), services.port()
        flags = f"--decode-ranks=2 --local-ranks=2 --cluster-port={port} --health-port={probe} --device=cpu"
        with running(
            [*COMMAND, "decode", tiny("llama"), "--shard-weights", "--same-bits", *flags.split()], {}
        ) as ranks:
            wait_until(lambda: ranks.poll() is not None or is_healthy(f"127.0.0.1:{probe}"), 120)
            assert ranks.poll() is None


def test_local_ranks_that_cannot_start_say_why(tiny):
    command = [*COMMAND, "prefill", tiny("llama"), "--cp=2", "--local-ranks=2", "--device=cpu", "--dtype=float16"]
    refusal = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert refusal.returncode == 1 and "Error: --dtype is float16" in refusal.stderr
