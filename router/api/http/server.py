"""The HTTP server and its routes."""

import asyncio
import contextlib
import math
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from common.protocol.ledger import WEIGHTS
from router.api import open_files
from router.api.http import server_info
from router.api.http.bodies import Body
from router.api.http.chat import Chat, ChatRequest
from router.api.http.completions import CompletionRequest, Completions
from router.api.http.connections import timed_protocol
from router.api.http.exchange import Exchange, Translate
from router.api.http.gate import FLUSH_BY_GET, Gate
from router.api.http.label_scores import LabelScoreRequest, either_form
from router.api.http.metrics import Metrics
from router.api.http.rerank import PairScoreRequest, PairScores, Rerank, RerankRequest, RerankV2Request
from router.api.http.sglang import Sglang, SglangRequest
from router.api.http.token_api import TokenApi, TokenRequest
from router.api.http.tokenizing import DetokenizeRequest, TokenizeRequest, detokenize, tokenize
from router.api.http.training import ABSENT, CHANGES, change_endpoint
from router.api.http.transport import error_response, json_response
from router.fleet import commands
from router.fleet.placement import Fleet, Peer
from router.requests.calls import Calls
from router.updates.cluster import Updates
from splitfill.errors import SplitfillError, StartupError
from splitfill.settings import Settings

_ROUTES: list[tuple[str, str, type[Body], Translate]] = [
    ("/v1/completions", "Score or continue prompts (OpenAI, vLLM)", CompletionRequest, Completions),
    ("/v1/chat/completions", "Answer messages (OpenAI, vLLM)", ChatRequest, Chat),
    ("/inference/v1/generate", "Token ids in and out (vLLM)", TokenRequest, TokenApi),
    ("/generate", "Score or continue prompts (SGLang)", SglangRequest, Sglang),
    ("/v1/score", "Score labels after a query and each item (SGLang), or as /score", LabelScoreRequest, either_form),
    ("/score", "The relevance of pairs of texts (vLLM)", PairScoreRequest, PairScores),
    ("/rerank", "Order documents by relevance (Jina, vLLM)", RerankRequest, Rerank),
    ("/v1/rerank", "Order documents by relevance (Cohere, Jina, vLLM)", RerankRequest, Rerank),
    ("/v2/rerank", "Order documents by relevance (Cohere)", RerankV2Request, Rerank),
    ("/tokenize", "Text or messages to token ids (vLLM)", TokenizeRequest, tokenize),
    ("/detokenize", "Token ids to text (vLLM)", DetokenizeRequest, detokenize),
]
_SCHEMAS = "#/components/schemas/{model}"


