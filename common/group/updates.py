"""One rank's part in an update: it gets the tensors, checks them against its own share, and loads them."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

from common.group.thread import ModelThread
from common.net.bundles import Bundle, Bundles, Item
from common.protocol import wire
from common.protocol.ledger import WEIGHTS, Entry, Ledger
from splitfill._internal import cluster_pb2 as pb
from splitfill.errors import SplitfillError, StartupError

# An update cannot be undone, so this ends the process. Its successor starts from the checkpoint, as the others have.
LOST_RACE = "Two routers changed the weights at once, and the later update does not cover the earlier one's tensors."


class Coverage(NamedTuple):
    """Which of the model's `total` tensors an update fills."""

    filled: Sequence[str]
    total: int
    # One that it leaves as it is.
    missing: str = ""
    # Halves of quantised matrices.
    unpaired: Sequence[str] = ()
    # Whether it has tensors for the layer for multi-token prediction, which the other fields do not count.
    drafts: bool = False


class LiveModel(Protocol):
    """A model whose weights and adapters can change while it serves."""

    def survey(self, items: Sequence[Item]) -> Coverage: ...
    def check(self, bundle: Bundle) -> Coverage: ...
    def load(self, bundle: Bundle) -> None: ...
    def check_adapter(self, bundle: Bundle) -> None: ...
    def load_adapter(self, bundle: Bundle) -> None: ...
    def unload_adapter(self, digest: str) -> None: ...


class RankUpdates:
    def __init__(self, thread: ModelThread, live: LiveModel) -> None:
        self._thread, self._live = thread, live
        self.bundles, self._ledger = Bundles(), Ledger()
        # Fetched for an entry that is yet to be applied, by its key.
        self._fetched: dict[str, Bundle] = {}
        self._adapters: set[str] = set()

    async def run(self, chore: pb.Chore) -> pb.Verdict:
        """Faults become verdicts. But a failed load of weights raises and ends the process: its model is half new."""
        entry = wire.read_entry(chore.entry)
        if chore.kind == pb.Chore.APPLY and entry.key == WEIGHTS:
            await self._apply(entry)
            return pb.Verdict()
        try:
            return await self._run(chore, entry) or pb.Verdict()
        except StartupError as error:
            return pb.Verdict(refusal=str(error))
        except (SplitfillError, OSError, MemoryError, RuntimeError) as error:  # torch raises RuntimeError for OOM
            return pb.Verdict(failure=str(error) or type(error).__name__)
        except Exception as error:  # it would end a follower, and make a leader look lost
            if chore.kind == pb.Chore.APPLY:
                raise
            return pb.Verdict(refusal=f"The tensors do not fit the model ({type(error).__name__}: {error}).")

    async def _run(self, chore: pb.Chore, entry: Entry) -> pb.Verdict | None:
        match chore.kind:
            case pb.Chore.SURVEY:
                items = [Item(each.name, each.dtype, each.shape) for each in chore.tensors]
                return pb.Verdict(**(await asyncio.to_thread(self._live.survey, items))._asdict())
            case pb.Chore.CHECK:
                bundle = await self.bundles.obtain(entry.bundle, chore.holders)
                if entry.key == WEIGHTS:
                    return pb.Verdict(**(await asyncio.to_thread(self._live.check, bundle))._asdict())
                await asyncio.to_thread(self._live.check_adapter, bundle)
            case pb.Chore.WITHDRAW:
                self.bundles.withdraw(entry.bundle)
            case pb.Chore.FETCH:
                self._fetched[entry.key] = await self.bundles.obtain(entry.bundle, chore.holders)
            case pb.Chore.APPLY:
                await self._apply(entry)
        return None

    async def _apply(self, entry: Entry) -> None:
        bundle, ledger = self._fetched.pop(entry.key, None), self._ledger
        if entry.key == WEIGHTS and ledger.weights.value and not entry.bundle:
            raise RuntimeError(LOST_RACE)
        if bundle and entry.bundle:
            if entry.key != WEIGHTS and bundle.digest not in self._adapters:
                await self._thread.call(partial(self._live.load_adapter, bundle))
                self._adapters.add(bundle.digest)
            elif entry.key == WEIGHTS and bundle.digest != ledger.weights.value:
                await self._thread.call(partial(self._live.load, bundle))
            self.bundles.offer(bundle)
        ledger.merge(entry)
        self.bundles.keep(ledger.bundles)
        for digest in self._adapters - ledger.bundles:
            self._adapters.remove(digest)
            await self._thread.call(partial(self._live.unload_adapter, digest))
