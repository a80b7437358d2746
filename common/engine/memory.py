"""What a worker's steps need, and how much of the rest goes to its pool."""

from common.engine.backends.backend import Backend
from common.engine.models.base import Model
from common.engine.transfer.staging import PIECE_BYTES
from splitfill.errors import StartupError
from splitfill.settings import Assignment, Settings

# A CPU pool's default size, unless the longest sequence needs more.
_CPU_POOL_BYTES = 2 << 30
# A tiny model would otherwise get millions of pages to account for.
_CPU_POOL_TOKENS, _CARD_POOL_TOKENS = 1 << 20, 1 << 23
# Enough for a prompt that forks, and for decode's largest batch.
_FEWEST_STATES, MOST_STATES = 4, 256
# A row's activations, in widths of the model's widest.
_ACTIVATION_COPIES = 4


def step_bytes(backend: Backend, model: Model, rows: int) -> int:
    """For the head, scratch, a piece of KV in transit, and the activations of this many rows."""
    fixed_bytes = backend.limits.head_bytes + backend.ops.attention.selection_bytes + PIECE_BYTES
    return fixed_bytes + rows * _ACTIVATION_COPIES * model.widest_row * backend.ops.dtype.itemsize


def spare_bytes(backend: Backend, needed_bytes: int) -> int:
    """What a pool may take beside what steps need. On a CPU, a pool takes memory only as it is used."""
    return backend.device.spare_bytes() - (needed_bytes if backend.device.is_card else backend.limits.head_bytes)


def most_tokens(backend: Backend) -> int:
    return _CARD_POOL_TOKENS if backend.device.is_card else _CPU_POOL_TOKENS


def state_pages(assignment: Assignment, backend: Backend, spare: int, page_bytes: int) -> int:
    """How many recurrent states a rank keeps. They take up to a third of the memory that pools may have."""
    if not page_bytes:
        return 0
    room = spare // 3 if backend.device.is_card else min(spare // 4 // assignment.local_count, _CPU_POOL_BYTES)
    if _FEWEST_STATES * page_bytes > spare:
        raise StartupError(
            f"{_FEWEST_STATES} recurrent states take {_FEWEST_STATES * page_bytes >> 20} MiB in each process, but "
            f"{max(0, spare) >> 20} MiB are free. Free some memory, or start fewer workers."
        )
    return min(max(room // page_bytes, _FEWEST_STATES), MOST_STATES)


def default_slots(
    assignment: Assignment, backend: Backend, spare: int, slot_bytes: int, longest: int, ranks: int = 1
) -> int:
    """How many tokens' KV a rank keeps without --kv-tokens. `ranks` share each sequence."""
    if backend.device.is_card:
        return min(spare // slot_bytes, most_tokens(backend))
    wanted = max(longest, min(_CPU_POOL_BYTES // slot_bytes, most_tokens(backend)))
    return min(-(-wanted // ranks), spare * 3 // 4 // assignment.local_count // slot_bytes)


def check_pool(settings: Settings, tokens: int, page_tokens: int, pool_bytes: int, spare: int) -> None:
    if settings.kv_tokens and pool_bytes > spare:
        raise StartupError(
            f"--kv-tokens {settings.kv_tokens} takes {pool_bytes >> 20} MiB in each process, "
            f"but {max(0, spare) >> 20} MiB are free. Lower --kv-tokens."
        )
    if tokens < page_tokens:
        raise StartupError(
            f"The KV pool would hold {max(0, tokens)} tokens, less than a page of {page_tokens}. "
            "Raise --kv-tokens, free some memory, or start fewer workers."
        )
