"""Runs a decode step on the engine."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from common.cache.pages import Shard
from common.engine.batch import SequenceRows
from common.engine.engine import Engine
from common.engine.readout import Readout
from common.protocol.jobs import Lease
from common.protocol.messages import Event, Fragment
from decode_worker.step import PENDING, Arrival, Continuation, Step

Results = list[Fragment | Event]


class DecodeRunner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # The last step's tokens, which the host may not have seen yet, and the row of each choice.
        self._drawn: list[Tensor] = []
        self._drawn_rows: dict[tuple[Lease, int], int] = {}

    def launch(self, step: Step) -> Callable[[], Results]:
        """Calling the result waits for the step."""
        engine, continuations = self._engine, step.continuations
        if step.arrivals:
            with engine.kernels.inbound():  # no step in flight names a reservation's pages
                for arrival in step.arrivals:
                    self._write(arrival)
        engine.pool.copy(step.copies)
        if not continuations:
            written = engine.kernels.fence()

            def nothing() -> Results:
                written()
                return []

            return nothing
        return self._continue(continuations)

    def _continue(self, continuations: list[Continuation]) -> Callable[[], Results]:
        engine = self._engine
        tokens = self._input_tokens(continuations)
        sequences, readouts = [], []
        for row, (job, choice, positions, log, pages, _) in enumerate(continuations):
            sequences.append(SequenceRows(positions, positions.stop, pages))
            predicted = range(positions.stop, positions.stop + 1)
            readouts.append(Readout(job, choice, range(row, row + 1), predicted, log, job.output_scoring))
        head = engine.head.launch(engine.forward(sequences, tokens), tokens, readouts)
        self._drawn = head.drawn
        self._drawn_rows = {(each.job.lease, each.choice): row for row, each in enumerate(continuations)}
        return lambda: [
            result._replace(choice=readout.choice) if isinstance(result, Event) else result
            for readout, result in head.collect()
        ]

    def _write(self, arrival: Arrival) -> None:
        frame, pool, kernels = arrival.frame, self._engine.pool, self._engine.kernels
        slots = kernels.to_device(Shard().slots(frame.positions, arrival.pages, pool.page_slots))
        data = frame.data if isinstance(frame.data, Tensor) else kernels.to_device(frame.data)
        pool.write(slots, frame.layers, data.view(torch.int32))

    def _input_tokens(self, continuations: list[Continuation]) -> Tensor:
        known = np.array([each.tokens[each.positions.start] for each in continuations], np.int64)
        tokens = self._engine.kernels.to_device(known)
        pending = np.flatnonzero(known == PENDING)
        if len(pending):
            sources = [self._drawn_rows[continuations[row].job.lease, continuations[row].choice] for row in pending]
            rows, drawn_rows = self._engine.kernels.to_device(np.array([pending, sources]))
            # A draw that failed is -1. Its choice ends when that step is read; until then any token will do.
            tokens[rows] = torch.cat(self._drawn)[drawn_rows].clamp_min_(0)
        return tokens
