"""Runs one rank's share of a plan on its engine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from common.cache.pages import Shard
from common.engine.batch import SequenceRows, flatten
from common.engine.engine import Engine
from common.engine.sampling.constraints import Constraints
from common.engine.sampling.readout import Readout
from common.engine.transfer.staging import StagingBuffer
from common.group.collectives import Collectives
from common.protocol.jobs import PROMPT, Job
from common.protocol.messages import Event, Fragment, KvFrame, not_finite
from common.protocol.records import Tokens
from prefill_worker.kv_export import KvExporter
from prefill_worker.meter import Meter
from prefill_worker.plan import Chunk, Plan
from prefill_worker.score_store import ScoreStore, Slots

Shipments = list[tuple[Job, Fragment | KvFrame | Event]]


@dataclass
class _Rows:
    """The rows that the head may read: those that the step computes, then those from the cache."""

    count: int = 0
    tokens: list[Tokens] = field(default_factory=list)
    slots: list[Slots] = field(default_factory=list)

    def add(self, job: Job, positions: range, slots: Slots) -> range:
        self.tokens.append(job.tokens[positions.start : positions.stop : positions.step])
        self.slots.append(slots)
        self.count += len(positions)
        return range(self.count - len(positions), self.count)


class PrefillRunner:
    def __init__(
        self,
        engine: Engine,
        caching: bool,
        peers: Collectives | None = None,
        staging: StagingBuffer | None = None,
        meter: Meter | None = None,
        constraints: Constraints | None = None,
    ) -> None:
        self._constraints = constraints or Constraints(engine.head.vocab_size)
        self._engine, self._peers, self._meter = engine, peers, meter or Meter(engine)
        self._shard = peers.shard if peers else Shard()
        self._exporter = KvExporter(engine, self._shard, staging)
        self._store = ScoreStore(engine) if caching else None
        self._draws = engine.model.prefill_tokens > 0

    def launch(self, plan: Plan) -> Callable[[], Shipments]:
        """Calling the result waits for the step, and gives what this rank has to ship."""
        engine, store = self._engine, self._store
        engine.pool.copy(plan.copies)
        if store:
            store.copy(plan.copies)
        if not plan.chunks:
            return list  # called, it gives nothing to ship
        rows, readouts, results = _Rows(), list[Readout](), Shipments()
        computed = [chunk for chunk in plan.chunks if not chunk.cached]
        for chunk in computed:
            own = self._own(chunk)
            readouts += readouts_of(chunk.job, own, rows.add(chunk.job, own, self._slots(chunk, own)), self._draws)
        computed_rows = rows.count
        for chunk in plan.chunks:
            if chunk.cached:
                readouts += self._replay(chunk, rows, results)
        tokens = engine.device.to_device(np.concatenate([np.empty(0, np.int64), *rows.tokens]))
        slots = np.concatenate([np.empty(0, np.int64), *rows.slots])
        hidden, faults = self._forward(computed, tokens[:computed_rows])
        if store:
            store.save_hidden(slots[:computed_rows], hidden)
            if rows.count > computed_rows:
                hidden = torch.cat([hidden, store.hidden(slots[computed_rows:])])
        self._meter.count("stored_bytes", computed_rows * engine.pool.layout.token_bytes)
        shipped = [chunk for chunk in plan.chunks if chunk.job.ships_kv]
        kv = [] if engine.model.mtp else self._export(shipped)
        with self._meter.timing("head_s"):
            readouts = list(self._constrained(readouts))
            head = engine.head.launch(hidden, tokens, readouts)
        if engine.model.mtp:  # its last row takes the token that the head draws
            self._store_for_drafts(plan.chunks, hidden, [each for each in readouts if each.draws], head.drawn)
            kv = self._export(shipped)

        def collect() -> Shipments:
            results.extend(faults())
            for readout, result in head.collect():
                results.append((readout.job, result))
                if store and not readout.draws and isinstance(result, Fragment):
                    store.save_records(slots[readout.rows.start : readout.rows.stop], readout.scoring, result.records)
            return results + [(job, frame) for job, frames in kv for frame in frames()]

        return collect

    def _constrained(self, readouts: list[Readout]) -> Iterator[Readout]:
        """A job's choices share its log, and so their first mask."""
        first: dict[Job, Readout] = {}
        for each in readouts:
            if each.draws and (job := each.job).sampling.constrained:
                if job not in first:
                    [first[job]] = self._constraints.follow(job).restrict([each], int(job.tokens[-1]))
                each = each._replace(allowed=first[job].allowed, fault=first[job].fault)
            yield each

    def _export(self, chunks: list[Chunk]) -> list[tuple[Job, Callable[[], Iterator[KvFrame]]]]:
        with self._meter.timing("shipping_s"):
            return [(chunk.job, self._exporter.copy_out(chunk)) for chunk in chunks]

    def _store_for_drafts(self, chunks: list[Chunk], hidden: Tensor, draws: list[Readout], drawn: list[Tensor]) -> None:
        """The KV of the layer for multi-token prediction, for the positions that are about to be shipped.

        Cached ones get it afresh: a request that only scored has left none, and a row depends on the next token.
        """
        engine, to_device = self._engine, self._engine.device.to_device
        first_draws = {each.job: number for number, each in reversed(list(enumerate(draws)))}
        columns, first = [], 0
        for chunk in chunks:
            job, own = chunk.job, self._own(chunk)
            first += len(own)
            if job.ships_kv and (sent := self._shard.own(max(chunk.start, job.kv_held), chunk.stop)):
                positions = flatten([sent])
                # Choices share the prompt's last row, so it takes the first one's draw, which ~number stands for.
                known = job.tokens.take(positions + 1, mode="clip")
                following = np.where(positions + 1 < len(job.tokens), known, ~first_draws.get(job, 0))
                columns.append([np.arange(first - len(sent), first), positions, self._slots(chunk, sent), following])
        if not columns:
            return
        table = np.concatenate(columns, axis=1)
        rows, at, slots, tokens = to_device(table)
        if drawn:  # a draw that failed is -1
            tokens = tokens.where(tokens >= 0, torch.cat(drawn)[(~tokens).clamp_min(0)].clamp_min(0))
        # Without a store no chunk is cached, so `hidden` has the rows of all.
        hidden = self._store.hidden(table[2]) if self._store else hidden[rows]
        assert engine.model.mtp
        engine.model.mtp.store(hidden, tokens, at, engine.pool.layers[-1], slots)

    def _own(self, chunk: Chunk) -> range:
        return self._shard.own(chunk.start, chunk.stop)

    def _slots(self, chunk: Chunk, positions: range) -> Slots:
        return self._shard.slots(positions, chunk.pages, self._engine.pool.page_slots)

    def _forward(self, chunks: list[Chunk], tokens: Tensor) -> tuple[Tensor, Callable[[], Iterator[tuple[Job, Event]]]]:
        """Hidden states, and a way to learn which jobs have any that are not finite, scored or not."""
        engine, device = self._engine, self._engine.device
        sequences = [
            SequenceRows(
                self._own(chunk), chunk.stop, chunk.pages, chunk.start, state=chunk.state, adapter=chunk.job.adapter
            )
            for chunk in chunks
        ]
        if chunks:
            ranks = self._shard.ranks
            exchange = engine.exchange(self._peers, _rows_by_rank(chunks, ranks), _adapters_by_rank(chunks, ranks))
            hidden = engine.forward(sequences, tokens, self._peers, exchange)
        else:
            hidden = torch.empty(
                0, engine.model.config.hidden_size, dtype=engine.backend.ops.dtype, device=device.torch
            )
        finite = device.to_host(hidden.sum(1, dtype=torch.float32).isfinite())

        def faults() -> Iterator[tuple[Job, Event]]:
            if (flags := finite()).all():
                return
            for chunk, (own, *_) in zip(chunks, sequences, strict=True):
                own_flags, flags = flags[: len(own)], flags[len(own) :]
                if not own_flags.all():
                    yield chunk.job, not_finite(chunk.job.lease, chunk.stop)

        return hidden, faults

    def _replay(self, chunk: Chunk, rows: _Rows, results: Shipments) -> Iterator[Readout]:
        """Adds the scores that the cache has to `results`, and asks the head for the rest."""
        assert self._store
        job, own = chunk.job, self._own(chunk)
        slots = self._slots(chunk, own)
        for readout in readouts_of(job, own, range(len(own)), self._draws):
            found, records = np.zeros(1, np.bool_), None
            if not readout.draws:
                at = readout.positions
                targets = job.tokens[at.start : at.stop : at.step]
                found, records = self._store.records(slots[readout.rows], readout.scoring, targets)
            for start, stop in pairwise([0, *(np.flatnonzero(np.diff(found)) + 1).tolist(), len(found)]):
                run = readout.part(slice(start, stop))
                if records is not None and found[start]:
                    known, records = records[: stop - start], records[stop - start :]
                    results.append((job, Fragment(job.lease, PROMPT, run.positions, run.scoring.columns, known)))
                else:
                    local = slice(run.rows.start, run.rows.stop)
                    yield run._replace(rows=rows.add(job, own[local], slots[local]))


