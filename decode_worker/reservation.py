"""A job's place in the pool, from its admission until prefill has shipped all of it."""

from typing import NamedTuple

import numpy as np

from common.protocol.assembly import Assembler
from common.protocol.jobs import PROMPT, Job
from common.protocol.messages import Fragment, KvFrame, ProtocolError


class ModelTraits(NamedTuple):
    """What the scheduler must know of a model."""

    layers: int
    row_bytes: int
    # Tokens that prefill yields for each choice.
    prefill_tokens: int = 1
    # None if every step yields one token. Otherwise a step yields up to this many, or none.
    block_tokens: int | None = None


class Reservation:
    def __init__(self, job: Job, pages: list[int], traits: ModelTraits) -> None:
        self.job, self.pages, self._traits = job, pages, traits
        length, attempt = len(job.tokens), job.lease.attempt
        first_tokens = range(length, length + traits.prefill_tokens)
        self._assemblers = {PROMPT: Assembler(job.scored_prompt, job.prompt_scoring.columns, job.tokens, attempt)}
        for choice in job.choices:
            self._assemblers[choice] = Assembler(first_tokens, job.output_scoring.columns, attempt=attempt)
        self._incomplete = {choice for choice, assembler in self._assemblers.items() if not assembler.complete}
        self._has_kv = np.zeros((traits.layers, length), np.bool_)
        self._missing_kv = self._has_kv.size

    @property
    def filled(self) -> bool:
        return not self._missing_kv and not self._incomplete

    def take_fragment(self, fragment: Fragment) -> None:
        if not (assembler := self._assemblers.get(fragment.choice)):
            raise ProtocolError(f"A fragment names choice {fragment.choice}, which the job does not have.")
        assembler.write(fragment)
        assembler.release()
        if assembler.complete:
            self._incomplete.discard(fragment.choice)

    def take_frame(self, frame: KvFrame) -> bool:
        """Whether the frame has anything new, and so must be written to the pool."""
        positions, layers = frame.positions, frame.layers
        has_kv = self._has_kv[layers.start : layers.stop, positions.start : positions.stop : positions.step]
        if has_kv.shape != (len(layers), len(positions)) or frame.data.nbytes != has_kv.size * self._traits.row_bytes:
            raise ProtocolError(f"A KV frame of {frame.data.nbytes} bytes does not fit {positions} of layers {layers}.")
        new = has_kv.size - np.count_nonzero(has_kv)
        has_kv[:] = True
        self._missing_kv -= int(new)
        return bool(new)

    def assembled(self, choice: int) -> Fragment:
        assembler = self._assemblers[choice]
        positions = assembler.positions
        records = assembler.read(positions.start, positions.stop)
        return Fragment(self.job.lease, choice, positions, assembler.columns, records)
