"""What surrounds a simulated worker's scheduler: its outboxes, its wake-ups, and its steps in flight."""

from collections import defaultdict, deque

from common.protocol.ledger import WEIGHTS
from common.protocol.messages import Event, Fragment, Identity, Outcome
from common.runtime.routers import Routers
from tests.simulation import model


class Worker:
    """As in production, it plans only when it has been woken or has just recorded a step."""

    def __init__(self, world, address, pool, weights):
        self.world, self.address, self.pool = world, address, pool
        self.identity = Identity({"weights": weights}, world.pool_tokens, 1, world.traits.prefill_tokens)
        self.routers = Routers(self.wake, world.new_outbox)
        # Prefill's links, by destination.
        self.shipments = defaultdict(lambda: world.new_outbox(self.wake))
        self.streams = {}  # by owner
        self.launched, self.finished = deque(), deque()
        self.awake = False
        # The flushes so far, and their number when each lease got its pages. No KV may pass from one era to another.
        self.flushes, self.eras = 0, {}
        # The weights that it has loaded, and the leases that may go on with the KV of earlier ones.
        self.weights, self.kept = "", set()

    def adopt(self, scheduler):
        self.scheduler, flush = scheduler, scheduler.flush_cache

        def counted_flush():
            self.flushes += 1
            self.world.counts["flushes under running jobs"] += bool(scheduler.load().running)
            flush()

        scheduler.flush_cache = counted_flush

    def wake(self):
        self.awake = True

    def emit(self, job, item):
        stream = self.streams.get(job.owner)
        if isinstance(item, Event) and item.outcome in (Outcome.RESERVED, Outcome.ADMITTED):
            self.eras[job.lease] = self.flushes, job.weights, job.adapter
            self.admitted(job, item.cached_tokens)
        if stream and isinstance(item, Fragment) and self.world.random.random() < self.world.disorder:
            item = item._replace(version=self.routers.ledger.weights.version)
            cut = self.world.random.randrange(len(item.positions))
            pieces = [slice(cut), slice(cut, None)] if cut else [slice(None)]
            if cut and self.world.blocks_to_cut:
                self.world.blocks_to_cut -= 1
                pieces.pop()  # so the next attempt begins inside a block
            for piece in pieces:
                part = item._replace(positions=item.positions[piece], records=item.records[piece])
                self.world.post(None, stream.dispatcher, part)
        else:
            self.routers.emit(job, item)

    def admitted(self, job, cached_tokens):
        assert self.world.caching or not cached_tokens

    def congested(self, job):
        """Prefill waits for its links to the job's destinations, and decode for its stream to the router."""
        links = [self.shipments[address] for address in (job.destination, job.kv_intake) if address]
        congested = any(link.congested for link in links) if links else self.routers.congested(job)
        self.world.counts["jobs held back"] += congested
        return congested

    @property
    def can_plan(self):
        in_flight = len(self.launched) + len(self.finished)
        return self.awake and in_flight < self.world.depth and not self.routers.ledger.frozen

    @property
    def can_apply(self):
        return bool(self.routers.owed) and not (self.launched or self.finished)

    def apply(self):
        entry = self.world.random.choice(list(self.routers.owed.values()))
        if entry.key == WEIGHTS and entry.value != self.weights:
            self.weights, self.flushes = entry.value, self.flushes + 1
            self.kept = {job.lease for job, has_output in self.scheduler.jobs() if has_output and entry.keeps_kv}
            self.world.counts["updates under running jobs"] += bool(self.scheduler.load().running)
            self.world.counts["leases that kept their KV"] += len(self.kept)
        self.routers.applied(entry, self.scheduler)

    def mark(self, job):
        """Of the weights that run this job now."""
        assert job.weights == self.weights or job.lease in self.kept, "a job ran on other weights than its own"
        assert self.routers.ledger.has_adapter_of(job), "a job ran without its adapter"
        return model.mark(self.weights, job.adapter)

    def launch(self):
        self.awake = False
        if step := self.scheduler.plan():
            self.launched.append(step)
            self.wake()

    def run(self):
        step = self.launched.popleft()
        self.finished.append((step, self.execute(step)))

    def collect(self):
        self.scheduler.record(*self.finished.popleft())
        self.wake()
