"""Changes to the whole cluster. Each is checked by the workers, written to the ledger, and awaited."""

import asyncio
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from common.net.bundles import Bundle, Bundles, BundleWriter
from common.net.timeouts import AwakeTimeout
from common.protocol import wire
from common.protocol.ledger import ADAPTER, KEEP, PAUSE, RECOMPUTE, WAIT, WEIGHTS, Abort, Entry
from router.fleet.dispatch import Dispatcher
from router.updates import chores, folders
from router.updates.broadcasts import Broadcasts
from splitfill._internal import cluster_pb2 as pb
from splitfill.errors import InvalidRequestError, NotFoundError, SplitfillError, UnavailableError

PAUSE_MODES = {"abort": RECOMPUTE, "wait": WAIT, "keep": KEEP, "recompute": RECOMPUTE}
MOST_ADAPTERS = 64
_LONGEST_NAME = 256
_APPLY_TIMEOUT_S = 1800.0
# How long a router that starts waits for all its workers, one of which may be alone in knowing of an update.
_LISTEN_S = 10.0
_COPY_POLL_S = 0.2


class Updates:
    def __init__(self, dispatcher: Dispatcher, model_name: str, config: Any) -> None:
        """`config` is transformers', of the served model."""
        self._dispatcher, self._fleet, self._ledger = dispatcher, dispatcher.fleet, dispatcher.fleet.ledger
        self._model_name, self._config = model_name, config
        self.bundles, self.broadcasts = Bundles(), Broadcasts(self._fleet, self.update_weights)
        self._lock = asyncio.Lock()
        # Adapters that this router has unloaded, and that stay for its open requests.
        self._retired: set[Entry] = set()
        dispatcher.updatable = self._fleet.listening = True

    async def run(self) -> None:
        """Keeps a copy of what other routers have loaded, for a worker that restarts."""
        await self._learn_ledger()
        while True:
            self._drop_retired()
            for digest in self._ledger.bundles:
                with suppress(UnavailableError):
                    await self.bundles.obtain(digest, [peer.address for peer in self._fleet.members])
                self.bundles.keep(self._ledger.bundles)
            self.bundles.keep(self._ledger.bundles)
            await asyncio.sleep(_COPY_POLL_S)

    async def load_weights(self, folder: str, version: str) -> str:
        check_name("The version", version)
        bundle = await asyncio.to_thread(folders.read_weights, folder, self._config)
        return await self.update_weights(bundle, version, whole=True)

    async def update_weights(self, bundle: Bundle, version: str, whole: bool = False) -> str:
        """Unless it must be `whole`, tensors that the bundle lacks stay as they are. Returns the version."""
        check_name("The version", version)
        async with self._lock:
            missing = (await self._check(Entry(WEIGHTS), bundle)).missing
            if missing and whole:
                await self._withdraw(bundle)
                raise InvalidRequestError(f"The folder has no tensor {missing}. Save the whole model.")
            before = self._ledger.weights
            if missing and before.value:  # a worker that restarts loads one bundle, so it must have the earlier tensors
                older = await self.bundles.obtain(before.value, self._fleet.holders[1:])
                merged = await asyncio.to_thread(_merged, older, bundle)
                await self._withdraw(bundle)
                self.bundles.offer(bundle := merged)
            entry = Entry(WEIGHTS, 0, bundle.digest, version or bundle.digest, not missing or before.whole)
            await self._commit(entry._replace(keeps_kv=self._ledger.pause == KEEP))
            return entry.version

    async def rename(self, version: str) -> None:
        check_name("The version", version, may_be_empty=False)
        async with self._lock:
            await chores.members(self._fleet)
            await self._commit(self._ledger.weights._replace(version=version))

    async def load_adapter(self, name: str, folder: str, replace: bool = True) -> None:
        check_name("The adapter's name", name, may_be_empty=False)
        if name == self._model_name:
            raise InvalidRequestError(f"{name!r} is the model's name. Give another, or change --served-model-name.")
        bundle = await asyncio.to_thread(folders.read_adapter, folder)
        async with self._lock:
            await chores.members(self._fleet)
            before = self._ledger[ADAPTER + name]
            if not (replace or before.retired or before.value in ("", bundle.digest)):
                raise InvalidRequestError(f"Another adapter is loaded as {name!r}. Unload it, or set load_inplace.")
            if not before.value and len(self._ledger.adapters) >= MOST_ADAPTERS:
                raise InvalidRequestError(f"{MOST_ADAPTERS} adapters are loaded, which is the most. Unload one.")
            await self._check(before, bundle)
            older = self.bundles.find(before.value)
            try:
                await self._commit(Entry(before.key, 0, bundle.digest))
            except SplitfillError:  # such as for lack of memory. A worker that owes an entry serves nothing.
                if older:
                    self.bundles.offer(older)
                self._write(before)
                raise

    async def unload_adapter(self, name: str) -> None:
        """Requests that this router has already taken still get it."""
        async with self._lock:
            await chores.members(self._fleet)
            if not (entry := self._ledger[ADAPTER + name]).stamp:
                raise NotFoundError(f"No adapter {name[:200]!r} is loaded.")
            if entry.value:
                self._retired.add(self._write(entry._replace(retired=True)))
                self._drop_retired()
            await self._until_applied(entry.key)

    async def pause(self, mode: str, flush: bool = False) -> None:
        if mode not in PAUSE_MODES:
            raise InvalidRequestError(f"The mode is {mode[:40]!r}; it must be one of {', '.join(PAUSE_MODES)}.")
        await chores.members(self._fleet)
        await self._commit(Entry(PAUSE, 0, PAUSE_MODES[mode]))
        if mode == "abort":
            await self.abort(())
        while self._ledger.pause == WAIT and (
            self._dispatcher.has_begun_requests or any(p.load.running + p.load.waiting for p in self._fleet.members)
        ):
            await asyncio.sleep(chores.POLL_S)
        if flush:  # no job can overtake it, so a worker that is down need not be waited for
            self._fleet.flush_cache()

    async def resume(self) -> None:
        dropped = await self.broadcasts.abandon()
        await chores.members(self._fleet)
        await self._commit(Entry(PAUSE))
        if dropped:
            raise InvalidRequestError(f"The server has resumed with the weights that it had. {dropped}")

    async def abort(self, request_ids: Sequence[str]) -> None:
        """Without ids, all requests. Returns once a worker has passed it on to the other routers."""
        abort = Abort(uuid.uuid4().hex, tuple(request_ids))
        self._dispatcher.hear_abort(abort)
        told = [(peer, peer.send) for peer in self._fleet.members]
        for peer, _ in told:
            peer.tell(abort)
        while not self._dispatcher.relayed(abort) and any(peer.send == stream for peer, stream in told):
            await asyncio.sleep(chores.POLL_S)

    async def _learn_ledger(self) -> None:
        """Each worker sends its entries as it attaches. Until then, the router places nothing."""
        with suppress(TimeoutError):
            async with AwakeTimeout(_LISTEN_S):
                while not all(peer.send for peer in self._fleet.peers):
                    await asyncio.sleep(chores.POLL_S)
        self._fleet.listening = False

    async def _check(self, entry: Entry, bundle: Bundle) -> pb.Verdict:
        self.bundles.offer(bundle)
        chore = pb.Chore(kind=pb.Chore.CHECK, entry=wire.write_entry(entry._replace(value=bundle.digest)))
        chore.holders.append(self._fleet.address)
        try:
            return await chores.ask(self._fleet, chore)
        except SplitfillError:
            await self._withdraw(bundle)
            raise

    async def _withdraw(self, bundle: Bundle) -> None:
        self.bundles.withdraw(bundle.digest)
        if self._fleet.members:
            entry = wire.write_entry(Entry(WEIGHTS, value=bundle.digest))
            await chores.ask(self._fleet, pb.Chore(kind=pb.Chore.WITHDRAW, entry=entry))

    async def _commit(self, entry: Entry) -> None:
        current = self._ledger[entry.key]
        is_change = entry._replace(stamp=current.stamp, keeps_kv=current.keeps_kv) != current
        if is_change or entry.key == PAUSE:
            self._write(entry)
        await self._until_applied(entry.key)

    def _write(self, entry: Entry) -> Entry:
        self._fleet.learn(entry := self._ledger.stamped(entry, time.time_ns()))
        self.bundles.keep(self._ledger.bundles)
        return entry

    async def _until_applied(self, key: str) -> None:
        """By every worker that is there. The others get no job before they have."""
        with suppress(TimeoutError):
            async with AwakeTimeout(_APPLY_TIMEOUT_S):
                while late := [peer for peer in self._fleet.members if key in peer.behind]:
                    if failed := [peer for peer in late if peer.load.failed_stamp == self._ledger[key].stamp]:
                        peer = failed[0]
                        raise UnavailableError(f"The {peer.role} worker at {peer.address}: {peer.load.update_error}")
                    await asyncio.sleep(chores.POLL_S)
                self._dispatcher.place()
                return
        raise UnavailableError(f"The worker at {late[0].address} has not applied it after {_APPLY_TIMEOUT_S:g} s.")

    def _drop_retired(self) -> None:
        in_use = self._dispatcher.adapters_in_use if self._retired else set()
        for entry in [each for each in self._retired if each.key.removeprefix(ADAPTER) not in in_use]:
            self._retired.remove(entry)
            if self._ledger[entry.key] == entry:
                self._write(Entry(entry.key))


def check_name(what: str, name: str, may_be_empty: bool = True) -> None:
    if len(name) > _LONGEST_NAME or not name.isprintable() or not (name or may_be_empty):
        raise InvalidRequestError(f"{what} must have 1 to {_LONGEST_NAME} printable characters.")


def _merged(older: Bundle, newer: Bundle) -> Bundle:
    writer, items = BundleWriter(), newer.index().items
    replaced = {item.name for item in items}
    for item in older.index().items:
        if item.name not in replaced:
            writer.copy(item, older.descriptor)
    for item in items:
        writer.copy(item, newer.descriptor)
    return writer.finish()
