"""A client's call, whatever API it came through: from a request to a stream of parts."""

import asyncio
import itertools
import logging
import re
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import NamedTuple, TypeVar

from common.protocol.jobs import PROMPT
from router import work
from router.budget import Budget, Claim
from router.fleet.dispatch import Dispatcher
from router.fleet.request import Request
from router.requests import sizes
from router.requests.limits import MAX_MASK_IDS
from router.requests.model import ServedModel
from router.requests.query import Query
from router.requests.reading import Reader, Span
from router.requests.statistics import Statistics
from router.requests.trials import Trials
from router.requests.validation import Prepared, prepare
from splitfill.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    OverloadedError,
    SplitfillError,
    UnavailableError,
)
from splitfill.results import Usage

# Prompts and choices that are submitted, and parts that are read, before other work gets a turn.
_SUBMITTED, _PARTS = 512, 512
# A message costs more than the tokens in it. So after sending output, a call lets more gather: this long for each
# open call. Its first output and its end never wait.
_PAUSE_S, _LONGEST_PAUSE_S = 0.0003, 0.05
_PLAIN_ID = re.compile(r"[!-~]{1,128}")

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


def request_id(offered: object = None) -> str:
    """The client's own id, if it is safe in a header and a log, or else a new one."""
    return offered if isinstance(offered, str) and _PLAIN_ID.fullmatch(offered) else uuid.uuid4().hex


class Part(NamedTuple):
    prompt_index: int
    content: Span | Usage


# Makes a call's jobs from a name for its leases, which no client can choose, and the time of arrival.
Jobs = Callable[[str, float], list[Prepared]]


class Calls:
    def __init__(self, model: ServedModel, dispatcher: Dispatcher, budget: Budget, timeout_s: float) -> None:
        self.model, self.dispatcher, self.budget, self.timeout_s = model, dispatcher, budget, timeout_s
        self.draining = False
        self.trials = Trials(model.vocabulary.token_bytes, model.vocabulary.special) if model.vocabulary else None
        self.open: set[Call] = set()
        self.statistics = Statistics()
        self._names = map(f"{uuid.uuid4().hex[:20]}{{:012x}}".format, itertools.count())
        dispatcher.on_abort = self._abort

    def obstacle(self) -> str | None:
        """Why the server is not ready, if it is not."""
        return "The server is stopping." if self.draining else self.dispatcher.fleet.obstacle()

    def jobs(self, queries: Sequence[Query]) -> Jobs:
        return partial(prepare, queries, self.model, self.dispatcher.fleet.longest_generation())

    @contextmanager
    def admitting(self, call_id: str) -> Iterator[None]:
        """Around all that comes before a call has started. It counts refusals."""
        try:
            yield
        except SplitfillError as error:
            self.statistics.requests["refused"] += 1
            logger.info("Request %s refused with status %d", call_id, error.http_status)  # the reason may quote it
            raise

    def deadline(self) -> "Deadline":
        return Deadline(self.timeout_s)

    async def start(
        self, jobs: Jobs, input_bytes: int, claim: Claim, call_id: str, deadline: "Deadline", apart: bool = False
    ) -> "Call":
        """The caller must close the call, however it ends, and then the claim.

        With `apart`, a prompt on which the model fails goes to the call's `failures`, and the others go on.
        """
        self.dispatcher.check_room(1)
        prepared = await work.run(claim, input_bytes, partial(jobs, next(self._names), time.time()))
        for each in prepared:
            self.dispatcher.fleet.check_fit(each.job)
        for grammar in {each.job.sampling.grammar for each in prepared}:
            if grammar and self.trials:
                await self.trials.check(grammar)
        await claim.reserve(size := sizes.results_bytes(prepared))
        claim.spend(size)
        if self.draining:
            raise UnavailableError("The server is stopping. Send the request to another, or try again later.")
        self.dispatcher.check_room(len(prepared))
        call = Call(self, call_id, prepared, claim, apart)
        await call.submit(deadline)
        return call

    def _abort(self, request_ids: Sequence[str]) -> None:
        for call in list(self.open):
            call.abort(request_ids)


