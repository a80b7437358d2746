"""Brings a worker to the entries that its routers send: it fetches while it serves, and applies between steps."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from common.protocol import wire
from common.protocol.ledger import PAUSE, Entry
from common.protocol.messages import Load
from common.runtime.routers import JobQueue, Routers
from splitfill._internal import cluster_pb2 as pb

# Has every rank of the worker do a chore.
RunChore = Callable[[pb.Chore], Awaitable[pb.Verdict]]

_RETRY_S = 1.0

logger = logging.getLogger(__name__)


class Updater:
    def __init__(self, routers: Routers, run: RunChore, wake: Callable[[], None]) -> None:
        self._routers, self._run, self._wake = routers, run, wake
        self._fetched: dict[str, Entry] = {}
        self._errors: dict[Entry, str] = {}
        self.news = asyncio.Event()

    def reported(self, load: Load) -> Load:
        """With the reason why it cannot apply an entry that it owes."""
        for entry, error in self._errors.items():
            if self._routers.owed.get(entry.key) == entry:
                return load._replace(update_error=error, failed_stamp=entry.stamp)
        return load

    @property
    def ready(self) -> Entry | None:
        """The next to apply. No step may be launched while there is one."""
        return next(filter(self._is_ready, self._routers.owed.values()), None)

    async def fetch(self) -> None:
        """Has the ranks get the bundle of each entry that is owed, whenever `news` is set."""
        while True:
            await self.news.wait()
            self.news.clear()
            for entry in list(self._routers.owed.values()):
                if not self._is_ready(entry):
                    self._fetched.pop(entry.key, None)
                    if await self._do(pb.Chore.FETCH, entry):
                        self._fetched[entry.key] = entry
                        self._wake()

    async def apply(self, scheduler: JobQueue) -> None:
        """Has the ranks load what they have fetched, and tells the routers. No step may be in flight."""
        while entry := self.ready:
            done = entry.key == PAUSE or await self._do(pb.Chore.APPLY, entry)
            if self._fetched.get(entry.key) == entry:
                del self._fetched[entry.key]
            if done:
                self._routers.applied(entry, scheduler)

    def _is_ready(self, entry: Entry) -> bool:
        return not entry.bundle or self._fetched.get(entry.key) == entry

    async def _do(self, kind: pb.Chore.Kind.ValueType, entry: Entry) -> bool:
        verdict = await self._run(pb.Chore(kind=kind, entry=wire.write_entry(entry), holders=self._routers.holders))
        self._errors = {each: error for each, error in self._errors.items() if each.key != entry.key or each == entry}
        if not (cause := verdict.refusal or verdict.failure):
            return True
        if entry not in self._errors:
            logger.error("Cannot load the %s %s: %s", entry.key, entry.version, cause)
        self._errors[entry] = f"it cannot load the {entry.key} {entry.version}: {cause}"
        asyncio.get_running_loop().call_later(_RETRY_S, self.news.set)
        return False
