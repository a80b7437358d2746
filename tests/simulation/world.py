"""A whole cluster in one thread. A seed decides its shape, its requests, its faults and the order of everything."""

import itertools
import random
from collections import Counter, deque

from common.protocol.messages import Event, Fragment, Outcome
from router.fleet.dispatch import Dispatcher
from router.fleet.placement import Fleet, Peer
from splitfill.errors import UnavailableError
from tests.simulation import model
from tests.simulation.clients import LONGEST, Client, random_job
from tests.simulation.workers import DecodeWorker, PrefillGroup, ProcessDiedError, traits

MOST_ACTIONS = 200_000


class Stream:
    """A router's stream to one worker process. Commands and events keep their order; fragments need not."""

    def __init__(self, world, dispatcher, peer, worker):
        self.world, self.dispatcher, self.peer, self.worker = world, dispatcher, peer, worker
        self.owner, self.broken = next(world.owners), False
        self.commands, self.reports = deque(), deque()
        worker.streams[self.owner] = self
        dispatcher.worker_attached(peer, worker.identity, self.commands.append)

    def report(self, item):
        if isinstance(item, Fragment) and self.world.random.random() < self.world.disorder:
            self.world.post(None, self.dispatcher, item)
        else:
            self.reports.append(item)

    def deliver_command(self):
        self.worker.obey(self.commands.popleft(), self.owner)

    def deliver_report(self):
        if isinstance(item := self.reports.popleft(), Fragment):
            self.dispatcher.on_fragment(item)
        else:
            self.dispatcher.on_event(self.peer, item)

    def cut(self):
        if not self.broken:
            self.broken = True
            del self.worker.streams[self.owner]
            self.worker.scheduler.drop_owner(self.owner)

    def notice_cut(self):
        self.world.streams.remove(self)
        self.dispatcher.worker_lost(self.peer, "cut")


