"""One rank of a decode worker: it runs its share of each plan."""

import asyncio
from collections.abc import Callable

import torch
from torch import Tensor

from common.cache.pages import Shard
from common.engine.loading.live import LiveEngine
from common.group.collectives import Collectives
from common.group.rank import Rank, Results
from common.group.thread import ModelThread
from common.protocol import wire
from common.protocol.jobs import Lease
from common.protocol.messages import Event, Fragment, KvFrame, Outcome
from decode_worker.engine import DecodeParts, warm_up
from decode_worker.inbox import Inbox
from decode_worker.plan import Arrival, GroupPlan, Plan, PlanCodec
from splitfill._internal import group_pb2 as pb
from splitfill.settings import Assignment


class DecodeRank(Rank[GroupPlan]):
    def __init__(self, parts: DecodeParts, thread: ModelThread, assignment: Assignment) -> None:
        ranks, device = assignment.settings.decode_ranks, parts.engine.device
        self._engine, self._strategy, self._number, self._inbox = parts.engine, parts.strategy, assignment.rank, Inbox()
        flags = {"--decode-ranks": ranks, "--shard-weights": assignment.settings.shard_weights}
        flags["--prefix-cache"] = assignment.settings.prefix_cache
        codec, live = PlanCodec(self._number, self._inbox), LiveEngine(parts.engine)
        super().__init__(thread, codec, ranks, parts.identity, flags, device.torch, device.card_id, live)
        self._parts = parts
        self._writers = [PlanCodec(rank) for rank in range(1, ranks)]
        self._peers: Collectives | None = None
        self._faults: list[Event] = []

    def start(self, peers: Collectives | None) -> None:
        self._peers = peers

    def warm_up(self) -> None:
        warm_up(self._parts, self._peers)

    def orders(self, plan: GroupPlan) -> list[bytes]:
        return [writer.write(plan) for writer in self._writers]

    def launch(self, plan: GroupPlan) -> asyncio.Future[Results]:
        return self.thread.step(lambda: self._launch(plan.plans.get(self._number) or Plan(), plan))

    def hold(self, item: Fragment | KvFrame) -> None:
        """On a rank above 0. What comes before the group has met was meant for an earlier one."""
        if isinstance(item, Fragment):
            self.fail(item.lease, f"Scores came to decode rank {self._number}, and not to its leader.")
        elif self._peers:
            self._inbox.hold(item)
            self.on_status()

    def fail(self, lease: Lease, message: str) -> None:
        if self._peers:
            self._faults.append(Event(lease, Outcome.FAILED, message=message))
            self.on_status()

    def status(self) -> pb.RankStatus:
        faults, self._faults = self._faults, []
        return pb.RankStatus(frames=self._inbox.report(), faults=map(wire.write_event, faults))

    def _launch(self, plan: Plan, group: GroupPlan) -> Callable[[], Results]:
        engine = self._engine
        engine.advance()  # the leader watches its own progress, and may have no rows for hours
        self._strategy.forget(plan.ended)
        if plan.copies or plan.arrivals:
            with engine.device.inbound():  # no step in flight writes what a reservation reads, or names what it writes
                engine.pool.copy(plan.copies)
                for arrival in plan.arrivals:
                    self._write(arrival)
            plan.arrivals.clear()  # the next frames wait for their memory
        if plan.continuations or (engine.model.sharded and any(group.batch_sizes)):
            engine.pool.copy(copy for each in plan.continuations for copy in each.copies)
            return self._strategy.launch(
                plan.continuations, self._peers, group.batch_sizes, group.adapters, group.guesses
            )
        written = engine.device.fence()

        def nothing() -> Results:
            written()
            return []

        return nothing

    def _write(self, arrival: Arrival) -> None:
        frame, pool, device = arrival.frame, self._engine.pool, self._engine.device
        slots = device.to_device(Shard().slots(frame.positions, arrival.pages, pool.slots_in_page[frame.stack]))
        data = device.adopt(frame.data) if isinstance(frame.data, Tensor) else device.to_device(frame.data)
        pool.write(frame.stack, slots, frame.layers, data.view(torch.int32))
