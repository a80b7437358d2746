"""One POST, from the first byte of its body to the last of its reply, under one claim on the budget."""

import asyncio
import mmap
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, closing
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from common.net.links import until_one_ends
from router import work
from router.api.http.bodies import Body, parse
from router.api.http.dialect import Dialect
from router.api.http.encoding import encode, in_slices
from router.api.http.transport import error_response, send_reply
from router.budget import SMALL_BYTES
from router.requests.calls import Calls, request_id
from router.requests.limits import MAX_BODY_BYTES
from router.requests.model import ServedModel
from router.requests.sizes import CALL_BYTES, GROWTH
from router.text.json_pieces import PIECE_BYTES
from splitfill.errors import InvalidRequestError, SplitfillError, StalledError, TooLargeError

# Given a body and the model, it makes a Dialect or the whole reply.
Translate = Callable[[Any, ServedModel], object]


class Exchange(Response):
    def __init__(self, calls: Calls, schema: type[Body], translate: Translate, stall_s: float) -> None:
        self._calls, self._schema, self._translate, self._stall_s = calls, schema, translate, stall_s
        self._claim, self._deadline = calls.budget.claim(), calls.deadline()
        self._data: bytes | mmap.mmap = b""
        self._size = 0
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with closing(self._claim):
            try:
                with self._calls.admitting(scope["state"]["request_id"]):
                    await self._deadline.meet(self._receive(scope, receive))
            except SplitfillError as error:
                self._data = b""
                await error_response(error.http_status, str(error), error.code)(scope, receive, send)
            else:
                await until_one_ends(self._answer(scope, receive, send), until_client_leaves())

    async def _receive(self, scope: Scope, receive: Receive) -> None:
        """A long body goes into a mapping of its own, whose memory returns to the system as it is parsed."""
        expected, more = int(dict(scope["headers"]).get(b"content-length", 0)), True
        self._claim.spent = CALL_BYTES
        await self._reserve_body(expected)
        while more:
            try:
                async with asyncio.timeout(self._stall_s):
                    message = await receive()
            except TimeoutError:
                raise StalledError(f"No more of the body came for {self._stall_s:g} s (--stall-timeout).") from None
            if message["type"] == "http.disconnect":
                raise InvalidRequestError("The body was cut short.")
            chunk, more = message["body"], message["more_body"]
            self._size += len(chunk)
            if self._size > expected:  # its length was not given
                await self._reserve_body(self._size)
            if isinstance(self._data, mmap.mmap):
                self._data.write(chunk)
            elif self._size <= PIECE_BYTES:
                self._data += chunk
            else:
                start, self._data = self._data, mmap.mmap(-1, MAX_BODY_BYTES, mmap.MAP_PRIVATE)
                self._data.write(start + chunk)

    async def _reserve_body(self, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise TooLargeError(f"The body is over {MAX_BODY_BYTES >> 20} MiB. Split it into several requests.")
        await self._claim.reserve(size + min(GROWTH * size, SMALL_BYTES))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as stack:
            try:
                with self._calls.admitting(scope["state"]["request_id"]):
                    pieces, events = await self._deadline.meet(self._start(scope["state"], stack))
                first = await anext(pieces)  # nothing is sent before it, so an early failure gets its own status
            except SplitfillError as error:
                await error_response(error.http_status, str(error), error.code)(scope, receive, send)
            else:
                await send_reply(send, first, pieces, events)

    async def _start(self, state: dict[str, str], stack: ExitStack) -> tuple[AsyncIterator[bytes], bool]:
        """The pieces of the reply, and whether they are events."""
        await self._claim.reserve((1 + GROWTH) * self._size)
        outcome = await work.run(self._claim, self._size, self._read)
        if not isinstance(outcome, Dialect):
            await self._claim.reserve(min(GROWTH * self._size, SMALL_BYTES))
            return in_slices(encode(outcome)), False
        if outcome.offered_id:
            state["request_id"] = request_id(outcome.offered_id)
        jobs, size = outcome.jobs(self._calls), self._size + outcome.repeated_bytes
        call = await self._calls.start(jobs, size, self._claim, state["request_id"], self._deadline)
        stack.callback(call.close)
        return outcome.reply(call), outcome.streams

    def _read(self) -> object:
        data, self._data = self._data, b""
        return self._translate(parse(data, self._size, self._schema), self._calls.model)
