"""One rank of a decode worker: it runs its share of each plan."""

import asyncio
from collections.abc import Callable

import torch
from torch import Tensor

from common.cache.pages import Shard
from common.engine.engine import Engine
from common.group.rank import Rank, Results
from common.group.thread import ModelThread
from common.protocol.messages import Identity
from decode_worker.plan import Arrival, Plan, PlanCodec
from decode_worker.strategies import Strategy


class DecodeRank(Rank[Plan]):
    def __init__(
        self, engine: Engine, strategy: Strategy, identity: Identity, thread: ModelThread, shard: Shard
    ) -> None:
        super().__init__(thread, PlanCodec(), shard.ranks, identity, {}, engine.device.torch, engine.device.card_id)
        self._engine, self._strategy, self._number = engine, strategy, shard.rank

    def launch(self, plan: Plan) -> asyncio.Future[Results]:
        return self.thread.step(lambda: self._launch(plan))

    def _launch(self, plan: Plan) -> Callable[[], Results]:
        engine = self._engine
        self._strategy.forget(plan.ended)
        if plan.arrivals:
            with engine.device.inbound():  # no step in flight names a reservation's pages
                for arrival in plan.arrivals:
                    self._write(arrival)
        if plan.continuations:
            engine.pool.copy(copy for each in plan.continuations if each.rank == self._number for copy in each.copies)
            return self._strategy.launch(plan.continuations, self._number)
        written = engine.device.fence()

        def nothing() -> Results:
            written()
            return []

        return nothing

    def _write(self, arrival: Arrival) -> None:
        frame, pool, device = arrival.frame, self._engine.pool, self._engine.device
        slots = device.to_device(Shard().slots(frame.positions, arrival.pages, pool.slots_in_page[frame.stack]))
        data = frame.data if isinstance(frame.data, Tensor) else device.to_device(frame.data)
        pool.write(frame.stack, slots, frame.layers, data.view(torch.int32))
