"""Clusters for tests: real processes, or the same services as tasks of one event loop, which start far faster."""

import asyncio
import contextlib
import os
import socket
import ssl
import tempfile
import threading
import time
from functools import cache

import httpx

from common.runtime.process import Lifecycle
from decode_worker import service as decode_service
from prefill_worker import service as prefill_service
from router import service as router_service
from splitfill import Client, LocalCluster, Settings
from splitfill.settings import Assignment


@cache
def _loop():
    """gRPC wants one event loop in a process."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def run_async(coroutine, timeout=120):
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result(timeout)


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout} s"
        time.sleep(0.02)
    return result


def held_bundles(process):
    """Files without a name, in the folder for temporary ones. Inode numbers are reused, so each has its time too."""
    folder, found = f"/proc/{process.pid}/fd", set()
    for number in os.listdir(folder):
        with contextlib.suppress(OSError):
            if int(number) > 2 and os.readlink(path := f"{folder}/{number}").startswith(tempfile.gettempdir()):
                found |= {(stat.st_ino, stat.st_mtime_ns)} if not (stat := os.stat(path)).st_nlink else set()
    return found


class Handle:
    """A running cluster, as a user sees it."""

    def __init__(self, model, grpc_address, http_url, api_key=None, tls_ca=None):
        self.model, self.grpc_address, self.http_url = model, grpc_address, http_url
        self.client = Client(grpc_address, timeout=200, api_key=api_key, tls_ca=tls_ca)
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        verify = ssl.create_default_context(cafile=tls_ca) if tls_ca else False
        self.http = httpx.Client(base_url=http_url, timeout=200, trust_env=False, headers=headers, verify=verify)

    def status(self):
        return self.http.get("/status").json()

    def workers(self, role):
        return [worker for worker in self.status()["workers"] if worker["role"] == role]

    def complete(self, **body):
        return self.http.post("/v1/completions", json=body)

    def wait_until_idle(self, timeout=30):
        def idle():
            status = self.status()
            busy = [worker["running"] + worker["waiting"] + worker["kv_pages_used"] for worker in status["workers"]]
            return status["ready"] and not status["requests"] and not any(busy)

        wait_until(idle, timeout)

    def close(self):
        self.client.close()
        self.http.close()


@contextlib.contextmanager
def processes(model, **flags):
    with LocalCluster(Settings(model, **{"port": 0, "grpc_port": 0, "device": "cpu"} | flags)) as cluster:
        handle = Handle(model, cluster.grpc_address, cluster.http_url)
        with contextlib.closing(handle):
            yield handle


class Services(contextlib.ExitStack):
    """Starts services one by one in this process, and ends them all on exit."""

    def port(self):
        held = self.enter_context(socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        return held.getsockname()[1]

    def address(self):
        return f"127.0.0.1:{self.port()}"

    @staticmethod
    def accepts(port):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def start(self, module, assignment):
        """Returns the service's task and its lifecycle."""
        lifecycle = Lifecycle()

        async def begin():
            return asyncio.create_task(module.serve(assignment, lifecycle))

        task = run_async(begin())
        self.callback(self.stop, task)
        return task, lifecycle

    @staticmethod
    def stop(task):
        async def end():
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

        run_async(end())

    def prefill(self, settings, address):
        return [self.start(prefill_service, Assignment(settings, address, rank)) for rank in range(settings.cp)]

    def decode(self, settings, address):
        ranks = range(settings.decode_ranks)
        return [self.start(decode_service, Assignment(settings, address, rank)) for rank in ranks]

    def router(self, settings, prefill, decode):
        assignment = Assignment(settings, self.address(), 0, tuple(prefill), tuple(decode))
        return [self.start(router_service, assignment)]

    def settings(self, model, **flags):
        defaults = {"port": self.port(), "grpc_port": self.port(), "kv_tokens": 8192, "device": "cpu"}
        return Settings(model, **defaults | flags)

    def handle(self, settings):
        handle = Handle(settings.model, f"127.0.0.1:{settings.grpc_port}", f"http://127.0.0.1:{settings.port}")
        self.callback(handle.close)
        return handle

    @staticmethod
    def wait_until_ready(started):
        def ready():
            for task, _ in started:
                if task.done():
                    task.result()
            return all(lifecycle.ready.is_set() for _, lifecycle in started)

        wait_until(ready, 120)


@contextlib.contextmanager
def in_process(model, **flags):
    """Real gRPC, real gloo and real HTTP, with threads in place of processes. On exit, every pool must be empty."""
    with Services() as services:
        settings = services.settings(model, **flags)
        prefill = [services.address() for _ in range(settings.prefill)]
        decode = [services.address() for _ in range(settings.decode)]
        started = [each for address in prefill for each in services.prefill(settings, address)]
        started += [each for address in decode for each in services.decode(settings, address)]
        started += services.router(settings, prefill, decode)
        services.wait_until_ready(started)
        handle = services.handle(settings)
        yield handle
        handle.wait_until_idle()
        services.wait_until_ready(started)
