"""One denoising step of a block-diffusion model, from the hidden states of its canvases on.

Like the head, it works in tiles under the head's budget. What a canvas keeps between steps is a token and a soft
embedding for each position, never logits.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.checkpoint.denoising import Noise, Schedule, noise
from common.engine.engine import Engine
from common.engine.models.diffusion_gemma import DiffusionGemma
from common.engine.sampling.scores import score, scratch_bytes, temper
from common.protocol.jobs import Job
from common.protocol.messages import Event, Fragment, not_finite

# The temporaries of a draw, in rows of logits.
_DRAW_COPIES = 4


@dataclass(eq=False)
class Canvas:
    job: Job
    choice: int
    positions: range
    tokens: Tensor
    soft_embeddings: Tensor
    # The best tokens of the last few steps.
    history: list[Tensor]
    step: int = 0


class _Prediction(NamedTuple):
    """What a step makes of some rows of a canvas."""

    best: Tensor
    drawn: Tensor
    entropies: Tensor
    # The records of the best tokens, in case this step turns out to be the last.
    words: Tensor


class Denoiser:
    def __init__(self, engine: Engine, model: DiffusionGemma, schedule: Schedule) -> None:
        self.model, self.schedule, self.head = model, schedule, engine.head
        self._vocab_size, self._device, self._ops = model.config.vocab_size, engine.device, engine.backend.ops

    def begin(self, job: Job, choice: int, start: int) -> Canvas:
        positions = range(start, start + self.schedule.canvas_length)
        tokens = self._device.to_device(noise(job.sampling.seed, choice, positions, 0, self._vocab_size).tokens)
        zeros = tokens.new_zeros(len(positions), self.model.config.hidden_size, dtype=self._ops.dtype)
        return Canvas(job, choice, positions, tokens, zeros, [])

    def launch(self, canvases: Sequence[Canvas], hidden: Tensor) -> list[Callable[[], Fragment | Event | None]]:
        """Moves each canvas on by a step. Calling its result gives its block, or None if it needs more steps."""
        keys = [self._noise(canvas).keys for canvas in canvases]
        predictions: list[list[_Prediction]] = [[] for _ in canvases]
        soft_embeddings = []
        for first in range(0, len(hidden), self.head.tile_rows):
            logits = self.head.logits(hidden[first : first + self.head.tile_rows])
            for index, rows, in_tile in self._blocks(canvases, first, len(logits)):
                predictions[index].append(self._predict(canvases[index], rows, logits[in_tile], keys[index][rows]))
            soft_embeddings.append(self.model.soft_embeddings(logits))
        for canvas, own in zip(canvases, torch.cat(soft_embeddings).chunk(len(canvases)), strict=True):
            canvas.soft_embeddings.copy_(own)
        return [
            self._end_step(canvas, _Prediction(*map(torch.cat, zip(*parts, strict=True))))
            for canvas, parts in zip(canvases, predictions, strict=True)
        ]

    def _noise(self, canvas: Canvas) -> Noise:
        return noise(canvas.job.sampling.seed, canvas.choice, canvas.positions, canvas.step, self._vocab_size)

    def _blocks(self, canvases: Sequence[Canvas], first: int, count: int) -> Iterator[tuple[int, slice, slice]]:
        """Cuts a tile into runs of one canvas that fit the scratch: the canvas, its rows, and those of the tile."""
        done = 0
        while done < count:
            index, row = divmod(first + done, self.schedule.canvas_length)
            columns = canvases[index].job.output_scoring.columns
            row_bytes = scratch_bytes(columns, self._vocab_size) + _DRAW_COPIES * 4 * self._vocab_size
            size = min(count - done, self.schedule.canvas_length - row, max(1, self.head.scratch_bytes // row_bytes))
            yield index, slice(row, row + size), slice(done, done + size)
            done += size

    def _predict(self, canvas: Canvas, rows: slice, logits: Tensor, keys: NDArray[np.uint32]) -> _Prediction:
        """Leaves the step's probabilities in place of the logits."""
        ops, scoring, best = self._ops.logits, canvas.job.output_scoring, logits.argmax(1)
        named_ids = scoring.named_at(canvas.positions[rows]).astype(np.int64)
        named = self._device.to_device(named_ids) if scoring.columns.named else None
        scored = (
            logits if scoring.temperature == 1 else temper(logits.clone(), logits.new_full((1, 1), scoring.temperature))
        )
        words = score(ops, scored, best, scoring.columns, named)
        logits /= self.schedule.temperature(canvas.step)
        summary = ops.summarise(logits, best, False, True)
        assert summary.entropies is not None
        drawn = ops.gumbel(keys, self._vocab_size).add_(logits).argmax(1)
        logits.sub_(summary.peak[:, None]).sub_(summary.log_sum[:, None]).exp_()
        return _Prediction(best, drawn, summary.entropies, words)

    def _end_step(self, canvas: Canvas, prediction: _Prediction) -> Callable[[], Fragment | Event | None]:
        schedule, job = self.schedule, canvas.job
        canvas.step += 1
        entropies, order = prediction.entropies.sort(stable=True)
        certain = entropies.cumsum(0) - entropies <= schedule.entropy_bound
        kept = torch.empty_like(certain).scatter_(0, order, certain)
        canvas.tokens = prediction.drawn.where(kept, self._device.to_device(self._noise(canvas).tokens))

        canvas.history = [*canvas.history, prediction.best][-1 - schedule.stability_threshold :]
        comparable = len(canvas.history) > schedule.stability_threshold
        last = canvas.step == schedule.max_denoising_steps
        changes = (torch.stack(canvas.history) != prediction.best).sum(dtype=torch.float32)
        convergence = self._device.to_host(torch.stack([entropies.mean(), changes]))
        words = self._device.to_host(prediction.words)
        choice, positions, columns = canvas.choice, canvas.positions, job.output_scoring.columns

        def outcome() -> Fragment | Event | None:
            mean_entropy, changed = convergence()
            if not np.isfinite(mean_entropy):
                return not_finite(job.lease, positions[-1])._replace(choice=choice)
            if last or (comparable and not changed and mean_entropy < schedule.confidence_threshold):
                return Fragment(job.lease, choice, positions, columns, words().view(columns.dtype)[:, 0])
            return None

        return outcome
