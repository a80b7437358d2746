"""One rank of a prefill group, as a service."""

from common.engine.engine import Engine, ModelThread
from common.runtime.process import Lifecycle
from prefill_worker import score_store
from prefill_worker.follower import Follower
from prefill_worker.leader import Leader
from splitfill.settings import Assignment


async def serve(assignment: Assignment, lifecycle: Lifecycle) -> None:
    thread = ModelThread()
    cache_bytes = score_store.token_bytes if assignment.settings.prefix_cache else lambda _: 0
    engine = await thread.call(lambda: Engine(assignment, decodes=False, extra_token_bytes=cache_bytes))
    role = Follower if assignment.rank else Leader
    await role(assignment, lifecycle, engine, thread).serve()
