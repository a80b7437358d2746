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
from common.engine.kernels.plain import Kernels
from common.engine.models import DiffusionModel
from common.engine.scores import score, scratch_bytes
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


class _Guess(NamedTuple):
    """What a step makes of some rows of a canvas."""

    best: Tensor
    drawn: Tensor
    entropies: Tensor
    # The records of the best tokens, in case this step turns out to be the last.
    words: Tensor


class Denoiser:
    def __init__(
        self, model: DiffusionModel, schedule: Schedule, vocab_size: int, kernels: Kernels, advance: Callable[[], None]
    ) -> None:
        self.model, self.schedule = model, schedule
        self._vocab_size, self._kernels, self._advance = vocab_size, kernels, advance
        self._scratch_bytes = kernels.head_budget_bytes // 6
        self._tile_rows = kernels.head_tile_rows(vocab_size)

    def begin(self, job: Job, choice: int, start: int) -> Canvas:
        kernels, positions = self._kernels, range(start, start + self.schedule.canvas_length)
        tokens = kernels.to_device(noise(job.sampling.seed, choice, positions, 0, self._vocab_size).tokens)
        nothing = tokens.new_zeros(len(positions), self.model.hidden_size, dtype=kernels.dtype)
        return Canvas(job, choice, positions, tokens, nothing, [])

    def launch(self, canvases: Sequence[Canvas], hidden: Tensor) -> list[Callable[[], Fragment | Event | None]]:
        """Moves each canvas on by a step. Calling its result gives its block, or None if it needs more steps."""
        keys = [self._noise(canvas).keys for canvas in canvases]
        guesses: list[list[_Guess]] = [[] for _ in canvases]
        soft_embeddings = []
        for first in range(0, len(hidden), self._tile_rows):
            logits = self.model.head(hidden[first : first + self._tile_rows])
            for index, rows, in_tile in self._blocks(canvases, first, len(logits)):
                guesses[index].append(self._guess(canvases[index], rows, logits[in_tile], keys[index][rows]))
            soft_embeddings.append(self.model.soft_embeddings(logits))
            del logits  # before the next tile is allocated
            self._advance()
        for canvas, own in zip(canvases, torch.cat(soft_embeddings).chunk(len(canvases)), strict=True):
            canvas.soft_embeddings.copy_(own)
        return [
            self._end_step(canvas, _Guess(*map(torch.cat, zip(*parts, strict=True))))
            for canvas, parts in zip(canvases, guesses, strict=True)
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
            size = min(count - done, self.schedule.canvas_length - row, max(1, self._scratch_bytes // row_bytes))
            yield index, slice(row, row + size), slice(done, done + size)
            done += size

    def _guess(self, canvas: Canvas, rows: slice, logits: Tensor, keys: NDArray[np.uint32]) -> _Guess:
        """Leaves the step's probabilities in place of the logits."""
        kernels, scoring, best = self._kernels, canvas.job.output_scoring, logits.argmax(1)
        named_ids = scoring.named_at(canvas.positions[rows]).astype(np.int64)
        named = kernels.to_device(named_ids) if scoring.columns.named else None
        scored = logits if scoring.temperature == 1 else logits / scoring.temperature
        words = score(kernels, scored, best, scoring.columns, named)
        logits /= self.schedule.temperature(canvas.step)
        summary = kernels.summarise(logits, best, False, True)
        assert summary.entropies is not None
        drawn = kernels.gumbel(keys, self._vocab_size).add_(logits).argmax(1)
        logits.sub_(summary.peak[:, None]).sub_(summary.log_sum[:, None]).exp_()
        return _Guess(best, drawn, summary.entropies, words)

    def _end_step(self, canvas: Canvas, guess: _Guess) -> Callable[[], Fragment | Event | None]:
        kernels, schedule, job = self._kernels, self.schedule, canvas.job
        canvas.step += 1
        entropies, order = guess.entropies.sort(stable=True)
        certain = entropies.cumsum(0) - entropies <= schedule.entropy_bound
        kept = torch.empty_like(certain).scatter_(0, order, certain)
        canvas.tokens = guess.drawn.where(kept, kernels.to_device(self._noise(canvas).tokens))

        canvas.history = [*canvas.history, guess.best][-1 - schedule.stability_threshold :]
        comparable, last = (
            len(canvas.history) > schedule.stability_threshold,
            canvas.step == schedule.max_denoising_steps,
        )
        changes = (torch.stack(canvas.history) != guess.best).sum(dtype=torch.float32)
        signs, words = kernels.to_host(torch.stack([entropies.mean(), changes])), kernels.to_host(guess.words)
        choice, positions, columns = canvas.choice, canvas.positions, job.output_scoring.columns

        def outcome() -> Fragment | Event | None:
            mean_entropy, changed = signs()
            if not np.isfinite(mean_entropy):
                return not_finite(job.lease, positions[-1])._replace(choice=choice)
            if last or (comparable and not changed and mean_entropy < schedule.confidence_threshold):
                return Fragment(job.lease, choice, positions, columns, words().view(columns.dtype)[:, 0])
            return None

        return outcome
