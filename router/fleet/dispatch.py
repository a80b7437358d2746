"""Attempts: opening them, placing them on workers, and opening new ones when they are lost."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from common.protocol.jobs import Job, Lease
from common.protocol.messages import Cancel, Event, Fragment, Identity, Load, Outcome, ProtocolError
from router.fleet.placement import WINDOW, Command, Fingerprint, Fleet, Peer
from router.fleet.request import Request
from splitfill.errors import OverloadedError, SplitfillError, UnavailableError

# How long results may trail the worker's word that it has sent them all.
DELIVERY_TIMEOUT_S = 30.0
# How long a request waits when no worker could take it, which leaves time for a restart.
WORKER_WAIT_S = 180.0


@dataclass(eq=False)
class _Tracked:
    request: Request
    attempts: dict[Lease, "_Attempt"] = field(default_factory=dict)
    # Of the workers that it last ran on. Once it has results, it stays with those weights.
    fingerprint: Fingerprint | None = None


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


@dataclass
class _Queue:
    """Attempts that can go to the same workers, oldest first."""

    heap: list[tuple[float, Lease]] = field(default_factory=list)
    unserved_since_s: float | None = None


class Dispatcher:
    """Call `place` after any batch of other calls, and `tick` a few times a second."""

    def __init__(self, fleet: Fleet, intake_address: str, max_requests: int, max_worker_losses: int) -> None:
        self.fleet = fleet
        self.retractions = 0
        self.worker_losses = 0
        self.kv_transfers = self.kv_transfer_bytes = self.transfer_failures = 0
        self.kv_transfer_s = 0.0
        self._intake_address, self._max_requests, self._max_losses = intake_address, max_requests, max_worker_losses
        self._requests: dict[str, _Tracked] = {}
        self._attempts: dict[Lease, _Attempt] = {}
        self._queues: dict[object, _Queue] = defaultdict(_Queue)
        self._due_s: dict[Lease, float] = {}
        self._now_s = 0.0
        # Requests on their last chance run one at a time, so a poisonous one takes no other with it.
        self._on_trial: _Tracked | None = None

    @property
    def open_requests(self) -> int:
        return len(self._requests)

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
            self._open(tracked, request.job.choices)

    def remove(self, request: Request) -> None:
        """The reader is done with it, finished or not."""
        if tracked := self._requests.pop(request.id, None):
            self._end(tracked, None)

    def fail(self, request_id: str, error: SplitfillError) -> None:
        if tracked := self._requests.get(request_id):
            self._end(tracked, error)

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

    def worker_attached(self, peer: Peer, identity: Identity, send: Callable[[Command], None]) -> None:
        peer.send, peer.load, peer.problem = send, Load(), self.fleet.refusal(identity)
        if peer.problem is None:
            peer.identity = identity

    def worker_lost(self, peer: Peer, reason: str) -> None:
        self.worker_losses += peer.problem is None
        peer.send, peer.load, peer.problem = None, Load(), reason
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
            else:
                self._reopen(attempt)

    def on_fragment(self, fragment: Fragment) -> None:
        if not (attempt := self._attempts.get(fragment.lease)):
            return
        request = attempt.owner.request
        try:
            request.write(fragment)
        except ProtocolError as error:
            self._end(attempt.owner, SplitfillError(str(error)))
        else:
            self._settle(attempt)

    def on_event(self, peer: Peer, event: Event) -> None:
        if not (attempt := self._attempts.get(event.lease)):
            return
        request = attempt.owner.request
        match event.outcome:
            case Outcome.RESERVED:
                self._prefill_for_decode(attempt, peer)
            case Outcome.ADMITTED:
                attempt.admitted, attempt.admitted_s = True, self._now_s
                if request.cached_tokens is None:  # a later attempt finds what the first one computed
                    request.cached_tokens = min(event.cached_tokens, request.job.prompt_length)
                self._settle(attempt)
            case Outcome.FILLED:
                self.kv_transfers += 1
                self.kv_transfer_bytes += event.kv_bytes
                self.kv_transfer_s += self._now_s - (attempt.admitted_s or self._now_s)
                attempt.filled = True
                self._due_s.pop(event.lease, None)
                self._settle(attempt)
            case Outcome.DONE:
                if peer is attempt.decode or not attempt.filled:
                    self._due_s[event.lease] = self._now_s + DELIVERY_TIMEOUT_S
            case Outcome.RETRACTED:
                self._retracted(attempt, event.choice)
            case Outcome.UNDELIVERED:
                if not attempt.filled:
                    self._undelivered(attempt, event.message)
            case Outcome.FAILED:
                self._end(attempt.owner, SplitfillError(event.message))

    def place(self) -> None:
        for key, queue in sorted(self._queues.items(), key=lambda item: item[1].heap[:1]):
            while queue.heap:
                attempt = self._attempts.get(queue.heap[0][1])
                if attempt and not self._try_to_place(attempt, queue):
                    break
                heapq.heappop(queue.heap)
            else:
                del self._queues[key]

    def tick(self, now_s: float) -> None:
        self._now_s = now_s
        for lease in [lease for lease, due_s in self._due_s.items() if due_s < now_s]:
            if attempt := self._attempts.get(lease):
                self._undelivered(
                    attempt, f"Results were still missing {DELIVERY_TIMEOUT_S:.0f} s after they were sent."
                )
        self.place()
        for queue in list(self._queues.values()):
            if queue.unserved_since_s is not None and now_s - queue.unserved_since_s > WORKER_WAIT_S:
                why = self.fleet.obstacle() or "No worker has both the weights that it began with and room for it."
                error = UnavailableError(f"The request waited {WORKER_WAIT_S:.0f} s for a worker. {why}")
                for _, lease in queue.heap:
                    if lease in self._attempts:
                        self.fail(lease.request, error)

    def _open(self, tracked: _Tracked, choices: Iterable[int]) -> None:
        request = tracked.request
        if not tracked.attempts and not request.has_results:
            tracked.fingerprint = None
        for job in request.resume(choices):
            if self.fleet.needs_decode(job):
                job = replace(job, ships_kv=True)
            self._attempts[job.lease] = tracked.attempts[job.lease] = _Attempt(tracked, job, set(job.choices))
            pinned = tracked.fingerprint and tuple(sorted(tracked.fingerprint.items()))
            heapq.heappush(self._queues[job.ships_kv, pinned, self._is_suspect(tracked)].heap, job.age_order)
        if not tracked.attempts:
            self._end(tracked, None)

    def _is_suspect(self, tracked: _Tracked) -> bool:
        return tracked.request.worker_losses >= self._max_losses > 1

    def _try_to_place(self, attempt: _Attempt, queue: _Queue) -> bool:
        job, tracked = attempt.job, attempt.owner
        find = self.fleet.decode_candidates if job.ships_kv else self.fleet.prefill_candidates
        peers = find(job, tracked.fingerprint)
        if peers:
            queue.unserved_since_s = None
        elif queue.unserved_since_s is None:
            queue.unserved_since_s = self._now_s
        if not (peers := [peer for peer in peers if len(peer.leases) < WINDOW]):
            return False
        if self._is_suspect(tracked):
            # One that is itself back in a queue gives way, or it could wait behind this attempt for ever.
            if self._on_trial not in (None, tracked) and self._is_running(self._on_trial):
                return False
            self._on_trial = tracked
        if job.ships_kv:
            peer = attempt.decode = self.fleet.assign(job, peers)
        else:
            peer = attempt.prefill = self.fleet.assign(replace(job, destination=self._intake_address), peers)
        tracked.fingerprint = peer.identity.fingerprint
        tracked.request.weight_version = tracked.fingerprint.get("weights", "")
        return True

    @staticmethod
    def _is_running(tracked: _Tracked | None) -> bool:
        return tracked is not None and any(each.prefill or each.decode for each in tracked.attempts.values())

    def _prefill_for_decode(self, attempt: _Attempt, decode: Peer) -> None:
        if peers := self.fleet.prefill_candidates(attempt.job, decode.identity.fingerprint):
            attempt.prefill = self.fleet.assign(replace(attempt.job, destination=decode.address), peers)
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
        if attempt.prefill and attempt.filled and attempt.admitted:  # usage needs what ADMITTED says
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
