"""The shell around a worker's scheduler: its streams to routers, and its step loop."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Protocol, TypeVar

from common.net.links import HEARTBEAT_S, LINK_ERRORS, Outbox, heard, until_one_ends
from common.protocol import wire
from common.protocol.jobs import Job
from common.protocol.messages import Cancel, Event, Fragment, Identity, Load
from common.runtime.process import Lifecycle
from splitfill._internal import cluster_pb2 as pb
from splitfill._internal.cluster_pb2_grpc import WorkerServicer

Step = TypeVar("Step")
Result = TypeVar("Result", contravariant=True)

# A step may take any time, but one layer or head tile of it may not take longer than this.
STALL_LIMIT_S = 120.0
# Long enough for routers to hear that a worker is draining, and for its last results to leave.
_IDLE_BEATS = 3


class Scheduler(Protocol[Step, Result]):
    def add(self, job: Job) -> None: ...
    def cancel(self, cancel: Cancel) -> None: ...
    def drop_owner(self, owner: int) -> None: ...
    def flush_cache(self) -> None: ...
    def plan(self) -> Step | None: ...
    def record(self, step: Step, result: Result) -> None: ...
    def load(self) -> Load: ...


class Worker(WorkerServicer, Generic[Step, Result]):
    """Give `emit` and `congested` to a scheduler, then `run` it."""

    _scheduler: Scheduler[Step, Result]
    _identity: Identity

    def __init__(self, progress: Callable[[], int], lifecycle: Lifecycle, drain_timeout_s: float) -> None:
        self._progress, self._lifecycle, self._drain_timeout_s = progress, lifecycle, drain_timeout_s
        self._outboxes: dict[int, Outbox[Event | Fragment]] = {}
        self.rank_work: Callable[[], tuple[Any, ...]] = tuple
        self._owners = itertools.count(1)
        self._work = asyncio.Event()
        self._in_flight: deque[tuple[Step, Awaitable[Result]]] = deque()

    def emit(self, job: Job, item: Event | Fragment) -> None:
        if outbox := self._outboxes.get(job.owner):
            if isinstance(item, Event):
                outbox.put(item)
            else:
                for piece in item.pieces():
                    outbox.put(piece, piece.records.nbytes + 64)

    def congested(self, job: Job) -> bool:
        outbox = self._outboxes.get(job.owner)
        return outbox is not None and outbox.congested

    def wake(self) -> None:
        """Call after anything that may have given the scheduler something to plan."""
        self._work.set()

    def tell_routers(self, event: Event) -> None:
        """For a lease that the scheduler may have forgotten. Routers ignore each other's leases."""
        for outbox in self._outboxes.values():
            outbox.put(event)

    async def run(
        self,
        scheduler: Scheduler[Step, Result],
        identity: Identity,
        launch: Callable[[Step], Awaitable[Result]],
        overlap: bool,
    ) -> None:
        """Returns when it has drained."""
        self._scheduler, self._identity = scheduler, identity
        self._lifecycle.ready.set()
        await until_one_ends(self._step(launch, 2 if overlap else 1), self._watch_progress(), self._drain())

    async def _drain(self) -> None:
        await self._lifecycle.stopping.wait()
        deadline, idle_beats = time.monotonic() + self._drain_timeout_s, 0
        while idle_beats < _IDLE_BEATS and time.monotonic() < deadline:
            await asyncio.sleep(HEARTBEAT_S)
            load = self._scheduler.load()
            idle_beats = 0 if load.running or load.waiting else idle_beats + 1

    async def _step(self, launch: Callable[[Step], Awaitable[Result]], depth: int) -> None:
        while True:
            self._work.clear()
            while len(self._in_flight) < depth and (step := self._scheduler.plan()) is not None:
                self._in_flight.append((step, launch(step)))
            if self._in_flight:
                step, result = self._in_flight[0]
                self._scheduler.record(step, await result)
                self._in_flight.popleft()
            else:
                for outbox in self._outboxes.values():
                    outbox.wake()  # so that /status shows the pages that came back
                await self._work.wait()

    async def _watch_progress(self) -> None:
        progress, since = self._progress(), time.monotonic()
        while time.monotonic() - since < STALL_LIMIT_S:
            await asyncio.sleep(1)
            if not self._in_flight or self._progress() != progress:
                progress, since = self._progress(), time.monotonic()
        raise RuntimeError(f"A step has made no progress for {STALL_LIMIT_S:.0f} s.")

    async def Attach(self, _: Any, context: Any) -> None:  # type: ignore[override]
        await self._lifecycle.ready.wait()
        owner = next(self._owners)
        self._outboxes[owner] = Outbox(self.wake)
        try:
            await until_one_ends(self._obey(context, owner), self._report(context, self._outboxes[owner]))
        except LINK_ERRORS:
            pass
        finally:
            del self._outboxes[owner]
            self._scheduler.drop_owner(owner)
            self.wake()

    async def _obey(self, context: Any, owner: int) -> None:
        async for commands in heard(context):
            if commands.flush_cache:
                self._scheduler.flush_cache()
            for job in commands.jobs:
                self._scheduler.add(wire.read_job(job, owner))
            for cancel in commands.cancels:
                self._scheduler.cancel(wire.read_cancel(cancel))
            if commands.ListFields():
                self.wake()

    async def _report(self, context: Any, outbox: Outbox[Event | Fragment]) -> None:
        await context.write(pb.Report(identity=wire.write_identity(self._identity)))
        while True:
            items = await outbox.take()
            draining = self._lifecycle.stopping.is_set()
            load = self._scheduler.load()._replace(progress=self._progress(), draining=draining, ranks=self.rank_work())
            await context.write(
                pb.Report(
                    load=pb.Load(**load._asdict()),
                    fragments=[wire.write_fragment(item) for item in items if isinstance(item, Fragment)],
                    events=[wire.write_event(item) for item in items if isinstance(item, Event)],
                )
            )
