"""Rank 0: it talks to routers, plans every step, and keeps the group together."""

import asyncio
from collections import deque
from typing import Any

import grpc

from common.cache.pages import PageAllocator, Shard
from common.engine.engine import Engine, ModelThread
from common.engine.memory import chunk_tokens
from common.net.links import LINK_ERRORS, Outbox, describe, heard, listening, new_server, until_one_ends
from common.protocol import wire
from common.protocol.jobs import Job
from common.protocol.messages import Event, Identity, Outcome, first_difference
from common.runtime.process import Lifecycle, PeerLostError
from common.runtime.worker import Worker
from prefill_worker.meter import Meter, MeteredExchange
from prefill_worker.plan import Plan, PlanCodec
from prefill_worker.prompt import StepLimits
from prefill_worker.rank import Rank
from prefill_worker.rendezvous import meet, open_store, terms
from prefill_worker.runner import PrefillRunner
from prefill_worker.scheduler import PrefillScheduler
from splitfill._internal import cluster_pb2 as pb
from splitfill._internal import cluster_pb2_grpc as services
from splitfill.errors import StartupError
from splitfill.settings import Assignment


class Leader(services.GroupServicer):
    _runner: PrefillRunner

    def __init__(self, assignment: Assignment, lifecycle: Lifecycle, engine: Engine, thread: ModelThread) -> None:
        self._assignment, self._lifecycle, self._engine, self._thread = assignment, lifecycle, engine, thread
        self._ranks = assignment.settings.cp
        self._worker: Worker[Plan, list[Event]] = Worker(
            lambda: engine.progress, lifecycle, assignment.settings.drain_timeout
        )
        self._worker.rank_work = lambda: tuple(report.work for report in self._reports)
        self._meter = Meter(engine)
        self._own_rank = Rank(thread, self._meter, lambda: self._hear(0, self._own_rank.report()))
        self._identities = {0: engine.identity}
        self._orders: dict[int, Outbox[pb.Order]] = {}
        self._everyone_joined = asyncio.Event()
        self._broken: asyncio.Future[None] = asyncio.Future()
        self._codec = PlanCodec()
        self._reports = [self._own_rank.report(), *(pb.RankReport() for _ in range(1, self._ranks))]
        self._steps_done = 0
        self._steps: deque[asyncio.Future[list[Event]]] = deque()
        self._faults: list[Event] = []

    async def serve(self) -> None:
        server = new_server()
        services.add_WorkerServicer_to_server(self._worker, server)
        services.add_GroupServicer_to_server(self, server)
        async with listening(server, self._assignment.address):
            await until_one_ends(self._lead(), self._own_rank.ship_results(), self._until_broken())

    async def _until_broken(self) -> None:
        await self._broken

    async def _lead(self) -> None:
        engine, exchange, caching = self._engine, None, self._assignment.settings.prefix_cache
        if self._ranks > 1:
            await self._everyone_joined.wait()
            store = open_store(self._assignment.address)
            for orders in self._orders.values():
                orders.put(pb.Order(welcome=pb.Welcome(store_port=store.port)))
            met = await self._thread.call(lambda: meet(store, Shard(0, self._ranks), engine))
            exchange = MeteredExchange(met, self._meter)
        self._runner = PrefillRunner(engine, exchange, caching, self._meter)
        members = [self._identities[rank] for rank in range(self._ranks)]
        identity = engine.identity._replace(
            kv_pages=min(member.kv_pages for member in members), pids=tuple(member.pids[0] for member in members)
        )
        pages = PageAllocator(identity.kv_pages, identity.page_tokens)
        scheduler = PrefillScheduler(pages, self._limits(), self._worker.emit, self._congested, caching)
        await self._worker.run(scheduler, identity, self._launch, engine.overlap)
        if stopped := [rank for rank, report in enumerate(self._reports) if report.stopping]:
            raise PeerLostError(f"The group has drained, since rank {stopped[0]} is stopping.")

    def _limits(self) -> StepLimits:
        chunk, longest = chunk_tokens(self._assignment.settings, self._engine.kernels), self._engine.max_model_len
        rows = chunk or longest
        return StepLimits(rows, longest + 4 * rows if self._ranks > 1 else None, chunked=chunk > 0)

    def _congested(self, job: Job) -> bool:
        return any(job.destination in report.congested for report in self._reports)

    def _launch(self, plan: Plan) -> asyncio.Future[list[Event]]:
        if self._orders:
            order = pb.Order(plan=self._codec.write(plan))
            for orders in self._orders.values():
                orders.put(order)
        self._own_rank.launch(self._runner, plan)
        self._steps.append(asyncio.Future())
        return self._steps[-1]

    def _hear(self, rank: int, report: pb.RankReport) -> None:
        if report.congested != self._reports[rank].congested:
            self._worker.wake()
        self._reports[rank] = report
        if report.stopping:
            self._lifecycle.stopping.set()
        for fault in map(wire.read_event, report.faults):
            if fault.outcome is Outcome.UNDELIVERED:
                self._worker.tell_routers(fault)
            else:
                self._faults.append(fault)
        while self._steps_done < min(each.steps_done for each in self._reports):
            self._steps_done += 1
            faults, self._faults = self._faults, []
            if not (step := self._steps.popleft()).cancelled():
                step.set_result(faults)

    async def Join(self, _: Any, context: Any) -> None:  # type: ignore[override]
        reports = heard(context)
        rank = None
        try:
            hello = await anext(reports)
            if hello.rank in self._identities:  # a stray, or the successor of a rank that we have yet to miss
                await context.abort(grpc.StatusCode.ALREADY_EXISTS, f"the group already has a rank {hello.rank}")
            rank = hello.rank
            self._enrol(rank, wire.read_identity(hello.identity))

            async def listen() -> None:
                async for report in reports:
                    self._hear(hello.rank, report)

            async def instruct() -> None:
                while True:
                    for order in await self._orders[hello.rank].take() or [pb.Order()]:
                        await context.write(order)

            await until_one_ends(listen(), instruct())
        except StartupError as error:
            self._break(error)
        except LINK_ERRORS as error:
            if rank is not None:
                self._break(PeerLostError(f"Lost rank {rank}: {describe(error)}."))
        except asyncio.CancelledError:
            if rank is not None:
                self._break(PeerLostError(f"Lost rank {rank}: its stream ended."))
            raise

    def _enrol(self, rank: int, identity: Identity) -> None:
        if difference := first_difference(terms(self._engine, self._assignment.settings), identity.fingerprint):
            raise StartupError(f"Ranks 0 and {rank} cannot work together: {difference}.")
        self._identities[rank], self._orders[rank] = identity, Outbox()
        if len(self._identities) == self._ranks:
            self._everyone_joined.set()

    def _break(self, error: Exception) -> None:
        if not self._broken.done():
            self._broken.set_exception(error)
