"""Runs one rank's share of a plan on its engine."""

from collections.abc import Callable

import numpy as np

from common.engine.batch import SequenceRows
from common.engine.engine import Engine
from common.engine.exchange import Exchange
from common.engine.readout import Readout
from common.jobs import PROMPT, Job
from common.messages import Event, Fragment, KvFrame
from common.pages import Shard
from prefill_worker.kv_export import KvExporter
from prefill_worker.plan import Plan

Results = list[tuple[Job, Fragment | KvFrame | Event]]


class PrefillRunner:
    def __init__(self, engine: Engine, exchange: Exchange | None) -> None:
        self._engine, self._exchange = engine, exchange
        self._shard = exchange.shard if exchange else Shard()
        self._exporter = KvExporter(engine, self._shard)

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
        kv = [(chunk.job, self._exporter.copy_out(chunk)) for chunk in plan.chunks if chunk.job.ships_kv]
        head = engine.head.launch(hidden, tokens, readouts)

        def collect() -> Results:
            results: Results = [(readout.job, result) for readout, result in head.collect()]
            return results + [(job, frame) for job, frames in kv for frame in frames()]

        return collect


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
