"""One rank of a prefill group, as a service."""

from common.cache.pages import PageAllocator
from common.group.follower import Follower
from common.group.leader import Leader
from common.group.thread import ModelThread
from common.protocol.jobs import Job
from common.protocol.messages import Identity
from common.runtime.process import Lifecycle
from prefill_worker.engine import open_prefill
from prefill_worker.rank import PrefillRank
from prefill_worker.scheduler import PrefillScheduler
from prefill_worker.snapshots import Snapshots
from splitfill.settings import Assignment


async def serve(assignment: Assignment, lifecycle: Lifecycle) -> None:
    thread, settings = ModelThread(), assignment.settings
    parts = await thread.call(lambda: open_prefill(assignment))
    rank = PrefillRank(parts, thread, settings)
    if assignment.rank:
        await Follower(assignment, lifecycle, rank).serve()
        return
    leader = Leader(assignment, lifecycle, rank, lambda: parts.engine.progress)

    def congested(job: Job) -> bool:
        return leader.congested(job.destination) or leader.congested(job.kv_intake)

    def schedule(identity: Identity) -> PrefillScheduler:
        pages, emit = PageAllocator(identity.kv_pages, identity.page_tokens), leader.worker.emit
        caching, states = settings.prefix_cache, identity.state_pages
        snapshots = Snapshots(PageAllocator(states, 1), caching) if states else None
        first_shipped = parts.engine.pool.layout.first_shipped
        return PrefillScheduler(pages, parts.limits, emit, congested, caching, snapshots, first_shipped)

    await leader.serve(schedule, settings.overlap)
