"""A model with its pool and head, and the threads that run its steps."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from common.checkpoint import Checkpoint
from common.engine.batch import SequenceRows, bidirectional
from common.engine.denoiser import Denoiser
from common.engine.devices import open_device
from common.engine.exchange import Exchange
from common.engine.graphs import DecodeGraphs
from common.engine.head import Head
from common.engine.kernels.plain import Kernels
from common.engine.memory import canvas_bytes, card_pool_slots, claim_share, cpu_pool_slots, step_bytes, unused_bytes
from common.engine.models import DiffusionModel, Model, load_model
from common.engine.pool import KvPool, row_words
from common.engine.staging import StagingBuffer
from common.engine.step import PackedStep, StepContext
from common.protocol.messages import Identity
from splitfill.errors import StartupError
from splitfill.settings import Assignment, Settings

Result = TypeVar("Result")

# The staging buffer takes at most one part in this many of a worker's memory.
_STAGING_PART = 16

logger = logging.getLogger(__name__)


class Engine:
    def __init__(
        self, assignment: Assignment, decodes: bool, extra_token_bytes: Callable[[Model], int] = lambda _: 0
    ) -> None:
        """`extra_token_bytes` is what the caller keeps for each slot. It counts against the pool's memory."""
        settings = assignment.settings
        self.kernels = kernels = open_device(assignment, decodes)
        share_bytes = claim_share(assignment, kernels)
        checkpoint = Checkpoint(settings)
        self.max_model_len = longest = checkpoint.max_model_len
        self.overlap = kernels.device.type == "cuda" if settings.overlap is None else settings.overlap
        self.progress = 0
        self.model = load_model(checkpoint, kernels, settings)
        self.head = Head(self.model.head, checkpoint.vocab_size, kernels, self._advance)
        self.denoiser: Denoiser | None = None
        if (schedule := checkpoint.denoising) and isinstance(self.model, DiffusionModel):
            self.denoiser = Denoiser(self.model, schedule, checkpoint.vocab_size, kernels, self._advance)
        canvas = schedule.canvas_length if schedule and decodes else 0
        states, ranks = self.model.layer_states, 1 if decodes else settings.cp
        row_bytes = 4 * row_words(states)
        token_bytes = row_bytes * len(states)
        self.staging = None if decodes else _open_staging(settings, kernels, token_bytes, share_bytes)
        slot_bytes = token_bytes + extra_token_bytes(self.model)
        if share_bytes is None:
            slots = cpu_pool_slots(assignment, kernels, slot_bytes, ranks, longest)
        else:
            spare = unused_bytes(kernels, share_bytes) - step_bytes(settings, kernels, decodes, row_bytes, longest)
            spare -= canvas_bytes(kernels, canvas, self.model.hidden_size) + canvas * token_bytes if canvas else 0
            slots = card_pool_slots(settings, spare, slot_bytes, ranks)
        if slots * ranks < kernels.page_slots:
            raise StartupError(
                f"The KV pool would hold {max(0, slots * ranks)} tokens, less than a page of {kernels.page_slots}. "
                "Raise --kv-tokens, free some memory, or start fewer workers."
            )
        pages, captures = -(-slots // kernels.page_slots), decodes and kernels.captures and not canvas
        # A canvas reaches past the end of the longest sequence that the worker says it can hold.
        self.usable_pages = pages + -(-canvas // kernels.page_slots)
        self.pool = KvPool(states, self.usable_pages + captures, kernels.page_slots, kernels.device)
        self._graphs = DecodeGraphs(self.model, self.pool, kernels, longest) if captures else None
        names = ", ".join(state.name for state in states[0])
        self.identity = Identity(
            fingerprint=checkpoint.fingerprint()
            | {
                "weights": checkpoint.weight_version(),
                "dtype": str(kernels.dtype),
                "kv_layout": f"{len(states)} layers of {self.pool.row_bytes} bytes: {names}",
            },
            kv_pages=pages,
            page_tokens=kernels.page_slots * ranks,
            prefill_tokens=0 if schedule else 1,
            kv_bytes_per_token=token_bytes,
            pids=(os.getpid(),),
        )

    def forward(self, sequences: Sequence[SequenceRows], tokens: Tensor, exchange: Exchange | None = None) -> Tensor:
        """Runs this rank's rows, stores their KV, and returns their final hidden states."""
        if self._graphs and self._graphs.takes(sequences):
            self._advance()
            return self._graphs.forward(sequences, tokens)
        step = PackedStep(sequences, self.pool, self.kernels, exchange, self._advance)
        if len(tokens):
            return self.model.forward(tokens, step)
        for layer in range(len(self.pool.layers)):  # the other ranks need our KV even when we have no rows
            step.context(layer)
        return torch.empty(0, self.model.hidden_size, dtype=self.kernels.dtype, device=self.kernels.device)

    def canvas_step(self, canvases: Sequence[SequenceRows]) -> StepContext:
        return PackedStep(canvases, self.pool, self.kernels, None, self._advance, bidirectional)

    def _advance(self) -> None:
        self.progress += 1


def _open_staging(
    settings: Settings, kernels: Kernels, token_bytes: int, share_bytes: int | None
) -> StagingBuffer | None:
    if not (kernels.shares_memory and settings.decode and settings.kv_transport == "auto"):
        return None
    wanted = 2 * kernels.chunk_tokens * token_bytes  # two steps are in flight
    try:
        return StagingBuffer(kernels, min(wanted, share_bytes // _STAGING_PART) if share_bytes else wanted)
    except OSError as error:
        logger.warning("KV will move by gRPC, which is slower than CUDA IPC: %s.", error)
        return None


class ModelThread:
    """Keeps the model off the event loop. A step is launched on one thread and collected on another,
    so waiting for a device's results never delays the next launch."""

    def __init__(self) -> None:
        self._launcher = ThreadPoolExecutor(1, "model")
        self._collector = ThreadPoolExecutor(1, "collect")

    def call(self, work: Callable[[], Result]) -> asyncio.Future[Result]:
        return asyncio.wrap_future(self._launcher.submit(torch.inference_mode()(work)))

    def step(self, launch: Callable[[], Callable[[], Result]]) -> asyncio.Future[Result]:
        """Steps run, and end, in the order of these calls."""
        launched = self._launcher.submit(torch.inference_mode()(launch))
        return asyncio.wrap_future(self._collector.submit(lambda: launched.result()()))
