"""A client's call, whatever API it came through: from a request to a stream of parts."""

import asyncio
import itertools
import logging
import re
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from common.protocol.jobs import PROMPT
from router.fleet.dispatch import Dispatcher
from router.fleet.request import Request
from router.requests.reading import Reader, Span
from router.requests.statistics import Statistics
from router.requests.validation import Prepared, ServedModel, Tally, prepare
from splitfill.errors import DeadlineExceededError, SplitfillError, UnavailableError
from splitfill.results import Usage
from splitfill.v1 import inference_pb2 as pb

# A larger request is tokenized and checked on a thread, so that it holds up no stream.
_INLINE_BYTES = 4096
# A message costs more than the tokens in it. So after sending output, a call lets more gather: this long for each
# open call. Its first output and its end never wait.
_PAUSE_S, _LONGEST_PAUSE_S = 0.0003, 0.05
_PLAIN_ID = re.compile(r"[!-~]{1,128}")

logger = logging.getLogger(__name__)


def request_id(offered: object = None) -> str:
    """The client's own id, if it is safe in a header and a log, or else a new one."""
    return offered if isinstance(offered, str) and _PLAIN_ID.fullmatch(offered) else uuid.uuid4().hex


class Part(NamedTuple):
    prompt_index: int
    content: Span | Usage


class Calls:
    def __init__(self, model: ServedModel, dispatcher: Dispatcher, timeout_s: float) -> None:
        self.model, self.dispatcher, self.timeout_s = model, dispatcher, timeout_s
        self.draining = False
        self.open: set[Call] = set()
        self.statistics = Statistics()
        self._names = map(f"{uuid.uuid4().hex[:20]}{{:012x}}".format, itertools.count())

    def obstacle(self) -> str | None:
        """Why the server is not ready, if it is not."""
        return "The server is stopping." if self.draining else self.dispatcher.fleet.obstacle()

    async def start(self, *requests: pb.GenerateRequest, call_id: str | None = None) -> "Call":
        """The caller must close the call, however it ends. Prompts are numbered through all the requests."""
        longest, tally = self.dispatcher.fleet.longest_generation(), Tally()

        def jobs(name: str, arrival_s: float) -> list[Prepared]:
            return [each for one in requests for each in prepare(one, self.model, name, arrival_s, longest, tally)]

        small = sum(request.ByteSize() for request in requests) <= _INLINE_BYTES
        return await self.start_prepared(jobs, call_id, small)

    async def start_prepared(
        self, jobs: Callable[[str, float], list[Prepared]], call_id: str | None = None, small: bool = False
    ) -> "Call":
        """`jobs` gets a name for its leases, which no client can choose, and the time of arrival."""
        name, arrival_s, call_id = next(self._names), time.time(), request_id(call_id)
        try:
            self.dispatcher.check_room(1)
            prepared = jobs(name, arrival_s) if small else await asyncio.to_thread(jobs, name, arrival_s)
            if self.draining:
                raise UnavailableError("The server is stopping. Send the request to another, or try again later.")
            return Call(self, call_id, prepared)
        except SplitfillError as error:
            self.refused(call_id, error.http_status)
            raise

    def refused(self, call_id: str, status: int) -> None:
        self.statistics.requests["refused"] += 1
        logger.info("Request %s refused with status %d", call_id, status)  # the reason may quote the prompt


class Call:
    def __init__(self, calls: Calls, call_id: str, prepared: list[Prepared]) -> None:
        self.id, self._calls, self._dispatcher = call_id, calls, calls.dispatcher
        self.jobs = [each.job for each in prepared]
        # Of what has been read so far.
        self.prompt_tokens = self.output_tokens = self.cached_tokens = 0
        self._started_s = time.monotonic()
        self._last_output_s: dict[tuple[int, int], float] = {}
        self._changed: dict[Request, None] = {}
        self._wake = asyncio.Event()
        self._paused_until_s = 0.0
        self._error: SplitfillError | None = None
        self._readers: dict[Request, tuple[int, Reader]] = {}
        for index, (job, texts, choices, new_text) in enumerate(prepared):
            one = Request(job, self._on_change)
            self._readers[one] = index, Reader(one, choices, texts, new_text, self._dispatcher.stop_choice)
        self._dispatcher.submit(list(self._readers))
        self._dispatcher.place()
        calls.open.add(self)
        self._timer = None
        if calls.timeout_s:
            error = DeadlineExceededError(f"The request ran past --request-timeout, which is {calls.timeout_s:g} s.")
            self._timer = asyncio.get_running_loop().call_later(calls.timeout_s, self.close, error)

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
                del self._changed[request]
                if reader.done:
                    del self._readers[request]
                    self._dispatcher.remove(request)
                for content in contents:
                    for piece in content.pieces(most_bytes) if isinstance(content, Span) else [content]:
                        if size >= most_bytes:
                            yield batch
                            batch, size = [], 0
                            await asyncio.sleep(0)
                        self._count(index, piece)
                        batch.append(Part(index, piece))
                        size += 64 + (piece.size_bytes if isinstance(piece, Span) else 0)
            if self._error:
                raise self._error
            self._wake.clear()
            if batch:
                yield batch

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
                for _ in range(count):
                    statistics.between_tokens_s.observe((now_s - last_s) / count)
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
        self._error = self._error or request.error
        pause_s = 0.0 if request.ended else self._paused_until_s - time.monotonic()
        if pause_s <= 0:
            self._wake.set()
        elif not self._changed:
            asyncio.get_running_loop().call_later(pause_s, self._wake.set)
        self._changed[request] = None
