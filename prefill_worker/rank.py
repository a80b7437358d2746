"""What every rank does, the leader too: run plans in order, ship the results, and say how far it is."""

import asyncio
from collections.abc import Callable

from common.engine.engine import ModelThread
from common.protocol import wire
from common.protocol.messages import Event, Fragment
from prefill_worker.meter import Meter
from prefill_worker.plan import Plan
from prefill_worker.runner import PrefillRunner, Results
from prefill_worker.shipping import Shipper
from splitfill._internal import cluster_pb2 as pb


class Rank:
    """Calls `on_change` when `report` has news."""

    def __init__(self, thread: ModelThread, meter: Meter, on_change: Callable[[], None]) -> None:
        self._thread, self._meter, self._on_change = thread, meter, on_change
        self._shipper = Shipper(on_change)
        # The leader has at most two steps in flight.
        self._steps: asyncio.Queue[asyncio.Future[Results]] = asyncio.Queue(2)
        self._steps_done = 0

    def launch(self, runner: PrefillRunner, plan: Plan) -> None:
        def launch() -> Callable[[], Results]:
            with self._meter.timing("compute_s"):
                return runner.launch(plan)

        self._steps.put_nowait(self._thread.step(launch))

    async def ship_results(self) -> None:
        try:
            while True:
                for job, result in await (await self._steps.get()):
                    if isinstance(result, Event):
                        self._shipper.faults.append(result)
                    else:
                        data = result.records if isinstance(result, Fragment) else result.data
                        self._meter.count("shipped_bytes", data.nbytes)
                        self._shipper.ship(job.destination, result)
                self._steps_done += 1
                self._on_change()
        finally:
            self._shipper.close()

    def report(self) -> pb.RankReport:
        faults, self._shipper.faults = self._shipper.faults, []
        return pb.RankReport(
            steps_done=self._steps_done,
            faults=map(wire.write_event, faults),
            congested=self._shipper.congested,
            work=self._meter.read(),
        )
