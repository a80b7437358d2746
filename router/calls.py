"""A client's call, whatever API it came through: from a request to a stream of parts."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import NamedTuple

from router.dispatch import Dispatcher
from router.reading import Reader, Span
from router.request import Request
from router.text import OutputText
from router.validation import Prepared, ServedModel, prepare
from splitfill.errors import DeadlineExceededError, SplitfillError, UnavailableError
from splitfill.results import Usage
from splitfill.v1 import inference_pb2 as pb

# A larger request is tokenized and checked on a thread, so that it holds up no stream.
_INLINE_BYTES = 4096


class Part(NamedTuple):
    prompt_index: int
    content: Span | Usage


class Calls:
    def __init__(self, model: ServedModel, dispatcher: Dispatcher, timeout_s: float) -> None:
        self.model, self.dispatcher, self.timeout_s = model, dispatcher, timeout_s
        self.draining = False
        self.open: set[Call] = set()

    def obstacle(self) -> str | None:
        """Why the server is not ready, if it is not."""
        return "The server is stopping." if self.draining else self.dispatcher.fleet.obstacle()

    async def start(self, request: pb.GenerateRequest) -> "Call":
        """The caller must close the call, however it ends."""
        longest = self.dispatcher.fleet.longest_generation()
        jobs = partial(prepare, request, self.model, longest_generation=longest)
        return await self.start_prepared(jobs, request, small=request.ByteSize() <= _INLINE_BYTES)

    async def start_prepared(
        self, jobs: Callable[[str, float], list[Prepared]], request: pb.GenerateRequest, small: bool = False
    ) -> "Call":
        """`jobs` gets the call's id and time of arrival. `request` only says how results are read."""
        self.dispatcher.check_room(1)
        call_id, arrival_s = uuid.uuid4().hex, time.time()
        prepared = jobs(call_id, arrival_s) if small else await asyncio.to_thread(jobs, call_id, arrival_s)
        if self.draining:
            raise UnavailableError("The server is stopping. Send the request to another, or try again later.")
        return Call(self, call_id, request, prepared)


class Call:
    def __init__(self, calls: Calls, call_id: str, request: pb.GenerateRequest, prepared: list[Prepared]) -> None:
        self.id, self._calls, self._dispatcher = call_id, calls, calls.dispatcher
        self.choices = request.sampling.n or 1
        self._changed: dict[Request, None] = {}
        self._wake = asyncio.Event()
        self._error: SplitfillError | None = None
        new_text = None
        if (vocabulary := calls.model.vocabulary) and (request.return_text or request.sampling.stop):
            skip_special = request.skip_special_tokens or not request.HasField("skip_special_tokens")
            new_text = partial(OutputText, vocabulary, list(request.sampling.stop), skip_special)
        self._readers: dict[Request, tuple[int, Reader]] = {}
        for index, (job, texts) in enumerate(prepared):
            one = Request(job, self._on_change)
            self._readers[one] = index, Reader(one, self.choices, texts, new_text, self._dispatcher.stop_choice)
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
        self._calls.open.discard(self)
        if self._readers:
            self._error = self._error or error or SplitfillError("The call was closed.")
            readers, self._readers = self._readers, {}
            for request in readers:
                self._dispatcher.remove(request)
            self._dispatcher.place()
            self._wake.set()

    def _on_change(self, request: Request) -> None:
        self._error = self._error or request.error
        self._changed[request] = None
        self._wake.set()
