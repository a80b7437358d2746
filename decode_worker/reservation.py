"""A job's place in the pool, from its admission until prefill has shipped all of it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from common.cache.state import WHOLE, StateLayout
from common.protocol.assembly import Assembler
from common.protocol.jobs import PROMPT, Job
from common.protocol.messages import Fragment, KvFrame, ProtocolError
from decode_worker.pages import PageTables


class ModelTraits(NamedTuple):
    """What the scheduler must know of a model."""

    layout: StateLayout
    # Tokens that prefill yields for each choice.
    prefill_tokens: int = 1
    # 0 if every step yields one token. Otherwise a step yields up to this many, or none.
    block_tokens: int = 0

    def final_kv(self, job: Job, stored: int) -> int:
        """Of `stored` positions, those that no later step writes again. A canvas lies over all of its block."""
        return stored - (stored - job.prompt_length) % self.block_tokens if self.block_tokens else stored


class Reservation:
    def __init__(self, job: Job, tables: PageTables, held: int, traits: ModelTraits) -> None:
        """The cache has given it the first `held` positions."""
        self.job, self.tables, self._stacks = job, tables, traits.layout.stacks
        length, attempt = len(job.tokens), job.lease.attempt
        first_tokens = range(length, length + traits.prefill_tokens)
        self._assemblers = {PROMPT: Assembler(job.scored_prompt, job.prompt_scoring.columns, job.tokens, attempt)}
        for choice in job.choices:
            self._assemblers[choice] = Assembler(first_tokens, job.output_scoring.columns, attempt=attempt)
        self._incomplete = {choice for choice, assembler in self._assemblers.items() if not assembler.complete}
        # For each stack: the positions that prefill ships, and [layers, those positions]: what has arrived.
        self._shipped = [traits.layout.shipped(stack, length, held) for stack in self._stacks]
        self._has_kv = [
            np.zeros((len(s.layers), len(own)), np.bool_) for s, own in zip(self._stacks, self._shipped, strict=True)
        ]
        self._missing_kv = sum(has_kv.size for has_kv in self._has_kv)
        self.kv_bytes, self.saved_bytes = 0, held * traits.layout.window_bytes(WHOLE)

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
        if not positions:
            return False
        if frame.stack >= len(self._stacks) or positions.start not in self._shipped[frame.stack]:
            raise ProtocolError(f"A KV frame has {positions} of stack {frame.stack}, which the job does not need.")
        first = self._shipped[frame.stack].start
        columns = slice(positions.start - first, positions.stop - first, positions.step)
        has_kv = self._has_kv[frame.stack][layers.start : layers.stop, columns]
        layer_bytes = 4 * self._stacks[frame.stack].words
        if has_kv.shape != (len(layers), len(positions)) or frame.data.nbytes != has_kv.size * layer_bytes:
            raise ProtocolError(f"A KV frame of {frame.data.nbytes} bytes does not fit {positions} of layers {layers}.")
        new = has_kv.size - int(np.count_nonzero(has_kv))
        has_kv[:] = True
        self._missing_kv -= new
        self.kv_bytes += new * layer_bytes
        return bool(new)

    def pages_of(self, frame: KvFrame) -> Sequence[int]:
        return self.tables.by_window[self._stacks[frame.stack].window]

    def assembled(self, choice: int) -> Fragment:
        assembler = self._assemblers[choice]
        positions = assembler.positions
        records = assembler.read(positions.start, positions.stop)
        return Fragment(self.job.lease, choice, positions, assembler.columns, records)
