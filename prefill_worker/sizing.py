"""How a prefill rank divides its memory. As a program, it answers `splitfill plan`."""

from typing import NamedTuple

from common.cache.state import StateLayout
from common.checkpoint import Checkpoint
from common.engine import memory
from common.engine.backends.backend import Backend, Limits
from common.engine.models.base import Model
from common.engine.planning import answer_questions, planned_backend
from prefill_worker import score_store
from prefill_worker.prompt import StepLimits
from prefill_worker.snapshots import MOST_SHIPPED
from splitfill.settings import Assignment, Settings

# The staging buffer takes at most one part in this many of what the weights leave.
_STAGING_PART = 4
# Two steps are in flight while decode copies a third.
STAGED_STEPS = 3
# Copies of a layer's gathered KV that exist at once: as sent, as received and in order, and the next layer's.
_GATHERED_COPIES = 5
# With divided weights every rank runs all of a step's rows, so a step stops growing at this many ranks.
_SHARDED_CHUNK_RANKS = 2


class PoolSize(NamedTuple):
    pages: int
    state_pages: int


def step_limits(settings: Settings, limits: Limits, longest: int) -> StepLimits:
    chunk = settings.chunk_tokens
    if chunk is None:
        ranks = min(settings.cp, _SHARDED_CHUNK_RANKS) if settings.shard_weights else settings.cp
        chunk = limits.chunk_tokens if ranks == 1 else limits.rank_chunk_tokens * ranks
    rows = chunk or longest
    return StepLimits(rows, longest + 4 * rows if settings.cp > 1 else None, chunked=chunk > 0)


def step_bytes(backend: Backend, model: Model, limits: StepLimits, ranks: int) -> int:
    layer_bytes = 4 * max(state.words for state in model.layer_states)
    gathered_bytes = _GATHERED_COPIES * (limits.gathered_tokens or 0) * layer_bytes
    return memory.step_bytes(backend, model, limits.rows // (1 if model.sharded else ranks)) + gathered_bytes


def staging_bytes(settings: Settings, backend: Backend, layout: StateLayout) -> int:
    shipped = backend.limits.chunk_tokens * layout.token_bytes + MOST_SHIPPED * layout.state_bytes(settings.cp)
    return min(STAGED_STEPS * shipped, max(0, backend.device.spare_bytes()) // _STAGING_PART)


def pool_size(assignment: Assignment, backend: Backend, model: Model, checkpoint: Checkpoint) -> PoolSize:
    """Once any staging buffer has its memory."""
    settings, ranks, longest = assignment.settings, assignment.settings.cp, checkpoint.max_model_len
    layout, limits = model.layout(checkpoint.block_tokens), step_limits(settings, backend.limits, longest)
    spare, slot_bytes = memory.spare_bytes(backend, step_bytes(backend, model, limits, ranks)), layout.token_bytes
    states = memory.state_pages(assignment, backend, spare, layout.state_bytes(ranks))
    spare -= states * layout.state_bytes(ranks)
    if settings.prefix_cache:
        slot_bytes += score_store.token_bytes(model.config.hidden_size, backend.ops.dtype)
    slots = -(-(settings.kv_tokens or 0) // ranks) or memory.default_slots(
        assignment, backend, spare, slot_bytes, longest, ranks
    )
    memory.check_pool(settings, slots * ranks, backend.limits.page_slots, slots * slot_bytes, spare)
    return PoolSize(-(-slots // backend.limits.page_slots), states)


def planned_tokens(assignment: Assignment, backend: Backend, model: Model, checkpoint: Checkpoint) -> int:
    settings = assignment.settings
    staging = staging_bytes(settings, backend, model.layout(checkpoint.block_tokens)) if settings.decode else 0
    backend = planned_backend(backend.device.spare_bytes() - staging, backend.ops.dtype)
    return pool_size(assignment, backend, model, checkpoint).pages * backend.limits.page_slots * settings.cp


if __name__ == "__main__":
    answer_questions(planned_tokens, "prefill")
