"""Runs a decode step of a block-diffusion model: one denoising step for each choice."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from common.engine.batch import SequenceRows
from common.engine.denoiser import Canvas, Denoiser
from common.engine.engine import Engine
from common.protocol.messages import Event, Fragment
from decode_worker.runner import DecodeRunner, Results
from decode_worker.step import Continuation


class CanvasRunner(DecodeRunner):
    """A canvas has its KV in the choice's own pages, where the block's will be once it is committed."""

    def __init__(self, engine: Engine, denoiser: Denoiser) -> None:
        super().__init__(engine)
        self._denoiser, self._schedule = denoiser, denoiser.schedule

    def _continue(self, continuations: list[Continuation]) -> Callable[[], Results]:
        for group in self._groups([each for each in continuations if each.positions]):
            self._append_blocks(group)
        outcomes = [outcome for group in self._groups(continuations) for outcome in self._denoise(group)]
        log_lengths = [each.positions.stop for each in continuations]

        def collect() -> Results:
            results = [(outcome(), length) for outcome, length in zip(outcomes, log_lengths, strict=True)]
            return [_unlogged(result, length) for result, length in results if result]

        return collect

    def _groups(self, continuations: list[Continuation]) -> Iterator[list[Continuation]]:
        """As many as make a chunk, which bounds the activations."""
        size = max(1, self._engine.kernels.chunk_tokens // self._schedule.canvas_length)
        return (continuations[at : at + size] for at in range(0, len(continuations), size))

    def _append_blocks(self, group: Sequence[Continuation]) -> None:
        """Replaces the KV of a canvas by the causal KV of the block that came of it."""
        sequences, tokens = [], []
        for each in group:
            block = range(self._schedule.block_start(each.job.prompt_length, each.positions.start), each.positions.stop)
            sequences.append(SequenceRows(block, block.stop, each.pages))
            tokens.append(each.tokens[block.start : block.stop])
        self._engine.forward(sequences, self._engine.kernels.to_device(np.concatenate(tokens, dtype=np.int64)))

    def _denoise(self, group: Sequence[Continuation]) -> list[Callable[[], Fragment | Event | None]]:
        canvases, sequences = list[Canvas](), []
        for each in group:
            start = self._schedule.block_start(each.job.prompt_length, each.positions.stop)
            if start not in each.drafts:
                each.drafts.clear()
                each.drafts[start] = self._denoiser.begin(each.job, each.choice, start)
            canvases.append(canvas := each.drafts[start])
            sequences.append(SequenceRows(canvas.positions, canvas.positions.stop, each.pages))
        tokens = torch.cat([canvas.tokens for canvas in canvases])
        soft_embeddings = torch.cat([canvas.soft_embeddings for canvas in canvases])
        hidden = self._denoiser.model.denoise(tokens, soft_embeddings, self._engine.canvas_step(sequences))
        return self._denoiser.launch(canvases, hidden)


def _unlogged(result: Fragment | Event, log_length: int) -> Fragment | Event:
    """A block with many scores travels in pieces, so an attempt can begin inside one. It makes it again, whole."""
    if isinstance(result, Event):
        return result
    new = slice(log_length - result.positions.start, None)
    return result._replace(positions=result.positions[new], records=result.records[new])
