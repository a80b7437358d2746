"""Which device a worker runs on."""

import importlib.util
import os

import psutil
import torch

from common.engine.cards import seat_of
from common.engine.kernels.cpu import cpu_kernels
from common.engine.kernels.plain import Kernels
from splitfill.errors import StartupError
from splitfill.settings import Assignment

_PREFILL_NICENESS = 10


def open_device(assignment: Assignment, decodes: bool) -> Kernels:
    """Call on the thread that will run the model."""
    settings = assignment.settings
    if settings.device != "cpu" and torch.cuda.is_available():
        return _open_card(assignment, decodes)
    if settings.device == "cuda":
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


def _open_card(assignment: Assignment, decodes: bool) -> Kernels:
    card, dtype = seat_of(assignment, torch.cuda.device_count()).card, assignment.settings.dtype
    if torch.version.hip or torch.cuda.get_device_capability(card) < (8, 0):
        raise StartupError(
            f"Card {card} ({torch.cuda.get_device_name(card)}) is not an NVIDIA card of Ampere or later. "
            "Hide it with CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    if not importlib.util.find_spec("triton"):
        raise StartupError("A GPU needs Triton, which is not installed. Run `pip install triton`, or use --device cpu.")
    from common.engine.kernels.cuda.card import CudaKernels

    return CudaKernels(card, getattr(torch, "bfloat16" if dtype == "auto" else dtype), same_bits=not decodes)


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
