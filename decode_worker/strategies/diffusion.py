"""Block diffusion: one denoising step for each choice in each step, and now and then a whole block of tokens."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from common.engine.batch import SequenceRows, bidirectional
from common.engine.engine import Engine
from common.group.rank import Results
from common.protocol.messages import Event, Fragment
from decode_worker.plan import ChoiceId, Continuation
from decode_worker.strategies.denoiser import Canvas, Denoiser


class DiffusionDecoding:
    """A canvas has its KV in the choice's own pages, where the block's will be once it is committed."""

    def __init__(self, engine: Engine, denoiser: Denoiser) -> None:
        self._engine, self._denoiser, self._schedule = engine, denoiser, denoiser.schedule
        self._canvases: dict[ChoiceId, Canvas] = {}

    def launch(self, continuations: Sequence[Continuation], rank: int) -> Callable[[], Results]:
        for batch in self._batches([each for each in continuations if each.positions], rank):
            self._append_blocks(batch)
        outcomes = [
            (outcome, each.positions.stop)
            for batch in self._batches(continuations, rank)
            for each, outcome in zip(batch, self._denoise(batch), strict=True)
        ]
        return lambda: [_unlogged(result, log_length) for outcome, log_length in outcomes if (result := outcome())]

    def forget(self, ended: Sequence[ChoiceId]) -> None:
        for choice in ended:
            self._canvases.pop(choice, None)

    def _batches(self, continuations: Sequence[Continuation], rank: int) -> Iterator[list[Continuation]]:
        """The rank's own, of as many as make a chunk. That bounds the activations."""
        size = max(1, self._engine.backend.limits.chunk_tokens // self._schedule.canvas_length)
        for at in range(0, len(continuations), size):
            yield [each for each in continuations[at : at + size] if each.rank == rank]

    def _append_blocks(self, batch: Sequence[Continuation]) -> None:
        """Replaces the KV of a canvas by the causal KV of the block that came of it."""
        sequences, tokens = [], [np.empty(0, np.int32)]
        for each in batch:
            block = range(self._schedule.block_start(each.job.prompt_length, each.positions.start), each.positions.stop)
            sequences.append(SequenceRows(block, block.stop, (), window_pages=each.pages))
            tokens.append(each.tokens[block.start : block.stop])
        self._engine.forward(sequences, self._engine.device.to_device(np.concatenate(tokens, dtype=np.int64)))

    def _denoise(self, batch: Sequence[Continuation]) -> list[Callable[[], Fragment | Event | None]]:
        model, canvases = self._denoiser.model, [self._canvas(each) for each in batch]
        sequences = [
            SequenceRows(canvas.positions, canvas.positions.stop, (), window_pages=each.pages)
            for each, canvas in zip(batch, canvases, strict=True)
        ]
        step = self._engine.step(sequences, mask=bidirectional)
        if not canvases:
            model.denoise(step.positions, model.embed_tokens(step.positions), step)
            return []
        tokens = torch.cat([canvas.tokens for canvas in canvases])
        soft_embeddings = torch.cat([canvas.soft_embeddings for canvas in canvases])
        return self._denoiser.launch(canvases, model.denoise(tokens, soft_embeddings, step))

    def _canvas(self, each: Continuation) -> Canvas:
        start, key = (
            self._schedule.block_start(each.job.prompt_length, each.positions.stop),
            (each.job.lease, each.choice),
        )
        if key not in self._canvases or self._canvases[key].positions.start != start:
            self._canvases[key] = self._denoiser.begin(each.job, each.choice, start)
        return self._canvases[key]


def _unlogged(result: Fragment | Event, log_length: int) -> Fragment | Event:
    """Drops what the log already has. An attempt can begin inside a block, and then makes all of that block again."""
    if isinstance(result, Event):
        return result
    new = slice(log_length - result.positions.start, None)
    return result._replace(positions=result.positions[new], records=result.records[new])
