"""One rank of a decode worker, as a service."""

from common.cache.pages import PageAllocator
from common.engine.transfer.staging import StagingReader
from common.group.follower import Follower
from common.group.leader import Leader
from common.group.thread import ModelThread
from common.net.intake import Intake
from common.net.links import listening, new_server
from common.protocol import wire
from common.protocol.jobs import Lease
from common.protocol.messages import Fragment, Identity, KvFrame
from common.runtime.process import Lifecycle
from decode_worker.engine import DecodeParts, open_decode
from decode_worker.inbox import read_held
from decode_worker.pages import DecodePages
from decode_worker.rank import DecodeRank
from decode_worker.scheduler import DecodeScheduler, RankPool
from splitfill._internal import group_pb2 as pb
from splitfill._internal.cluster_pb2_grpc import add_IntakeServicer_to_server
from splitfill.settings import Assignment


async def serve(assignment: Assignment, lifecycle: Lifecycle) -> None:
    thread = ModelThread()
    parts = await thread.call(lambda: open_decode(assignment))
    rank, device = DecodeRank(parts, thread, assignment), parts.engine.device
    staging = StagingReader(device, device.ipc) if device.ipc and assignment.settings.kv_transport == "auto" else None
    if not assignment.rank:
        await _DecodeLeader(assignment, lifecycle, rank, parts, staging).serve()
        return
    server = new_server()
    add_IntakeServicer_to_server(Intake(rank.hold, rank.fail, staging), server)
    async with listening(server, assignment.intake_address) as listener:
        intake = f"{assignment.intake_address.rpartition(':')[0]}:{listener.port}"
        await Follower(assignment, lifecycle, rank, pb.DecodePool(pages=parts.pages, intake=intake)).serve()


class _DecodeLeader:
    def __init__(
        self,
        assignment: Assignment,
        lifecycle: Lifecycle,
        rank: DecodeRank,
        parts: DecodeParts,
        staging: StagingReader | None,
    ) -> None:
        self._assignment, self._parts = assignment, parts
        self._leader = Leader(assignment, lifecycle, rank, lambda: parts.engine.progress, self._hear)
        add_IntakeServicer_to_server(Intake(self._receive, self._fail, staging), self._leader.server)
        # Until all ranks have joined, whatever comes was meant for an earlier group at this address.
        self._scheduler: DecodeScheduler | None = None

    async def serve(self) -> None:
        await self._leader.serve(self._schedule, self._assignment.settings.overlap)

    def _schedule(self, identity: Identity) -> DecodeScheduler:
        worker, traits, pools = self._leader.worker, self._parts.traits, []
        for pool in (pb.DecodePool(pages=self._parts.pages), *self._leader.pools):
            allocators = {window: PageAllocator(count, identity.page_tokens) for window, count in pool.pages.items()}
            pools.append(RankPool(DecodePages(traits.layout, allocators), pool.intake))
        caching = self._assignment.settings.prefix_cache
        self._scheduler = DecodeScheduler(
            pools, traits, worker.emit, worker.congested, caching, self._parts.speculation
        )
        return self._scheduler

    def _hear(self, rank: int, status: pb.RankStatus) -> None:
        for held in status.frames:
            self._receive(read_held(held), rank)
        for event in map(wire.read_event, status.faults):
            self._fail(event.lease, event.message)

    def _receive(self, item: Fragment | KvFrame, rank: int = 0) -> None:
        if self._scheduler:
            self._scheduler.receive(item, rank)
            self._leader.worker.wake()

    def _fail(self, lease: Lease, message: str) -> None:
        if self._scheduler:
            self._scheduler.fail(lease, message)
            self._leader.worker.wake()
