"""Which back end a worker runs on."""

import importlib.util
import os

import psutil
import torch

from common.engine.backends.backend import Backend, card_dtype
from common.engine.backends.cpu import bfloat16_backend, cpu_backend
from common.engine.backends.cuda.sharing import card_share
from splitfill._container import cpus
from splitfill.errors import StartupError
from splitfill.settings import Assignment


def open_backend(assignment: Assignment, role_processes: int, same_bits: bool) -> Backend:
    """Call on the thread that will run the model.

    `role_processes` divide the cores among them. Another role's do not count, since either role may be idle.
    With `same_bits`, a card gives up speed so that a row's bits do not depend on its batch.
    """
    settings = assignment.settings
    if settings.device != "cpu" and torch.cuda.is_available():
        return _open_card(assignment, same_bits)
    if settings.device == "cuda":
        raise StartupError(
            "--device is cuda, but torch sees no GPU. Install a CUDA build of torch, or use --device cpu."
        )
    if settings.dtype == "float16":
        raise StartupError("--dtype is float16, but the CPU computes in float32 or bfloat16. Leave --dtype out.")
    if settings.dtype == "bfloat16" and settings.same_bits:
        raise StartupError("--same-bits needs float32 on the CPU, but --dtype is bfloat16. Leave one of them out.")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, _cores() // max(1, min(role_processes, assignment.local_count))))
    return bfloat16_backend() if settings.dtype == "bfloat16" else cpu_backend(needs_same_bits=settings.same_bits)


def _open_card(assignment: Assignment, same_bits: bool) -> Backend:
    settings, share = assignment.settings, card_share(assignment, torch.cuda.device_count())
    if torch.version.hip or torch.cuda.get_device_capability(share.card) < (8, 0):
        raise StartupError(
            f"Card {share.card} ({torch.cuda.get_device_name(share.card)}) is not an NVIDIA card of Ampere or later. "
            "Hide it with CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    if not importlib.util.find_spec("triton"):
        raise StartupError("A GPU needs Triton, which is not installed. Run `pip install triton`, or use --device cpu.")
    if settings.same_bits and settings.dtype == "float32":
        raise StartupError("--same-bits needs a 16-bit --dtype on a GPU, since float32 products depend on the batch.")
    if settings.same_bits and torch.cuda.get_device_capability(share.card) < (9, 0):
        raise StartupError(
            "--same-bits needs a card of Hopper or later: on earlier ones, products depend on the batch."
        )
    from common.engine.backends.cuda.card import open_card

    return open_card(share, card_dtype(settings.dtype), same_bits)


def _cores() -> int:
    allowed = cpus()
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
