"""Long work for a request: on a thread, in pieces, within its claim, and only while its client is there.

A thread shares the GIL with the event loop, so no single call into C may take long. Between two such calls the work
says what it is about to allocate, and that is also where abandoned work stops.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from copy import copy
from typing import Any, TypeVar

from router.budget import Claim
from splitfill.errors import SplitfillError

Result = TypeVar("Result")

# Work on this little input is done on the event loop, which is quicker than a thread.
INLINE_BYTES = 4096
# Few threads, since each takes turns with the event loop. Long work has its own, so short work never waits for it.
_SHORT_BYTES = 256 << 10
_SHORT, _LONG = ThreadPoolExecutor(4, "short-work"), ThreadPoolExecutor(2, "long-work")
# Numbers in one call into C.
_PIECE = 1 << 18
# A thread's turn with the GIL, and long enough for another that waits for it to wake up.
_TURN_S, _WAKE_S = 0.008, 2e-5
_turn = threading.local()

_claim: ContextVar[Claim | None] = ContextVar("claim", default=None)


class _AbandonedError(SplitfillError):
    """The client has left."""


async def run(claim: Claim, input_bytes: int, work: Callable[[], Result]) -> Result:
    outcome: Result | SplitfillError
    if input_bytes <= INLINE_BYTES:
        outcome = _attempt(claim, work)
    else:
        started = (_SHORT if input_bytes <= _SHORT_BYTES else _LONG).submit(_attempt, claim, work)
        claim.thread = asyncio.wrap_future(started)
        try:
            outcome = await asyncio.shield(claim.thread)
            claim.thread = None
        finally:
            started.cancel()  # if it still waits for a thread
    if isinstance(outcome, SplitfillError):
        raise copy(outcome)
    return outcome


def _attempt(claim: Claim, work: Callable[[], Result]) -> Result | SplitfillError:
    token = _claim.set(claim)
    try:
        check()
        return work()
    except SplitfillError as error:
        return copy(error)  # without its traceback, whose frames would keep what the work allocated
    finally:
        _claim.reset(token)


def check() -> None:
    """Stops the work if its client has left."""
    if (claim := _claim.get()) and claim.closed:
        raise _AbandonedError


def give_way() -> None:
    """Lets other threads have the GIL. Call it between pieces that use numpy.

    numpy drops the GIL for instants, and each restarts a waiting thread's switch interval, so that thread starves.
    """
    if time.monotonic() > getattr(_turn, "ends_s", 0):
        time.sleep(_WAKE_S)
        _turn.ends_s = time.monotonic() + _TURN_S


def spend(size: int) -> None:
    """Call before allocating what the request keeps."""
    if claim := _claim.get():
        check()
        claim.spend(size)


def borrow(size: int) -> None:
    """Call before allocating what is freed again within this piece of work."""
    if claim := _claim.get():
        check()
        claim.budget.take(claim, claim.spent + size)


def pieces(values: Any) -> Iterator[tuple[int, Any]]:
    """Slices of a long sequence, and where each starts."""
    if len(values) <= _PIECE:
        yield 0, values
        return
    for start in range(0, len(values), _PIECE):
        check()
        give_way()
        yield start, values[start : start + _PIECE]
