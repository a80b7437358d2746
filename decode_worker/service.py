"""One rank of a decode worker, as a service."""

from common.cache.pages import PageAllocator, Shard
from common.engine.transfer.staging import StagingReader
from common.group.follower import Follower
from common.group.leader import Leader
from common.group.thread import ModelThread
from common.net.intake import Intake
from common.protocol.jobs import Lease
from common.protocol.messages import Fragment, KvFrame
from common.runtime.process import Lifecycle
from decode_worker.burst import Burst
from decode_worker.engine import open_decode
from decode_worker.pages import DecodePages
from decode_worker.rank import DecodeRank
from decode_worker.scheduler import DecodeScheduler
from splitfill._internal.cluster_pb2_grpc import add_IntakeServicer_to_server
from splitfill.settings import Assignment


async def serve(assignment: Assignment, lifecycle: Lifecycle, ranks: int = 1) -> None:
    """The scheduler gives every choice to rank 0."""
    thread, settings = ModelThread(), assignment.settings
    engine, strategy, identity, traits, pages = await thread.call(lambda: open_decode(assignment))
    rank = DecodeRank(engine, strategy, identity, thread, Shard(assignment.rank, ranks))
    if assignment.rank:
        await Follower(assignment, lifecycle, rank).serve()
        return
    leader, device = Leader(assignment, lifecycle, rank, lambda: engine.progress), engine.device
    worker, pools = (
        leader.worker,
        {window: PageAllocator(count, identity.page_tokens) for window, count in pages.items()},
    )
    shares_cores = not device.is_card and assignment.local_count > 1
    awaits = Burst(worker.wake).awaits if shares_cores else lambda _: False
    scheduler = DecodeScheduler(DecodePages(traits.layout, pools), traits, worker.emit, worker.congested, awaits)

    def receive(item: Fragment | KvFrame) -> None:
        scheduler.receive(item)
        worker.wake()

    def fail(lease: Lease, message: str) -> None:
        scheduler.fail(lease, message)
        worker.wake()

    staging = StagingReader(device, device.ipc) if device.ipc and settings.kv_transport == "auto" else None
    add_IntakeServicer_to_server(Intake(receive, fail, staging), leader.server)
    await leader.serve(lambda _: scheduler, settings.overlap)
