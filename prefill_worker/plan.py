"""A step's plan: the leader makes it, and every rank runs it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from common import wire
from common.jobs import Job, Lease
from splitfill._internal import cluster_pb2 as pb


class Chunk(NamedTuple):
    """Positions start to stop of one job, across all ranks."""

    job: Job
    start: int
    stop: int
    pages: Sequence[int]


@dataclass(eq=False)
class Plan:
    chunks: list[Chunk] = field(default_factory=list)


class PlanCodec:
    """One end of a stream of plans. A job travels only if the previous plan did not have it."""

    def __init__(self) -> None:
        self._jobs: dict[Lease, Job] = {}

    def write(self, plan: Plan) -> pb.Plan:
        message = pb.Plan()
        for job, start, stop, pages in plan.chunks:
            unseen = None if job.lease in self._jobs else wire.write_job(job)
            message.chunks.add(lease=wire.write_lease(job.lease), job=unseen, start=start, stop=stop, pages=pages)
        self._remember(plan)
        return message

    def read(self, message: pb.Plan) -> Plan:
        plan = Plan()
        for chunk in message.chunks:
            job = wire.read_job(chunk.job) if chunk.HasField("job") else self._jobs[wire.read_lease(chunk.lease)]
            plan.chunks.append(Chunk(job, chunk.start, chunk.stop, list(chunk.pages)))
        self._remember(plan)
        return plan

    def _remember(self, plan: Plan) -> None:
        self._jobs = {chunk.job.lease: chunk.job for chunk in plan.chunks}