class Deadline:
    """--request-timeout, counted from a request's arrival."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self.at_s = asyncio.get_running_loop().time() + timeout_s if timeout_s else None

    @property
    def error(self) -> SplitfillError:
        return DeadlineExceededError(f"The request ran past --request-timeout, which is {self._timeout_s:g} s.")

    async def meet(self, step: Awaitable[Result]) -> Result:
        if self.at_s is None:
            return await step
        try:
            async with asyncio.timeout_at(self.at_s) as timeout:
                return await step
        except TimeoutError:
            if timeout.expired():
                raise self.error from None
            raise


class Call:
    def __init__(self, calls: Calls, call_id: str, prepared: list[Prepared], claim: Claim, apart: bool = False) -> None:
        self.id, self._calls, self._dispatcher = call_id, calls, calls.dispatcher
        self._prepared, self._claim = prepared, claim
        self.jobs = [each.job for each in prepared]
        self._apart = apart
        self.failures: dict[int, SplitfillError] = {}
        # Of what has been read so far.
        self.prompt_tokens = self.output_tokens = self.cached_tokens = 0
        self._started_s = time.monotonic()
        self._last_output_s: dict[tuple[int, int], float] = {}
        self._changed: dict[Request, None] = {}
        self._wake = asyncio.Event()
        self._paused_until_s = 0.0
        self._error: SplitfillError | None = None
        self._readers: dict[Request, tuple[int, Reader]] = {}
        # How many output tokens of each request the claim covers.
        self._covered: dict[Request, int] = {}
        # The ids and bytes of each request's sampling masks that it covers, and the ids of all.
        self._covered_masks: dict[Request, tuple[int, int]] = {}
        self._mask_ids = 0
        self._timer: asyncio.TimerHandle | None = None
        # A dialect may give each prompt an id of its own.
        self.prompt_named: Callable[[str], int | None] = lambda _: None
        self._aborted = False

    async def submit(self, deadline: Deadline) -> None:
        self._calls.open.add(self)
        if deadline.at_s is not None:
            self._timer = asyncio.get_running_loop().call_at(deadline.at_s, self.close, deadline.error)
        try:
            since_turn = 0
            for index, each in enumerate(self._prepared):
                if since_turn >= _SUBMITTED:
                    since_turn = 0
                    await asyncio.sleep(0)
                    if self._error:
                        raise copy(self._error)
                one = Request(each.job, self._on_change)
                reader = Reader(one, each.choices, each.prompt_texts, each.new_text, self._dispatcher.stop_choice)
                self._readers[one], self._covered[one] = (index, reader), sizes.reserved_tokens(each)
                self._dispatcher.submit([one])
                if self._aborted:
                    self._dispatcher.abort(one)
                since_turn += 1 + each.choices
        except BaseException:
            self._calls.open.discard(self)  # it counts as refused
            self.close()
            raise
        self._dispatcher.place()

    async def batches(self, most_bytes: int) -> AsyncIterator[list[Part]]:
        """Parts in batches of about this size. Other work gets a turn between batches.

        Results wait in the request until they are read, so a slow reader holds up nobody.
        """
        while self._readers or self._error:
            await self._wake.wait()
            batch: list[Part] = []
            size = 0
            while self._changed and not self._error:
                request = next(iter(self._changed))
                index, reader = self._readers[request]
                contents = reader.read()
                if not reader.behind:
                    del self._changed[request]
                if request.error:
                    self.failures[index] = request.error
                if reader.done or request.error:
                    del self._readers[request]
                    self._dispatcher.remove(request)
                for piece, piece_bytes in _sized(contents, most_bytes):
                    if size >= most_bytes or len(batch) >= _PARTS:
                        yield batch
                        batch, size = [], 0
                        await asyncio.sleep(0)
                    self._count(index, piece)
                    batch.append(Part(index, piece))
                    size += 64 + piece_bytes
                if reader.behind:
                    await asyncio.sleep(0)
            if self._error:
                raise copy(self._error)  # the original would keep this frame, and all results, in a cycle
            self._wake.clear()
            if batch:
                yield batch

    def abort(self, request_ids: Sequence[str]) -> None:
        """Ends the prompts that these ids name, or all if there are no ids."""
        prompts = {each: self.prompt_named(each) for each in request_ids}
        own = self.id, f"cmpl-{self.id}", f"chatcmpl-{self.id}"
        self._aborted |= not prompts or any(each in prompts and prompts[each] is None for each in own)
        indexes = set(prompts.values())
        for request, (index, _) in list(self._readers.items()) if self._aborted or indexes != {None} else ():
            if self._aborted or index in indexes:
                self._dispatcher.abort(request)

    def close(self, error: SplitfillError | None = None) -> None:
        """Ends whatever is left of the call. Closing twice is harmless."""
        if self._timer:
            self._timer.cancel()
        if self in self._calls.open:
            self._calls.open.remove(self)
            self._report(self._error or error)
        if self._readers:
            self._error = self._error or error or SplitfillError("The call was closed.")
            readers, self._readers = self._readers, {}
            for request in readers:
                self._dispatcher.remove(request)
            self._dispatcher.place()
            self._wake.set()
        # Requests refer back to the call, and their memory must not wait for the garbage collector.
        self._changed.clear()
        self._covered.clear()
        self._covered_masks.clear()
        self.prompt_named = lambda _: None

    def _count(self, index: int, content: Span | Usage) -> None:
        statistics = self._calls.statistics
        if isinstance(content, Usage):
            self.cached_tokens += content.cached_tokens
            statistics.cached_tokens += content.cached_tokens
        elif content.choice == PROMPT:
            self.prompt_tokens += len(content.records)
            statistics.prompt_tokens += len(content.records)
        elif count := len(content.records):
            self.output_tokens += count
            statistics.output_tokens += count
            now_s = time.monotonic()
            if last_s := self._last_output_s.get((index, content.choice)):
                statistics.between_tokens_s.observe((now_s - last_s) / count, times=count)
            else:
                statistics.first_token_s.observe(now_s - self._started_s)
            self._last_output_s[index, content.choice] = now_s
            self._paused_until_s = now_s + min(_PAUSE_S * len(self._calls.open), _LONGEST_PAUSE_S)

    def _report(self, error: SplitfillError | None) -> None:
        outcome = "failed" if error else "cancelled" if self._readers else "finished"
        duration_s = time.monotonic() - self._started_s
        self._calls.statistics.requests[outcome] += 1
        self._calls.statistics.request_s.observe(duration_s)
        if error:
            logger.warning("Request %s failed after %.3f s: %s", self.id, duration_s, error)
        else:
            line = "Request %s %s after %.3f s: %d prompt tokens (%d cached), %d output tokens"
            logger.info(line, self.id, outcome, duration_s, self.prompt_tokens, self.cached_tokens, self.output_tokens)

    def _on_change(self, request: Request) -> None:
        if not (self._apart and type(request.error) is SplitfillError):
            self._error = self._error or request.error
        if request in self._readers and request.output_tokens > self._covered[request]:
            self._cover(request)
        if request.mask_ids and request in self._readers:
            self._cover_masks(request)
        if request in self._changed and not request.ended:  # its reading is due already
            return
        pause_s = 0.0 if request.ended else self._paused_until_s - time.monotonic()
        if pause_s <= 0:
            self._wake.set()
        elif not self._changed:
            asyncio.get_running_loop().call_later(pause_s, self._wake.set)
        self._changed[request] = None

    def _cover(self, request: Request) -> None:
        """Charges for the next stretch of a long output. Workers cannot be made to wait, so neither can this."""
        prepared = self._prepared[self._readers[request][0]]
        tokens = request.output_tokens + sizes.reserved_tokens(prepared) - self._covered[request]
        self._covered[request] += tokens
        self._charge(tokens * sizes.output_token_bytes(prepared))

    def _cover_masks(self, request: Request) -> None:
        """Their sizes are known only as they come."""
        ids, size = self._covered_masks.get(request, (0, 0))
        self._covered_masks[request] = request.mask_ids, request.mask_bytes
        self._mask_ids += request.mask_ids - ids
        self._charge(request.mask_bytes - size)
        if self._mask_ids > MAX_MASK_IDS:
            remedy = "Split it, set top_k or min_p, or lower top_p or max_tokens."
            self._fail(InvalidRequestError(f"The request's sampling masks hold over {MAX_MASK_IDS} ids. {remedy}"))

    def _charge(self, size: int) -> None:
        try:
            self._claim.spend(size)
        except OverloadedError as error:
            self._fail(copy(error))

    def _fail(self, error: SplitfillError) -> None:
        self._error = self._error or error
        asyncio.get_running_loop().call_soon(self.close)  # not in the middle of the dispatcher's work


def _sized(contents: list[Span | Usage], most_bytes: int) -> Iterator[tuple[Span | Usage, int]]:
    """Each with its size, and the long ones in pieces."""
    for content in contents:
        if isinstance(content, Usage):
            yield content, 0
        elif (size := content.size_bytes) <= most_bytes:
            yield content, size
        else:
            yield from ((piece, piece.size_bytes) for piece in content.pieces(most_bytes))
