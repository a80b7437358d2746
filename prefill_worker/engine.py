"""Puts a prefill rank's engine together."""

import logging
from typing import NamedTuple

from common.cache.pages import Shard, StatePages
from common.cache.state import RECURRENT, StateLayout
from common.checkpoint import Checkpoint
from common.engine.backends.backend import Backend
from common.engine.backends.choice import open_backend
from common.engine.engine import Engine
from common.engine.footprint import check_weights_fit
from common.engine.loading.loader import load_model
from common.engine.pool import KvPool
from common.engine.sampling.constraints import Constraints
from common.engine.sampling.warm_up import warm_up_jobs
from common.engine.transfer.staging import StagingBuffer
from common.group.collectives import Collectives
from common.protocol.messages import Identity
from prefill_worker.plan import Chunk, Plan
from prefill_worker.prompt import StepLimits
from prefill_worker.runner import PrefillRunner
from prefill_worker.sizing import pool_size, staging_bytes, step_limits
from splitfill.settings import Assignment, Settings

logger = logging.getLogger(__name__)


class PrefillParts(NamedTuple):
    engine: Engine
    identity: Identity
    limits: StepLimits
    staging: StagingBuffer | None
    constraints: Constraints


def open_prefill(assignment: Assignment) -> PrefillParts:
    """Call on the thread that will run the model."""
    settings, ranks = assignment.settings, assignment.settings.cp
    backend = open_backend(assignment, settings.prefill * ranks, same_bits=True)
    checkpoint = Checkpoint(settings)
    check_weights_fit(assignment, "prefill", checkpoint, backend)
    model = load_model(checkpoint, backend, settings, Shard(assignment.rank, ranks), "prefill")
    constraints = Constraints.of(checkpoint)
    layout, longest = model.layout(checkpoint.block_tokens), checkpoint.max_model_len
    limits, staging = step_limits(settings, backend.limits, longest), _open_staging(settings, backend, layout)
    (pages, states), page_slots = pool_size(assignment, backend, model, checkpoint), backend.limits.page_slots
    replays = backend.limits.prefill_graphs and ranks == 1  # a graph cannot gather
    # A cached prefix can be continued from any position, so every layer keeps the whole context.
    counts = dict.fromkeys(layout.windows, pages + replays) | {RECURRENT: states + replays}
    pool = KvPool(layout, counts, page_slots, backend.device.torch, ranks)
    engine = Engine(backend, model, pool, longest if replays else 0, fused_head=not settings.same_bits)
    identity = engine.identity(checkpoint, settings, pages, page_slots * ranks)._replace(state_pages=states)
    return PrefillParts(engine, identity, limits, staging, constraints)


def warm_up(engine: Engine, peers: Collectives | None) -> None:
    """Two rows on each rank, on page 0, which no request has yet."""
    runner, length = PrefillRunner(engine, False, peers), 2 * (peers.shard.ranks if peers else 1)
    for job in warm_up_jobs(length, max_tokens=1):
        runner.launch(Plan([Chunk(job, 0, length, [0], state=StatePages(target=0))]))()


def _open_staging(settings: Settings, backend: Backend, layout: StateLayout) -> StagingBuffer | None:
    device = backend.device
    if not (device.ipc and settings.decode and settings.kv_transport == "auto"):
        return None
    try:
        return StagingBuffer(device, device.ipc, staging_bytes(settings, backend, layout))
    except OSError as error:
        logger.warning("KV will move by gRPC, which is slower than CUDA IPC: %s.", error)
        return None
