"""One service process, as its launcher sees it. common/runtime/process.py is the other end."""

import contextlib
import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil

from splitfill._clock import AwakeClock
from splitfill.settings import Assignment

MODULES = {"router": "router", "prefill": "prefill_worker", "decode": "decode_worker"}
# A process or peer that sends no heartbeat for this long counts as frozen.
SILENCE_LIMIT_S = 10.0
# While a process starts, a library that loads from a slow disk can keep it from sending any. It then counts as
# frozen once it has also been idle for this long, or has been stopped by a signal for the limit above.
STARTING_SILENCE_LIMIT_S = 120.0
# Idle is less than this share of a core. gRPC's threads use a little even in a process that hangs.
_IDLE_SHARE = 0.05
_DEFAULT_ENVIRONMENT = {
    # Workers share the cores. Threads that spin for OpenMP's default time starve the other worker, and
    # threads that never spin pay a wake-up for every operator. This spans the gaps within a step.
    "GOMP_SPINCOUNT": "10000",
    "KMP_BLOCKTIME": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "GRPC_VERBOSITY": "NONE",
    "TRANSFORMERS_VERBOSITY": "error",
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    # Reuse freed activations: faulting fresh pages in costs more than the arithmetic on them.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MALLOC_TOP_PAD_": str(64 << 20),  # glibc frees a thread's extra heaps whatever that threshold
}


def invocation(module: str, assignment: Assignment) -> tuple[list[str], dict[str, str]]:
    """The command line and the environment that run a service."""
    # -P and this path keep a `common.py` or `router/` in the caller's project from shadowing ours.
    path = filter(None, [str(Path(__file__).resolve().parents[2]), os.environ.get("PYTHONPATH")])
    own = assignment.secret_environment() | {"PYTHONPATH": os.pathsep.join(path)}
    return [sys.executable, "-P", "-m", module, assignment.to_json()], {**_DEFAULT_ENVIRONMENT, **os.environ, **own}


class Child:
    """The child exits when its standard input closes, so it cannot outlive this process.

    Call `fault` a few times a second. Time for which the caller itself was paused is not held against the child.
    """

    def __init__(self, module: str, assignment: Assignment) -> None:
        self._status, writer = os.pipe()
        os.set_blocking(self._status, False)
        self._unread = b""
        self._clock = AwakeClock()
        self._heard_s = self._cpu_s = 0.0
        self.ready = self.frozen = False
        self.error: str | None = None
        # Digests of the model's files as it read them; empty until it has.
        self.version: dict[str, str] = {}
        self._module = module
        command, environment = invocation(module, replace(assignment, status_fd=writer))
        self.process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            pass_fds=[writer],
            # Ctrl-C goes to the launcher alone, and the kernel hangs up on a stopped child that is orphaned.
            process_group=0,
        )
        os.close(writer)

    def fault(self) -> str | None:
        """Takes in the child's heartbeats, and says what is wrong with it, if anything."""
        status, name = self.process.poll(), f"{self._module} (pid {self.process.pid})"
        self._clock.advance(time.monotonic())
        self._listen()
        if self.error:
            return self.error
        if status is not None:
            return f"{name} exited with status {status}."
        limit_s = SILENCE_LIMIT_S if self.ready else self._watch_start()
        self.frozen = self._clock.now_s - self._heard_s > limit_s
        if self.frozen:
            return f"{name} sent no heartbeat for {limit_s:.0f} s{'' if self.ready else ' while it started'}."
        return None

    def _watch_start(self) -> float:
        """Takes use of the CPU as a heartbeat, and returns how long the child may be silent."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.process.pid)
            if (cpu_s := sum(process.cpu_times()[:2])) > self._cpu_s + _IDLE_SHARE * STARTING_SILENCE_LIMIT_S:
                self._cpu_s, self._heard_s = cpu_s, self._clock.now_s
            if process.status() == psutil.STATUS_STOPPED:
                return SILENCE_LIMIT_S
        return STARTING_SILENCE_LIMIT_S

    def _listen(self) -> None:
        try:
            while data := os.read(self._status, 65536):
                self._heard_s = self._clock.now_s
                *lines, self._unread = (self._unread + data).split(b"\n")
                for status in map(json.loads, lines):
                    self.ready |= status.get("ready", False)
                    self.error = status.get("error", self.error)
                    self.version = status.get("version") or self.version
        except BlockingIOError:
            pass

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        if self.process.stdin and not self.process.stdin.closed:
            self.process.stdin.close()
            os.close(self._status)
