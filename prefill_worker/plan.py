"""A step's plan: the leader makes it, and every rank runs it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from common.cache.pages import PageCopy, StatePages
from common.protocol import wire
from common.protocol.job_codec import JobReader, JobWriter
from common.protocol.jobs import Job, Lease
from splitfill._internal import group_pb2 as pb


class Chunk(NamedTuple):
    """Positions start to stop of one job, across all ranks."""

    job: Job
    start: int
    stop: int
    pages: Sequence[int]
    # The pages already hold these positions, so the layers do not run.
    cached: bool = False
    state: StatePages = StatePages()


@dataclass(eq=False)
class Plan:
    chunks: list[Chunk] = field(default_factory=list)
    copies: list[PageCopy] = field(default_factory=list)


class PlanCodec:
    """One end of a stream of plans. A job travels only if the previous plan did not have it."""

    def __init__(self) -> None:
        self._jobs: dict[Lease, Job] = {}
        self._writer, self._reader = JobWriter(), JobReader()

    def write(self, plan: Plan) -> bytes:
        message = pb.PrefillPlan(copies=[pb.PageCopy(**copy._asdict()) for copy in plan.copies])
        for job, start, stop, pages, cached, state in plan.chunks:
            if job.lease not in self._jobs:
                self._jobs[job.lease] = job
                message.jobs.append(self._writer.write(job))
            chunk = message.chunks.add(lease=wire.write_lease(job.lease), start=start, stop=stop, pages=pages)
            chunk.cached, (chunk.state_source, chunk.state_target) = cached, state
        self._remember(plan)
        self._writer.retain(self._jobs)
        return message.SerializeToString()

    def read(self, data: bytes) -> Plan:
        message = pb.PrefillPlan.FromString(data)
        self._jobs |= {job.lease: job for job in map(self._reader.read, message.jobs)}
        plan = Plan(copies=[PageCopy(copy.source, copy.target) for copy in message.copies])
        for chunk in message.chunks:
            job, state = self._jobs[wire.read_lease(chunk.lease)], StatePages(chunk.state_source, chunk.state_target)
            plan.chunks.append(Chunk(job, chunk.start, chunk.stop, list(chunk.pages), chunk.cached, state))
        self._remember(plan)
        return plan

    def _remember(self, plan: Plan) -> None:
        self._jobs = {chunk.job.lease: chunk.job for chunk in plan.chunks}
