"""`serve --ray`: the router runs here, and the workers wherever Ray has room."""

import logging
import math
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from splitfill._addresses import join_address
from splitfill._launch.child import SILENCE_LIMIT_S
from splitfill._launch.local import LocalCluster, Unit
from splitfill._launch.ray.connection import LOCAL, connected
from splitfill._launch.versions import Member
from splitfill.errors import StartupError
from splitfill.settings import Assignment, RaySettings, Settings

if TYPE_CHECKING:
    from splitfill._launch.ray.gang import Gang

_POLL_S = 0.1
_FILES = ("model", "cluster_tls_cert", "cluster_tls_key", "cluster_tls_ca")

logger = logging.getLogger(__name__)


class RayCluster(LocalCluster):
    """The router learns of its workers from two files, one for each role."""

    _lists: Path
    _targets: Any

    def __init__(self, settings: Settings, on_ray: RaySettings) -> None:
        super().__init__(settings)
        self._ray_address, self._cpus = on_ray.ray or LOCAL, on_ray.ray_cpus
        self._counts = {"prefill": settings.prefill, "decode": settings.decode}
        self._next_counts: Any = None
        self._gangs: list[Gang] = []
        self._listed: dict[str, str] = {}
        self._held = ExitStack()

    def _lay_out(self) -> list[Unit]:
        settings = self.settings
        processes = settings.worker_processes
        self._held.enter_context(connected(self._ray_address, math.ceil(processes * self._cpus)))
        self._lists = Path(self._held.enter_context(tempfile.TemporaryDirectory(prefix="splitfill-workers-")))
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        from splitfill._launch.ray.actors import Targets

        cards = ray.cluster_resources().get("GPU", 0)
        if settings.device == "auto":
            self.settings = settings = replace(settings, device="cuda" if cards else "cpu")
        if self._ray_address == LOCAL and settings.device == "cuda" and cards < processes:
            raise StartupError(
                f"Ray gives each of the {processes} worker processes a card of its own, and finds {cards:g}. "
                "Start fewer, or leave --ray out so that they share."
            )
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        try:
            options = {"name": settings.name, "num_cpus": 0, "scheduling_strategy": here}
            self._targets = ray.remote(Targets).options(**options).remote(self._counts)
        except ValueError:
            raise StartupError(
                f"This Ray cluster already serves {settings.name}. "
                "Add workers with `splitfill scale`, or choose another --served-model-name."
            ) from None
        self._held.callback(self._end_gangs)
        while not (self._gangs and all(gang.ready for gang in self._gangs)):
            self._tend_workers()
            for error in filter(None, (gang.error for gang in self._gangs)):
                raise StartupError(error)
            time.sleep(_POLL_S)
        self._tend_workers()
        host = ray.util.get_node_ip_address()
        prefill, decode = (str(self._lists / "prefill"),), (str(self._lists / "decode"),)
        address = join_address(host, self._claim(host, 0, ""))
        return [Unit("router", [Assignment(settings, address, prefill_addresses=prefill, decode_addresses=decode)])]

    def _tend_workers(self) -> None:
        self._hear_counts()
        self._gangs = [gang for gang in self._gangs if gang.is_alive()]
        for role, count in self._counts.items():
            serving = [gang for gang in self._gangs if gang.role == role and not gang.retiring.is_set()]
            serving.sort(key=lambda gang: not gang.ready)
            for gang in serving[count:]:
                gang.retiring.set()
            for _ in range(count - len(serving)):
                self._add(role)
            self._list(role, "\n".join(sorted(gang.address for gang in serving[:count] if gang.address)))

    def _members(self) -> Sequence[Member]:
        return [*self._units, *(gang for gang in self._gangs if not gang.retiring.is_set())]

    def _hear_counts(self) -> None:
        import ray

        if self._next_counts is None:
            self._next_counts = self._targets.update.remote({}).future()
        elif self._next_counts.done():
            try:
                counts, self._next_counts = self._next_counts.result(), None
            except ray.exceptions.RayError as error:
                logger.warning("`splitfill scale` will not work until this server restarts: %s", error)
                self._next_counts = Future()
                return
            if counts != self._counts:
                logger.info("Scaling to %(prefill)d prefill group(s) and %(decode)d decode worker(s).", counts)
            self._counts = counts

    def _add(self, role: str) -> None:
        from splitfill._launch.ray.gang import Gang

        # An actor has another working directory, and no use for the clients' key or for what needs one.
        paths = {name: getattr(self.settings, name) for name in _FILES}
        absolute = {name: os.path.abspath(path) for name, path in paths.items() if path and os.path.exists(path)}
        settings = replace(self.settings, api_key=None, allow_updates=False, **absolute)
        bundle = {"CPU": self._cpus} | ({"GPU": 1} if settings.device == "cuda" else {})
        variables = {"OMP_NUM_THREADS": str(max(1, int(self._cpus)))}
        if self._ray_address == LOCAL:  # Ray runs under a stand-in home, and the model cache is in the real one
            variables["HOME"] = str(Path.home())
        self._gangs.append(Gang(role, settings, bundle, variables))
        self._gangs[-1].start()

    def _list(self, role: str, addresses: str) -> None:
        if self._listed.get(role) != addresses:
            self._listed[role] = addresses
            (self._lists / "next").write_text(addresses)
            (self._lists / "next").replace(self._lists / role)

    def _end_gangs(self) -> None:
        for gang in self._gangs:
            gang.abort()
        for gang in self._gangs:
            gang.join(SILENCE_LIMIT_S)

    def _kill(self) -> None:
        super()._kill()
        self._held.close()
