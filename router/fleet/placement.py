"""The workers that a router knows, and which of them a job should go to."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from common.protocol.jobs import Job, Lease
from common.protocol.ledger import Abort, Entry, Ledger
from common.protocol.messages import WORKER_FIELDS, Action, Cancel, Control, Identity, Load, first_difference
from router.fleet.affinity import SentPrefixes, prefix_hashes
from splitfill.errors import ContextLengthError, InvalidRequestError

# Jobs that a router keeps on one pool. The rest wait in the router, where any worker can take them.
WINDOW = 512

# Sending a job away from its prefix must save this many queued tokens for each that it has to compute or ship again.
_AFFINITY = 4

Fingerprint = dict[str, str]
Command = Job | Cancel | Control | Entry | Abort


@dataclass(eq=False)
class Peer:
    role: Literal["prefill", "decode"]
    address: str
    # None unless the worker is attached.
    send: Callable[[Command], None] | None = None
    # From its latest stream, and kept while it is detached.
    identity: Identity = field(default_factory=lambda: Identity({}, 0, 0))
    load: Load = field(default_factory=Load)
    # Why it cannot be used.
    problem: str | None = "not connected yet"
    # This router's leases on it, with the tokens that each has to compute or hold.
    leases: dict[Lease, int] = field(default_factory=dict)
    leased_tokens: int = 0
    prefixes: SentPrefixes = field(default_factory=SentPrefixes)
    # The number of the last control that it has carried out.
    acknowledged: int = 0
    # Whether it is attached and runs this router's model, and the keys of the entries that it has yet to apply.
    member: bool = False
    behind: set[str] = field(default_factory=set)

    @property
    def usable(self) -> bool:
        return self.problem is None and not (self.load.draining or self.load.update_error)

    @property
    def pools(self) -> int:
        """The ranks of a prefill group share their pages. Each decode rank has its own."""
        return max(1, len(self.identity.pids)) if self.role == "decode" else 1

    def assign(self, job: Job, tokens: int) -> None:
        self.leases[job.lease] = tokens
        self.leased_tokens += tokens
        self.tell(job)

    def forget(self, lease: Lease) -> None:
        self.leased_tokens -= self.leases.pop(lease, 0)

    def tell(self, command: Command) -> None:
        if self.send:
            self.send(command)


class Fleet:
    def __init__(
        self, fingerprint: Fingerprint, peers: list[Peer], caching: bool = True, prefill_tokens: int = 1
    ) -> None:
        """`prefill_tokens` is what the model's prefill yields. A request may come before any worker has said so."""
        self._fingerprint, self._caching, self._prefill_tokens = fingerprint, caching, prefill_tokens
        self.peers = peers
        # The latest of each action, in order. They open every new stream, so a worker obeys them before any job.
        self.controls: list[Control] = []
        self._issuer = uuid.uuid4().hex
        self.ledger = Ledger()
        # Where this router serves its workers.
        self.address = ""
        # A router that has just started may not have heard of the last update, and places nothing.
        self.listening = False

    @property
    def members(self) -> list[Peer]:
        return [peer for peer in self.peers if peer.member]

    @property
    def holders(self) -> list[str]:
        """Where a worker may find a bundle. This router comes first."""
        return [self.address, *(peer.address for peer in sorted(self.peers, key=lambda peer: bool(peer.behind)))]

    @property
    def weight_version(self) -> str | None:
        """None if the workers have different checkpoints."""
        versions = {self.version_on(peer) for peer in self.peers if peer.usable}
        return self.ledger.weights.version or (versions.pop() if len(versions) == 1 else None)

    def version_on(self, peer: Peer) -> str:
        """Once it is no longer behind."""
        return self.ledger.weights.version or peer.identity.fingerprint.get("weights", "")

    def welcome(self, peer: Peer, applied: Sequence[Entry]) -> None:
        """A worker has attached: each side learns the entries that it lacks."""
        for entry in applied:
            self.learn(entry)
        peer.member, peer.behind = True, set()
        has = set(applied)
        for entry in self.ledger.entries.values():
            if entry not in has:
                peer.behind.add(entry.key)
                peer.tell(entry)

    def learn(self, entry: Entry, applied_by: Peer | None = None) -> None:
        if self.ledger.merge(entry):
            for peer in self.members:
                peer.behind.add(entry.key)
                if peer is not applied_by:
                    peer.tell(entry)
        if applied_by and entry == self.ledger[entry.key]:
            applied_by.behind.discard(entry.key)

    def assign(self, job: Job, candidates: list[Peer]) -> Peer:
        """To the least loaded worker, or to the one that has the job's prefix unless it is far behind."""
        choice_matters = self._caching and self._workers(candidates[0].role) > 1
        hashes = prefix_hashes(job) if choice_matters else []
        work = {peer: len(job.tokens) - peer.prefixes.matched_tokens(hashes) for peer in candidates}
        peer = min(
            candidates, key=lambda peer: (peer.leased_tokens / peer.pools + _AFFINITY * work[peer], len(peer.prefixes))
        )
        peer.prefixes.remember(hashes, peer.identity.kv_tokens * peer.pools)
        peer.assign(job, work[peer] if peer.role == "prefill" else len(job.tokens))  # decode reads what it has cached
        return peer

    def flush_cache(self) -> Control:
        """Only sends the command. `commands.flush_cache` also waits for the workers."""
        for peer in self.peers:
            peer.prefixes.clear()
        return self._issue(Action.FLUSH_CACHE)

    def refusal(self, identity: Identity) -> str | None:
        theirs = {name: value for name, value in identity.fingerprint.items() if name not in WORKER_FIELDS}
        difference = first_difference(self._fingerprint, theirs)
        return difference and f"it does not match the router: {difference}"

    def needs_decode(self, job: Job) -> bool:
        yielded = min((peer.identity.prefill_tokens for peer in self.peers if peer.role == "prefill"), default=1)
        return bool(job.choices) and job.longest - len(job.tokens) > min(yielded, self._prefill_tokens)

    def longest_prefill(self) -> int | None:
        return self._largest_pool("prefill")

    def longest_generation(self) -> int | None:
        """A choice may have to be prefilled again at any length, so it must fit both kinds of pool."""
        return min(filter(None, map(self._largest_pool, ("prefill", "decode"))), default=None)

    def check_fit(self, job: Job) -> None:
        """Refuses what could never run, going by the pools seen so far."""
        if not self.needs_decode(job):
            tokens, pool, what = job.rows, self._largest_pool("prefill"), "The prompt needs"
        elif any(peer.role == "decode" for peer in self.peers):
            tokens, pool, what = job.longest, self.longest_generation(), "The prompt and max_tokens need"
        else:
            raise InvalidRequestError(
                "This server has no decode worker. Lower max_tokens, or start it with --decode 1."
            )
        if pool is not None and tokens > pool:
            raise ContextLengthError.of(
                pool,
                f"{what} KV for {tokens} tokens, but a pool holds {pool}. "
                "Shorten the request, or start the server with a larger --kv-tokens.",
            )

    def prefill_candidates(self, job: Job, fingerprint: Fingerprint | None) -> list[Peer]:
        return self._candidates("prefill", job.rows, fingerprint)

    def decode_candidates(self, job: Job, fingerprint: Fingerprint | None) -> list[Peer]:
        """Only those that some prefill group can feed."""
        peers = self._candidates("decode", job.longest, fingerprint)
        return [peer for peer in peers if self.prefill_candidates(job, peer.identity.fingerprint)]

    def obstacle(self) -> str | None:
        """Why some requests could not be served now, if that is so."""
        usable = {role: self._candidates(role, 0, None) for role in ("prefill", "decode")}
        for role, peers in usable.items():
            known = [peer for peer in self.peers if peer.role == role]
            if not peers and (known or role == "prefill"):
                reasons = [f"{peer.address}: {peer.problem or peer.load.update_error or 'draining'}" for peer in known]
                return f"No {role} worker is usable ({'; '.join(reasons[:4])})."
        differences = [
            self._difference(prefill.identity.fingerprint, decode.identity.fingerprint)
            for prefill in usable["prefill"]
            for decode in usable["decode"]
        ]
        if differences and all(differences):
            return f"No prefill group matches a decode worker: {differences[0]}."
        return None

    def _issue(self, action: Action) -> Control:
        control = Control(self._issuer, self.controls[-1].number + 1 if self.controls else 1, action)
        self.controls = [*(each for each in self.controls if each.action != action), control]
        for peer in self.peers:
            peer.tell(control)
        return control

    def _candidates(self, role: str, tokens: int, fingerprint: Fingerprint | None) -> list[Peer]:
        return [
            peer
            for peer in self.peers
            if peer.role == role
            and peer.usable
            and tokens <= peer.identity.kv_tokens
            and not (fingerprint and self._difference(fingerprint, peer.identity.fingerprint))
        ]

    def _difference(self, ours: Fingerprint, theirs: Fingerprint) -> str | None:
        if ours == theirs:
            return None
        replaced = {"weights": ""} if self.ledger.weights.whole else {}  # what they started with no longer matters
        return first_difference(ours | replaced, theirs | replaced)

    def _workers(self, role: str) -> int:
        return sum(peer.role == role for peer in self.peers)

    def _largest_pool(self, role: str) -> int | None:
        return max((peer.identity.kv_tokens for peer in self.peers if peer.role == role), default=0) or None
