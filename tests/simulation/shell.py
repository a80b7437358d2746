"""What surrounds a simulated worker's scheduler: its streams, and its steps in flight."""

from collections import deque

from common.protocol import wire
from common.protocol.jobs import Job
from common.protocol.messages import Cancel, Identity


class Worker:
    def __init__(self, world, address, pool, weights):
        self.world, self.address, self.pool = world, address, pool
        self.identity = Identity({"weights": weights}, pool.total, pool.page_tokens, world.traits.prefill_tokens)
        self.streams = {}  # by owner
        self.launched, self.finished = deque(), deque()
        self.congested_owners = set()

    def emit(self, job, item):
        if stream := self.streams.get(job.owner):
            stream.report(item)

    def congested(self, job):
        return job.owner in self.congested_owners

    def obey(self, command, owner):
        if isinstance(command, Job):
            self.scheduler.add(wire.read_job(wire.write_job(command), owner))
        elif isinstance(command, Cancel):
            self.scheduler.cancel(command)
        else:
            self.scheduler.flush_cache()

    def launch(self):
        if len(self.launched) + len(self.finished) < self.world.depth and (step := self.scheduler.plan()):
            self.launched.append(step)
            return True
        return False

    def run(self):
        step = self.launched.popleft()
        self.finished.append((step, self.execute(step)))

    def collect(self):
        self.scheduler.record(*self.finished.popleft())
