"""A bundle is an update's tensors in one file: their bytes end to end, then an index, then the index's length.

The file has no name, so it goes with the last process that holds it, however that ends. The processes of one machine
open each other's through /proc. Others copy it over gRPC.
"""

import asyncio
import hashlib
import json
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from common.net.links import LINK_ERRORS, connect, describe, heard
from common.protocol.messages import FRAME_BYTES
from splitfill._internal import cluster_pb2 as pb
from splitfill._internal.cluster_pb2_grpc import BundlesServicer, BundlesStub
from splitfill.errors import UnavailableError

_LENGTH_BYTES = 8
# Bundles that are kept between their check and the entry that names them.
_CANDIDATES = 2


class Item(NamedTuple):
    """One tensor."""

    name: str
    # torch's name for it.
    dtype: str
    shape: Sequence[int]
    offset: int = 0
    size: int = 0


class Index(NamedTuple):
    # A later one overrides an earlier one that fills the same parameter.
    items: list[Item]
    # An adapter's adapter_config.json.
    config: dict[str, Any]


class Bundle:
    def __init__(self, digest: str, descriptor: int) -> None:
        """It owns the descriptor."""
        self.digest, self.descriptor, self.size = digest, descriptor, os.fstat(descriptor).st_size
        self.path = Path(f"/dev/fd/{descriptor}")
        weakref.finalize(self, os.close, descriptor)

    def index(self) -> Index:
        end = self.size - _LENGTH_BYTES
        length = int.from_bytes(os.pread(self.descriptor, _LENGTH_BYTES, end), "little")
        items, config = json.loads(os.pread(self.descriptor, length, end - length))
        return Index([Item(*item) for item in items], config)


def pieces(descriptor: int, offset: int, size: int) -> Iterator[bytes]:
    for start in range(offset, offset + size, FRAME_BYTES):
        yield os.pread(descriptor, min(FRAME_BYTES, offset + size - start), start)


class BundleWriter:
    """Its methods block."""

    def __init__(self) -> None:
        self.items: list[Item] = []
        self.size, self._hash = 0, hashlib.sha256()
        with _writing():
            self._file = tempfile.TemporaryFile(prefix="splitfill-update-")  # noqa: SIM115 (closed with the writer)
        weakref.finalize(self, _discard, self._file)

    def begin(self, item: Item) -> None:
        """Its `size` bytes are written next."""
        self.items.append(item._replace(offset=self.size))

    def write(self, data: bytes) -> None:
        self._hash.update(data)
        self.size += len(data)
        with _writing():
            self._file.write(data)

    def copy(self, item: Item, descriptor: int) -> None:
        self.begin(item)
        for piece in pieces(descriptor, item.offset, item.size):
            self.write(piece)

    def finish(self, config: dict[str, Any] | None = None) -> Bundle:
        index = json.dumps([self.items, config or {}]).encode()
        self.write(index + len(index).to_bytes(_LENGTH_BYTES, "little"))
        return self.seal()

    def seal(self) -> Bundle:
        with _writing():
            self._file.flush()
        return Bundle(self._hash.hexdigest()[:16], os.dup(self._file.fileno()))


class Bundles(BundlesServicer):
    """The bundles that this process holds, and hands to its peers."""

    def __init__(self) -> None:
        self._kept: dict[str, Bundle] = {}
        self._candidates: deque[Bundle] = deque(maxlen=_CANDIDATES)

    def find(self, digest: str) -> Bundle | None:
        return self._kept.get(digest) or next((each for each in self._candidates if each.digest == digest), None)

    def offer(self, bundle: Bundle) -> None:
        if not self.find(bundle.digest):
            self._candidates.append(bundle)

    def withdraw(self, digest: str) -> None:
        self._candidates = deque((each for each in self._candidates if each.digest != digest), _CANDIDATES)

    def keep(self, digests: Collection[str]) -> None:
        """In place of those that were kept before."""
        self._kept = {digest: bundle for digest in digests if (bundle := self.find(digest))}
        for digest in digests:
            self.withdraw(digest)

    async def obtain(self, digest: str, holders: Sequence[str]) -> Bundle:
        if bundle := self.find(digest):
            return bundle
        failures = []
        for address in holders:
            try:
                self.offer(bundle := await _fetch(digest, address))
                return bundle
            except LINK_ERRORS as error:
                failures.append(f"{address}: {describe(error)[:200]}")
        raise UnavailableError(f"No router or worker could supply the tensors ({'; '.join(failures[:4])}).")

    async def Fetch(self, request: pb.BundleRequest, context: Any) -> None:  # type: ignore[override]
        if not (bundle := self.find(request.digest)):
            await context.abort(grpc.StatusCode.NOT_FOUND, "it does not have them")
            return
        with suppress(*LINK_ERRORS):  # a peer on this machine leaves after the first message
            path = f"/proc/{os.getpid()}/fd/{bundle.descriptor}"
            await context.write(pb.BundlePiece(path=path, stat=_stat(bundle.descriptor), size=bundle.size))
            data = pieces(bundle.descriptor, 0, bundle.size)
            while piece := await asyncio.to_thread(next, data, b""):
                await context.write(pb.BundlePiece(data=piece))


async def _fetch(digest: str, address: str) -> Bundle:
    async with connect(address) as channel:
        stream = heard(BundlesStub(channel).Fetch(pb.BundleRequest(digest=digest)))
        first = await anext(stream)
        if bundle := _open_local(digest, first):
            return bundle
        writer = BundleWriter()
        while writer.size < first.size:
            await asyncio.to_thread(writer.write, (await anext(stream)).data)
    if (bundle := writer.seal()).digest != digest:
        raise ConnectionError("its copy is damaged")
    return bundle


def _open_local(digest: str, place: pb.BundlePiece) -> Bundle | None:
    """On another machine the same path is some other file, or none."""
    with suppress(OSError):
        if _stat(place.path) == place.stat:
            bundle = Bundle(digest, os.open(place.path, os.O_RDONLY))
            return bundle if _stat(bundle.descriptor) == place.stat else None
    return None


def _stat(file: str | int) -> str:
    stat = os.stat(file)
    return f"{stat.st_dev} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns}"


def _discard(file: Any) -> None:
    with suppress(OSError):  # a full disk fails again as the buffer is flushed
        file.close()


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(
            f"Cannot write the update to {tempfile.gettempdir()}: {error.strerror}. Point TMPDIR at a disk with room."
        ) from None
