"""One service process, as its launcher sees it. common/runtime/process.py is the other end."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from splitfill.settings import Assignment

MODULES = {"router": "router", "prefill": "prefill_worker", "decode": "decode_worker"}
# A process or peer that sends no heartbeat for this long counts as frozen.
SILENCE_LIMIT_S = 10.0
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
    "MALLOC_TOP_PAD_": str(64 << 20),  # a thread's second heap ignores that threshold
}


def invocation(module: str, assignment: Assignment) -> tuple[list[str], dict[str, str]]:
    """The command line and the environment that run a service."""
    # -P and this path keep a `common.py` or `router/` in the caller's project from shadowing ours.
    path = filter(None, [str(Path(__file__).resolve().parents[2]), os.environ.get("PYTHONPATH")])
    own = assignment.secret_environment() | {"PYTHONPATH": os.pathsep.join(path)}
    return [sys.executable, "-P", "-m", module, assignment.to_json()], {**_DEFAULT_ENVIRONMENT, **os.environ, **own}


class Child:
    """The child exits when its standard input closes, so it cannot outlive this process."""

    def __init__(self, module: str, assignment: Assignment) -> None:
        self._status, writer = os.pipe()
        os.set_blocking(self._status, False)
        self._unread = b""
        self.heard_s = time.monotonic()
        self.ready = False
        self.error: str | None = None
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
        self._listen()
        if self.error:
            return self.error
        if status is not None:
            return f"{name} exited with status {status}."
        if self.ready and time.monotonic() - self.heard_s > SILENCE_LIMIT_S:
            return f"{name} sent no heartbeat for {SILENCE_LIMIT_S:.0f} s."
        return None

    def _listen(self) -> None:
        try:
            while data := os.read(self._status, 65536):
                self.heard_s = time.monotonic()
                *lines, self._unread = (self._unread + data).split(b"\n")
                for status in map(json.loads, lines):
                    self.ready |= status.get("ready", False)
                    self.error = status.get("error", self.error)
        except BlockingIOError:
            pass

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        if self.process.stdin and not self.process.stdin.closed:
            self.process.stdin.close()
            os.close(self._status)
