"""A whole cluster in one thread. A seed decides its shape, its requests, its faults and the order of everything."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial

from common.net.links import Outbox
from common.protocol.messages import Event, Fragment, Identity, Outcome
from router.fleet.dispatch import Dispatcher
from router.fleet.placement import Fleet, Peer
from splitfill.errors import AbortedError, NotFoundError, UnavailableError
from tests.simulation import model
from tests.simulation.clients import LONGEST, Client, random_job
from tests.simulation.streams import Stream
from tests.simulation.trainer import Trainer
from tests.simulation.workers import DecodeWorker, PrefillGroup, ProcessDiedError, traits

MOST_ACTIONS, BUSY_ACTIONS_A_SECOND = 200_000, 2000
FAULTS = ["abort"] * 3 + ["retract"] * 4 + ["kill"] * 2 + ["outage", "cut", "lose", "jam", "flush", "flush", "router"]


class World:
    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.counts, self.now_s = Counter(), 0.0
        self.traits = traits(
            blocks=chance.random() < 0.3, windowed=chance.random() < 0.6, recurrent=chance.random() < 0.4
        )
        self.depth, self.caching = chance.choice([1, 2]), chance.random() < 0.75
        self.disorder = chance.choice([0, 0.3, 1])
        # With a deadly request about, nothing else goes wrong, and all the others must survive it.
        self.deadly = chance.random() < 0.08
        self.congestion_bytes, self.batch_bytes = chance.choice([1, 300, 2000]), chance.choice([1, 500, 10**6])
        large = 2000 if self.deadly else chance.choice([LONGEST, LONGEST + 9, 100, 2000])
        self.faults_left = 0 if self.deadly else chance.choice([0, 3, 12])
        self.trainer, self.changes_left = Trainer(self), 0 if self.deadly else chance.choice([0, 0, 4, 16])
        self.updatable = bool(self.changes_left)
        self.blocks_to_cut = 0 if self.deadly else chance.choice([0, 3])
        self.workers = {f"prefill-{n}": None for n in range(chance.randint(1, 2))}
        self.workers |= {f"decode-{n}": None for n in range(chance.randint(1, 2))}
        # The first worker of each role has room for any request. The second may be too small for some.
        sizes = [large] if self.deadly else [large, 6, 12, 30]
        self.pool_sizes = {name: large if name.endswith("0") else chance.choice(sizes) for name in self.workers}
        # Workers that come back only once the others have done all that they can.
        self.away = {name for name in self.workers if name.endswith("0") and not self.deadly and chance.random() < 0.2}
        self.routers = {f"router-{n}": None for n in range(1 if self.deadly else chance.randint(1, 2))}
        for address in self.routers:
            self._start_router(address)
        self.streams, self.in_transit, self.clients = [], [], []
        self.requests_left = chance.randint(1, 14)
        # Few at a time, they find in the caches what those before them have left.
        self.most_clients = chance.choice([1, 3, 14, 14])
        self.overflowed = set()  # requests

    def run(self):
        for count in range(1, MOST_ACTIONS):
            if count % BUSY_ACTIONS_A_SECOND == 0 and any(each._due_s for each in self.routers.values()):
                self._tick()  # requests may be retracted again and again, for the pages of one whose delivery is lost
            actions = self._actions()
            if self.faults_left and self.clients and self.random.random() < 0.03:
                self.faults_left -= 1
                self._fault()
            elif self.changes_left and self.random.random() < (0.1 if self._is_decoding() else 0.015):
                self.changes_left -= 1
                self.trainer.act(self.random.choice(list(self.routers.values())))
            elif actions:
                self.random.choice(actions)()
            elif self.trainer.resume():
                pass
            elif self.away:
                self._check_placement()
                self.away.clear()
            elif any(dispatcher.open_requests for dispatcher in self.routers.values()):
                self._tick()  # only a deadline can move things on
            else:
                return self._check()
            for dispatcher in self.routers.values():
                dispatcher.place()
        raise AssertionError("the cluster is busy, but does not finish")

    def _tick(self):
        self.now_s += 1
        assert self.now_s < 1000, "the cluster is stuck"
        for dispatcher in self.routers.values():
            dispatcher.tick(self.now_s)

    def new_outbox(self, on_relief=lambda: None):
        return Outbox(on_relief, self.congestion_bytes, self.batch_bytes)

    def overflows(self, job):
        """Whether this decode step computes NaN, although another request with the same tokens will not."""
        if self.deadly or self.random.random() > 0.004:
            return False
        self.counts["decode steps that overflowed"] += 1
        self.overflowed.add(job.lease.request)
        return True

    def ship(self, sender, address, item):
        size_bytes = item.size_bytes if isinstance(item, Fragment) else 64 + item.data.nbytes
        name, _, rank = address.partition("/")
        receiver = self.routers.get(name) or self.workers[name]
        if isinstance(receiver, DecodeWorker):
            receiver = partial(receiver.receive, number=int(rank or 0))
        sender.shipments[address].put((receiver, item), size_bytes)

    def post(self, sender, receiver, item):
        copies = 2 if self.random.random() < self.disorder / 4 else 1
        self.counts["duplicates"] += copies - 1
        self.in_transit += [(sender, receiver, item)] * copies

    def _is_decoding(self):
        return any(output for worker in self.workers.values() if worker for _, output in worker.scheduler.jobs())

    def _actions(self):
        has_room = sum(not client.gone for client in self.clients) < self.most_clients
        actions = [self._submit] if self.requests_left and has_room else []
        actions += [self._deliver] * min(len(self.in_transit), 6)
        actions += [client.read for client in self.clients if client.unread]
        for stream in self.streams:
            actions += stream.actions()
        for address, worker in self.workers.items():
            if worker is None:
                actions += [] if address in self.away else [partial(self._start_worker, address)]
                continue
            actions += [worker.launch] if worker.can_plan else []
            actions += [worker.apply] if worker.can_apply else []
            actions += [partial(self._run_step, worker)] if worker.launched else []
            actions += [worker.collect] if worker.finished else []
            actions += worker.actions() if isinstance(worker, DecodeWorker) else []
            actions += [partial(self._send, worker, link) for link in worker.shipments.values() if link.unsent_bytes]
        for dispatcher in self.routers.values():
            for peer in dispatcher.fleet.peers:
                if peer.send is None and self.workers[peer.address]:
                    actions.append(partial(self._attach, dispatcher, peer))
        return actions

    def _send(self, sender, link):
        for receiver, item in link.take_nowait():
            self.post(sender, receiver, item)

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
            receiver(item)

    def _submit(self):
        self.requests_left -= 1
        special = model.NAN_TOKEN if self.random.random() < 0.04 else None
        if self.deadly and len(self.clients) == 1:
            special = model.DEADLY_TOKEN
        job = random_job(self.random, len(self.clients), self.clients, special)
        dispatcher = self.random.choice(list(self.routers.values()))
        job = replace(job, adapter=self.random.choice(["", *dispatcher.fleet.ledger.adapter_names()]))
        self.clients.append(Client(job, self.random.choice([None, None, "c", "ab"]), dispatcher))
        dispatcher.submit([self.clients[-1].request])

    def _start_router(self, address):
        peers = [Peer(name.partition("-")[0], name) for name in self.workers]
        for peer in peers:  # as if it had met them before
            peer.identity = Identity({}, self.pool_sizes[peer.address], 1, self.traits.prefill_tokens)
        self.routers[address] = Dispatcher(Fleet({}, peers, self.caching), address, 100, 3 if self.deadly else 50)
        self.routers[address].updatable = self.updatable
        self.routers[address].on_abort = partial(self._abort, self.routers[address])

    def _abort(self, dispatcher, _):
        for client in self.clients:
            if client.dispatcher is dispatcher and not client.gone:
                self.counts["aborts by a trainer"] += not client.request.ended
                dispatcher.abort(client.request)

    def _start_worker(self, address):
        self.pool_tokens = self.pool_sizes[address]  # read by the worker's constructor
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
        kind = chance.choice(FAULTS)
        if kind == "abort":
            self.counts["aborts"] += 1
            chance.choice(self.clients).leave()
        elif kind == "flush":
            self.routers[router].fleet.flush_cache()
        elif kind == "router":
            self._kill_router(router)
        elif kind == "lose" and self.in_transit:
            sender, _, item = self.in_transit.pop(chance.randrange(len(self.in_transit)))
            if sender and chance.random() < 0.5:
                sender.routers.tell_all(Event(item.lease, Outcome.UNDELIVERED))
        elif kind in ("kill", "outage") and worker:
            self._kill(worker)
            if kind == "outage":
                self.away.add(worker.address)
        elif kind == "cut" and worker and worker.streams:
            chance.choice(list(worker.streams.values())).cut()
        elif kind == "jam" and worker:
            for stream in worker.streams.values():
                stream.jammed_turns = 30
        elif kind == "retract" and isinstance(worker, DecodeWorker) and worker.scheduler.load().running:
            self.counts["retractions in flight"] += bool(worker.launched or worker.finished)
            batch = chance.choice([batch for batch in worker.scheduler.batches if batch.leases])
            batch.retract(chance.choice(list(batch.leases)))
            worker.wake()

    def _kill_router(self, address):
        dead = self.routers[address]
        for stream in [stream for stream in self.streams if stream.dispatcher is dead]:
            stream.cut()
            self.streams.remove(stream)
        for client in self.clients:
            if client.dispatcher is dead:
                client.gone, client.unread = True, False
        self._start_router(address)

    def _check_placement(self):
        """Nothing can move, so a job that still waits in a router must be too large for the workers that are up."""
        up = [name for name, worker in self.workers.items() if worker]
        prefill, decode = (
            max((self.pool_sizes[name] for name in up if role in name), default=-1) for role in ("prefill", "decode")
        )
        for dispatcher in self.routers.values():
            for attempt in dispatcher._attempts.values():
                if not (attempt.prefill or attempt.decode or attempt.filled):
                    job = attempt.job
                    assert job.rows > prefill or (job.ships_kv and job.longest > decode), f"{job.lease} is held up"
                    self.counts["jobs too large for those up"] += min(prefill, decode) > 0

    def _check(self):
        for client in self.clients:
            client.check()
            tokens, error = client.job.tokens.tolist(), client.request.error
            assert client.gone
            if model.DEADLY_TOKEN in tokens:
                assert isinstance(error, UnavailableError) and client.request.worker_losses == 4
            elif isinstance(error, AbortedError):
                assert not client.request.prompt.complete
            elif isinstance(error, NotFoundError):
                assert client.job.adapter
            elif model.NAN_TOKEN in tokens:
                aborted = set(client.request.finish_reasons.values()) == {"abort"} and not client.request.output_tokens
                assert (aborted or not client.reader.done) and (error is None or "NaN" in str(error))
            elif error and client.request.id in self.overflowed:
                assert "NaN" in str(error)
            else:
                assert error is None, f"{client.request.id} failed: {error}"
            self.counts["choices of several versions"] += client.changes
            self.counts["finished with an adapter"] += client.reader.done and bool(client.job.adapter)
            self.counts["finished"] += client.reader.done
            self.counts["retractions"] += client.request.retractions
        for worker in self.workers.values():
            load = worker.scheduler.load()
            assert (load.running, load.waiting, load.kv_pages_used) == (0, 0, 0), f"{worker.address} kept {load}"
            pools = [rank.pool for rank in worker.ranks] if isinstance(worker, DecodeWorker) else [worker.pool]
            assert load.kv_pages_cached == max(pool.used for pool in pools)
            assert self.caching or not load.kv_pages_cached
            self.counts["drafts that stood"] += load.accepted_tokens
            self.counts["drafts that fell"] += load.drafted_tokens - load.accepted_tokens
            worker.scheduler.flush_cache()
            assert worker.pool.free == worker.pool.total
            assert not (worker.states and worker.states.used)
            if isinstance(worker, DecodeWorker):
                worker.check_empty()
        for dispatcher in self.routers.values():
            assert not any(peer.leases or peer.leased_tokens for peer in dispatcher.fleet.peers)
            assert all(
                worker.routers.ledger.entries == dispatcher.fleet.ledger.entries for worker in self.workers.values()
            )
            assert not any(peer.behind for peer in dispatcher.fleet.peers)
            for control in dispatcher.fleet.controls:
                assert all(peer.acknowledged == control.number for peer in dispatcher.fleet.peers)
        return self.counts


def simulate(seed):
    try:
        return World(seed).run()
    except Exception as error:
        error.add_note(f"Replay with: python -m tests.simulation {seed}")
        raise
