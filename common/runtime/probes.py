"""A worker's health port. Probes bring neither a certificate nor a secret, and ranks above 0 have no other port."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from splitfill.errors import StartupError


@asynccontextmanager
async def answering_probes(address: str | None, ready: asyncio.Event, stopping: asyncio.Event) -> AsyncIterator[None]:
    """The service "live" is up while the event loop runs, and "" while the worker takes jobs."""
    if address is None:
        yield
        return

    async def follow() -> None:
        await ready.wait()
        await states.set("", HealthCheckResponse.SERVING)
        await stopping.wait()
        await states.set("", HealthCheckResponse.NOT_SERVING)

    server, states = grpc.aio.server(options=[("grpc.so_reuseport", 0)]), health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(states, server)
    await states.set("", HealthCheckResponse.NOT_SERVING)
    await states.set("live", HealthCheckResponse.SERVING)
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"Cannot listen on {address}. Stop what uses it, or choose another --health-port.") from None
    await server.start()
    following = asyncio.create_task(follow())
    try:
        yield
    finally:
        following.cancel()
        await server.stop(None)
