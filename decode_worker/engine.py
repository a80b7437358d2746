"""Puts a decode worker's engine together, and divides its memory among the windows."""

from typing import NamedTuple

from common.cache.pages import Shard
from common.cache.state import RECURRENT, WHOLE, StateLayout
from common.checkpoint import Checkpoint
from common.engine import memory
from common.engine.backends.backend import Backend
from common.engine.backends.choice import open_backend
from common.engine.engine import Engine
from common.engine.loading.loader import load_model
from common.engine.models.base import Model
from common.engine.models.diffusion_gemma import DiffusionGemma
from common.engine.pool import KvPool
from common.engine.transfer.staging import HELD_BYTES
from common.protocol.messages import Identity
from decode_worker.batch import MAX_CHOICES
from decode_worker.reservation import ModelTraits
from decode_worker.strategies import Strategy
from decode_worker.strategies.denoiser import Denoiser
from decode_worker.strategies.diffusion import DiffusionDecoding
from decode_worker.strategies.plain import PlainDecoding
from splitfill.errors import StartupError
from splitfill.settings import Assignment


class DecodeParts(NamedTuple):
    engine: Engine
    strategy: Strategy
    identity: Identity
    traits: ModelTraits
    # By window: the pages that choices may be given.
    pages: dict[int, int]


def open_decode(assignment: Assignment) -> DecodeParts:
    """Call on the thread that will run the model."""
    settings, ranks = assignment.settings, assignment.settings.decode_ranks
    backend = open_backend(assignment, settings.decode * ranks, settings.same_bits)
    checkpoint = Checkpoint(settings)
    model = load_model(checkpoint, backend, settings, Shard(assignment.rank, ranks))
    _check_same_bits(assignment, model)
    canvas, page_slots, longest = checkpoint.block_tokens, backend.limits.page_slots, checkpoint.max_model_len
    layout = StateLayout(model.layer_states, canvas, model.recurrent_states)

    rows = MAX_CHOICES + (max(backend.limits.chunk_tokens, canvas) if canvas else 0)
    rows *= ranks if model.sharded else 1
    canvas_bytes = canvas * (MAX_CHOICES * model.config.hidden_size * backend.ops.dtype.itemsize + layout.token_bytes)
    spare = memory.spare_bytes(backend, memory.step_bytes(backend, model, rows) + canvas_bytes + HELD_BYTES)
    states = memory.state_pages(assignment, backend, spare, layout.state_bytes())
    spare -= states * layout.state_bytes()
    tokens = pool_tokens(assignment, backend, layout, spare, longest)
    pool_bytes = sum(count * layout.window_bytes(window) for window, count in tokens.items())
    memory.check_pool(settings, tokens[WHOLE], page_slots, pool_bytes, spare)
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
        strategy = PlainDecoding(engine)
    identity = engine.identity(checkpoint, settings, -(-tokens[WHOLE] // page_slots), page_slots)
    return DecodeParts(engine, strategy, identity, ModelTraits(layout, model.prefill_tokens, canvas), pages)


def _check_same_bits(assignment: Assignment, model: Model) -> None:
    """Only a launcher tells it the size of prefill's groups. Otherwise their fingerprints keep them apart."""
    settings = assignment.settings
    uneven = settings.shard_weights and not model.experts and settings.cp != settings.decode_ranks
    if settings.same_bits and uneven and assignment.status_fd is not None:
        raise StartupError(
            "--same-bits cannot be kept: dense MLPs round by their number of shards, and --cp is "
            f"{settings.cp} while --decode-ranks is {settings.decode_ranks}. Make them equal."
        )


def pool_tokens(
    assignment: Assignment, backend: Backend, layout: StateLayout, spare: int, longest: int
) -> dict[int, int]:
    """By window. Short sequences need as much of every pool, and long ones more of the WHOLE one."""
    page_slots = backend.limits.page_slots
    choice_tokens = {window: layout.most_pages(window, page_slots) * page_slots for window in layout.windows[1:]}

    def with_windows(whole: int, windowed: int) -> dict[int, int]:
        return {WHOLE: whole} | {window: min(windowed, MAX_CHOICES * most) for window, most in choice_tokens.items()}

    if asked := assignment.settings.kv_tokens:
        return with_windows(asked, asked)
    even = memory.default_slots(assignment, backend, spare, layout.token_bytes, longest)
    if even < max(choice_tokens.values(), default=0) or not choice_tokens:
        return with_windows(even, even)
    # Windows give up to half of their share, so that the longest sequence fits.
    whole_bytes, window_bytes = layout.window_bytes(WHOLE), layout.token_bytes - layout.window_bytes(WHOLE)
    lacking = -(-max(0, longest - even) * whole_bytes // window_bytes)
    tokens = with_windows(0, max(even - lacking, even // 2, *choice_tokens.values()))
    left = even * layout.token_bytes - sum(count * layout.window_bytes(window) for window, count in tokens.items())
    most = max(longest, memory.most_tokens(backend))
    return tokens | {WHOLE: min(left // whole_bytes, most) if whole_bytes else most}
