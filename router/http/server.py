"""The HTTP server and its routes."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Iterator

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from router.calls import Calls
from router.http import completions
from router.http.transport import error_response, json_response
from router.placement import Peer
from splitfill.errors import SplitfillError, StartupError


def build_app(calls: Calls) -> FastAPI:
    app = FastAPI(title="Splitfill", docs_url=None, redoc_url=None, openapi_url=None)
    model, dispatcher, started = calls.model, calls.dispatcher, int(time.time())

    @app.exception_handler(SplitfillError)
    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: SplitfillError | HTTPException) -> Response:
        if isinstance(error, HTTPException):
            return error_response(error.status_code, error.detail)
        return error_response(error.http_status, str(error))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await completions.answer(calls, request)

    @app.post("/flush_cache")  # SGLang's name
    @app.post("/reset_prefix_cache")  # vLLM's
    async def flush_cache() -> Response:
        dispatcher.fleet.flush_cache()
        return json_response({"status": "flushed"})

    @app.get("/v1/models")
    async def models() -> Response:
        card = {"id": model.name, "object": "model", "created": started, "owned_by": "splitfill"}
        return json_response({"object": "list", "data": [card | {"max_model_len": model.max_model_len}]})

    @app.get("/health")  # clients take a 200 from it to mean ready
    @app.get("/ready")
    async def ready() -> Response:
        obstacle = calls.obstacle()
        return error_response(503, obstacle) if obstacle else json_response({"status": "ready"})

    @app.get("/live")
    async def live() -> Response:
        return json_response({"status": "live"})

    @app.get("/status")
    async def status() -> Response:
        return json_response(
            {
                "model": model.name,
                "ready": calls.obstacle() is None,
                "requests": dispatcher.open_requests,
                "retractions": dispatcher.retractions,
                "worker_losses": dispatcher.worker_losses,
                "workers": [_worker_status(peer) for peer in dispatcher.fleet.peers],
            }
        )

    return app


def _worker_status(peer: Peer) -> dict[str, object]:
    identity = peer.identity
    return {
        "role": peer.role,
        "address": peer.address,
        "pids": [] if peer.problem else identity.pids,
        "problem": peer.problem,
        **peer.load._asdict(),
        "kv_pages_total": identity.kv_pages,
        "kv_page_tokens": identity.page_tokens,
        "kv_bytes_per_token": identity.kv_bytes_per_token,
        "weight_version": identity.fingerprint.get("weights"),
    }


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the service handles them


@contextlib.asynccontextmanager
async def serving_http(calls: Calls, host: str, port: int, grace_s: float) -> AsyncIterator[None]:
    # asyncio turns Nagle's delay off only on sockets that name TCP as their protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
        listener.listen()
    except OSError as error:
        listener.close()
        raise StartupError(f"Cannot listen on {host} port {port}: {error.strerror}. Choose another --port.") from None
    config = uvicorn.Config(
        build_app(calls),
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=75,  # longer than clients keep idle connections, so none is closed under a request
        timeout_graceful_shutdown=int(grace_s),
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await task
