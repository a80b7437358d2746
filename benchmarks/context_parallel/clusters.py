"""One prefill group and at most one decode worker: on this host, on Ray, or on given hosts."""

import contextlib
import os
import secrets
import shlex
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

import httpx
import psutil

from splitfill import Client, LocalCluster, Settings, StartupError
from splitfill._addresses import join_address
from splitfill._launch.ray.launcher import RayCluster
from splitfill.settings import CLUSTER_PORTS, RaySettings, flags_of, variable_of

# Secrets come on standard input, where no other user sees them. When that closes, the service ends.
_REMOTE = """read -r SPLITFILL_CLUSTER_SECRET SPLITFILL_API_KEY; export SPLITFILL_CLUSTER_SECRET SPLITFILL_API_KEY
exec 3<&0; {command} & service=$!
(read -r _ <&3; kill -9 $service) 2>/dev/null &
wait $service 2>/dev/null"""
_START_S = 1800


class Server:
    def __init__(self, http_url: str, grpc_address: str, api_key: str | None = None) -> None:
        self.client = Client(grpc_address, api_key=api_key)
        self._url, self._headers = http_url, {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def status(self) -> dict[str, Any]:
        return dict(httpx.get(f"{self._url}/status", headers=self._headers, trust_env=False).raise_for_status().json())

    def group(self) -> dict[str, Any]:
        return dict(self.status()["workers"][0])

    def close(self) -> None:
        self.client.close()


@contextlib.contextmanager
def on_this_host(settings: Settings, cores: int) -> Iterator[Server]:
    """Each rank is pinned to cores of its own, if there are enough."""
    os.environ["OMP_NUM_THREADS"] = str(cores)
    with _served(LocalCluster(settings)) as server:
        allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        if settings.device == "cpu" and len(allowed) >= settings.cp * cores:
            for rank, pid in enumerate(server.group()["pids"]):
                for thread in psutil.Process(pid).threads():
                    with contextlib.suppress(ProcessLookupError):
                        os.sched_setaffinity(thread.id, allowed[rank * cores : (rank + 1) * cores])
        yield server


def on_ray(settings: Settings, cores: int, address: str) -> contextlib.AbstractContextManager[Server]:
    return _served(RayCluster(settings, RaySettings(address, cores)))


@contextlib.contextmanager
def _served(cluster: LocalCluster) -> Iterator[Server]:
    with cluster, contextlib.closing(Server(cluster.http_url, cluster.grpc_address)) as server:
        yield server


@contextlib.contextmanager
def on_hosts(settings: Settings, cores: int, hosts: Sequence[str], shell: str, program: str) -> Iterator[Server]:
    """The prefill and then the decode ranks take the hosts in order. A host that is named again gives its next card."""
    if len(hosts) < settings.worker_processes:
        raise StartupError(f"{settings.worker_processes} ranks need as many --hosts. Name a host once for each.")
    settings, key, secret = replace(settings, port=8000, grpc_port=8001), secrets.token_hex(), secrets.token_hex()
    first, processes = hosts[0], list[subprocess.Popen[bytes]]()

    def start(role: str, seat: int, **own: object) -> None:
        shared = {flag.name: getattr(settings, flag.name) for flag in flags_of(role) if flag in fields(Settings)}
        values = shared | {"model": settings.model, "cluster_host": hosts[seat]} | own
        variables = {variable_of(name): value for name, value in values.items() if value is not None}
        variables |= {"OMP_NUM_THREADS": cores, "CUDA_VISIBLE_DEVICES": hosts[:seat].count(hosts[seat])}
        command = f"{shlex.join(['env', *(f'{name}={value}' for name, value in variables.items())])} {program} {role}"
        remote = [*shlex.split(shell.replace("{host}", hosts[seat])), _REMOTE.format(command=command)]
        processes.append(stack.enter_context(subprocess.Popen(remote, stdin=subprocess.PIPE, bufsize=0)))
        assert processes[-1].stdin
        processes[-1].stdin.write(f"{secret} {key}\n".encode())

    with contextlib.ExitStack() as stack:
        decode = join_address(hosts[settings.cp], CLUSTER_PORTS["decode"]) if settings.decode else "none"
        leader = join_address(first, CLUSTER_PORTS["prefill"])
        start("router", 0, host=first, prefill_workers=leader, decode_workers=decode)
        for rank in range(settings.cp):
            start("prefill", rank, rank=rank, leader=leader)
        for rank in range(settings.decode * settings.decode_ranks):
            start("decode", settings.cp + rank, rank=rank, leader=decode)
        server = Server(f"http://{join_address(first, settings.port)}", join_address(first, settings.grpc_port), key)
        stack.callback(server.close)
        deadline = time.monotonic() + _START_S
        while not _is_ready(server):
            if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
                raise StartupError(
                    "The services did not all start. Their output is above; check --shell and --program."
                )
            time.sleep(0.5)
        yield server


def _is_ready(server: Server) -> bool:
    try:
        return bool(server.status()["ready"])
    except httpx.TransportError:
        return False
