"""The `splitfill` command, run as a user or a container would."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.clusters import Handle

COMMAND = [sys.executable, "-m", "splitfill"]
ROOT = Path(__file__).parents[2]


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def running(command, variables, **streams):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    environment.pop("GLOO_SOCKET_IFNAME", None)  # a rank must find its own
    with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def served(model, *flags):
    """`splitfill serve` on the CPU. Gives a handle on the cluster, and the launcher's process."""
    command = [*COMMAND, "serve", model, "--port=0", "--grpc-port=0", "--device=cpu", *flags]
    with running(command, {}, stdout=subprocess.PIPE, text=True) as launcher:
        url, address = re.search(r"at (\S+) and gRPC (\S+)", launcher.stdout.readline()).groups()
        with contextlib.closing(Handle(model, address, url)) as cluster:
            yield cluster, psutil.Process(launcher.pid)


def is_healthy(address, service=""):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=2)
        except grpc.RpcError:
            return False
    return reply.status == health_pb2.HealthCheckResponse.SERVING
