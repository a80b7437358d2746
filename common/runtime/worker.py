"""The shell around a worker's scheduler: its streams to routers, and its step loop."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Protocol, TypeVar

from common.net.links import HEARTBEAT_S, LINK_ERRORS, Outbox, heard, until_one_ends
from common.net.timeouts import AwakeTimeout
from common.protocol.messages import Identity, Load
from common.runtime.process import Lifecycle
from common.runtime.routers import JobQueue, Outgoing, Routers, write_report
from common.runtime.updating import RunChore, Updater
from splitfill._internal import cluster_pb2 as pb
from splitfill._internal.cluster_pb2_grpc import WorkerServicer

Step = TypeVar("Step")
Result = TypeVar("Result", contravariant=True)

# A step may take any time, but one layer or head tile of it may not take longer than this.
STALL_LIMIT_S = 120.0
# Long enough for routers to hear that a worker is draining, and for its last results to leave.
_IDLE_BEATS = 3


class Scheduler(JobQueue, Protocol[Step, Result]):
    def plan(self) -> Step | None: ...
    def record(self, step: Step, result: Result) -> None: ...
    def load(self) -> Load: ...


class Worker(WorkerServicer, Generic[Step, Result]):
    """Give `emit` and `congested` to a scheduler, then `run` it."""

    _scheduler: Scheduler[Step, Result]
    _identity: Identity

    def __init__(
        self, progress: Callable[[], int], lifecycle: Lifecycle, drain_timeout_s: float, run_chore: RunChore
    ) -> None:
        self._progress, self._lifecycle, self._drain_timeout_s = progress, lifecycle, drain_timeout_s
        self._routers = routers = Routers(self.wake)
        self.emit, self.congested, self.tell_routers = routers.emit, routers.congested, routers.tell_all
        self._run_chore, self._updater = run_chore, Updater(routers, run_chore, self.wake)
        self.rank_work: Callable[[], tuple[Any, ...]] = tuple
        self._work = asyncio.Event()
        self._in_flight: deque[tuple[Step, Awaitable[Result]]] = deque()

    def wake(self) -> None:
        """Call after anything that may have given the scheduler something to plan."""
        self._work.set()

    async def run(
        self,
        scheduler: Scheduler[Step, Result],
        identity: Identity,
        launch: Callable[[Step], Awaitable[Result]],
        overlap: bool,
    ) -> None:
        """Returns when it has drained."""
        self._scheduler, self._identity = scheduler, identity
        self._lifecycle.fingerprint.update(identity.fingerprint)
        self._lifecycle.ready.set()
        steps = self._step_loop(launch, 2 if overlap else 1)
        await until_one_ends(steps, self._updater.fetch(), self._watch_progress(), self._drain())

    async def _drain(self) -> None:
        await self._lifecycle.stopping.wait()
        idle_beats = 0
        with contextlib.suppress(TimeoutError):
            async with AwakeTimeout(self._drain_timeout_s):
                while idle_beats < _IDLE_BEATS:
                    await asyncio.sleep(HEARTBEAT_S)
                    load = self._scheduler.load()
                    idle_beats = 0 if load.running or load.waiting else idle_beats + 1

    async def _step_loop(self, launch: Callable[[Step], Awaitable[Result]], depth: int) -> None:
        while True:
            if not self._in_flight:
                await self._updater.apply(self._scheduler)
            self._work.clear()
            on_hold = self._routers.ledger.frozen or self._updater.ready
            while not on_hold and len(self._in_flight) < depth and (step := self._scheduler.plan()) is not None:
                self._in_flight.append((step, launch(step)))
            if self._in_flight:
                step, result = self._in_flight[0]
                self._scheduler.record(step, await result)
                self._in_flight.popleft()
            else:
                for outbox in self._routers.outboxes.values():
                    outbox.wake()  # so that /status shows the pages that came back
                await self._work.wait()

    async def _watch_progress(self) -> None:
        """Counts its own turns instead of reading a clock, so that a pause of the whole process is no stall."""
        progress, stalled_s = self._progress(), 0
        while stalled_s < STALL_LIMIT_S:
            await asyncio.sleep(1)
            before, progress = progress, self._progress()
            stalled_s = stalled_s + 1 if self._in_flight and progress == before else 0
        raise RuntimeError(f"A step has made no progress for {STALL_LIMIT_S:.0f} s.")

    async def Attach(self, _: Any, context: Any) -> None:  # type: ignore[override]
        await self._lifecycle.ready.wait()
        owner, hello = self._routers.attach(), self._routers.hello(self._identity)
        try:
            await until_one_ends(
                self._read_commands(context, owner), self._send_reports(context, hello, self._routers.outboxes[owner])
            )
        except LINK_ERRORS:
            pass
        finally:
            self._routers.detach(owner, self._scheduler)

    async def Do(self, chore: pb.Chore, _: Any) -> pb.Verdict:
        await self._lifecycle.ready.wait()
        return await asyncio.shield(self._run_chore(chore))  # its ranks answer even if the router has left

    async def _read_commands(self, context: Any, owner: int) -> None:
        async for commands in heard(context):
            self._routers.obey(owner, commands, self._scheduler)
            if commands.entries:
                self._updater.news.set()

    async def _send_reports(self, context: Any, hello: pb.Report, outbox: Outbox[Outgoing]) -> None:
        await context.write(hello)
        while True:
            items = await outbox.take()
            draining = self._lifecycle.stopping.is_set()
            load = self._scheduler.load()._replace(progress=self._progress(), draining=draining, ranks=self.rank_work())
            await context.write(write_report(items, self._updater.reported(load)))
