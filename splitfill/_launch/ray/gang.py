"""A prefill group or a decode worker on Ray: one placement group, and actors that live and die together."""

import logging
import threading
import time
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from splitfill._launch.child import MODULES, SILENCE_LIMIT_S
from splitfill._launch.local import next_backoff_s
from splitfill._launch.ray.actors import ProcessActor
from splitfill.settings import Assignment, Settings

POLL_S = 0.25
_PATIENCE_S = 20.0

logger = logging.getLogger(__name__)


class _EndedError(Exception):
    """This generation of actors is over."""


class Gang(threading.Thread):
    """The placement group outlasts restarts, so nobody else takes its cards. Ray moves the part on a lost node."""

    def __init__(self, role: str, settings: Settings, bundle: dict[str, float], variables: dict[str, str]) -> None:
        super().__init__(name=f"splitfill-{role}", daemon=True)
        self.role, self._settings, self._bundle, self._variables = role, settings, bundle, variables
        self._size = settings.cp if role == "prefill" else 1
        # The last that it had.
        self.address: str | None = None
        self.ready = False
        # Why its first start failed.
        self.error: str | None = None
        self.retiring = threading.Event()
        self._aborted = threading.Event()
        self._has_served = False

    def abort(self) -> None:
        self._aborted.set()
        self.retiring.set()

    def run(self) -> None:
        group, backoff_s = ray.util.placement_group([self._bundle] * self._size, "PACK"), 0.0
        try:
            while not self.retiring.wait(backoff_s):
                seats: list[Any] = []
                try:
                    seats += (self._seat(group, rank) for rank in range(self._size))
                    self._start(seats)
                    self._watch(seats)
                except (_EndedError, RayError, ValueError) as error:
                    backoff_s = next_backoff_s(backoff_s, self.ready)
                    if not (self._has_served or isinstance(error, RayError)):  # another node may do better
                        self.error = str(error)
                    if not self.retiring.is_set():
                        cause = str(error).strip().replace("\n", " ")
                        logger.warning("%s Restarting the %s worker in %.0f s.", cause, self.role, backoff_s)
                finally:
                    self.ready = False
                    for seat in seats:
                        ray.kill(seat)
        finally:
            ray.util.remove_placement_group(group)

    def _seat(self, group: Any, rank: int) -> Any:
        options = {"num_cpus": self._bundle["CPU"], "num_gpus": self._bundle.get("GPU", 0)}
        strategy = PlacementGroupSchedulingStrategy(group, rank)
        return ray.remote(ProcessActor).options(scheduling_strategy=strategy, **options).remote()

    def _start(self, seats: list[Any]) -> None:
        claims, complain_at_s = [seat.claim_address.remote() for seat in seats], time.monotonic() + _PATIENCE_S
        while True:
            try:
                address = ray.get(claims, timeout=POLL_S)[0]
                break
            except GetTimeoutError:
                if self.retiring.is_set():
                    raise _EndedError from None
                if time.monotonic() > complain_at_s:
                    complain_at_s += 3 * _PATIENCE_S
                    message = "A %s worker waits for %d × %s. Add nodes, or ask for fewer workers or --ray-cpus."
                    logger.warning(message, self.role, self._size, self._bundle)
        assignments = [Assignment(self._settings, address, rank) for rank in range(self._size)]
        module = MODULES[self.role]
        starts = [seat.start.remote(module, own, self._variables) for seat, own in zip(seats, assignments, strict=True)]
        ray.get(starts, timeout=SILENCE_LIMIT_S)
        self.address = address

    def _watch(self, seats: list[Any]) -> None:
        """Returns once it has retired; a worker that drains in time ends by its exit."""
        deadline_s = None
        while not self._aborted.wait(POLL_S):
            states = ray.get([seat.state.remote() for seat in seats], timeout=SILENCE_LIMIT_S)
            # A rank's own error explains the exits of the others.
            for fault in filter(None, [*(state.error for state in states), *(state.fault for state in states)]):
                raise _EndedError(fault)
            self.ready = all(state.ready for state in states)
            self._has_served |= self.ready
            if deadline_s is None and self.retiring.is_set():
                deadline_s = time.monotonic() + self._settings.drain_timeout + 5
                seats[0].drain.remote()
            if deadline_s and time.monotonic() > deadline_s:
                return
