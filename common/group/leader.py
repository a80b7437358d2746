"""Rank 0: it talks to routers, plans every step, and keeps the group together."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic

import grpc

from common.cache.pages import Shard
from common.group.broadcasts import BroadcastReceiver
from common.group.rank import Plan, Rank, Results
from common.group.rendezvous import meet, open_store
from common.net.links import LINK_ERRORS, Outbox, describe, heard, listening, new_server, until_one_ends
from common.protocol import wire
from common.protocol.messages import Identity, first_difference, weight_version
from common.runtime.process import Lifecycle, PeerLostError
from common.runtime.worker import Scheduler, Worker
from splitfill._internal import group_pb2 as pb
from splitfill._internal.cluster_pb2 import Chore, Verdict
from splitfill._internal.cluster_pb2_grpc import (
    add_BroadcastsServicer_to_server,
    add_BundlesServicer_to_server,
    add_WorkerServicer_to_server,
)
from splitfill._internal.group_pb2_grpc import GroupServicer, add_GroupServicer_to_server
from splitfill.errors import StartupError
from splitfill.settings import Assignment


@dataclass
class _Follower:
    identity: Identity
    pool: pb.DecodePool
    orders: Outbox[pb.Order] = field(default_factory=Outbox)
    # One for each plan that it has yet to answer.
    steps: deque[asyncio.Future[Results]] = field(default_factory=deque)
    # By the number of the chore.
    verdicts: dict[int, asyncio.Future[Verdict]] = field(default_factory=dict)


class Leader(GroupServicer, Generic[Plan]):
    """Add any services of the worker's own to `server`, then `serve`."""

    def __init__(
        self,
        assignment: Assignment,
        lifecycle: Lifecycle,
        rank: Rank[Plan],
        progress: Callable[[], int],
        on_status: Callable[[int, pb.RankStatus], None] = lambda *_: None,
    ) -> None:
        """`on_status` is called with the number and each status of each rank."""
        self._assignment, self._lifecycle, self._rank, self._on_status = assignment, lifecycle, rank, on_status
        self.worker: Worker[Plan, Results] = Worker(
            progress, lifecycle, assignment.settings.drain_timeout, self._run_chore
        )
        self.worker.rank_work = lambda: tuple(each.work for each in self._statuses if each.HasField("work"))
        self.server = new_server()
        add_WorkerServicer_to_server(self.worker, self.server)
        add_GroupServicer_to_server(self, self.server)
        add_BundlesServicer_to_server(rank.updates.bundles, self.server)
        add_BroadcastsServicer_to_server(BroadcastReceiver(rank.device), self.server)
        self._chores = itertools.count()
        self._followers: dict[int, _Follower] = {}
        self._everyone_joined = asyncio.Event()
        self._broken: asyncio.Future[None] = asyncio.Future()
        self._statuses = [rank.status() for _ in range(rank.ranks)]
        rank.on_status = lambda: self._note_status(0, rank.status())

    async def serve(self, schedule: Callable[[Identity], Scheduler[Plan, Results]], overlap: bool | None) -> None:
        """`schedule` makes the scheduler, for the pool that every rank has. By default only a card overlaps steps."""
        overlap = self._rank.device.type == "cuda" if overlap is None else overlap
        try:
            async with listening(self.server, self._assignment.address):
                await until_one_ends(self._lead(schedule, overlap), self._until_broken())
        finally:
            self._rank.close()

    @property
    def pools(self) -> list[pb.DecodePool]:
        """Of the ranks above 0, once all have joined."""
        return [self._followers[number].pool for number in range(1, self._rank.ranks)]

    def congested(self, destination: str) -> bool:
        """Whether any rank has too much unsent for it."""
        return any(destination in status.congested for status in self._statuses)

    async def _until_broken(self) -> None:
        await self._broken

    async def _lead(self, schedule: Callable[[Identity], Scheduler[Plan, Results]], overlap: bool) -> None:
        rank, peers = self._rank, None
        if rank.ranks > 1:
            await self._everyone_joined.wait()
        members = [rank.identity, *(self._followers[number].identity for number in range(1, rank.ranks))]
        identity = rank.identity._replace(
            kv_pages=min(member.kv_pages for member in members),
            state_pages=min(member.state_pages for member in members),
            pids=tuple(member.pids[0] for member in members),
        )
        if any(shares := [member.weights_share for member in members]):
            weights = weight_version([int(identity.fingerprint["weights"], 16), *shares])
            identity = identity._replace(fingerprint=identity.fingerprint | {"weights": weights}, weights_share=0)
        scheduler = schedule(identity)  # first, since a rank that has met the others may report at once
        if self._followers:
            store = open_store(self._assignment.address)
            for follower in self._followers.values():
                follower.orders.put(pb.Order(welcome=pb.Welcome(store_port=store.port)))
            peers = await rank.thread.call(lambda: meet(store, Shard(0, rank.ranks), rank.device, rank.card_id))
        rank.start(peers)
        await rank.get_ready()
        await self.worker.run(scheduler, identity, self._launch, overlap)
        if stopped := [number for number, status in enumerate(self._statuses) if status.stopping]:
            raise PeerLostError(f"The group has drained, since rank {stopped[0]} is stopping.")

    def _launch(self, plan: Plan) -> asyncio.Future[Results]:
        if not self._followers:
            return self._rank.launch(plan)
        answers = []
        for number, order in enumerate(self._rank.orders(plan), 1):
            follower = self._followers[number]
            follower.orders.put(pb.Order(plan=order), len(order))
            follower.steps.append(asyncio.Future())
            answers.append(follower.steps[-1])
        return asyncio.create_task(_all_results([self._rank.launch(plan), *answers]))

    async def _run_chore(self, chore: Chore) -> Verdict:
        """The first fault that any rank finds, or else the leader's verdict."""
        chore.number, verdicts = next(self._chores), []
        for follower in self._followers.values() if chore.kind != Chore.SURVEY else ():
            follower.orders.put(pb.Order(chore=chore))
            verdicts.append(follower.verdicts.setdefault(chore.number, asyncio.Future()))
        own = await self._rank.updates.run(chore)
        return next((each for each in [own, *await asyncio.gather(*verdicts)] if each.refusal or each.failure), own)

    def _note_status(self, number: int, status: pb.RankStatus) -> None:
        if status.congested != self._statuses[number].congested:
            self.worker.wake()
        self._statuses[number] = status
        self._on_status(number, status)
        if status.stopping:
            self._lifecycle.stopping.set()
        for event in status.undelivered:
            self.worker.tell_routers(wire.read_event(event))

    async def _read_reports(self, number: int, reports: Any) -> None:
        async for report in reports:
            self._note_status(number, report.status)
            for verdict in report.verdicts:
                if not (asked := self._followers[number].verdicts.pop(verdict.number)).cancelled():
                    asked.set_result(verdict)
            for results in report.steps:
                if not (step := self._followers[number].steps.popleft()).cancelled():
                    fragments = [each for table in results.fragments for each in wire.read_fragments(table)]
                    step.set_result([*fragments, *map(wire.read_event, results.events)])

    async def _send_orders(self, number: int, context: Any) -> None:
        while True:
            for order in await self._followers[number].orders.take() or [pb.Order()]:
                await context.write(order)

    async def Join(self, _: Any, context: Any) -> None:  # type: ignore[override]
        reports = heard(context)
        rank = None
        try:
            hello = await anext(reports)
            # A rank's successor may come before its loss is known.
            if not hello.rank or hello.rank in self._followers:
                await context.abort(grpc.StatusCode.ALREADY_EXISTS, f"the group already has a rank {hello.rank}")
            rank = hello.rank
            self._register(rank, wire.read_identity(hello.identity), hello.pool)
            await until_one_ends(self._read_reports(rank, reports), self._send_orders(rank, context))
        except StartupError as error:
            self._break(error)
        except LINK_ERRORS as error:
            if rank is not None:
                self._break(PeerLostError(f"Lost rank {rank}: {describe(error)}."))
        except asyncio.CancelledError:
            if rank is not None:
                self._break(PeerLostError(f"Lost rank {rank}: its stream ended."))
            raise

    def _register(self, rank: int, identity: Identity, pool: pb.DecodePool) -> None:
        if difference := first_difference(self._rank.presented().fingerprint, identity.fingerprint):
            raise StartupError(f"Ranks 0 and {rank} cannot work together: {difference}.")
        self._followers[rank] = _Follower(identity, pool)
        if len(self._followers) == self._rank.ranks - 1:
            self._everyone_joined.set()

    def _break(self, error: Exception) -> None:
        if not self._broken.done():
            self._broken.set_exception(error)


async def _all_results(answers: list[asyncio.Future[Results]]) -> Results:
    return [result for answer in answers for result in await answer]
