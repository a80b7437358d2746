"""What runs inside Ray. A service stays a plain process, which an actor only starts and watches."""

import os
import socket
from typing import NamedTuple

import ray

from splitfill._addresses import family_of, join_address
from splitfill._launch.child import Child
from splitfill.settings import Assignment


class State(NamedTuple):
    ready: bool
    fault: str | None
    # The service's own account of why it cannot start.
    error: str | None
    frozen: bool
    version: dict[str, str]


class ProcessActor:
    """Runs one rank. The process inherits the card and the threads that Ray assigned."""

    _child: Child

    def claim_address(self) -> str:
        host = ray.util.get_node_ip_address()
        self._claim = socket.socket(family_of(host))  # Linux lets the service listen on a port that we hold
        self._claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._claim.bind((host, 0))
        return join_address(host, self._claim.getsockname()[1])

    def start(self, module: str, assignment: Assignment, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        self._child = Child(module, assignment)

    def state(self) -> State:
        child = self._child
        fault = child.fault()
        return State(child.ready, fault, child.error, child.frozen, child.version)

    def drain(self) -> None:
        self._child.process.terminate()


class Targets:
    """How many workers of each role are wanted. It bears the model's name, by which `splitfill scale` finds it."""

    def __init__(self, counts: dict[str, int]) -> None:
        self._counts = counts

    def update(self, changes: dict[str, int]) -> dict[str, int]:
        self._counts |= changes
        return self._counts
