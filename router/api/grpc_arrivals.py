"""Reads gRPC requests within the budget, although gRPC tells a message's size only once it has arrived."""

import asyncio
from contextlib import ExitStack
from typing import Any

from router.budget import Budget, Claim
from router.requests.limits import MAX_BODY_BYTES
from router.requests.sizes import CALL_BYTES
from splitfill.errors import DeadlineExceededError, InvalidRequestError, OverloadedError
from splitfill.settings import Settings

# What a client may send of a message before the router reads it.
WINDOW_BYTES = 256 << 10
# A message that takes longer than this to arrive is charged as the largest that there can be.
_LATE_S = 0.25


class Arrivals:
    """Only a few messages at a time are read uncharged. Each has a slot until it is charged.

    A call that waits for a slot holds none of the budget, so it cannot deadlock with one that waits for the budget.
    """

    def __init__(self, budget: Budget, settings: Settings) -> None:
        self._budget, self._stall_s, self._most_unread = budget, settings.stall_timeout, settings.max_requests
        self._slots = asyncio.Semaphore(max(2, budget.limit_bytes // (4 * MAX_BODY_BYTES)))
        self._unread = 0

    async def read(self, context: Any, claim: Claim) -> bytes:
        if self._slots.locked() and self._unread >= self._most_unread:
            raise OverloadedError("Too many calls wait. Try again later, or start with a larger --max-requests.")
        self._unread += 1
        try:
            await self._slots.acquire()
        finally:
            self._unread -= 1
        with ExitStack() as slot:
            slot.callback(self._slots.release)
            data = await self._message(context, claim, slot)
            claim.spent = CALL_BYTES
            if len(data) > WINDOW_BYTES:  # waiting in the slot, it would hold up small calls
                self._budget.take(claim, CALL_BYTES + len(data), within_share=True)
            await claim.reserve(len(data))
        return data

    async def _message(self, context: Any, claim: Claim, slot: ExitStack) -> bytes:
        loop, refused = asyncio.get_running_loop(), False

        def charge_or_refuse() -> None:
            nonlocal refused
            try:
                self._budget.take(claim, CALL_BYTES + MAX_BODY_BYTES, within_share=True)
                slot.close()
            except OverloadedError:
                if refused := not stall.expired():
                    stall.reschedule(loop.time())

        late = loop.call_later(_LATE_S, charge_or_refuse)
        try:
            async with asyncio.timeout(self._stall_s) as stall:
                data: bytes = await context.read()
        except TimeoutError:
            if refused:
                raise self._budget.refusal() from None
            message = f"The request took over {self._stall_s:g} s to arrive (--stall-timeout)."
            raise DeadlineExceededError(message) from None
        finally:
            late.cancel()
        if not isinstance(data, bytes):
            raise InvalidRequestError("The call has no request.")
        return data
