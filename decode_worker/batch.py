"""The requests of one decode rank: what each step runs of them, and what to retract when its pages run out."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from common.cache.prefix_cache import Match
from common.cache.state import WHOLE
from common.protocol.jobs import PROMPT, Job, Lease
from common.protocol.messages import Cancel, Event, Fragment, KvFrame, Outcome, ProtocolError
from common.protocol.records import Tokens
from decode_worker.inbox import Held
from decode_worker.ngram import Lookup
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
    proven: int = 0  # positions whose KV is final, and on which a step has run without a fault
    has_run: bool = False
    steps_in_flight: int = 0
    lookup: Lookup = field(default_factory=Lookup)
    # What the step in flight runs after the log's last token.
    drafts: Sequence[int] = ()
    # By position, from the last step's layer for multi-token prediction. Only the one after the log is of use.
    guesses: dict[int, int] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class _Holder:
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
        self._holders: dict[Lease, _Holder] = {}
        self._arrivals: list[Arrival] = []
        self._ended: list[ChoiceId] = []
        # Whether its choices wait for the pages that a step in flight may free.
        self._starved = False
        self._drafts_in_flight = False

    @property
    def leases(self) -> Collection[Lease]:
        return self._holders.keys()

    @property
    def jobs(self) -> list[tuple[Job, bool]]:
        return [(holder.job, holder.has_output) for holder in self._holders.values()]

    @property
    def tokens(self) -> int:
        """What a step reads once all its reservations are filled. Shared pages are read once for each choice."""
        return sum(
            len(holder.job.tokens) * len(holder.wanted)
            if holder.reservation
            else sum(choice.length for choice in holder.choices.values())
            for holder in self._holders.values()
        )

    @property
    def speculates(self) -> bool:
        """Whether a step has drafts, or the next one should. Drafts follow the last token, so such steps run alone."""
        speculation = self._speculation if self._may_draft else None
        return self._drafts_in_flight or bool(speculation and speculation.choose(self._ready()))

    @property
    def wants_guesses(self) -> bool:
        return self._traits.layout.drafts and self._may_draft

    def match(self, job: Job) -> Match:
        """Only a shipment starts a job, so one that gets no token from prefill is left a position to wait for."""
        length = len(job.tokens)
        usable = min(self._traits.final_kv(job, length), length if self._traits.prefill_tokens else length - 1)
        return self.pages.cache.match(job.namespace, job.tokens[:usable].tobytes())

    def flush_cache(self) -> None:
        self.pages.cache.flush()
        for holder in self._holders.values():
            holder.publishes = False

    def can_hold(self, job: Job) -> bool:
        return self.pages.can_hold(job.longest - 1 + self._traits.block_tokens)

    def can_admit(self, job: Job) -> bool:
        """On the prompt and a page of headroom for each choice, not on max_tokens."""
        length, choices = len(job.tokens), self.choices + len(job.choices)
        if self._starved or not self.can_hold(job) or (self._holders and choices > MAX_CHOICES):
            return False
        return self.pages.can_reserve(length, self.match(job), choices if self._holders else 0)

    def admit(self, job: Job) -> None:
        tables, held = self.pages.reserve(len(job.tokens), self.match(job))
        reservation = Reservation(job, tables, held, self._traits)
        self._holders[job.lease] = _Holder(job, reservation, set(job.choices), self._caching)
        self.choices += len(job.choices)
        self._emit(job, Event(job.lease, Outcome.RESERVED, cached_tokens=held, intake=self._intake))

    def cancel(self, cancel: Cancel) -> None:
        holder = self._holders[cancel.lease]
        if cancel.choice is None:
            self._drop(holder, holder.wanted)
        else:
            self._end_choice(holder, cancel.choice)

    def drop_owner(self, owner: int) -> None:
        for holder in [holder for holder in self._holders.values() if holder.job.owner == owner]:
            self._drop(holder, holder.wanted)

    def fail(self, lease: Lease, message: str) -> None:
        if holder := self._holders.get(lease):
            self._drop(holder, holder.wanted)
            self._emit(holder.job, Event(lease, Outcome.FAILED, message=message))

    def retract(self, lease: Lease) -> None:
        """Takes back the pages of the lease's last choice, or of all of it if it has no output yet."""
        holder = self._holders[lease]
        choice = max(holder.wanted) if holder.has_output else None
        self.cancel(Cancel(lease, choice))
        self._emit(holder.job, Event(lease, Outcome.RETRACTED, choice))

    def receive(self, item: Fragment | KvFrame) -> None:
        """Takes what prefill shipped. Without a live, unfilled reservation it is dropped."""
        holder, pages = self._holders.get(item.lease), None
        if holder and (reservation := holder.reservation):
            try:
                if isinstance(item, Fragment):
                    reservation.take_fragment(item)
                elif reservation.take_frame(item):
                    pages = reservation.pages_of(item)
            except ProtocolError as error:
                self.fail(item.lease, str(error))
            else:
                if reservation.filled:
                    self._start(holder, reservation)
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
            youngest = max(self._holders.values(), key=lambda holder: holder.job.age_order)
            if len(self._holders) == 1 and not youngest.has_output:
                ready.pop()  # retracted whole, it would come back just as large: its first choices go ahead
            else:
                self.retract(youngest.job.lease)
                ready = [choice for choice in ready if self._choice(choice.job.lease, choice.index)]
        plan = Plan(self.pages.copies, ended=self._ended)
        for arrival in self._arrivals:
            if arrival.pages and arrival.frame.lease in self._holders:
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
        due: list[tuple[_Choice, int, int]] = []
        for continuation in plan.continuations:
            if choice := self._choice(continuation.job.lease, continuation.choice):
                choice.steps_in_flight -= 1
                if choice.guesses:
                    due += [(choice, *each) for each in choice.guesses.items() if each[0] == choice.length]
                    choice.guesses = {}
                if choice.drafts:
                    drafted[choice] = {}
                    choice.tokens[choice.length : choice.stored] = PENDING
                if choice.job.lease not in faulty:
                    self._prove(choice, continuation.positions.stop - len(choice.drafts))
        for result in results:
            if isinstance(result, Event):
                if result.choice is None or self._choice(result.lease, result.choice):
                    self.fail(result.lease, result.message)
            elif result.choice < PROMPT:
                if choice := self._choice(result.lease, guessing(result.choice)):
                    choice.guesses[result.positions.start] = int(result.records["token_ids"][0])
            elif choice := self._choice(result.lease, result.choice):
                if choice.drafts:
                    drafted[choice][result.positions.start] = result
                else:
                    self._append(choice, result)
        for choice, draws in drafted.items():
            self._commit(choice, draws)
        for choice, position, guess in due:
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

    def _commit(self, choice: _Choice, draws: Mapping[int, Fragment]) -> None:
        """Keeps each draw whose row saw only tokens that were drawn. Later steps overwrite the other rows' KV."""
        assert self._speculation
        drafts, choice.drafts = choice.drafts, ()
        self._speculation.drafted += len(drafts)
        for draft in (*drafts, None):
            if self._choice(choice.job.lease, choice.index) is not choice or choice.length not in draws:
                return
            choice.stored = choice.proven = choice.length
            self._append(choice, draws[choice.length])
            if choice.tokens[choice.length - 1] != draft:
                return
            self._speculation.accepted += 1

    def _choice(self, lease: Lease, index: int) -> _Choice | None:
        holder = self._holders.get(lease)
        return holder.choices.get(index) if holder else None

    def _start(self, holder: _Holder, reservation: Reservation) -> None:
        job, length = holder.job, len(holder.job.tokens)
        holder.reservation, holder.prompt_scores = None, reservation.assembled(PROMPT)
        for index in sorted(holder.wanted):
            tables = self.pages.fork(
                reservation.tables, copy_last=bool(holder.choices) and length % self.pages.page_tokens > 0
            )
            holder.choices[index] = _Choice(job, index, tables, new_log(job), length, length)
        self.pages.release(reservation.tables, at_once=True)
        saved = reservation.saved_bytes
        self._emit(job, Event(job.lease, Outcome.FILLED, kv_bytes=reservation.kv_bytes, kv_saved_bytes=saved))
        for choice in list(holder.choices.values()):
            self._append(choice, reservation.assembled(choice.index))

    def _prove(self, choice: _Choice, stored: int) -> None:
        """The prompt's whole pages enter the cache after its first step, so that other requests need not wait."""
        job, first = choice.job, not choice.proven
        choice.proven = self._traits.final_kv(job, stored)
        if first and (holder := self._holders[job.lease]).publishes:
            whole = min(choice.proven, len(job.tokens)) // self.pages.page_tokens * self.pages.page_tokens
            self.pages.publish(job.namespace, job.tokens[:whole], [each.tables for each in holder.choices.values()])

    def _append(self, choice: _Choice, fragment: Fragment) -> None:
        job, holder, reason = choice.job, self._holders[choice.job.lease], None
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
        if holder.prompt_scores and holder.prompt_scores.positions:
            self._emit(job, holder.prompt_scores)
        holder.prompt_scores, holder.has_output = None, True
        self._emit(job, fragment)
        if reason:
            self._end_choice(holder, choice.index)

    def _end_choice(self, holder: _Holder, index: int) -> None:
        """However the last one ends, the router learns that nothing more will come for the others."""
        self._drop(holder, [index])
        if not holder.wanted:
            self._emit(holder.job, Event(holder.job.lease, Outcome.DONE))

    def _drop(self, holder: _Holder, indexes: Iterable[int]) -> None:
        for index in list(indexes):
            self.choices -= index in holder.wanted
            holder.wanted.discard(index)
            if choice := holder.choices.pop(index, None):
                # A choice that has yet to copy the prompt's last page may have no room to, and must inherit it.
                if holder.publishes and not any(each.tables.borrows_last for each in holder.choices.values()):
                    self.pages.publish(holder.job.namespace, choice.tokens[: choice.proven], [choice.tables])
                self.pages.release(choice.tables)
                if choice.has_run:
                    self._ended.append((holder.job.lease, index))
        if not holder.wanted:
            del self._holders[holder.job.lease]
            if holder.reservation:
                self.pages.release(holder.reservation.tables)

    def _ready(self) -> list[_Choice]:
        """A choice can run behind a step in flight only if that step is sure to yield one token."""
        steady = not self._traits.block_tokens
        return [
            choice
            for holder in self._holders.values()
            if not self._congested(holder.job)
            for choice in holder.choices.values()
            if not choice.steps_in_flight or (steady and choice.length + 1 < choice.job.longest)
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