class World:
    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.counts, self.owners, self.now_s = Counter(), itertools.count(1), 0.0
        self.traits = traits(blocks=chance.random() < 0.3)
        self.depth, self.caching = chance.choice([1, 2]), chance.random() < 0.75
        self.disorder = chance.choice([0, 0.3, 1])
        # With a deadly request about, nothing else goes wrong, and all the others must survive it.
        self.deadly = chance.random() < 0.08
        self.pool_tokens = 2000 if self.deadly else chance.choice([LONGEST, LONGEST + 9, 100, 2000])
        self.faults_left = 0 if self.deadly else chance.choice([0, 3, 12])
        self.workers = {f"prefill-{n}": None for n in range(chance.randint(1, 2))}
        self.workers |= {f"decode-{n}": None for n in range(chance.randint(1, 2))}
        self.routers = {f"router-{n}": None for n in range(1 if self.deadly else chance.randint(1, 2))}
        for address in self.routers:
            self._start_router(address)
        self.streams, self.in_transit, self.clients = [], [], []
        self.requests_left = chance.randint(1, 14)

    def run(self):
        for _ in range(MOST_ACTIONS):
            actions = self._actions()
            if self.faults_left and self.clients and self.random.random() < 0.03:
                self.faults_left -= 1
                self._fault()
            elif actions and self.random.random() < 0.8:
                self.random.choice(actions)()
            elif not self._launch_a_step(all_workers=not actions) and not self._actions():
                if not any(dispatcher.open_requests for dispatcher in self.routers.values()):
                    return self._check()
                self.now_s += 11  # only a deadline can move things on
                assert self.now_s < 1000, "the cluster is stuck"
                for dispatcher in self.routers.values():
                    dispatcher.tick(self.now_s)
            for dispatcher in self.routers.values():
                dispatcher.place()
        raise AssertionError("the cluster is busy, but does not finish")

    def ship(self, sender, address, item):
        self.post(sender, self.routers.get(address) or self.workers[address], item)

    def post(self, sender, receiver, item):
        copies = 2 if self.random.random() < self.disorder / 4 else 1
        self.counts["duplicates"] += copies - 1
        self.in_transit += [(sender, receiver, item)] * copies

    def _actions(self):
        actions = [self._submit] if self.requests_left else []
        actions += [self._deliver] * min(len(self.in_transit), 6)
        actions += [client.read for client in self.clients if client.unread]
        for stream in self.streams:
            actions += [stream.deliver_report] if stream.reports else []
            actions += [stream.notice_cut] if stream.broken else [stream.deliver_command] if stream.commands else []
        for address, worker in self.workers.items():
            if worker is None:
                actions.append(lambda address=address: self._start_worker(address))
                continue
            actions += [lambda worker=worker: self._run_step(worker)] if worker.launched else []
            actions += [worker.collect] if worker.finished else []
            actions += [worker.congested_owners.clear] if worker.congested_owners else []
        for dispatcher in self.routers.values():
            for peer in dispatcher.fleet.peers:
                if peer.send is None and self.workers[peer.address]:
                    actions.append(lambda dispatcher=dispatcher, peer=peer: self._attach(dispatcher, peer))
        return actions

    def _launch_a_step(self, all_workers):
        alive = [worker for worker in self.workers.values() if worker]
        return any(worker.launch() for worker in self.random.sample(alive, len(alive) if all_workers else bool(alive)))

    def _run_step(self, worker):
        try:
            worker.run()
        except ProcessDiedError:
            self._kill(worker)

    def _deliver(self):
        _, receiver, item = self.in_transit.pop(self.random.randrange(len(self.in_transit)) if self.disorder else 0)
        if isinstance(receiver, Dispatcher):
            receiver.on_fragment(item)
        elif receiver:
            receiver.scheduler.receive(item)

    def _submit(self):
        self.requests_left -= 1
        special = model.NAN_TOKEN if self.random.random() < 0.04 else None
        if self.deadly and len(self.clients) == 1:
            special = model.DEADLY_TOKEN
        job = random_job(self.random, len(self.clients), self.clients, special)
        dispatcher = self.random.choice(list(self.routers.values()))
        self.clients.append(Client(job, self.random.choice([None, None, "c", "ab"]), dispatcher))
        dispatcher.submit([self.clients[-1].request])

    def _start_router(self, address):
        peers = [Peer(name.partition("-")[0], name) for name in self.workers]
        for peer in peers:  # as if it had met them before
            peer.identity = peer.identity._replace(prefill_tokens=self.traits.prefill_tokens)
        self.routers[address] = Dispatcher(Fleet({}, peers, self.caching), address, 100, 3 if self.deadly else 50)

    def _start_worker(self, address):
        self.workers[address] = (PrefillGroup if "prefill" in address else DecodeWorker)(self, address, "v1")

    def _attach(self, dispatcher, peer):
        self.streams.append(Stream(self, dispatcher, peer, self.workers[peer.address]))

    def _kill(self, worker):
        self.counts["kills"] += 1
        self.workers[worker.address] = None
        for stream in list(worker.streams.values()):
            stream.cut()
        self.in_transit = [each for each in self.in_transit if each[0] is not worker or self.random.random() < 0.5]

    def _fault(self):
        chance = self.random
        worker, router = chance.choice(list(self.workers.values())), chance.choice(list(self.routers))
        kind = chance.choice(["abort"] * 3 + ["retract"] * 4 + ["kill"] * 2 + ["cut", "lose", "jam", "flush", "router"])
        if kind == "abort":
            self.counts["aborts"] += 1
            chance.choice(self.clients).leave()
        elif kind == "flush":
            self.routers[router].fleet.flush_cache()
        elif kind == "router":
            self._kill_router(router)
        elif kind == "lose" and self.in_transit:
            sender, _, item = self.in_transit.pop(chance.randrange(len(self.in_transit)))
            for stream in sender.streams.values() if sender and chance.random() < 0.5 else ():
                stream.report(Event(item.lease, Outcome.UNDELIVERED))
        elif kind == "kill" and worker:
            self._kill(worker)
        elif kind == "cut" and worker and worker.streams:
            chance.choice(list(worker.streams.values())).cut()
        elif kind == "jam" and worker:
            worker.congested_owners.update(worker.streams)
        elif kind == "retract" and isinstance(worker, DecodeWorker) and worker.scheduler._holders:
            self.counts["retractions in flight"] += bool(worker.launched or worker.finished)
            worker.scheduler.retract(chance.choice(list(worker.scheduler._holders)))

    def _kill_router(self, address):
        dead = self.routers[address]
        for stream in [stream for stream in self.streams if stream.dispatcher is dead]:
            stream.cut()
            self.streams.remove(stream)
        for client in self.clients:
            if client.dispatcher is dead:
                client.gone, client.unread = True, False
        self._start_router(address)

    def _check(self):
        for client in self.clients:
            client.check()
            tokens, error = client.job.tokens.tolist(), client.request.error
            assert client.gone
            if model.DEADLY_TOKEN in tokens:
                assert isinstance(error, UnavailableError) and client.request.worker_losses == 4
            elif model.NAN_TOKEN in tokens:
                assert not client.reader.done and (error is None or "NaN" in str(error))
            else:
                assert error is None, f"{client.request.id} failed: {error}"
            self.counts["finished"] += client.reader.done
            self.counts["retractions"] += client.request.retractions
        for worker in self.workers.values():
            load = worker.scheduler.load()
            assert (load.running, load.waiting, load.kv_pages_used) == (0, 0, 0), f"{worker.address} kept {load}"
            assert worker.pool.free + load.kv_pages_cached == worker.pool.total
            worker.scheduler.flush_cache()
            assert worker.pool.free == worker.pool.total
        for dispatcher in self.routers.values():
            assert not any(peer.leases or peer.leased_tokens for peer in dispatcher.fleet.peers)
        return self.counts


def simulate(seed):
    try:
        return World(seed).run()
    except Exception as error:
        error.add_note(f"Replay with: python -m tests.simulation {seed}")
        raise
