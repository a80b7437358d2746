"""The HTTP server and its routes."""

import asyncio
import contextlib
import math
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from router.api import open_files
from router.api.http import monitoring, server_info
from router.api.http.bodies import Body
from router.api.http.chat import Chat, ChatRequest
from router.api.http.completions import CompletionRequest, Completions
from router.api.http.connections import timed_protocol
from router.api.http.exchange import Exchange, Translate
from router.api.http.gate import FLUSH_BY_GET, Gate
from router.api.http.label_scores import LabelScoreRequest, either_form
from router.api.http.rerank import PairScoreRequest, PairScores, Rerank, RerankRequest, RerankV2Request
from router.api.http.sglang import Sglang, SglangRequest
from router.api.http.token_api import TokenApi, TokenRequest
from router.api.http.tokenizing import DetokenizeRequest, TokenizeRequest, detokenize, tokenize
from router.api.http.training import ABSENT, CHANGES, change_endpoint
from router.api.http.transport import error_response, json_response
from router.fleet import commands
from router.requests.calls import Calls
from router.updates.cluster import Updates
from splitfill._addresses import family_of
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
    app.exception_handler(SplitfillError)(_refuse)
    app.exception_handler(HTTPException)(_refuse)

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
    monitoring.add_routes(app, calls, settings)

    @app.get(FLUSH_BY_GET)
    @app.post("/flush_cache")  # SGLang's name
    @app.post("/reset_prefix_cache")  # vLLM's
    async def flush_cache() -> Response:
        await commands.flush_cache(calls.dispatcher)
        return json_response({"status": "flushed"})

    return app


async def _refuse(request: Request, error: SplitfillError | HTTPException) -> Response:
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
    listener = socket.socket(family_of(host), proto=socket.IPPROTO_TCP)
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
        # An eighth of the file descriptors is left for gRPC's clients and the workers.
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
