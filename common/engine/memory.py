"""How much memory is a worker's, what its steps need, and what is left for its pool."""

import psutil
import torch

from common.engine.cards import free_before_siblings, seat_of
from common.engine.graphs import MOST_ROWS
from common.engine.kernels.plain import Kernels
from common.engine.staging import HELD_BYTES, PIECE_BYTES
from splitfill.errors import StartupError
from splitfill.settings import Assignment, Settings

# A CPU pool's default size, unless the longest sequence needs more.
_CPU_POOL_BYTES = 2 << 30
_CPU_POOL_TOKENS = 1 << 20
# A tiny model would otherwise get millions of pages to account for.
_CARD_POOL_TOKENS = 1 << 23
# A row's activations, in outputs of the widest product.
_ACTIVATION_COPIES = 4
# A layer's context as sent, as received, in order, and the next layer's on its way.
_GATHERED_COPIES = 5


def claim_share(assignment: Assignment, kernels: Kernels) -> int | None:
    """The bytes of its card that this worker may allocate; None on a CPU. Call before loading weights."""
    if kernels.device.type != "cuda":
        return None
    seat = seat_of(assignment, torch.cuda.device_count())
    free_bytes, total_bytes = torch.cuda.mem_get_info(seat.card)
    if seat.sharers == 1:
        return seat.share_bytes(free_bytes)
    share = seat.share_bytes(free_before_siblings(kernels.card_id, lambda: free_bytes))
    # At this limit torch gives up its cached blocks, instead of growing into a neighbour's share.
    torch.cuda.set_per_process_memory_fraction(max(share, 0) / total_bytes, seat.card)
    return share


def canvas_bytes(kernels: Kernels, canvas_length: int, hidden_size: int) -> int:
    """What denoising adds to a decode step: a chunk's activations, and the soft embeddings of a full batch."""
    activations = max(kernels.chunk_tokens, canvas_length) * _ACTIVATION_COPIES * kernels.widest_output
    return (activations + MOST_ROWS * canvas_length * hidden_size) * kernels.dtype.itemsize


def chunk_tokens(settings: Settings, kernels: Kernels) -> int:
    """Of a prefill step, over all ranks; 0 is no chunking."""
    if settings.chunk_tokens is not None:
        return settings.chunk_tokens
    return kernels.chunk_tokens if settings.cp == 1 else kernels.rank_chunk_tokens * settings.cp


def step_bytes(settings: Settings, kernels: Kernels, decodes: bool, row_bytes: int, max_model_len: int) -> int:
    """What a step on a card needs beside weights and pool. `row_bytes` is a token's KV in one layer."""
    activation_bytes = _ACTIVATION_COPIES * kernels.widest_output * kernels.dtype.itemsize
    # torch cuts activations out of the last tile's cached block, and cannot free it while the hidden states lie there.
    stranded_bytes = kernels.head_budget_bytes * 2 // 3
    fixed_bytes = kernels.head_budget_bytes + stranded_bytes + kernels.scratch_bytes + PIECE_BYTES
    if decodes:
        return fixed_bytes + MOST_ROWS * activation_bytes + HELD_BYTES
    rows = chunk_tokens(settings, kernels) or max_model_len
    gathered_bytes = _GATHERED_COPIES * (max_model_len + 4 * rows) * row_bytes if settings.cp > 1 else 0
    return fixed_bytes + rows // settings.cp * activation_bytes + gathered_bytes


def unused_bytes(kernels: Kernels, share_bytes: int) -> int:
    torch.cuda.empty_cache()  # what loading the weights left behind
    return min(share_bytes - torch.cuda.memory_reserved(kernels.device), torch.cuda.mem_get_info(kernels.device)[0])


def card_pool_slots(settings: Settings, spare_bytes: int, token_bytes: int, ranks: int) -> int:
    """How many tokens' KV this rank keeps."""
    return _asked_slots(settings, spare_bytes, token_bytes, ranks) or min(spare_bytes // token_bytes, _CARD_POOL_TOKENS)


def cpu_pool_slots(assignment: Assignment, kernels: Kernels, token_bytes: int, ranks: int, max_model_len: int) -> int:
    spare_bytes = psutil.virtual_memory().available - kernels.head_budget_bytes
    if asked := _asked_slots(assignment.settings, spare_bytes, token_bytes, ranks):
        return asked
    wanted = max(max_model_len, min(_CPU_POOL_BYTES // token_bytes, _CPU_POOL_TOKENS))
    return min(-(-wanted // ranks), spare_bytes * 3 // 4 // assignment.local_count // token_bytes)


def _asked_slots(settings: Settings, spare_bytes: int, token_bytes: int, ranks: int) -> int:
    slots = -(-(settings.kv_tokens or 0) // ranks)
    if slots and slots * token_bytes > spare_bytes:
        raise StartupError(
            f"--kv-tokens {settings.kv_tokens} takes {slots * token_bytes >> 20} MiB in each process, "
            f"but {max(0, spare_bytes) >> 20} MiB are free. Lower --kv-tokens."
        )
    return slots
