"""A rank above 0: it runs the leader's plans, and ends when the leader does."""

import asyncio
from typing import Any

from common import wire
from common.engine.engine import Engine, ModelThread
from common.links import LINK_ERRORS, Outbox, connect, describe, heard, until_one_ends
from common.pages import Shard
from common.process import Lifecycle, PeerLostError
from prefill_worker.plan import PlanCodec
from prefill_worker.rank import Rank
from prefill_worker.rendezvous import find_store, meet
from prefill_worker.runner import PrefillRunner
from splitfill._internal import cluster_pb2 as pb
from splitfill._internal.cluster_pb2_grpc import GroupStub
from splitfill.settings import Assignment

# The leader may still be loading weights.
_LEADER_WAIT_S = 1800


class Follower:
    def __init__(self, assignment: Assignment, lifecycle: Lifecycle, engine: Engine, thread: ModelThread) -> None:
        self._assignment, self._lifecycle, self._engine, self._thread = assignment, lifecycle, engine, thread
        self._heartbeat: Outbox[None] = Outbox()
        self._rank = Rank(thread, self._heartbeat.wake)

    async def serve(self) -> None:
        address = self._assignment.address
        try:
            async with connect(address) as channel:
                await asyncio.wait_for(channel.channel_ready(), _LEADER_WAIT_S)
                stream = GroupStub(channel).Join()
                await until_one_ends(self._report(stream), self._obey(stream), self._rank.ship_results())
        except LINK_ERRORS as error:
            if not self._lifecycle.stopping.is_set():
                raise PeerLostError(f"Lost the leader at {address}: {describe(error)}.") from None

    async def _report(self, stream: Any) -> None:
        await stream.write(
            pb.RankReport(rank=self._assignment.rank, identity=wire.write_identity(self._engine.identity))
        )
        while True:
            await self._heartbeat.take()
            await stream.write(self._rank.report())

    async def _obey(self, stream: Any) -> None:
        assignment, codec, orders = self._assignment, PlanCodec(), heard(stream)
        while not (order := await anext(orders)).HasField("welcome"):
            pass
        shard, port = Shard(assignment.rank, assignment.settings.cp), order.welcome.store_port
        exchange = await self._thread.call(lambda: meet(find_store(assignment.address, port), shard, self._engine))
        runner = PrefillRunner(self._engine, exchange, assignment.settings.prefix_cache)
        self._lifecycle.ready.set()
        async for order in orders:
            if order.HasField("plan"):
                self._rank.launch(runner, codec.read(order.plan))
