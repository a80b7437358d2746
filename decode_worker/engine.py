"""Puts a decode worker's engine together."""

from typing import NamedTuple

import numpy as np

from common.cache.pages import Shard, StatePages
from common.cache.state import RECURRENT, WHOLE
from common.checkpoint import Checkpoint
from common.engine.backends.choice import open_backend
from common.engine.batch import SequenceRows
from common.engine.engine import Engine
from common.engine.footprint import check_weights_fit
from common.engine.loading.loader import load_model
from common.engine.models.base import Model
from common.engine.models.diffusion_gemma import DiffusionGemma
from common.engine.pool import KvPool
from common.engine.sampling.constraints import Constraints
from common.engine.sampling.warm_up import warm_up_jobs
from common.group.collectives import Collectives
from common.protocol.messages import Identity
from decode_worker.plan import Continuation
from decode_worker.reservation import ModelTraits
from decode_worker.sizing import pool_size
from decode_worker.speculation import Speculation
from decode_worker.strategies import Strategy
from decode_worker.strategies.denoiser import Denoiser
from decode_worker.strategies.diffusion import DiffusionDecoding
from decode_worker.strategies.plain import PlainDecoding
from splitfill.errors import StartupError
from splitfill.settings import Assignment, Settings

# The least speed-up for which drafts run. A step that has them overlaps no other, so they must make up for that too.
_GAIN, _GAIN_WITH_OVERLAP = 1.03, 1.3


class DecodeParts(NamedTuple):
    engine: Engine
    strategy: Strategy
    identity: Identity
    traits: ModelTraits
    # By window: the pages that choices may be given.
    pages: dict[int, int]
    speculation: Speculation | None


def open_decode(assignment: Assignment) -> DecodeParts:
    """Call on the thread that will run the model."""
    settings, ranks = assignment.settings, assignment.settings.decode_ranks
    backend = open_backend(assignment, settings.decode * ranks, settings.same_bits)
    checkpoint = Checkpoint(settings)
    check_weights_fit(assignment, "decode", checkpoint, backend)
    model = load_model(checkpoint, backend, settings, Shard(assignment.rank, ranks), "decode")
    _check_same_bits(assignment, model)
    constraints = Constraints.of(checkpoint)
    canvas, page_slots, longest = checkpoint.block_tokens, backend.limits.page_slots, checkpoint.max_model_len
    layout, (tokens, states) = model.layout(canvas), pool_size(assignment, backend, model, checkpoint)
    # A canvas reaches past the end of the longest sequence that the worker says it can hold.
    pages = {window: -(-count // page_slots) + -(-canvas // page_slots) for window, count in tokens.items()}
    pages |= {RECURRENT: states} if states else {}
    pool = KvPool(layout, {window: count + 1 for window, count in pages.items()}, page_slots, backend.device.torch)

    strategy: Strategy
    if checkpoint.denoising and isinstance(model, DiffusionGemma):
        engine = Engine(backend, model, pool)
        strategy = DiffusionDecoding(engine, Denoiser(engine, model, checkpoint.denoising))
    else:
        engine = Engine(backend, model, pool, graph_tokens=longest)
        strategy = PlainDecoding(engine, constraints)
    identity = engine.identity(checkpoint, settings, -(-tokens[WHOLE] // page_slots), page_slots)
    traits = ModelTraits(layout, model.prefill_tokens, canvas)
    return DecodeParts(engine, strategy, identity, traits, pages, _speculation(settings, engine, traits))


def warm_up(parts: DecodeParts, peers: Collectives | None) -> None:
    """Every position is on page 0, which no request has yet."""
    engine, strategy = parts.engine, parts.strategy
    layout, ranks = engine.pool.layout, peers.shard.ranks if peers else 1
    for job in warm_up_jobs(length=1, max_tokens=2 + parts.traits.block_tokens):
        pages = dict.fromkeys(layout.windows, [0] * job.longest) | ({RECURRENT: [0]} if engine.pool.states else {})
        own = Continuation(job, 0, range(1, 2), np.zeros(job.longest, np.int32), pages)
        strategy.launch([own], peers, [1] * ranks, guesses=layout.drafts)()
        strategy.forget([(job.lease, 0)])
    if not engine.model.sharded:  # a step with adapters runs without a graph, on other kernels
        rows = SequenceRows(range(1), 1, (), 0, pages, StatePages(target=0))
        engine.model(engine.device.to_device(np.zeros(1, np.int64)), engine.step([rows]))
    engine.device.fence()()  # arriving KV is written on a stream that does not wait for this one


def _speculation(settings: Settings, engine: Engine, traits: ModelTraits) -> Speculation | None:
    unfit = "denoises whole blocks" if traits.block_tokens else ""
    unfit = "has recurrent layers, whose state cannot go back" if traits.layout.recurrent_heads else unfit
    if settings.speculate == "off" or (unfit and settings.speculate == "auto"):
        return None
    if unfit:
        raise StartupError(f"--speculate is {settings.speculate}, but {settings.model} {unfit}. Leave it out.")
    overlaps = engine.device.is_card if settings.overlap is None else settings.overlap
    # With experts, a row also brings weights of its own to read.
    step_rows = engine.backend.limits.step_rows / (4 if engine.model.experts else 1)
    return Speculation(step_rows, _GAIN_WITH_OVERLAP if overlaps else _GAIN, ngrams=settings.speculate != "mtp")


def _check_same_bits(assignment: Assignment, model: Model) -> None:
    """Only under a launcher does decode know --cp. Elsewhere the router finds that the fingerprints differ."""
    settings = assignment.settings
    uneven = settings.shard_weights and not model.experts and settings.cp != settings.decode_ranks
    if settings.same_bits and uneven and assignment.status_fd is not None:
        raise StartupError(
            "--same-bits cannot be kept: dense MLPs round by their number of shards, and --cp is "
            f"{settings.cp} while --decode-ranks is {settings.decode_ranks}. Make them equal."
        )
