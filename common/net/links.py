"""Long-lived gRPC streams between services: channels, servers, outboxes and heartbeats."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from common.net import security
from common.net.timeouts import AwakeTimeout
from common.protocol.messages import FRAME_BYTES
from splitfill._channels import open_async_channel
from splitfill._launch.child import SILENCE_LIMIT_S
from splitfill.errors import StartupError

Item = TypeVar("Item")
Incoming = TypeVar("Incoming", covariant=True)

HEARTBEAT_S = 0.5
# A scheduler skips the jobs of a peer that has this much unsent.
CONGESTION_BYTES = 64 << 20
# A plan can carry several jobs with named ids for every position.
_LARGEST_MESSAGE = [("grpc.max_receive_message_length", -1)]
_CHANNEL_OPTIONS = [
    *_LARGEST_MESSAGE,
    ("grpc.use_local_subchannel_pool", 1),  # a connection of its own, so bulk KV delays nothing else
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
]
LINK_ERRORS = (grpc.RpcError, grpc.aio.BaseError, ConnectionError, TimeoutError, asyncio.InvalidStateError)


def connect(address: str, more_options: Sequence[tuple[str, int]] = ()) -> grpc.aio.Channel:
    guard = security.cluster_guard()
    named = [("grpc.ssl_target_name_override", security.CLUSTER_NAME)] if guard.channel_tls else []
    return open_async_channel(address, guard.key, guard.channel_tls, [*_CHANNEL_OPTIONS, *more_options, *named])


def new_server(
    options: Sequence[tuple[str, int]] = _LARGEST_MESSAGE, guard: security.Guard | None = None
) -> grpc.aio.Server:
    """Without a guard of its own, here and in `listening`, a server has the cluster's."""
    interceptors = (guard or security.cluster_guard()).interceptors()
    # gRPC would otherwise let two servers share a port.
    return grpc.aio.server(options=[("grpc.so_reuseport", 0), *options], interceptors=interceptors)


class Listener(NamedTuple):
    port: int
    health: health.aio.HealthServicer


@asynccontextmanager
async def listening(
    server: grpc.aio.Server, address: str, guard: security.Guard | None = None
) -> AsyncIterator[Listener]:
    """Serves, with standard health checks, until the block ends."""
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    try:
        if tls := (guard or security.cluster_guard()).server_tls:
            port = server.add_secure_port(address, tls)
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"Cannot listen on {address}. Stop what uses it, or choose another port.") from None
    await server.start()
    try:
        yield Listener(port, health_service)
    finally:
        await server.stop(None)


async def until_one_ends(*coroutines: Coroutine[Any, Any, Any]) -> None:
    """Runs them together. The first to return or raise ends the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for error in [task.exception() for task in tasks if task in done and not task.cancelled()]:
            if error:
                raise error
    finally:
        for task in tasks:
            task.cancel()


class Outbox(Generic[Item]):
    """Putting never waits. What piles up while a message is on its way leaves as one batch.

    Calls `on_relief` whenever it stops being congested, so whoever holds work back needs no polling.
    """

    def __init__(
        self,
        on_relief: Callable[[], None] = lambda: None,
        congestion_bytes: int | None = None,
        batch_bytes: int = FRAME_BYTES,
    ) -> None:
        self.unsent_bytes = 0
        self._on_relief, self._batch_bytes = on_relief, batch_bytes
        self._congestion_bytes = congestion_bytes or CONGESTION_BYTES
        self._items: deque[tuple[Item, int]] = deque()
        self._wake = asyncio.Event()

    @property
    def congested(self) -> bool:
        return self.unsent_bytes > self._congestion_bytes

    def put(self, item: Item, size_bytes: int = 64) -> None:
        self._items.append((item, size_bytes))
        self.unsent_bytes += size_bytes
        self._wake.set()

    def unsent(self) -> list[Item]:
        return [item for item, _ in self._items]

    def wake(self) -> None:
        """Sends the next heartbeat now."""
        self._wake.set()

    async def take(self) -> list[Item]:
        """The next message's worth; an empty list when a heartbeat is due."""
        if not self._items and not self._wake.is_set():
            heartbeat = asyncio.get_running_loop().call_later(HEARTBEAT_S, self._wake.set)
            await self._wake.wait()
            heartbeat.cancel()
        return self.take_nowait()

    def take_nowait(self) -> list[Item]:
        self._wake.clear()
        batch: list[Item] = []
        size = 0
        while self._items and (not batch or size + self._items[0][1] <= self._batch_bytes):
            item, item_size = self._items.popleft()
            batch.append(item)
            size += item_size
        was_congested = self.congested
        self.unsent_bytes -= size
        if was_congested and not self.congested:
            self._on_relief()
        return batch


class _Readable(Protocol[Incoming]):
    async def read(self) -> Incoming: ...


async def heard(stream: _Readable[Item]) -> AsyncIterator[Any]:
    """A stream's messages. Raises ConnectionError when it ends, and when its peer falls silent."""
    while True:
        try:
            async with AwakeTimeout(SILENCE_LIMIT_S):
                message = await stream.read()
        except TimeoutError:
            raise ConnectionError(f"no heartbeat for {SILENCE_LIMIT_S:.0f} s") from None
        if message is grpc.aio.EOF:
            raise ConnectionError("the stream ended")
        yield message


def describe(error: BaseException) -> str:
    return str(error.details() if isinstance(error, grpc.aio.AioRpcError) else error) or type(error).__name__
