"""How a decode rank divides its memory among the windows. As a program, it answers `splitfill plan`."""

from typing import NamedTuple

from common.cache.state import WHOLE, StateLayout
from common.checkpoint import Checkpoint
from common.engine import memory
from common.engine.backends.backend import Backend
from common.engine.models.base import Model
from common.engine.planning import answer_questions
from common.engine.transfer.staging import HELD_BYTES
from decode_worker.batch import MAX_CHOICES
from splitfill.settings import Assignment


class PoolSize(NamedTuple):
    # By window.
    tokens: dict[int, int]
    state_pages: int


def pool_size(assignment: Assignment, backend: Backend, model: Model, checkpoint: Checkpoint) -> PoolSize:
    settings, canvas, layout = assignment.settings, checkpoint.block_tokens, model.layout(checkpoint.block_tokens)
    rows = MAX_CHOICES + (max(backend.limits.chunk_tokens, canvas) if canvas else 0)
    rows *= settings.decode_ranks if model.sharded else 1
    canvas_bytes = canvas * (MAX_CHOICES * model.config.hidden_size * backend.ops.dtype.itemsize + layout.token_bytes)
    spare = memory.spare_bytes(backend, memory.step_bytes(backend, model, rows) + canvas_bytes + HELD_BYTES)
    states = memory.state_pages(assignment, backend, spare, layout.state_bytes())
    spare -= states * layout.state_bytes()
    tokens = pool_tokens(assignment, backend, layout, spare, checkpoint.max_model_len)
    pool_bytes = sum(count * layout.window_bytes(window) for window, count in tokens.items())
    memory.check_pool(settings, tokens[WHOLE], backend.limits.page_slots, pool_bytes, spare)
    return PoolSize(tokens, states)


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


def planned_tokens(assignment: Assignment, backend: Backend, model: Model, checkpoint: Checkpoint) -> int:
    page_slots = backend.limits.page_slots
    return -(-pool_size(assignment, backend, model, checkpoint).tokens[WHOLE] // page_slots) * page_slots


if __name__ == "__main__":
    answer_questions(planned_tokens, "decode")
