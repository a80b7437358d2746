"""A row and a draw for each choice in each step, and one more of both for each of its drafts."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from common.cache.pages import StatePages
from common.cache.state import RECURRENT
from common.engine.batch import SequenceRows
from common.engine.engine import Engine
from common.engine.sampling.constraints import Constraint, Constraints
from common.engine.sampling.readout import Readout
from common.group.collectives import Collectives
from common.group.rank import Results
from common.protocol.messages import Event
from decode_worker.plan import PENDING, ChoiceId, Continuation
from decode_worker.strategies.mtp import launch_guesses


class PlainDecoding:
    def __init__(self, engine: Engine, constraints: Constraints | None = None) -> None:
        self._engine, self._constraints = engine, constraints or Constraints(engine.head.vocab_size)
        self._followed: dict[ChoiceId, Constraint] = {}
        # The last step's tokens, which the host may not have seen yet, and the row of each choice.
        self._drawn: list[Tensor] = []
        self._drawn_rows: dict[ChoiceId, int] = {}

    def launch(
        self,
        own: Sequence[Continuation],
        peers: Collectives | None = None,
        batch_sizes: Sequence[int] = (),
        adapters: Sequence[str] = (),
        guesses: bool = False,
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
        constrained = [each for each in own if each.job.sampling.constrained]
        # The copy goes before the model, so that a card computes this step while the host makes its masks.
        read_tokens = engine.device.to_host(tokens) if constrained else None
        hidden = engine.forward(sequences, tokens, exchange=exchange)
        if read_tokens:
            self._constrain(constrained, readouts, read_tokens().tolist())
        head = engine.head.launch(hidden, tokens, readouts)
        self._drawn = head.drawn
        guessed: Callable[[], Results] = list
        if engine.model.mtp:
            step = engine.step(sequences, exchange=exchange)
            guessed = launch_guesses(engine, step, hidden, head.drawn, readouts, guesses)
        first_rows = set(self._drawn_rows.values())

        def collect() -> Results:
            # A fault in a draft's row is dropped. If the draft is accepted, the next step meets the fault again.
            return guessed() + [
                result._replace(choice=readout.choice) if isinstance(result, Event) else result
                for readout, result in head.collect()
                if not isinstance(result, Event) or readout.rows.start in first_rows
            ]

        return collect

    def forget(self, ended: Sequence[ChoiceId]) -> None:
        for each in ended:
            self._followed.pop(each, None)

    def _constrain(self, own: Sequence[Continuation], readouts: list[Readout], tokens: list[int]) -> None:
        for job, choice, positions, *_ in own:
            if (key := (job.lease, choice)) not in self._followed:
                self._followed[key] = self._constraints.follow(job)
            rows = slice(first := self._drawn_rows[key], first + len(positions))
            readouts[rows] = self._followed[key].restrict(readouts[rows], tokens[first])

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
