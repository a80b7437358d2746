"""A service's life as a process: start, heartbeats to its launcher, and an exit that cannot hang."""

import asyncio
import contextlib
import gc
import importlib
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, NoReturn

from common.security import guard_cluster
from splitfill.errors import StartupError
from splitfill.launcher import LOG_FORMAT
from splitfill.settings import Assignment

HEARTBEAT_S = 0.5

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lifecycle:
    # Set by the service once it serves.
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    # Set on SIGTERM: the service finishes what it has, and returns.
    stopping: asyncio.Event = field(default_factory=asyncio.Event)


Service = Callable[[Assignment, Lifecycle], Coroutine[Any, Any, None]]


class PeerLostError(Exception):
    """This process cannot go on without a peer that is gone."""


def run(module: str) -> NoReturn:
    """Runs the module's `serve`, with the assignment from the command line."""
    assignment = Assignment.from_json(sys.argv[1])
    logging.basicConfig(level=logging.WARNING, format=LOG_FORMAT.format(role=module.partition(".")[0]))
    if assignment.status_fd is not None:  # before the slow imports
        threading.Thread(target=_exit_with_launcher, name="launcher-watch", daemon=True).start()
    service = importlib.import_module(module).serve
    asyncio.run(_main(service, assignment))
    raise AssertionError("_main ends the process")


def _exit_with_launcher() -> None:
    """The launcher holds our standard input open for as long as it lives."""
    while os.read(0, 1024):
        pass
    os._exit(1)


async def _main(service: Service, assignment: Assignment) -> None:
    def tell(**status: object) -> None:
        if assignment.status_fd is not None:
            with contextlib.suppress(BlockingIOError, BrokenPipeError):
                os.write(assignment.status_fd, json.dumps(status).encode() + b"\n")

    async def beat() -> None:
        await lifecycle.ready.wait()
        gc.freeze()  # a full collection would otherwise walk all of torch's objects, mid-step
        while True:
            tell(ready=True)
            await asyncio.sleep(HEARTBEAT_S)

    if assignment.status_fd is not None:
        os.set_blocking(assignment.status_fd, False)
    lifecycle, status = Lifecycle(), 1
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lifecycle.stopping.set)
    heartbeat = asyncio.create_task(beat())
    try:
        guard_cluster(assignment.settings)
        await service(assignment, lifecycle)
        status = 0
    except* StartupError as errors:
        tell(error=str(errors.exceptions[0]))
        if assignment.status_fd is None:
            logger.error("%s", errors.exceptions[0])
    except* PeerLostError as errors:
        logger.error("%s", errors.exceptions[0])
    except* Exception:
        logger.exception("Stopping on an unexpected error")
    finally:
        heartbeat.cancel()
        logging.shutdown()
        # Skips torch's teardown, which waits for ever on a group that has lost a rank.
        os._exit(status)
