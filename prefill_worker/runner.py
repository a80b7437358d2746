"""Runs one rank's share of a plan on its engine."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.engine.batch import SequenceRows
from common.engine.engine import Engine
from common.engine.exchange import Exchange
from common.engine.readout import Readout
from common.jobs import PROMPT, Job
from common.messages import FRAME_BYTES, Event, Fragment, KvFrame
from common.pages import Shard
from prefill_worker.plan import Chunk, Plan

Results = list[tuple[Job, Fragment | KvFrame | Event]]


class PrefillRunner:
    def __init__(self, engine: Engine, exchange: Exchange | None) -> None:
        self._engine, self._exchange = engine, exchange
        self._shard = exchange.shard if exchange else Shard()

    def launch(self, plan: Plan) -> Callable[[], Results]:
        """Calling the result waits for the step, and gives what this rank has to ship."""
        engine = self._engine
        sequences, readouts, inputs, row = [], [], [], 0
        for chunk in plan.chunks:
            own = self._shard.own(chunk.start, chunk.stop)
            sequences.append(SequenceRows(own, chunk.stop, chunk.pages))
            inputs.append(chunk.job.tokens[own.start : own.stop : own.step])
            readouts += readouts_of(chunk.job, own, range(row, row := row + len(own)))
        tokens = engine.kernels.to_device(np.concatenate(inputs, dtype=np.int64))
        hidden = engine.forward(sequences, tokens, self._exchange)
        kv = [self._copy_out(chunk) for chunk in plan.chunks if chunk.job.ships_kv]
        head = engine.head.launch(hidden, tokens, readouts)

        def collect() -> Results:
            results: Results = [(readout.job, result) for readout, result in head.collect()]
            for job, positions, words in kv:
                results += [(job, frame) for frame in frames_of(job, positions, words())]
            return results

        return collect

    def _copy_out(self, chunk: Chunk) -> tuple[Job, range, Callable[[], NDArray[Any]]]:
        pool, kernels = self._engine.pool, self._engine.kernels
        own = self._shard.own(chunk.start, chunk.stop)
        slots = kernels.to_device(self._shard.slots(own, chunk.pages, pool.page_slots))
        return chunk.job, own, kernels.to_host(pool.read(slots))


def readouts_of(job: Job, own: range, rows: range) -> list[Readout]:
    """The row at position p predicts position p + 1: a prompt token to score, or each choice's next token."""
    predicted = range(own.start + 1, own.stop + 1, own.step)
    wanted = job.scored_prompt
    scored = slice(*(len(range(predicted.start, bound, own.step)) for bound in (wanted.start, wanted.stop)))
    readouts = [Readout(job, PROMPT, rows[scored], predicted[scored], job.tokens, job.prompt_scoring)]
    if len(job.tokens) in predicted:
        readouts += [
            Readout(job, choice, rows[-1:], predicted[-1:], job.tokens, job.output_scoring) for choice in job.choices
        ]
    return [readout for readout in readouts if readout.rows]


def frames_of(job: Job, positions: range, words: NDArray[Any]) -> Iterator[KvFrame]:
    """Cuts [tokens, layers, words] by token, and by layer too where one token is more than a frame."""
    _, layers, width = words.shape
    layer_step = min(layers, max(1, FRAME_BYTES // (4 * width)))
    token_step = max(1, FRAME_BYTES // (4 * width * layer_step))
    for token in range(0, len(positions), token_step):
        for layer in range(0, layers, layer_step):
            at = slice(token, token + token_step), slice(layer, layer + layer_step)
            yield KvFrame(job.lease, positions[at[0]], range(layers)[at[1]], words[at])
