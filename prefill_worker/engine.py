"""Puts a prefill rank's engine together."""

import logging
import os
from typing import NamedTuple

from common.cache.pages import Shard
from common.cache.state import RECURRENT, StateLayout
from common.checkpoint import Checkpoint
from common.engine import memory
from common.engine.backends.backend import Backend, Limits
from common.engine.backends.choice import open_backend, uses_card
from common.engine.engine import Engine
from common.engine.loading.loader import load_model
from common.engine.models.base import Model
from common.engine.pool import KvPool
from common.engine.transfer.staging import StagingBuffer
from common.protocol.messages import Identity
from prefill_worker import score_store
from prefill_worker.prompt import StepLimits
from prefill_worker.snapshots import MOST_SHIPPED
from splitfill.settings import Assignment, Settings

_NICENESS = 10
# The staging buffer takes at most one part in this many of what the weights leave.
_STAGING_PART = 16
# A layer's context as sent, as received, in order, and the next layer's on its way.
_GATHERED_COPIES = 5
# With divided weights every rank runs all of a step's rows, so a step stops growing at this many ranks.
_SHARDED_CHUNK_RANKS = 2

logger = logging.getLogger(__name__)


class PrefillParts(NamedTuple):
    engine: Engine
    identity: Identity
    limits: StepLimits
    staging: StagingBuffer | None


def open_prefill(assignment: Assignment) -> PrefillParts:
    """Call on the thread that will run the model."""
    settings, ranks = assignment.settings, assignment.settings.cp
    if assignment.local_count > 1 and not uses_card(assignment):
        os.nice(
            _NICENESS
        )  # decode goes first. On Linux this thread and its helpers only, so heartbeats are not delayed
    backend = open_backend(assignment, settings.prefill * ranks, same_bits=True)
    checkpoint = Checkpoint(settings)
    model = load_model(checkpoint, backend, settings, Shard(assignment.rank, ranks))
    layout = StateLayout(model.layer_states, checkpoint.block_tokens, model.recurrent_states)
    longest = checkpoint.max_model_len
    limits, staging = step_limits(settings, backend.limits, longest), _open_staging(settings, backend, layout)

    spare, slot_bytes = memory.spare_bytes(backend, step_bytes(backend, model, limits, ranks)), layout.token_bytes
    states = memory.state_pages(assignment, backend, spare, layout.state_bytes(ranks))
    spare -= states * layout.state_bytes(ranks)
    if settings.prefix_cache:
        slot_bytes += score_store.token_bytes(model.config.hidden_size, backend.ops.dtype)
    slots = -(-(settings.kv_tokens or 0) // ranks) or memory.default_slots(
        assignment, backend, spare, slot_bytes, longest, ranks
    )
    page_slots = backend.limits.page_slots
    memory.check_pool(settings, slots * ranks, page_slots, slots * slot_bytes, spare)
    pages = -(-slots // page_slots)
    replays = backend.limits.prefill_graphs and ranks == 1  # a graph cannot gather
    # A cached prefix can be continued from any position, so every layer keeps the whole context.
    counts = dict.fromkeys(layout.windows, pages + replays) | {RECURRENT: states + replays}
    pool = KvPool(layout, counts, page_slots, backend.device.torch, ranks)
    engine = Engine(backend, model, pool, longest if replays else 0, fused_head=not settings.same_bits)
    identity = engine.identity(checkpoint, settings, pages, page_slots * ranks)._replace(state_pages=states)
    return PrefillParts(engine, identity, limits, staging)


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


def _open_staging(settings: Settings, backend: Backend, layout: StateLayout) -> StagingBuffer | None:
    device = backend.device
    if not (device.ipc and settings.decode and settings.kv_transport == "auto"):
        return None
    step_bytes = backend.limits.chunk_tokens * layout.token_bytes + MOST_SHIPPED * layout.state_bytes(settings.cp)
    wanted = 2 * step_bytes  # two steps are in flight
    try:
        return StagingBuffer(device, device.ipc, min(wanted, max(0, device.spare_bytes()) // _STAGING_PART))
    except OSError as error:
        logger.warning("KV will move by gRPC, which is slower than CUDA IPC: %s.", error)
        return None
