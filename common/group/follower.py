"""A rank above 0: it runs the leader's plans, and ends when the leader does."""

import asyncio
import contextlib
from typing import Any, Generic

import grpc

from common.cache.pages import Shard
from common.group.rank import Plan, Rank, Results
from common.group.rendezvous import find_store, meet
from common.net.links import LINK_ERRORS, Outbox, connect, describe, heard, until_one_ends
from common.protocol import wire
from common.protocol.messages import Event
from common.runtime.process import Lifecycle, PeerLostError
from splitfill._addresses import join_address, look_up, split_address
from splitfill._internal import group_pb2 as pb
from splitfill._internal.cluster_pb2 import Chore, Verdict
from splitfill._internal.group_pb2_grpc import GroupStub
from splitfill.errors import StartupError
from splitfill.settings import Assignment

# The leader may still be loading weights.
_LEADER_WAIT_S = 1800
# For one try. Each looks the name up again, since a leader that is replaced may get another address.
_CONNECT_S = 3.0


class Follower(Generic[Plan]):
    def __init__(
        self, assignment: Assignment, lifecycle: Lifecycle, rank: Rank[Plan], pool: pb.DecodePool | None = None
    ) -> None:
        """A decode rank has a `pool` of its own, whose pages the leader gives out."""
        self._assignment, self._lifecycle, self._rank, self._pool = assignment, lifecycle, rank, pool
        # The leader has at most two steps in flight, which bounds this queue and the next.
        self._running: asyncio.Queue[asyncio.Future[Results]] = asyncio.Queue(2)
        self._finished: Outbox[Results | Verdict] = Outbox()
        self._chores: asyncio.Queue[Chore] = asyncio.Queue()
        rank.on_status = self._finished.wake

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
                await until_one_ends(
                    self._send_reports(stream), self._read_orders(stream, address), self._collect(), self._run_chores()
                )
        except LINK_ERRORS as error:
            if isinstance(error, grpc.aio.AioRpcError) and error.code() is grpc.StatusCode.UNAUTHENTICATED:
                raise StartupError(f"The leader at {name} refuses this rank. {describe(error)}") from None
            raise PeerLostError(f"Lost the leader at {name}: {describe(error)}.") from None
        finally:
            self._rank.close()

    async def _send_reports(self, stream: Any) -> None:
        identity = wire.write_identity(self._rank.presented())
        await stream.write(pb.RankReport(rank=self._assignment.rank, identity=identity, pool=self._pool))
        while True:
            done, status = await self._finished.take(), self._rank.status()
            status.stopping = self._lifecycle.stopping.is_set()
            steps = [_write_results(each) for each in done if isinstance(each, list)]
            verdicts = [each for each in done if isinstance(each, Verdict)]
            await stream.write(pb.RankReport(steps=steps, status=status, verdicts=verdicts))

    async def _read_orders(self, stream: Any, address: str) -> None:
        rank, orders = self._rank, heard(stream)
        while not (order := await anext(orders)).HasField("welcome"):
            pass
        shard, port = Shard(self._assignment.rank, rank.ranks), order.welcome.store_port
        rank.start(await rank.thread.call(lambda: meet(find_store(address, port), shard, rank.device, rank.card_id)))
        await rank.get_ready()
        self._lifecycle.ready.set()
        async for order in orders:
            if order.HasField("plan"):
                self._running.put_nowait(rank.launch(rank.codec.read(order.plan)))
            elif order.HasField("chore"):
                self._chores.put_nowait(order.chore)

    async def _run_chores(self) -> None:
        async def run(chore: Chore) -> None:
            verdict = await self._rank.updates.run(chore)
            verdict.number = chore.number
            self._finished.put(verdict)

        async with asyncio.TaskGroup() as chores:  # side by side, since steps may wait for one while another copies
            while True:
                chores.create_task(run(await self._chores.get()))

    async def _collect(self) -> None:
        while True:
            self._finished.put(await (await self._running.get()))


def _write_results(results: Results) -> pb.StepResults:
    return pb.StepResults(
        fragments=wire.write_fragments(results),
        events=[wire.write_event(each) for each in results if isinstance(each, Event)],
    )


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
