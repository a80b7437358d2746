"""A service's life as a process: start, heartbeats to its launcher, and an exit that cannot hang."""

import asyncio
import contextlib
import gc
import hashlib
import importlib.util
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, NoReturn

from common.net.links import HEARTBEAT_S
from common.net.security import guard_cluster
from common.protocol.messages import WORKER_FIELDS
from common.runtime.probes import answering_probes
from splitfill._launch.local import LOG_FORMAT
from splitfill.errors import StartupError
from splitfill.settings import Assignment

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lifecycle:
    # Set by the service once it serves.
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    # Set on SIGTERM: the service finishes what it has, and returns.
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    # Filled in by the service once it has read the model's files. The launcher compares those of its children.
    fingerprint: dict[str, str] = field(default_factory=dict)


Service = Callable[[Assignment, Lifecycle], Coroutine[Any, Any, None]]


class PeerLostError(Exception):
    """This process cannot go on without a peer that is gone."""


def run(module: str, serves_before_ready: bool = False) -> NoReturn:
    """Runs the module's `serve`, with the assignment from the command line."""
    for number in _STOP_SIGNALS:  # a container's first process would otherwise ignore them during the slow imports
        signal.signal(number, lambda *_: os._exit(0))
    assignment = Assignment.from_json(sys.argv[1])
    logging.basicConfig(level=logging.WARNING, format=LOG_FORMAT.format(role=module.partition(".")[0]))
    lifecycle = Lifecycle()
    if assignment.status_fd is None:
        logger.setLevel(logging.INFO)
    else:
        os.set_blocking(assignment.status_fd, False)
        threading.Thread(target=_exit_with_launcher, name="launcher-watch", daemon=True).start()
        threading.Thread(target=_beat_until_ready, args=(assignment, lifecycle), name="starting", daemon=True).start()
    gc.set_threshold(50_000)  # the default collects many times during the imports, and for each request
    service = importlib.import_module(module).serve
    loops = importlib.import_module("uvloop" if importlib.util.find_spec("uvloop") else "asyncio")
    loops.run(_main(service, assignment, lifecycle, serves_before_ready))
    raise AssertionError("_main ends the process")


def _exit_with_launcher() -> None:
    """The launcher holds our standard input open for as long as it lives."""
    while os.read(0, 1024):
        pass
    os._exit(1)


def _tell_launcher(assignment: Assignment, **status: object) -> None:
    if assignment.status_fd is not None:
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            os.write(assignment.status_fd, json.dumps(status).encode() + b"\n")


def _beat_until_ready(assignment: Assignment, lifecycle: Lifecycle) -> None:
    """On a thread, since imports and downloads block the event loop. Later beats must show that the loop runs."""
    while not lifecycle.ready.is_set():
        _tell_launcher(assignment, version=_version(lifecycle))
        time.sleep(HEARTBEAT_S)


def _version(lifecycle: Lifecycle) -> dict[str, str]:
    """The fingerprint in short: a digest each of the config, the tokenizer and, in a worker, the weights."""
    fingerprint = lifecycle.fingerprint.copy()
    version = {name: fingerprint.pop(name) for name in list(fingerprint) if name in ("weights", "tokenizer")}
    if config := sorted(item for item in fingerprint.items() if item[0] not in WORKER_FIELDS):
        version["config"] = hashlib.sha256(repr(config).encode()).hexdigest()[:16]
    return version


def _start_over() -> NoReturn:
    """A process group cannot be rebuilt in a process that lost it, so a new program takes this one's place."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            os.set_inheritable(descriptor, descriptor <= 2)  # gloo's sockets would stay open
    os.execv(sys.executable, sys.orig_argv)


async def _main(service: Service, assignment: Assignment, lifecycle: Lifecycle, serves_before_ready: bool) -> None:
    async def beat() -> None:
        await lifecycle.ready.wait()
        logger.info("Ready.")
        gc.freeze()  # a full collection would otherwise walk all of torch's objects, mid-step
        version = _version(lifecycle)
        while True:
            _tell_launcher(assignment, ready=True, version=version)
            await asyncio.sleep(HEARTBEAT_S)

    def stop() -> None:
        if not (lifecycle.ready.is_set() or serves_before_ready):
            os._exit(0)
        signalled.set()
        lifecycle.stopping.set()

    signalled, status = asyncio.Event(), 1
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop)
    heartbeat = asyncio.create_task(beat())
    try:
        guard_cluster(assignment.settings)
        async with answering_probes(assignment.health_address, lifecycle.ready, lifecycle.stopping):
            await service(assignment, lifecycle)
        status = 0
    except* StartupError as errors:
        _tell_launcher(assignment, error=str(errors.exceptions[0]), version=_version(lifecycle))
        if assignment.status_fd is None:
            logger.error("%s", errors.exceptions[0])
    except* PeerLostError as errors:
        if signalled.is_set():
            status = 0
        else:
            logger.error("%s", errors.exceptions[0])
            if assignment.status_fd is None:  # a launcher replaces the whole group itself
                _start_over()
    except* Exception:
        logger.exception("Stopping on an unexpected error")
    finally:
        heartbeat.cancel()
        logging.shutdown()
        # Skips torch's teardown, which waits for ever on a group that has lost a rank.
        os._exit(status)
