"""A row and a draw for each choice in each step, and one more of both for each of its drafts."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from common.cache.pages import StatePages
from common.cache.state import RECURRENT
from common.engine.batch import SequenceRows
from common.engine.engine import Engine
from common.engine.sampling.readout import Readout
from common.group.collectives import Collectives
from common.group.rank import Results
from common.protocol.messages import Event
from decode_worker.plan import PENDING, ChoiceId, Continuation


class PlainDecoding:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # The last step's tokens, which the host may not have seen yet, and the row of each choice.
        self._drawn: list[Tensor] = []
        self._drawn_rows: dict[ChoiceId, int] = {}

    def launch(
        self,
        own: Sequence[Continuation],
        peers: Collectives | None = None,
        batch_sizes: Sequence[int] = (),
        adapters: Sequence[str] = (),
    ) -> Callable[[], Results]:
        engine = self._engine
        tokens, sequences, readouts = self._input_tokens(own), list[SequenceRows](), list[Readout]()
        self._drawn_rows = {}
        stateless = StatePages()
        for job, choice, positions, log, pages, _ in own:
            state = StatePages(*pages[RECURRENT], *pages[RECURRENT]) if RECURRENT in pages else stateless  # in place
            sequences.append(SequenceRows(positions, positions.stop, (), 0, pages, state, job.adapter))
            self._drawn_rows[job.lease, choice] = len(readouts)
            for at in positions:
                rows = range(len(readouts), len(readouts) + 1)
                readouts.append(Readout(job, choice, rows, range(at + 1, at + 2), log, job.output_scoring))
        exchange = engine.exchange(peers, batch_sizes, ((adapter, 1) for adapter in adapters))
        hidden = engine.forward(sequences, tokens, exchange=exchange)
        head = engine.head.launch(hidden, tokens, readouts)
        self._drawn = head.drawn
        first_rows = set(self._drawn_rows.values())
        # A draft's fault is none of its choice's. If the draft stands, the next step meets the fault again.
        return lambda: [
            result._replace(choice=readout.choice) if isinstance(result, Event) else result
            for readout, result in head.collect()
            if not isinstance(result, Event) or readout.rows.start in first_rows
        ]

    def forget(self, ended: Sequence[ChoiceId]) -> None:
        """Nothing is kept beyond the next step."""

    def _input_tokens(self, own: Sequence[Continuation]) -> Tensor:
        known = np.array([each.tokens[at] for each in own for at in each.positions], np.int64)
        tokens = self._engine.device.to_device(known)
        pending = np.flatnonzero(known == PENDING)
        if len(pending):  # a step that overlaps another has no drafts, so it has a row for each choice
            sources = [self._drawn_rows[own[row].job.lease, own[row].choice] for row in pending.tolist()]
            rows, drawn_rows = self._engine.device.to_device(np.array([pending, sources]))
            # A draw that failed is -1. Its choice ends when that step is read; until then any token will do.
            tokens[rows] = torch.cat(self._drawn)[drawn_rows].clamp_min_(0)
        return tokens
