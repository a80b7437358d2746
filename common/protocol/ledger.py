"""What has been changed in a cluster since it started: its weights, its adapters, and whether it is paused.

A router writes an entry and sends it to every worker. A worker applies it and reports it to every router. The later
stamp wins, so all come to agree, and whoever restarts learns everything from the first peer that it meets.
"""

from typing import NamedTuple

from common.protocol.jobs import Job

WEIGHTS, PAUSE, ADAPTER = "weights", "pause", "adapter/"
# The values of PAUSE. Under WAIT, workers go on with the requests that have begun.
WAIT, KEEP, RECOMPUTE = "wait", "keep", "recompute"


class Entry(NamedTuple):
    key: str
    stamp: int = 0
    # The digest of a bundle, or the mode of a pause. Empty: the checkpoint's weights, no adapter, not paused.
    value: str = ""
    # The name that replies give these weights.
    version: str = ""
    # Whether the weights replace all of the checkpoint's.
    whole: bool = False
    # Whether choices that are being decoded go on with the KV of the weights before.
    keeps_kv: bool = False
    # An adapter that takes no new requests, and stays for those that are open.
    retired: bool = False

    @property
    def bundle(self) -> str:
        return "" if self.key == PAUSE else self.value

    @property
    def size_bytes(self) -> int:
        return 64 + len(f"{self.key}{self.value}{self.version}".encode())


class Abort(NamedTuple):
    """Workers only pass it on, so that it reaches every router."""

    nonce: str
    # Empty for all requests.
    request_ids: tuple[str, ...] = ()

    @property
    def size_bytes(self) -> int:
        return 64 + sum(4 + len(each.encode()) for each in self.request_ids)


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.weights, self.pause = Entry(WEIGHTS), ""
        # By name, without those that are unloaded.
        self.adapters: dict[str, Entry] = {}

    def __getitem__(self, key: str) -> Entry:
        return self.entries.get(key) or Entry(key)

    @property
    def frozen(self) -> bool:
        return self.pause in (KEEP, RECOMPUTE)

    @property
    def bundles(self) -> set[str]:
        return {entry.value for entry in (self.weights, *self.adapters.values()) if entry.value}

    def adapter_names(self) -> list[str]:
        """Those that a new request may choose. Any thread may ask."""
        return [name for name, entry in self.adapters.copy().items() if not entry.retired]

    def merge(self, entry: Entry) -> bool:
        """Whether it was news."""
        if entry <= self[entry.key]:
            return False
        self.entries[entry.key] = entry
        if entry.key == WEIGHTS:
            self.weights = entry
        elif entry.key == PAUSE:
            self.pause = entry.value
        elif entry.value:
            self.adapters[entry.key.removeprefix(ADAPTER)] = entry
        else:
            self.adapters.pop(entry.key.removeprefix(ADAPTER), None)
        return True

    def stamped(self, entry: Entry, now_ns: int) -> Entry:
        """The time puts it after entries that this router has not heard of yet."""
        return entry._replace(stamp=max(self[entry.key].stamp + 1, now_ns))

    def has_adapter_of(self, job: Job) -> bool:
        return not job.adapter or any(entry.value == job.adapter for entry in self.adapters.values())
