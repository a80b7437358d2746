"""Lets prefill finish a burst of short prompts before decode begins on any, when both share the cores.

Decoding the first few would take the cores from the rest, for steps that cost almost as much as full ones.
"""

import asyncio
import time
from collections.abc import Callable, Sequence

from common.protocol.jobs import Job

_SHORT_TOKENS = 512
_LONGEST_WAIT_S = 3.0


class Burst:
    """Calls `wake` when it has waited long enough."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._until_s: float | None = None

    def awaits(self, unfilled: Sequence[Job]) -> bool:
        """Asked while choices are ready and none has begun."""
        now_s = time.monotonic()
        if any(len(job.tokens) <= _SHORT_TOKENS for job in unfilled):
            if self._until_s is None:
                self._until_s = now_s + _LONGEST_WAIT_S
                asyncio.get_running_loop().call_later(_LONGEST_WAIT_S + 0.01, self._wake)
            if now_s < self._until_s:
                return True
        self._until_s = None
        return False
