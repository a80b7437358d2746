"""Which device a worker runs on, and how much of it is this worker's."""

import os

import psutil
import torch

from common.engine.kernels.cpu import cpu_kernels
from common.engine.kernels.plain import Kernels
from splitfill.errors import StartupError
from splitfill.settings import Assignment

# A CPU pool's default size, unless the longest sequence needs more.
_CPU_POOL_BYTES = 2 << 30
_CPU_POOL_TOKENS = 1 << 20
_PREFILL_NICENESS = 10


def open_device(assignment: Assignment, decodes: bool) -> Kernels:
    """Call on the thread that will run the model."""
    settings = assignment.settings
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise StartupError(
            "--device is cuda, but torch sees no GPU. Install a CUDA build of torch, or use --device cpu."
        )
    if settings.dtype not in ("auto", "float32"):
        raise StartupError(f"--dtype is {settings.dtype}, but the CPU computes in float32. Leave --dtype out.")
    if "OMP_NUM_THREADS" not in os.environ:
        # Each role gets all the cores, since either may be idle. When both are busy, decode goes first.
        sharing = settings.decode if decodes else settings.prefill * settings.cp
        torch.set_num_threads(max(1, _cores() // max(1, min(sharing, assignment.local_count))))
    if not decodes and assignment.local_count > 1:
        os.nice(_PREFILL_NICENESS)  # on Linux this thread and its helpers only, so heartbeats are not delayed
    return cpu_kernels(few_rows=decodes)


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def pool_slots(assignment: Assignment, kernels: Kernels, token_bytes: int, ranks: int, max_model_len: int) -> int:
    """How many tokens' KV this rank keeps."""
    spare_bytes = psutil.virtual_memory().available - kernels.head_budget_bytes
    if asked := assignment.settings.kv_tokens:
        slots = -(-asked // ranks)
        if slots * token_bytes > spare_bytes:
            raise StartupError(
                f"--kv-tokens {asked} takes {slots * token_bytes >> 20} MiB in each process, "
                f"but {spare_bytes >> 20} MiB are free. Lower --kv-tokens."
            )
        return slots
    wanted = max(max_model_len, min(_CPU_POOL_BYTES // token_bytes, _CPU_POOL_TOKENS))
    return min(-(-wanted // ranks), spare_bytes * 3 // 4 // assignment.local_count // token_bytes)
