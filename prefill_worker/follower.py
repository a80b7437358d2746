"""A rank above 0: it runs the leader's plans, and ends when the leader does."""

import asyncio
import contextlib
from typing import Any

import grpc

from common.cache.pages import Shard
from common.engine.engine import Engine, ModelThread
from common.net.links import LINK_ERRORS, Outbox, connect, describe, heard, until_one_ends
from common.protocol import wire
from common.runtime.process import Lifecycle, PeerLostError
from prefill_worker.meter import Meter, MeteredExchange
from prefill_worker.plan import PlanCodec
from prefill_worker.rank import Rank
from prefill_worker.rendezvous import find_store, meet, terms
from prefill_worker.runner import PrefillRunner
from splitfill._addresses import join_address, look_up, split_address
from splitfill._internal import cluster_pb2 as pb
from splitfill._internal.cluster_pb2_grpc import GroupStub
from splitfill.errors import StartupError
from splitfill.settings import Assignment

# The leader may still be loading weights.
_LEADER_WAIT_S = 1800
# Then its name is looked up again: a leader that is replaced may get another address.
_CONNECT_S = 3.0


class Follower:
    def __init__(self, assignment: Assignment, lifecycle: Lifecycle, engine: Engine, thread: ModelThread) -> None:
        self._assignment, self._lifecycle, self._engine, self._thread = assignment, lifecycle, engine, thread
        self._heartbeat: Outbox[None] = Outbox()
        self._meter = Meter(engine)
        self._rank = Rank(thread, self._meter, self._heartbeat.wake)

    async def serve(self) -> None:
        name = self._assignment.address
        try:
            async with asyncio.timeout(_LEADER_WAIT_S):
                while not (address := await _answering(name)):
                    pass
        except TimeoutError:
            raise PeerLostError(f"No leader answered at {name} for {_LEADER_WAIT_S} s. Check --leader.") from None
        try:
            async with connect(address) as channel:
                stream = GroupStub(channel).Join()
                await until_one_ends(self._report(stream), self._obey(stream, address), self._rank.ship_results())
        except LINK_ERRORS as error:
            if isinstance(error, grpc.aio.AioRpcError) and error.code() is grpc.StatusCode.UNAUTHENTICATED:
                raise StartupError(f"The leader at {name} refuses this rank. {describe(error)}") from None
            raise PeerLostError(f"Lost the leader at {name}: {describe(error)}.") from None

    async def _report(self, stream: Any) -> None:
        identity = self._engine.identity._replace(fingerprint=terms(self._engine, self._assignment.settings))
        await stream.write(pb.RankReport(rank=self._assignment.rank, identity=wire.write_identity(identity)))
        while True:
            await self._heartbeat.take()
            report = self._rank.report()
            report.stopping = self._lifecycle.stopping.is_set()
            await stream.write(report)

    async def _obey(self, stream: Any, address: str) -> None:
        assignment, codec, orders = self._assignment, PlanCodec(), heard(stream)
        while not (order := await anext(orders)).HasField("welcome"):
            pass
        shard, port = Shard(assignment.rank, assignment.settings.cp), order.welcome.store_port
        met = await self._thread.call(lambda: meet(find_store(address, port), shard, self._engine))
        exchange = MeteredExchange(met, self._meter)
        runner = PrefillRunner(self._engine, exchange, assignment.settings.prefix_cache, self._meter)
        self._lifecycle.ready.set()
        async for order in orders:
            if order.HasField("plan"):
                self._rank.launch(runner, codec.read(order.plan))


async def _answering(name: str) -> str | None:
    """The leader's IP address and port, if it takes connections now."""
    host, port = split_address(name)
    try:
        address = join_address((await asyncio.to_thread(look_up, host))[0], port)
    except OSError:
        await asyncio.sleep(_CONNECT_S / 3)
        return None
    async with connect(address) as channel:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(channel.channel_ready(), _CONNECT_S)
            return address
    return None
