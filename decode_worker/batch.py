"""The requests of one decode rank: what each step runs of them, and what to retract when its pages run out."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from common.cache.prefix_cache import Match
from common.cache.state import WHOLE
from common.protocol.jobs import PROMPT, Job, Lease
from common.protocol.messages import Cancel, Event, Fragment, KvFrame, Outcome, ProtocolError
from common.protocol.records import Tokens
from decode_worker.inbox import Held
from decode_worker.ngram import PromptLookup
from decode_worker.pages import DecodePages, PageTables
from decode_worker.plan import PENDING, Arrival, ChoiceId, Continuation, Plan, guessing, new_log
from decode_worker.reservation import ModelTraits, Reservation
from decode_worker.speculation import Speculation

# On each rank.
MAX_CHOICES = 256


@dataclass(eq=False, slots=True)
class _Choice:
    job: Job
    index: int
    tables: PageTables
    tokens: Tokens
    length: int  # tokens in the log
    stored: int  # positions whose KV is in the pool, or will be by a step in flight
    finalized: int = 0  # positions whose KV is final, and on which a step has run without a fault
    has_run: bool = False
    steps_in_flight: int = 0
    lookup: PromptLookup = field(default_factory=PromptLookup)
    # What the step in flight runs after the log's last token.
    drafts: Sequence[int] = ()
    # By position, from the last step's layer for multi-token prediction. Only the one after the log is of use.
    guesses: dict[int, int] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class _Attempt:
    """All that one lease holds: first a reservation, then running choices."""

    job: Job
    reservation: Reservation | None
    wanted: set[int]
    # Whether the cache may have its KV. Not after a flush.
    publishes: bool
    choices: dict[int, _Choice] = field(default_factory=dict)
    # Kept until the first output, so that an attempt that ends without one leaves nothing behind.
    prompt_scores: Fragment | None = None
    has_output: bool = False


class Batch:
    def __init__(
        self,
        pages: DecodePages,
        intake: str,
        traits: ModelTraits,
        emit: Callable[[Job, Event | Fragment], None],
        congested: Callable[[Job], bool],
        caching: bool,
        speculation: Speculation | None = None,
    ) -> None:
        self._speculation = speculation
        self.pages, self._intake, self._traits, self._emit, self._congested = pages, intake, traits, emit, congested
        self._caching = caching and traits.layout.window_bytes(WHOLE) > 0
        # Those that run, and those that have a reservation.
        self.choices = 0
        self._attempts: dict[Lease, _Attempt] = {}
        self._arrivals: list[Arrival] = []
        self._ended: list[ChoiceId] = []
        # Whether its choices wait for the pages that a step in flight may free.
        self._starved = False
        self._drafts_in_flight = False

    @property
    def leases(self) -> Collection[Lease]:
        return self._attempts.keys()

    @property
    def jobs(self) -> list[tuple[Job, bool]]:
        return [(attempt.job, attempt.has_output) for attempt in self._attempts.values()]

    @property
    def tokens(self) -> int:
        """What a step reads once all its reservations are filled. Shared pages are read once for each choice."""
        return sum(
            len(attempt.job.tokens) * len(attempt.wanted)
            if attempt.reservation
            else sum(choice.length for choice in attempt.choices.values())
            for attempt in self._attempts.values()
        )

    @property
    def speculates(self) -> bool:
        """Whether a step has drafts, or the next should. Drafting needs the last token, so such steps never overlap."""
        speculation = self._speculation if self._may_draft else None
        return self._drafts_in_flight or bool(speculation and speculation.choose(self._ready()))

    @property
    def wants_guesses(self) -> bool:
        return self._traits.layout.drafts and self._may_draft

    def match(self, job: Job) -> Match:
        """In the prefix cache. A job starts when a shipment arrives, so prefill must be left something to ship."""
        length = len(job.tokens)
        usable = min(self._traits.final_kv(job, length), length if self._traits.prefill_tokens else length - 1)
        return self.pages.cache.match(job.namespace, job.tokens[:usable].tobytes())

    def flush_cache(self) -> None:
        self.pages.cache.flush()
        for attempt in self._attempts.values():
            attempt.publishes = False

    def can_hold(self, job: Job) -> bool:
        return self.pages.can_hold(job.longest - 1 + self._traits.block_tokens)

    def can_admit(self, job: Job) -> bool:
        """On the prompt and a page of headroom for each choice, not on max_tokens."""
        length, choices = len(job.tokens), self.choices + len(job.choices)
        if self._starved or not self.can_hold(job) or (self._attempts and choices > MAX_CHOICES):
            return False
        return self.pages.can_reserve(length, self.match(job), choices if self._attempts else 0)

    def admit(self, job: Job) -> None:
        tables, held = self.pages.reserve(len(job.tokens), self.match(job))
        reservation = Reservation(job, tables, held, self._traits)
        self._attempts[job.lease] = _Attempt(job, reservation, set(job.choices), self._caching)
        self.choices += len(job.choices)
        self._emit(job, Event(job.lease, Outcome.RESERVED, cached_tokens=held, intake=self._intake))

    def cancel(self, cancel: Cancel) -> None:
        attempt = self._attempts[cancel.lease]
        if cancel.choice is None:
            self._drop(attempt, attempt.wanted)
        else:
            self._end_choice(attempt, cancel.choice)

    def drop_owner(self, owner: int) -> None:
        for attempt in [attempt for attempt in self._attempts.values() if attempt.job.owner == owner]:
            self._drop(attempt, attempt.wanted)

    def fail(self, lease: Lease, message: str) -> None:
        if attempt := self._attempts.get(lease):
            self._drop(attempt, attempt.wanted)
            self._emit(attempt.job, Event(lease, Outcome.FAILED, message=message))

    def retract(self, lease: Lease) -> None:
        """Takes back the pages of the lease's last choice, or of all of it if it has no output yet."""
        attempt = self._attempts[lease]
        choice = max(attempt.wanted) if attempt.has_output else None
        self.cancel(Cancel(lease, choice))
        self._emit(attempt.job, Event(lease, Outcome.RETRACTED, choice))

    def receive(self, item: Fragment | KvFrame) -> None:
        """Takes what prefill shipped. Without a live, unfilled reservation it is dropped."""
        attempt, pages = self._attempts.get(item.lease), None
        if attempt and (reservation := attempt.reservation):
            try:
                if isinstance(item, Fragment):
                    reservation.take_fragment(item)
                elif reservation.take_frame(item):
                    pages = reservation.pages_of(item)
            except ProtocolError as error:
                self.fail(item.lease, str(error))
            else:
                if reservation.filled:
                    self._start(attempt, reservation)
        if isinstance(item, KvFrame) and (pages or isinstance(item.data, Held)):
            self._arrivals.append(Arrival(item, pages or ()))

    def plan(self) -> Plan | None:
        ready, self._starved = self._ready(), False
        for choice in ready if len(self._traits.layout.windows) > 1 else ():
            self.pages.trim(choice.tables, choice.stored)
        while not self.pages.can_extend([(choice.tables, self._reach(choice)) for choice in ready]):
            if self.pages.steps_in_flight:
                self._starved = True
                return None
            if self.pages.copies:  # their sources may be all that is lacking
                ready, self._starved = [], True
                break
            youngest = max(self._attempts.values(), key=lambda attempt: attempt.job.age_order)
            if len(self._attempts) == 1 and not youngest.has_output:
                ready.pop()  # retracted whole, it would come back just as large: its first choices go ahead
            else:
                self.retract(youngest.job.lease)
                ready = [choice for choice in ready if self._choice(choice.job.lease, choice.index)]
        plan = Plan(self.pages.copies, ended=self._ended)
        for arrival in self._arrivals:
            if arrival.pages and arrival.frame.lease in self._attempts:
                plan.arrivals.append(arrival)
            elif isinstance(arrival.frame.data, Held):
                plan.dropped.append(arrival.frame.data.ticket)
        self._arrivals, self._ended = [], []
        if not (ready or plan.copies or plan.arrivals or plan.dropped or plan.ended):
            return None
        if self._may_draft and not self.pages.steps_in_flight:
            self._draft(ready)
        self.pages.launched()
        plan.continuations = [self._continue(choice) for choice in ready]
        return plan

    def record(self, plan: Plan, results: Sequence[Fragment | Event]) -> None:
        """Each result goes to its own address, so a choice that ended mid-step shifts nothing."""
        faulty = {result.lease for result in results if isinstance(result, Event)}
        drafted: dict[_Choice, dict[int, Fragment]] = {}
        # The position and token of each guess that this step puts to the test.
        tested: list[tuple[_Choice, int, int]] = []
        for continuation in plan.continuations:
            if choice := self._choice(continuation.job.lease, continuation.choice):
                choice.steps_in_flight -= 1
                if choice.guesses:
                    tested += [(choice, *each) for each in choice.guesses.items() if each[0] == choice.length]
                    choice.guesses = {}
                if choice.drafts:
                    drafted[choice] = {}
                    choice.tokens[choice.length : choice.stored] = PENDING
                if choice.job.lease not in faulty:
                    self._finalize_kv(choice, continuation.positions.stop - len(choice.drafts))
        for result in results:
            if isinstance(result, Event):
                if result.choice is None or self._choice(result.lease, result.choice):
                    self.fail(result.lease, result.message)
            elif result.choice < PROMPT:  # a guess
                if choice := self._choice(result.lease, guessing(result.choice)):
                    choice.guesses[result.positions.start] = int(result.records["token_ids"][0])
            elif choice := self._choice(result.lease, result.choice):
                if choice.drafts:
                    drafted[choice][result.positions.start] = result
                else:
                    self._append(choice, result)
        for choice, draws in drafted.items():
            self._verify_drafts(choice, draws)
        for choice, position, guess in tested:
            assert self._speculation
            self._speculation.note_guess(choice.job, bool(choice.tokens[position] == guess))
        self._drafts_in_flight = False
        self.pages.collected()

    @property
    def _may_draft(self) -> bool:
        return bool(self._speculation and self._speculation.suits(self.choices))

    def _draft(self, ready: Sequence[_Choice]) -> None:
        """Nothing is retracted to make room for drafts."""
        drafts = self._speculation.choose(ready) if self._speculation else {}
        if drafts and self.pages.can_extend([(each.tables, each.length + len(drafts.get(each, ()))) for each in ready]):
            self._drafts_in_flight = True
            for choice, tokens in drafts.items():
                choice.drafts = choice.tokens[choice.length : choice.length + len(tokens)] = tokens

    def _verify_drafts(self, choice: _Choice, draws: Mapping[int, Fragment]) -> None:
        """Keeps the draws up to the first that differs from its draft. Later steps overwrite the others' KV."""
        assert self._speculation
        drafts, choice.drafts = choice.drafts, ()
        self._speculation.drafted += len(drafts)
        for draft in (*drafts, None):
            if self._choice(choice.job.lease, choice.index) is not choice or choice.length not in draws:
                return
            choice.stored = choice.finalized = choice.length
            self._append(choice, draws[choice.length])
            if choice.tokens[choice.length - 1] != draft:
                return
            self._speculation.accepted += 1

    def _choice(self, lease: Lease, index: int) -> _Choice | None:
        attempt = self._attempts.get(lease)
        return attempt.choices.get(index) if attempt else None

    def _start(self, attempt: _Attempt, reservation: Reservation) -> None:
        job, length = attempt.job, len(attempt.job.tokens)
        attempt.reservation, attempt.prompt_scores = None, reservation.assembled(PROMPT)
        for index in sorted(attempt.wanted):
            tables = self.pages.fork(
                reservation.tables, copy_last=bool(attempt.choices) and length % self.pages.page_tokens > 0
            )
            attempt.choices[index] = _Choice(job, index, tables, new_log(job), length, length)
        self.pages.release(reservation.tables, at_once=True)
        saved = reservation.saved_bytes
        self._emit(job, Event(job.lease, Outcome.FILLED, kv_bytes=reservation.kv_bytes, kv_saved_bytes=saved))
        for choice in list(attempt.choices.values()):
            self._append(choice, reservation.assembled(choice.index))

    def _finalize_kv(self, choice: _Choice, stored: int) -> None:
        """The prompt's whole pages enter the cache after its first step, so that other requests need not wait."""
        job, first = choice.job, not choice.finalized
        choice.finalized = self._traits.final_kv(job, stored)
        if first and (attempt := self._attempts[job.lease]).publishes:
            whole = min(choice.finalized, len(job.tokens)) // self.pages.page_tokens * self.pages.page_tokens
            self.pages.publish(job.namespace, job.tokens[:whole], [each.tables for each in attempt.choices.values()])

    def _append(self, choice: _Choice, fragment: Fragment) -> None:
        job, attempt, reason = choice.job, self._attempts[choice.job.lease], None
        if not fragment.positions:
            return
        if fragment.positions.start != choice.length:
            self.fail(job.lease, f"A step gave position {fragment.positions.start}, but {choice.length} is next.")
            return
        for token in fragment.records["token_ids"].tolist():
            choice.tokens[choice.length] = token
            choice.length += 1
            if reason := job.sampling.finish_reason(choice.length - job.prompt_length, token):
                kept = slice(choice.length - fragment.positions.start)
                fragment = fragment._replace(positions=fragment.positions[kept], records=fragment.records[kept])
                break
        if attempt.prompt_scores and attempt.prompt_scores.positions:
            self._emit(job, attempt.prompt_scores)
        attempt.prompt_scores, attempt.has_output = None, True
        self._emit(job, fragment)
        if reason:
            self._end_choice(attempt, choice.index)

    def _end_choice(self, attempt: _Attempt, index: int) -> None:
        """After the last one, finished or cancelled, the router learns that nothing more will come."""
        self._drop(attempt, [index])
        if not attempt.wanted:
            self._emit(attempt.job, Event(attempt.job.lease, Outcome.DONE))

    def _drop(self, attempt: _Attempt, indexes: Iterable[int]) -> None:
        for index in list(indexes):
            self.choices -= index in attempt.wanted
            attempt.wanted.discard(index)
            if choice := attempt.choices.pop(index, None):
                # A choice that has yet to copy the prompt's last page may have no room to, and must inherit it.
                if attempt.publishes and not any(each.tables.borrows_last for each in attempt.choices.values()):
                    self.pages.publish(attempt.job.namespace, choice.tokens[: choice.finalized], [choice.tables])
                self.pages.release(choice.tables)
                if choice.has_run:
                    self._ended.append((attempt.job.lease, index))
        if not attempt.wanted:
            del self._attempts[attempt.job.lease]
            if attempt.reservation:
                self.pages.release(attempt.reservation.tables)

    def _ready(self) -> list[_Choice]:
        """A choice can run behind a step in flight only if that step is sure to yield one token."""
        one_token_a_step = not self._traits.block_tokens
        return [
            choice
            for attempt in self._attempts.values()
            if not self._congested(attempt.job)
            for choice in attempt.choices.values()
            if not choice.steps_in_flight or (one_token_a_step and choice.length + 1 < choice.job.longest)
        ]

    def _reach(self, choice: _Choice) -> int:
        """The positions that need pages for its next step."""
        return choice.length + choice.steps_in_flight + len(choice.drafts) + self._traits.block_tokens

    def _continue(self, choice: _Choice) -> Continuation:
        copies = self.pages.extend(choice.tables, reach := self._reach(choice))
        positions = range(choice.stored, reach - self._traits.block_tokens)
        choice.stored, choice.has_run = positions.stop, True
        choice.steps_in_flight += 1
        return Continuation(choice.job, choice.index, positions, choice.tokens, choice.tables.by_window, copies)