def build_app(calls: Calls, updates: Updates | None, settings: Settings) -> FastAPI:
    app = FastAPI(title="Splitfill", redoc_url=None)
    with contextlib.suppress(PackageNotFoundError):
        app.version = version("splitfill")
    app.add_middleware(Gate, settings=settings)
    model, dispatcher, started = calls.model, calls.dispatcher, int(time.time())

    @app.exception_handler(SplitfillError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: SplitfillError | HTTPException) -> Response:
        if isinstance(error, SplitfillError):
            return error_response(error.http_status, str(error), error.code)
        message, path = error.detail, request.scope["path"][:200]
        if allowed := (error.headers or {}).get("Allow"):
            message = f"{path} takes {allowed}, not {request.method}."
        elif path in ABSENT:
            message = f"There is no route {path}. {ABSENT[path]}"
        elif "endpoint" not in request.scope:
            message = f"There is no route {path}. /docs lists the routes; OpenAI's clients need a URL that ends in /v1."
        response = error_response(error.status_code, message)
        response.headers.update(error.headers or {})
        return response

    posts = [
        (path, about, body, _endpoint(calls, body, translate, settings)) for path, about, body, translate in _ROUTES
    ]
    if updates:
        posts += [
            (path, about, body, change_endpoint(updates, body, settings.stall_timeout)) for path, about, body in CHANGES
        ]
    for path, summary, schema, endpoint in posts:
        content = {"application/json": {"schema": {"$ref": _SCHEMAS.format(model=schema.__name__)}}}
        app.post(path, summary=summary, openapi_extra={"requestBody": {"required": True, "content": content}})(endpoint)
    app.openapi = partial(_with_schemas, app.openapi, [each[2] for each in posts])  # type: ignore[method-assign]
    server_info.add_routes(app, calls, settings)

    @app.get(FLUSH_BY_GET)
    @app.post("/flush_cache")  # SGLang's name
    @app.post("/reset_prefix_cache")  # vLLM's
    async def flush_cache() -> Response:
        await commands.flush_cache(dispatcher)
        return json_response({"status": "flushed"})

    def card(adapter: str) -> dict[str, object]:
        names = {"id": adapter or model.name, "parent": model.name if adapter else None}
        return names | {
            "root": None if adapter else settings.model,
            "object": "model",
            "created": started,
            "owned_by": "splitfill",
            "max_model_len": model.max_model_len,
        }

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card(adapter) for adapter in ("", *sorted(model.adapters()))]})

    @app.get("/v1/models/{name:path}")
    async def model_card(request: Request) -> Response:
        return json_response(card(model.adapter(request.path_params["name"])))

    @app.get("/get_model_info")  # SGLang's, under its older and its present name
    @app.get("/model_info")
    async def model_info() -> Response:
        return json_response(
            {
                "model_path": settings.model,
                "served_model_name": model.name,
                "tokenizer_path": settings.model,
                "is_generation": True,
                "preferred_sampling_params": None,
                "weight_version": dispatcher.fleet.weight_version,
                "has_image_understanding": False,
                "has_audio_understanding": False,
            }
        )

    @app.get("/get_weight_version")  # SGLang's
    @app.get("/weight_info")  # vLLM's
    async def weight_version() -> Response:
        return json_response({"weight_version": dispatcher.fleet.weight_version})

    @app.get("/is_paused")  # vLLM's
    async def is_paused() -> Response:
        return json_response({"is_paused": bool(dispatcher.fleet.ledger.pause)})

    @app.get("/health")  # clients take a 200 from it to mean ready
    @app.get("/health_generate")  # SGLang's
    @app.get("/ready")
    async def ready() -> Response:
        obstacle = calls.obstacle()
        return error_response(503, obstacle) if obstacle else json_response({"status": "ready"})

    @app.get("/live")
    async def live() -> Response:
        return json_response({"status": "live"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(Metrics(calls)), media_type=CONTENT_TYPE_LATEST)

    @app.get("/status")
    async def status() -> Response:
        return json_response(
            {
                "model": model.name,
                "ready": calls.obstacle() is None,
                "paused": dispatcher.fleet.ledger.pause or None,
                "weight_version": dispatcher.fleet.weight_version,
                "requests": dispatcher.open_requests,
                "grpc_port": settings.grpc_port,
                "grpc_tls": bool(settings.tls_cert),
                "prompt_tokens": calls.statistics.prompt_tokens,
                "cached_tokens": calls.statistics.cached_tokens,
                "output_tokens": calls.statistics.output_tokens,
                "kv_transfer_bytes": dispatcher.kv_transfer_bytes,
                "kv_saved_bytes": dispatcher.kv_saved_bytes,
                "retractions": dispatcher.retractions,
                "worker_losses": dispatcher.worker_losses,
                "workers": [_worker_status(peer, dispatcher.fleet) for peer in dispatcher.fleet.peers],
            }
        )

    return app


def _endpoint(calls: Calls, schema: type[Body], translate: Translate, settings: Settings) -> Callable[..., Any]:
    async def answer() -> Response:
        return Exchange(calls, schema, translate, settings.stall_timeout)

    return answer


def _with_schemas(describe: Callable[[], dict[str, Any]], bodies: list[type[Body]]) -> dict[str, Any]:
    """FastAPI does not parse the bodies, so it does not know them."""
    _, schemas = models_json_schema([(schema, "validation") for schema in bodies], ref_template=_SCHEMAS)
    key = {"apiKey": {"type": "http", "scheme": "bearer"}}
    components = {"schemas": schemas["$defs"], "securitySchemes": key}
    return describe() | {"components": components, "security": [{}, {"apiKey": []}]}


def _worker_status(peer: Peer, fleet: Fleet) -> dict[str, object]:
    identity = peer.identity
    return {
        "role": peer.role,
        "address": peer.address,
        "pids": [] if peer.problem else identity.pids,
        "problem": peer.problem or peer.load.update_error or None,
        **{name: value for name, value in peer.load._asdict().items() if name not in ("update_error", "failed_stamp")},
        "kv_pages_total": identity.kv_pages,
        "kv_page_tokens": identity.page_tokens,
        "kv_bytes_per_token": identity.kv_bytes_per_token,
        "weight_version": None if WEIGHTS in peer.behind else fleet.version_on(peer) or None,
    }


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the service handles them


@contextlib.asynccontextmanager
async def serving_http(
    calls: Calls, updates: Updates | None, settings: Settings, grace_s: float
) -> AsyncIterator[None]:
    host, port = settings.host, settings.port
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
        build_app(calls, updates, settings),
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        # The other files are for gRPC's clients and the workers.
        http=timed_protocol(settings, most_connections=open_files.limit() * 7 // 8),
        ws="none",
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=math.ceil(settings.idle_timeout),
        timeout_graceful_shutdown=int(grace_s),
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await task
