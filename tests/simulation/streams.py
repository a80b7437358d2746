"""A router's stream to one worker process, with the production code and outbox at each end."""

from common.runtime.routers import write_report
from router.fleet.worker_link import Link


class Stream:
    def __init__(self, world, dispatcher, peer, worker):
        self.world, self.dispatcher, self.peer, self.worker = world, dispatcher, peer, worker
        self.link, self.owner = Link(peer, dispatcher, world.new_outbox()), worker.routers.attach()
        self.reports = worker.routers.outboxes[self.owner]
        self.broken = False
        # While this is above 0, the router reads nothing.
        self.jammed_turns = 0
        # Whether the worker has yet to hear of a flush that came before this stream did.
        self.owes_flush = bool(dispatcher.fleet.controls)
        world.counts["flushes on attaching"] += self.owes_flush
        world.counts["workers that had to catch up"] += dispatcher.fleet.ledger.weights > worker.routers.ledger.weights
        worker.streams[self.owner] = self
        self.link.hear(worker.routers.hello(worker.identity))

    def actions(self):
        actions = [self.deliver_report] if self.reports.unsent_bytes else []
        if self.broken:
            return [*actions, self.notice_cut]
        return [*actions, self.deliver_commands] if self.link.outbox.unsent_bytes else actions

    def deliver_commands(self):
        batch = self.link.outbox.take_nowait()
        commands = self.link.write_commands(batch)
        holders = sum(2 + len(each) for each in commands.holders)
        assert commands.ByteSize() - holders <= sum(item.size_bytes for item in batch), (
            "a message is larger than was counted"
        )
        self.owes_flush &= not commands.controls
        assert not (commands.jobs and self.owes_flush), "a worker served before it had flushed"
        self.world.counts["dropped tables"] += sum(len(job.dropped_tables) for job in commands.jobs)
        self.worker.routers.obey(self.owner, commands, self.worker.scheduler)

    def deliver_report(self):
        if self.jammed_turns:
            self.jammed_turns -= 1
        else:
            self.link.hear(write_report(self.reports.take_nowait(), self.worker.scheduler.load()))

    def cut(self):
        """Reports that were on their way may still arrive."""
        if not self.broken:
            self.broken = True
            del self.worker.streams[self.owner]
            self.worker.routers.detach(self.owner, self.worker.scheduler)

    def notice_cut(self):
        self.world.streams.remove(self)
        self.dispatcher.worker_lost(self.peer, "cut")
