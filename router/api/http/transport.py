"""What every dialect needs of HTTP: errors, and replies in pieces."""

from collections.abc import AsyncIterator
from typing import Any

import orjson
from fastapi import Response
from starlette.types import Send

from router.api.http.encoding import encode_events
from splitfill.errors import SplitfillError

# The client has --stall-timeout to read this much.
_WRITE_BYTES = 256 << 10
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def error_response(
    status: int, message: str, code: str | None = None, beside: dict[str, Any] | None = None
) -> Response:
    return json_response(_error(status, message, code) | (beside or {}), status, _ERROR_HEADERS.get(status))


def _error(status: int, message: str, code: str | None) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code or status}}


async def send_reply(send: Send, first: bytes, rest: AsyncIterator[bytes], events: bool) -> None:
    """As server-sent events, or as the pieces of one JSON document. Each write waits until the last has left."""

    async def write(data: bytes) -> None:
        for start in range(0, len(data), _WRITE_BYTES):
            await send({"type": "http.response.body", "body": data[start : start + _WRITE_BYTES], "more_body": True})

    kind = b"text/event-stream; charset=utf-8" if events else b"application/json"
    headers = [(b"content-type", kind), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await write(first)
    try:
        async for piece in rest:
            await write(piece)
    except SplitfillError as error:
        await write(b"".join(encode_events([_error(error.http_status, str(error), error.code)])))
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n" if events else b""})
