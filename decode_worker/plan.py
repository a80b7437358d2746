"""A decode step's plan, as plain data. A rank fills its reservations' pages, and then runs its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from common.cache.pages import PageCopy
from common.protocol import wire
from common.protocol.job_codec import JobReader, JobWriter
from common.protocol.jobs import PROMPT, Job, Lease
from common.protocol.messages import KvFrame
from common.protocol.records import Tokens
from decode_worker.inbox import Inbox
from splitfill._internal import group_pb2 as pb

# In a log, the token that the step in flight will draw.
PENDING = -1
ChoiceId = tuple[Lease, int]


def guessing(choice: int) -> int:
    """The `choice`, below PROMPT, of the fragments that hold this choice's guesses. It is its own inverse."""
    return PROMPT - 1 - choice


class Arrival(NamedTuple):
    frame: KvFrame
    pages: Sequence[int]


class Continuation(NamedTuple):
    """One choice in a step: it stores KV for `positions`, and goes on from their end.

    In plain decoding, all positions but the first hold drafts, and each position has a draw.
    """

    job: Job
    choice: int
    positions: range
    # The log, by position.
    tokens: Tokens
    # By window.
    pages: Mapping[int, Sequence[int]]
    copies: Sequence[PageCopy] = ()


@dataclass(eq=False)
class Plan:
    """For one rank."""

    # Of cached pages that a reservation shares in part. They run first, since the arrivals fill in the rest.
    copies: list[PageCopy] = field(default_factory=list)
    arrivals: list[Arrival] = field(default_factory=list)
    # The tickets of frames in its inbox that nothing needs.
    dropped: list[int] = field(default_factory=list)
    # Choices that have run and never will again, so that the rank can drop what it keeps for them.
    ended: list[ChoiceId] = field(default_factory=list)
    continuations: list[Continuation] = field(default_factory=list)


class GroupPlan(NamedTuple):
    # By rank, for those that have any work. A rank above 0 is sent its own alone.
    plans: Mapping[int, Plan]
    # The number of rows on each rank; in diffusion, of continuations.
    batch_sizes: Sequence[int]
    # Of all rows, rank by rank, since divided MLPs see them all. Empty if none has one.
    adapters: Sequence[str] = ()
    # Whether the layer for multi-token prediction guesses. All ranks must agree, since they may share its experts.
    guesses: bool = False


class PlanCodec:
    """One end of the stream of a rank's plans. A choice's job and log travel once, and then only its new tokens.

    KV never travels: the reader has it in its `inbox`.
    """

    def __init__(self, rank: int, inbox: Inbox | None = None) -> None:
        self._rank, self._frames = rank, inbox.frames if inbox else {}
        # The writer's: the first position of each log that the reader may lack.
        self._sent: dict[ChoiceId, int] = {}
        self._writer, self._reader = JobWriter(), JobReader()
        # The reader's.
        self._choices: dict[ChoiceId, tuple[Job, Tokens]] = {}

    def write(self, step: GroupPlan) -> bytes:
        plan = step.plans.get(self._rank) or Plan()
        for ended in plan.ended:
            del self._sent[ended]
        new = {
            each.job.lease: each.job for each in plan.continuations if (each.job.lease, each.choice) not in self._sent
        }
        message = pb.DecodePlan(
            jobs=map(self._writer.write, new.values()),
            ended=map(_write_choice, plan.ended),
            dropped=plan.dropped,
            copies=_write_copies(plan.copies),
            batch_sizes=step.batch_sizes,
            adapters=step.adapters,
            guesses=step.guesses,
        )
        for pages, arrivals in groupby(plan.arrivals, lambda arrival: arrival.pages):
            message.arrivals.add(pages=pages, tickets=[arrival.frame.data.ticket for arrival in arrivals])
        for job, choice, positions, log, tables, copies in plan.continuations:
            message.continuations.add(
                choice=_write_choice((job.lease, choice)),
                start=positions.start,
                stop=positions.stop,
                tokens=log[self._sent.get((job.lease, choice), len(job.tokens)) : positions.stop].tobytes(),
                tables={window: pb.PageTable(pages=table) for window, table in tables.items()},
                copies=_write_copies(copies),
            )
            self._sent[job.lease, choice] = min(positions.start, positions.stop - 1)  # PENDING and drafts may change
        self._writer.retain({lease for lease, _ in self._sent})
        return message.SerializeToString()

    def read(self, data: bytes) -> GroupPlan:
        message = pb.DecodePlan.FromString(data)
        plan = Plan(_read_copies(message.copies), ended=list(map(_read_choice, message.ended)))
        for ended in plan.ended:
            del self._choices[ended]
        for ticket in message.dropped:
            del self._frames[ticket]
        for run in message.arrivals:
            plan.arrivals += [Arrival(self._frames.pop(ticket), run.pages) for ticket in run.tickets]
        new = {job.lease: job for job in map(self._reader.read, message.jobs)}
        for each in message.continuations:
            lease, choice = key = _read_choice(each.choice)
            if key not in self._choices:
                self._choices[key] = new[lease], new_log(new[lease])
            (job, log), tokens = self._choices[key], np.frombuffer(each.tokens, np.int32)
            log[each.stop - len(tokens) : each.stop] = tokens
            pages = {window: tuple(table.pages) for window, table in each.tables.items()}
            copies = _read_copies(each.copies)
            plan.continuations.append(Continuation(job, choice, range(each.start, each.stop), log, pages, copies))
        return GroupPlan({self._rank: plan}, list(message.batch_sizes), list(message.adapters), message.guesses)


def new_log(job: Job) -> Tokens:
    log = np.full(job.longest, PENDING, np.int32)
    log[: len(job.tokens)] = job.tokens
    return log


def _write_copies(copies: Sequence[PageCopy]) -> list[pb.PageCopy]:
    return [pb.PageCopy(**copy._asdict()) for copy in copies]


def _read_copies(messages: Sequence[pb.PageCopy]) -> list[PageCopy]:
    return [PageCopy(copy.source, copy.target, copy.window) for copy in messages]


def _write_choice(choice: ChoiceId) -> pb.Choice:
    return pb.Choice(lease=wire.write_lease(choice[0]), index=choice[1])


def _read_choice(message: pb.Choice) -> ChoiceId:
    return wire.read_lease(message.lease), message.index
