"""Block diffusion: one denoising step for each choice in each step, and now and then a whole block of tokens."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from common.engine.batch import SequenceRows, bidirectional
from common.engine.engine import Engine
from common.group.collectives import Collectives
from common.group.rank import Results
from common.protocol.messages import Event, Fragment
from decode_worker.plan import ChoiceId, Continuation
from decode_worker.strategies.denoiser import Canvas, Denoiser


class DiffusionDecoding:
    """A canvas has its KV in the choice's own pages, where the block's will be once it is committed."""

    def __init__(self, engine: Engine, denoiser: Denoiser) -> None:
        self._engine, self._denoiser, self._schedule = engine, denoiser, denoiser.schedule
        self._canvases: dict[ChoiceId, Canvas] = {}

    def launch(
        self,
        own: Sequence[Continuation],
        peers: Collectives | None = None,
        batch_sizes: Sequence[int] = (),
        adapters: Sequence[str] = (),
        guesses: bool = False,
    ) -> Callable[[], Results]:
        # As many choices as make a chunk go through the model at once. That bounds the activations.
        size = max(1, self._engine.backend.limits.chunk_tokens // self._schedule.canvas_length)
        outcomes: list[tuple[Callable[[], Fragment | Event | None], int]] = []
        peers = peers if self._engine.model.sharded else None
        for at in range(0, max(batch_sizes) if peers else len(own), size):
            batch = own[at : at + size]
            self._append_blocks([each for each in batch if each.positions], peers)
            outcomes += zip(self._denoise(batch, peers), (each.positions.stop for each in batch), strict=True)
        return lambda: [_unlogged(result, log_length) for outcome, log_length in outcomes if (result := outcome())]

    def forget(self, ended: Sequence[ChoiceId]) -> None:
        for choice in ended:
            self._canvases.pop(choice, None)

    def _count_rows(self, sequences: Sequence[SequenceRows], peers: Collectives | None) -> list[int]:
        """On each rank. Only its owner knows where a choice's block begins."""
        rows = sum(len(each.local_positions) for each in sequences)
        return peers.all_gather(self._engine.device.to_device(np.array([rows]))).flatten().tolist() if peers else [rows]

    def _append_blocks(self, batch: Sequence[Continuation], peers: Collectives | None) -> None:
        """Replaces the KV of a canvas by the causal KV of the block that came of it."""
        sequences, tokens = [], [np.empty(0, np.int32)]
        for each in batch:
            block = range(self._schedule.block_start(each.job.prompt_length, each.positions.start), each.positions.stop)
            sequences.append(SequenceRows(block, block.stop, (), window_pages=each.pages))
            tokens.append(each.tokens[block.start : block.stop])
        if any(rows := self._count_rows(sequences, peers)):
            ids = self._engine.device.to_device(np.concatenate(tokens, dtype=np.int64))
            self._engine.forward(sequences, ids, exchange=self._engine.exchange(peers, rows))

    def _denoise(
        self, batch: Sequence[Continuation], peers: Collectives | None
    ) -> list[Callable[[], Fragment | Event | None]]:
        model, canvases = self._denoiser.model, [self._canvas(each) for each in batch]
        sequences = [
            SequenceRows(canvas.positions, canvas.positions.stop, (), window_pages=each.pages)
            for each, canvas in zip(batch, canvases, strict=True)
        ]
        exchange = self._engine.exchange(peers, self._count_rows(sequences, peers))
        step = self._engine.step(sequences, mask=bidirectional, exchange=exchange)
        if not canvases:
            model.denoise(step.positions, model.embed_tokens(step.positions), step)
            return []
        tokens = torch.cat([canvas.tokens for canvas in canvases])
        soft_embeddings = torch.cat([canvas.soft_embeddings for canvas in canvases])
        return self._denoiser.launch(canvases, model.denoise(tokens, soft_embeddings, step))

    def _canvas(self, each: Continuation) -> Canvas:
        start = self._schedule.block_start(each.job.prompt_length, each.positions.stop)
        key = each.job.lease, each.choice
        if key not in self._canvases or self._canvases[key].positions.start != start:
            self._canvases[key] = self._denoiser.begin(each.job, each.choice, start)
        return self._canvases[key]


def _unlogged(result: Fragment | Event, log_length: int) -> Fragment | Event:
    """Drops what the log already has. An attempt can begin inside a block, and then makes all of that block again."""
    if isinstance(result, Event):
        return result
    new = slice(log_length - result.positions.start, None)
    return result._replace(positions=result.positions[new], records=result.records[new])
