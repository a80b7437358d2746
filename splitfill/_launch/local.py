"""Runs a whole cluster on this machine: starts its processes, restarts them, stops them."""

import contextlib
import logging
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from splitfill._addresses import family_of, join_address
from splitfill._hub import pinned
from splitfill._launch.child import MODULES, Child
from splitfill._launch.versions import Member, VersionKeeper
from splitfill.errors import StartupError
from splitfill.settings import Assignment, Settings

LOG_FORMAT = "%(asctime)s %(levelname)s {role}: %(message)s"
_POLL_S = 0.1
_LONGEST_BACKOFF_S = 30.0
# A process that freezes this often before the server has first come up ends the start.
MOST_FREEZES_AT_START = 3

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Unit:
    """Processes that live and die together."""

    module: str
    assignments: list[Assignment]
    children: list[Child] = field(default_factory=list)
    start_at_s: float = 0.0
    backoff_s: float = 0.0

    @property
    def ready(self) -> bool:
        return bool(self.children) and all(child.ready for child in self.children)

    @property
    def label(self) -> str:
        return f"{self.module} at {self.assignments[0].address}"

    @property
    def version(self) -> dict[str, str]:
        return self.children[0].version if self.children else {}

    def restart(self, delay_s: float = 0.0) -> None:
        self.kill()
        self.start_at_s = time.monotonic() + delay_s

    def fault(self) -> str | None:
        faults = [child.fault() for child in self.children]
        # A rank's own error explains the exits of the others.
        return next(filter(None, [*(child.error for child in self.children), *faults]), None)

    def drain(self, timeout_s: float) -> None:
        deadline_s = time.monotonic() + timeout_s
        for child in self.children:
            child.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            for child in self.children:
                child.process.wait(deadline_s - time.monotonic())

    def kill(self) -> None:
        for child in self.children:
            child.process.kill()
        for child in self.children:
            child.kill()
        self.children = []


class LocalCluster:
    """A router and its workers as child processes. Entering it waits until they serve.

    with LocalCluster(Settings("distilbert/distilgpt2", port=0, grpc_port=0)) as cluster:
        Client(cluster.grpc_address).score("Hello")
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._units: list[Unit] = []
        self._held_ports: list[socket.socket] = []
        self._stopping = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, name="splitfill-supervisor", daemon=True)

    @property
    def grpc_address(self) -> str:
        return self._local_address(self.settings.grpc_port)

    @property
    def http_url(self) -> str:
        return f"{'https' if self.settings.tls_cert else 'http'}://{self._local_address(self.settings.port)}"

    def start(self) -> None:
        try:
            self._settle_settings()
            self._units = self._lay_out()
            self._wait_until_ready()
        except BaseException:
            self._kill()
            raise
        self._supervisor.start()

    def stop(self) -> None:
        """Lets open requests finish, for up to `drain_timeout`, then ends every process."""
        self._stopping.set()
        try:
            if self._supervisor.is_alive():
                self._supervisor.join()
            if self._units:
                self._units[0].drain(self.settings.drain_timeout + 5)
        finally:
            self._kill()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _settle_settings(self) -> None:
        asked = self.settings
        if asked.http and asked.port and asked.port == asked.grpc_port:
            raise StartupError(f"--port and --grpc-port are both {asked.port}. Give each its own.")
        self.settings = replace(
            pinned(asked),
            port=self._claim(asked.host, asked.port, "--port") if asked.http else asked.port,
            grpc_port=self._claim(asked.host, asked.grpc_port, "--grpc-port"),
            cluster_secret=asked.cluster_secret or secrets.token_urlsafe(32),
        )

    def _lay_out(self) -> list[Unit]:
        """The first unit is the one that `stop` drains: here, the router."""
        settings = self.settings
        if settings.decode_ranks > 1 and not settings.decode:  # on Ray, `scale` can add such workers later
            raise StartupError("--decode-ranks is the size of a decode worker, but --decode is 0. Drop one of them.")
        if settings.speculate in ("ngram", "mtp") and not settings.decode:
            raise StartupError("--speculate is for decode workers, but --decode is 0. Drop one of them.")
        router, *workers = (
            f"127.0.0.1:{self._claim('127.0.0.1', 0, '')}" for _ in range(1 + settings.prefill + settings.decode)
        )
        prefill, decode = tuple(workers[: settings.prefill]), tuple(workers[settings.prefill :])
        units = [Unit("router", [Assignment(settings, router, prefill_addresses=prefill, decode_addresses=decode)])]
        count = settings.worker_processes
        indexes = iter(range(count))
        for address in workers:
            role = "prefill" if address in prefill else "decode"
            members = [
                Assignment(settings, address, rank, local_index=next(indexes), local_count=count)
                for rank in range(settings.ranks_of(role))
            ]
            units.append(Unit(MODULES[role], members))
        return units

    def _claim(self, host: str, port: int, flag: str) -> int:
        """Checks that a port is free, or picks one."""
        claim = socket.socket(family_of(host))
        self._held_ports.append(claim)
        claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            claim.bind((host, port))
        except OSError as error:
            raise StartupError(
                f"Cannot listen on {host} port {port}: {error.strerror}. "
                f"Stop what uses it, or choose another {flag} or --host."
            ) from None
        port = int(claim.getsockname()[1])
        # Linux lets the service listen on a port that we hold, and gives it to nobody else in between.
        if sys.platform != "linux":
            claim.close()
        return port

    def _local_address(self, port: int) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.settings.host, self.settings.host)
        return join_address(host, port)

    def _wait_until_ready(self) -> None:
        freezes: Counter[Unit] = Counter()
        while not all(unit.ready for unit in self._units):
            for unit in self._units:
                if fault := self._tend(unit):
                    freezes[unit] += 1
                    if freezes[unit] >= MOST_FREEZES_AT_START or not any(child.frozen for child in unit.children):
                        raise StartupError(fault)
                    self._restart(unit, fault)
            time.sleep(_POLL_S)

    def _tend(self, unit: Unit) -> str | None:
        """Starts the unit if that is due, and says what is wrong with it, if anything."""
        if not unit.children and time.monotonic() >= unit.start_at_s:
            for assignment in unit.assignments:
                unit.children.append(Child(unit.module, assignment))
        return unit.fault()

    def _tend_workers(self) -> None:
        """For a launcher whose workers are not among its units."""

    def _members(self) -> Sequence[Member]:
        return self._units

    def _supervise(self) -> None:
        versions = VersionKeeper()
        while not self._stopping.wait(_POLL_S):
            self._tend_workers()
            faults = {unit: self._tend(unit) for unit in self._units}
            versions.reconcile(self._members())  # first, since a router that read newer files exits over the mismatch
            for unit, fault in faults.items():
                if fault and unit.children:
                    self._restart(unit, fault)

    def _restart(self, unit: Unit, fault: str) -> None:
        unit.backoff_s = next_backoff_s(unit.backoff_s, unit.ready)
        logger.warning("%s Restarting in %.0f s.", fault, unit.backoff_s)
        unit.restart(unit.backoff_s)

    def _kill(self) -> None:
        for unit in self._units:
            unit.kill()
        for claim in self._held_ports:
            claim.close()


def next_backoff_s(backoff_s: float, was_ready: bool) -> float:
    return 0.0 if was_ready else min(2 * backoff_s + 1, _LONGEST_BACKOFF_S)
