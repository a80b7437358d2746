"""One service process, as its launcher sees it. common/process.py is the other end."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from splitfill.settings import Assignment

_DEFAULT_ENVIRONMENT = {
    # Workers share the cores. Threads that spin for OpenMP's default time starve the other worker, and
    # threads that never spin pay a wake-up for every operator. This spans the gaps within a step.
    "GOMP_SPINCOUNT": "10000",
    "KMP_BLOCKTIME": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "GRPC_VERBOSITY": "NONE",
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # Reuse freed activations: faulting fresh pages in costs more than the arithmetic on them.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}


class Child:
    """The child exits when its standard input closes, so it cannot outlive this process."""

    def __init__(self, module: str, assignment: Assignment) -> None:
        self._status, writer = os.pipe()
        os.set_blocking(self._status, False)
        self._unread = b""
        self.heard_s = time.monotonic()
        self.ready = False
        self.error: str | None = None
        # -P and this path keep a `common.py` or `router/` in the caller's project from shadowing ours.
        path = filter(None, [str(Path(__file__).resolve().parent.parent), os.environ.get("PYTHONPATH")])
        secrets = assignment.secret_environment()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, replace(assignment, status_fd=writer).to_json()],
            env={**_DEFAULT_ENVIRONMENT, **os.environ, **secrets, "PYTHONPATH": os.pathsep.join(path)},
            stdin=subprocess.PIPE,
            pass_fds=[writer],
            # Ctrl-C goes to the launcher alone, and the kernel hangs up on a stopped child that is orphaned.
            process_group=0,
        )
        os.close(writer)

    def listen(self) -> None:
        """Takes in the child's heartbeats."""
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
