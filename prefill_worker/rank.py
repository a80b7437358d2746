"""One rank of a prefill group: it runs each plan, and ships its own share of the results."""

import asyncio
from collections.abc import Callable

from common.engine.loading.live import LiveEngine
from common.group.collectives import Collectives
from common.group.rank import Rank, Results
from common.group.thread import ModelThread
from common.protocol import wire
from common.protocol.messages import Event, Fragment
from prefill_worker.engine import PrefillParts, warm_up
from prefill_worker.meter import Meter, MeteredCollectives
from prefill_worker.plan import Plan, PlanCodec
from prefill_worker.runner import PrefillRunner, Shipments
from prefill_worker.shipping import Shipper
from splitfill._internal import group_pb2 as pb
from splitfill.settings import Settings


class PrefillRank(Rank[Plan]):
    _runner: PrefillRunner

    def __init__(self, parts: PrefillParts, thread: ModelThread, settings: Settings) -> None:
        device, live = parts.engine.device, LiveEngine(parts.engine)
        flags = {
            "--cp": settings.cp,
            "--prefix-cache": settings.prefix_cache,
            "--shard-weights": settings.shard_weights,
        }
        super().__init__(thread, PlanCodec(), settings.cp, parts.identity, flags, device.torch, device.card_id, live)
        self._parts, self._caching, self._meter = parts, settings.prefix_cache, Meter(parts.engine)
        self._shipper = Shipper(lambda: self.on_status())

    def start(self, peers: Collectives | None) -> None:
        self._peers = peers
        parts, metered = self._parts, MeteredCollectives(peers, self._meter) if peers else None
        self._runner = PrefillRunner(
            parts.engine, self._caching, metered, parts.staging, self._meter, parts.constraints
        )

    def warm_up(self) -> None:
        warm_up(self._parts.engine, self._peers)

    def launch(self, plan: Plan) -> asyncio.Future[Results]:
        def launch() -> Callable[[], Shipments]:
            with self._meter.timing("compute_s"):
                return self._runner.launch(plan)

        return asyncio.create_task(self._ship(self.thread.step(launch)))

    def status(self) -> pb.RankStatus:
        lost, self._shipper.faults = self._shipper.faults, []
        work = self._meter.read()
        work.kv_grpc_bytes = self._shipper.kv_grpc_bytes
        return pb.RankStatus(congested=self._shipper.congested, undelivered=map(wire.write_event, lost), work=work)

    def close(self) -> None:
        self._shipper.close()

    async def _ship(self, step: asyncio.Future[Shipments]) -> Results:
        """The leader only needs the faults."""
        faults = Results()
        for job, result in await step:
            if isinstance(result, Event):
                faults.append(result)
            elif isinstance(result, Fragment):
                self._meter.count("shipped_bytes", result.records.nbytes)
                self._shipper.ship(job.destination, result)
            else:
                self._meter.count("shipped_bytes", result.data.nbytes)
                self._shipper.ship(job.kv_destination, result)
        self.on_status()
        return faults