def _rows_by_rank(chunks: list[Chunk], ranks: int) -> list[int]:
    return [sum(len(Shard(rank, ranks).own(chunk.start, chunk.stop)) for chunk in chunks) for rank in range(ranks)]


def _adapters_by_rank(chunks: list[Chunk], ranks: int) -> Iterator[tuple[str, int]]:
    for rank in range(ranks):
        yield from ((chunk.job.adapter, len(Shard(rank, ranks).own(chunk.start, chunk.stop))) for chunk in chunks)


def readouts_of(job: Job, own: range, rows: range, draws: bool = True) -> list[Readout]:
    """The row at position p predicts position p + 1: a prompt token to score, or each choice's next token."""
    predicted = range(own.start + 1, own.stop + 1, own.step)
    wanted = job.scored_prompt
    scored = slice(*(len(range(predicted.start, bound, own.step)) for bound in (wanted.start, wanted.stop)))
    readouts = [Readout(job, PROMPT, rows[scored], predicted[scored], job.tokens, job.prompt_scoring)]
    if draws and len(job.tokens) in predicted:
        readouts += [
            Readout(job, choice, rows[-1:], predicted[-1:], job.tokens, job.output_scoring) for choice in job.choices
        ]
    return [readout for readout in readouts if readout.rows]
