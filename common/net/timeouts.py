"""A timeout that does not count this process's own pauses."""

import asyncio
from types import TracebackType

from splitfill._clock import LONGEST_GAP_S


class AwakeTimeout:
    """Use it like `asyncio.timeout`. It counts down in steps, so a pause of any length costs one step."""

    def __init__(self, seconds: float) -> None:
        self._left_s = seconds
        self._timeout = asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._count_down()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(kind, error, traceback)

    def _count_down(self) -> None:
        step_s = min(self._left_s, LONGEST_GAP_S)
        self._left_s -= step_s
        then = self._count_down if self._left_s > 0 else self._expire
        self._timer = asyncio.get_running_loop().call_later(step_s, then)

    def _expire(self) -> None:
        self._timeout.reschedule(0)
