"""A prefill group or a decode worker on Ray: one placement group, and actors that live and die together."""

import contextlib
import logging
import threading
import time
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from splitfill._clock import AwakeClock
from splitfill._launch.child import MODULES, SILENCE_LIMIT_S
from splitfill._launch.local import MOST_FREEZES_AT_START, next_backoff_s
from splitfill._launch.ray.actors import ProcessActor
from splitfill.settings import Assignment, Settings

POLL_S = 0.25
_PATIENCE_S = 20.0

logger = logging.getLogger(__name__)


class _EndedError(Exception):
    """This generation of actors is over."""


class _FrozenError(_EndedError):
    """One of its processes has frozen."""


class Gang(threading.Thread):
    """The placement group outlasts restarts, so nobody else takes its cards. Ray moves the part on a lost node."""

    def __init__(self, role: str, settings: Settings, bundle: dict[str, float], variables: dict[str, str]) -> None:
        super().__init__(name=f"splitfill-{role}", daemon=True)
        self.role, self._settings, self._bundle, self._variables = role, settings, bundle, variables
        self._size = settings.ranks_of(role)
        # Kept while the worker restarts, until it has a new one.
        self.address: str | None = None
        self.ready = False
        # Why its first start failed.
        self.error: str | None = None
        self.retiring = threading.Event()
        self._aborted = threading.Event()
        self._has_served = False
        self._freezes = 0
        self.start_at_s = 0.0
        self._version: dict[str, str] = {}
        self._outdated = threading.Event()

    @property
    def label(self) -> str:
        return f"{MODULES[self.role]} at {self.address}"

    @property
    def version(self) -> dict[str, str]:
        return {} if self._outdated.is_set() else self._version

    def restart(self) -> None:
        self._outdated.set()

    def abort(self) -> None:
        self._aborted.set()
        self.retiring.set()

    def run(self) -> None:
        group, backoff_s = ray.util.placement_group([self._bundle] * self._size, "PACK"), 0.0
        try:
            while not self.retiring.wait(backoff_s):
                actors: list[Any] = []
                try:
                    actors += (self._new_actor(group, rank) for rank in range(self._size))
                    self._start(actors)
                    self._watch(actors)
                except (_EndedError, RayError, ValueError) as error:
                    backoff_s = next_backoff_s(backoff_s, self.ready)
                    self._freezes += isinstance(error, _FrozenError)
                    retries = isinstance(error, _FrozenError) and self._freezes < MOST_FREEZES_AT_START
                    if not (self._has_served or retries or isinstance(error, RayError)):  # another node may do better
                        self.error = str(error)
                    if not self.retiring.is_set():
                        cause = str(error).strip().replace("\n", " ")
                        logger.warning("%s Restarting the %s worker in %.0f s.", cause, self.role, backoff_s)
                finally:
                    self.ready, self._version = False, {}
                    for actor in actors:
                        ray.kill(actor)
        finally:
            ray.util.remove_placement_group(group)

    def _new_actor(self, group: Any, rank: int) -> Any:
        options = {"num_cpus": self._bundle["CPU"], "num_gpus": self._bundle.get("GPU", 0)}
        strategy = PlacementGroupSchedulingStrategy(group, rank)
        return ray.remote(ProcessActor).options(scheduling_strategy=strategy, **options).remote()

    def _start(self, actors: list[Any]) -> None:
        claims, complain_at_s = [actor.claim_address.remote() for actor in actors], time.monotonic() + _PATIENCE_S
        while True:
            try:
                addresses = ray.get(claims, timeout=POLL_S)
                break
            except GetTimeoutError:
                if self.retiring.is_set():
                    raise _EndedError from None
                if time.monotonic() > complain_at_s:
                    complain_at_s += 3 * _PATIENCE_S
                    message = "A %s worker waits for %d × %s. Add nodes, or ask for fewer workers or --ray-cpus."
                    logger.warning(message, self.role, self._size, self._bundle)
        assignments = [
            Assignment(self._settings, addresses[0], rank, intake_address=own) for rank, own in enumerate(addresses)
        ]
        module, self.start_at_s = MODULES[self.role], time.monotonic()
        self._outdated.clear()
        starts = [
            actor.start.remote(module, own, self._variables) for actor, own in zip(actors, assignments, strict=True)
        ]
        _answers(starts)
        self.address = addresses[0]

    def _watch(self, actors: list[Any]) -> None:
        """Returns once it has retired; a worker that drains in time ends by its exit."""
        clock, deadline_s = AwakeClock(), None
        while not self._aborted.wait(POLL_S):
            states = _answers([actor.state.remote() for actor in actors])
            # A rank's own error explains the exits of the others.
            for fault in filter(None, [*(state.error for state in states), *(state.fault for state in states)]):
                raise (_FrozenError if any(state.frozen for state in states) else _EndedError)(fault)
            if self._outdated.is_set():
                raise _EndedError(f"{self.label} has an older version of the model.")
            self.ready, self._version = all(state.ready for state in states), states[0].version
            self._has_served |= self.ready
            now_s = clock.advance(time.monotonic())
            if deadline_s is None and self.retiring.is_set():
                deadline_s = now_s + self._settings.drain_timeout + 5
                actors[0].drain.remote()
            if deadline_s and now_s > deadline_s:
                return


def _answers(calls: list[Any]) -> list[Any]:
    """Waits in short steps, so that a pause of this process is not taken for an actor's silence."""
    for _ in range(round(SILENCE_LIMIT_S / POLL_S)):
        with contextlib.suppress(GetTimeoutError):
            return list(ray.get(calls, timeout=POLL_S))
    raise GetTimeoutError(f"A Ray actor gave no answer for {SILENCE_LIMIT_S:.0f} s.")
