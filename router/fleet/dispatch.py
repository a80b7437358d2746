"""Attempts: opening them, placing them on workers, and opening new ones when they are lost."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from common.protocol.jobs import Job, Lease
from common.protocol.ledger import WAIT, Abort, Entry
from common.protocol.messages import Cancel, Event, Fragment, Identity, Load, Outcome, ProtocolError
from router.fleet.placement import WINDOW, Command, Fingerprint, Fleet, Peer
from router.fleet.queues import Needs, Queue, Queues
from router.fleet.request import Request
from splitfill._clock import AwakeClock
from splitfill.errors import AbortedError, NotFoundError, OverloadedError, SplitfillError, UnavailableError

# How long results may be missing after a worker has reported that it sent them all.
DELIVERY_TIMEOUT_S = 30.0
# How long a request waits when no worker could take it, which leaves time for a restart.
WORKER_WAIT_S = 180.0
# An abort comes once from each worker.
_REMEMBERED_ABORTS = 4096


@dataclass(eq=False)
class _Tracked:
    request: Request
    attempts: dict[Lease, "_Attempt"] = field(default_factory=dict)
    # The fingerprint of the workers that it last ran on. Once it has results, it stays with that checkpoint.
    fingerprint: Fingerprint | None = None
    # The digests of the update and the adapter that it last ran with.
    made_by: tuple[str, str] = ("", "")


@dataclass(eq=False)
class _Attempt:
    owner: _Tracked
    job: Job
    choices: set[int]  # those that it still runs
    prefill: Peer | None = None
    decode: Peer | None = None
    admitted: bool = False
    admitted_s: float | None = None
    filled: bool = False
    # Of the weights that it was placed on.
    version: str = ""


class Dispatcher:
    """Call `place` after any batch of other calls, and `tick` a few times a second."""

    def __init__(self, fleet: Fleet, intake_address: str, max_requests: int, max_worker_losses: int) -> None:
        self.fleet = fleet
        self.retractions = 0
        self.worker_losses = 0
        self.kv_transfers = self.kv_transfer_bytes = self.kv_saved_bytes = self.transfer_failures = 0
        self.kv_transfer_s = 0.0
        self._max_requests, self._max_losses, fleet.address = max_requests, max_worker_losses, intake_address
        # Whether the weights may change, even if they never have.
        self.updatable = False
        self.on_abort: Callable[[Sequence[str]], None] = lambda _: None
        # By nonce: whether a worker has passed it on.
        self._aborts: OrderedDict[str, bool] = OrderedDict()
        self._requests: dict[str, _Tracked] = {}
        self._attempts: dict[Lease, _Attempt] = {}
        self._queues = Queues()
        self._due_s: dict[Lease, float] = {}
        self._clock = AwakeClock()
        # Requests on their last chance run one at a time, so a poisonous one takes no other with it.
        self._on_trial: _Tracked | None = None

    @property
    def open_requests(self) -> int:
        return len(self._requests)

    @property
    def has_begun_requests(self) -> bool:
        return any(tracked.fingerprint is not None and tracked.attempts for tracked in self._requests.values())

    @property
    def adapters_in_use(self) -> set[str]:
        return {tracked.request.job.adapter for tracked in self._requests.values() if tracked.attempts}

    def check_room(self, prompts: int) -> None:
        if len(self._requests) + prompts > self._max_requests:
            raise OverloadedError(
                f"The server holds {len(self._requests)} prompts, and its limit is {self._max_requests}. "
                "Try again later, or start it with a larger --max-requests."
            )

    def submit(self, requests: Sequence[Request]) -> None:
        """Takes all of them or none. Each counts against the limit until `remove`."""
        self.check_room(len(requests))
        for request in requests:
            self.fleet.check_fit(request.job)
        for request in requests:
            tracked = self._requests[request.id] = _Tracked(request)
            request.holds_prompt = self.updatable or bool(self.fleet.ledger.entries)
            self._open(tracked, request.job.choices)

    def remove(self, request: Request) -> None:
        """The reader is done with it, finished or not."""
        if tracked := self._requests.pop(request.id, None):
            self._end(tracked, None)

    def fail(self, request_id: str, error: SplitfillError) -> None:
        if tracked := self._requests.get(request_id):
            self._end(tracked, error)

    def abort(self, request: Request) -> None:
        """Its choices end with what they have. Scores of the prompt are never given in part."""
        if (tracked := self._requests.get(request.id)) and not request.ended:
            request.abort()
            whole = request.prompt.complete
            self._end(tracked, None if whole else AbortedError("The request was aborted before its prompt was scored."))

    def hear_abort(self, abort: Abort, from_worker: bool = False) -> None:
        is_news, self._aborts[abort.nonce] = abort.nonce not in self._aborts, from_worker
        if len(self._aborts) > _REMEMBERED_ABORTS:
            self._aborts.popitem(last=False)
        if is_news:
            self.on_abort(abort.request_ids)

    def relayed(self, abort: Abort) -> bool:
        return self._aborts.get(abort.nonce, True)

    def stop_choice(self, request: Request, choice: int) -> None:
        request.finish_reasons[choice] = "stop"
        tracked = self._requests.get(request.id)
        for attempt in list(tracked.attempts.values()) if tracked else ():
            if choice in attempt.choices:
                attempt.choices.remove(choice)
                if not attempt.choices and not attempt.filled:
                    self._reopen(attempt)
                elif attempt.decode:
                    attempt.decode.tell(Cancel(attempt.job.lease, choice))
                self._settle(attempt)

    def worker_attached(
        self, peer: Peer, identity: Identity, send: Callable[[Command], None], applied: Sequence[Entry] = ()
    ) -> None:
        peer.send, peer.load, peer.problem = send, Load(), self.fleet.refusal(identity)
        if peer.problem is None:
            peer.identity = identity
            self.fleet.welcome(peer, applied)
            self._queues.set_pool_sizes(each.identity.kv_tokens for each in self.fleet.peers if each.identity.kv_tokens)
        for control in self.fleet.controls:
            peer.tell(control)

    def worker_lost(self, peer: Peer, reason: str) -> None:
        self.worker_losses += peer.problem is None
        peer.send, peer.load, peer.problem, peer.member = None, Load(), reason, False
        peer.prefixes.clear()
        hit: set[_Tracked] = set()
        for lease in list(peer.leases):
            if not (attempt := self._attempts.get(lease)):
                continue
            if peer is attempt.prefill and attempt.filled:
                attempt.admitted = True
                self._settle(attempt)
                continue
            request = attempt.owner.request
            request.worker_losses += attempt.owner not in hit
            hit.add(attempt.owner)
            if request.worker_losses > self._max_losses:
                message = f"The request lost {request.worker_losses} worker(s), last {peer.role} at {peer.address}"
                self._end(attempt.owner, UnavailableError(f"{message}: {reason}. See --max-worker-losses."))
            elif self._is_suspect(attempt.owner):  # its attempts on other workers must wait for its trial too
                for placed in [each for each in attempt.owner.attempts.values() if each.prefill or each.decode]:
                    self._reopen(placed)
            else:
                self._reopen(attempt)

    def on_fragment(self, fragment: Fragment) -> None:
        if not (attempt := self._attempts.get(fragment.lease)):
            return
        request = attempt.owner.request
        try:
            request.write(fragment, _named(fragment.version or attempt.version, attempt.job))
        except ProtocolError as error:
            self._end(attempt.owner, SplitfillError(str(error)))
        else:
            if request.finish_reasons or not attempt.choices:
                self._settle(attempt)

    def on_event(self, peer: Peer, event: Event) -> None:
        if not (attempt := self._attempts.get(event.lease)):
            return
        request = attempt.owner.request
        match event.outcome:
            case Outcome.RESERVED:
                self._prefill_for_decode(attempt, peer, event)
            case Outcome.ADMITTED:
                attempt.admitted, attempt.admitted_s = True, self._clock.now_s
                if request.cached_tokens is None:  # a later attempt finds what the first one computed
                    request.cached_tokens = min(event.cached_tokens, request.job.prompt_length)
                self._settle(attempt)
            case Outcome.FILLED:
                self.kv_transfers += 1
                self.kv_transfer_bytes += event.kv_bytes
                self.kv_saved_bytes += event.kv_saved_bytes
                self.kv_transfer_s += 0 if attempt.admitted_s is None else self._clock.now_s - attempt.admitted_s
                attempt.filled = True
                self._due_s.pop(event.lease, None)
                self._settle(attempt)
            case Outcome.DONE:
                if peer is attempt.decode or not attempt.filled:
                    self._due_s[event.lease] = self._clock.now_s + DELIVERY_TIMEOUT_S
            case Outcome.RETRACTED:
                self._retracted(attempt, event.choice)
            case Outcome.UNDELIVERED:
                if not attempt.filled:
                    self._undelivered(attempt, event.message)
            case Outcome.OUTDATED:
                if peer is attempt.prefill and attempt.filled:
                    attempt.admitted = True
                    self._settle(attempt)
                else:
                    self._reopen(attempt)
            case Outcome.FAILED:
                self._end(attempt.owner, SplitfillError(event.message))

    def place(self) -> None:
        """Oldest first, across all queues. One that cannot be placed holds up only those that could not be either."""
        queues = self._queues.all()
        while queues:
            queue = min(queues, key=Queue.oldest)
            attempt = self._attempts[queue.oldest()[1]]
            if self._is_suspect(attempt.owner) != queue.needs.suspect:  # another of its attempts has lost a worker
                self._queues.discard(attempt.job.lease)
                self._enqueue(attempt)
                queues = self._queues.all()
            elif error := self._stranded(attempt):
                self._end(attempt.owner, error)
                queues = self._queues.all()
            elif not self._try_to_place(attempt, queue) or not queue.waiting:
                queues.remove(queue)

    def tick(self, monotonic_s: float) -> None:
        """A long gap between two ticks is the router's own pause, and counts towards no deadline."""
        now_s = self._clock.advance(monotonic_s)
        for lease in [lease for lease, due_s in self._due_s.items() if due_s < now_s]:
            if attempt := self._attempts.get(lease):
                self._undelivered(
                    attempt, f"Results were still missing {DELIVERY_TIMEOUT_S:.0f} s after they were sent."
                )
        self.place()
        if overdue := self._queues.unserved_since(now_s - WORKER_WAIT_S):
            obstacle = self.fleet.obstacle()
            for job in overdue:
                tracked = self._requests[job.lease.request]
                weights = "both the weights that it began with and " if tracked.fingerprint else ""
                why = obstacle or f"No usable worker has {weights}room for its {job.longest} tokens."
                self._end(tracked, UnavailableError(f"The request waited {WORKER_WAIT_S:.0f} s for a worker. {why}"))

    def _open(self, tracked: _Tracked, choices: Iterable[int]) -> None:
        request = tracked.request
        if not tracked.attempts and not request.has_results:
            tracked.fingerprint = None
        for job in request.resume(choices):
            if self.fleet.needs_decode(job):
                job = replace(job, ships_kv=True)
            attempt = _Attempt(tracked, job, set(job.choices))
            self._attempts[job.lease] = tracked.attempts[job.lease] = attempt
            self._enqueue(attempt)
        if not tracked.attempts:
            self._end(tracked, None)

    def _enqueue(self, attempt: _Attempt) -> None:
        job, tracked = attempt.job, attempt.owner
        pinned = frozenset(tracked.fingerprint.items()) if tracked.fingerprint else None
        self._queues.add(job, Needs(job.ships_kv, pinned, self._is_suspect(tracked)), self._clock.now_s)

    def _is_suspect(self, tracked: _Tracked) -> bool:
        return tracked.request.worker_losses >= self._max_losses > 1

    def _stranded(self, attempt: _Attempt) -> SplitfillError | None:
        """What an update has made impossible."""
        request, ledger = attempt.owner.request, self.fleet.ledger
        if (name := request.job.adapter) and name not in ledger.adapters:
            return NotFoundError(f"The adapter {name!r} was unloaded while the request was open.")
        if request.has_results and not request.prompt.complete and attempt.owner.made_by != self._weights_of(request):
            return UnavailableError("The weights changed while the prompt was being scored. Send it again.")
        return None

    def _weights_of(self, request: Request) -> tuple[str, str]:
        ledger, name = self.fleet.ledger, request.job.adapter
        return ledger.weights.value, name and ledger.adapters[name].value

    def _try_to_place(self, attempt: _Attempt, queue: Queue) -> bool:
        job, tracked, pause = attempt.job, attempt.owner, self.fleet.ledger.pause
        find = self.fleet.decode_candidates if job.ships_kv else self.fleet.prefill_candidates
        peers = find(job, tracked.fingerprint)
        if peers or pause:
            queue.served_s = self._clock.now_s
        if self.fleet.listening or (pause and not (pause == WAIT and queue.needs.pinned)):
            return False
        peers = [peer for peer in peers if len(peer.leases) < WINDOW * peer.pools and not peer.behind]
        if not (peers := [peer for peer in peers if not job.ships_kv or self._feeders(job, peer)]):
            return False
        if self._is_suspect(tracked):
            # A request on trial that is back in a queue loses its turn, or the two could wait for each other.
            if self._on_trial not in (None, tracked) and self._is_running(self._on_trial):
                return False
            self._on_trial = tracked
        self._queues.discard(job.lease)
        weights, adapter = tracked.made_by = self._weights_of(tracked.request)
        if weights or adapter:
            job = attempt.job = replace(job, weights=weights, adapter=adapter)
        if job.ships_kv:
            peer = attempt.decode = self.fleet.assign(job, peers)
        else:
            peer = attempt.prefill = self.fleet.assign(replace(job, destination=self.fleet.address), peers)
        tracked.fingerprint = peer.identity.fingerprint
        attempt.version = self.fleet.version_on(peer)
        if not tracked.request.has_results:
            tracked.request.weight_version = _named(attempt.version, job)
        return True

    def _feeders(self, job: Job, decode: Peer) -> list[Peer]:
        return [peer for peer in self.fleet.prefill_candidates(job, decode.identity.fingerprint) if not peer.behind]

    @staticmethod
    def _is_running(tracked: _Tracked | None) -> bool:
        return tracked is not None and any(each.prefill or each.decode for each in tracked.attempts.values())

    def _prefill_for_decode(self, attempt: _Attempt, decode: Peer, reserved: Event) -> None:
        if peers := self._feeders(attempt.job, decode):
            job = replace(
                attempt.job, destination=decode.address, kv_intake=reserved.intake, kv_held=reserved.cached_tokens
            )
            attempt.prefill = self.fleet.assign(job, peers)
        else:
            self._reopen(attempt)

    def _settle(self, attempt: _Attempt) -> None:
        """Lets go of the workers that the attempt no longer needs."""
        lease, tracked = attempt.job.lease, attempt.owner
        if lease not in self._attempts:
            return
        if tracked.request.finish_reasons:
            attempt.choices -= tracked.request.finish_reasons.keys()
        complete = not attempt.choices and tracked.request.prompt.complete
        attempt.filled |= complete
        if attempt.prefill and attempt.filled and attempt.admitted:  # usage needs ADMITTED's cached_tokens
            attempt.prefill.forget(lease)
            attempt.prefill = None
        if complete and not attempt.prefill:
            self._close(attempt, cancel=False)
            if not tracked.attempts:
                self._end(tracked, None)

    def _retracted(self, attempt: _Attempt, choice: int | None) -> None:
        request = attempt.owner.request
        request.retractions += 1
        self.retractions += 1
        if choice is None or not request.prompt.complete:
            self._reopen(attempt)
        elif choice in attempt.choices:
            attempt.choices.remove(choice)
            self._open(attempt.owner, [choice])
            self._settle(attempt)

    def _undelivered(self, attempt: _Attempt, message: str) -> None:
        request = attempt.owner.request
        request.delivery_failures += 1
        self.transfer_failures += 1
        if request.delivery_failures > self._max_losses:
            self._end(attempt.owner, UnavailableError(message))
        else:
            self._reopen(attempt)

    def _reopen(self, attempt: _Attempt) -> None:
        self._close(attempt, cancel=True)
        self._open(attempt.owner, attempt.choices)

    def _close(self, attempt: _Attempt, cancel: bool) -> None:
        lease = attempt.job.lease
        del self._attempts[lease], attempt.owner.attempts[lease]
        self._due_s.pop(lease, None)
        self._queues.discard(lease)
        for peer in (attempt.prefill, attempt.decode):
            if peer:
                peer.forget(lease)
                if cancel:
                    peer.tell(Cancel(lease))

    def _end(self, tracked: _Tracked, error: SplitfillError | None) -> None:
        for attempt in list(tracked.attempts.values()):
            self._close(attempt, cancel=True)
        if self._on_trial is tracked:
            self._on_trial = None
        if not (request := tracked.request).ended:
            request.ended, request.error = True, error
            request.on_change(request)


def _named(version: str, job: Job) -> str:
    """An adapter may be replaced under its name, so a version includes its digest."""
    return f"{version}+{job.adapter}" if job.adapter else version
