"""What every dialect needs of HTTP: errors, and replies that notice a client leaving."""

from collections.abc import AsyncIterator
from typing import Any

import orjson
from fastapi import Response
from starlette.types import Receive, Scope, Send

from common.net.links import until_one_ends
from router.api.http.encoding import encode_events
from router.requests.calls import Call
from splitfill.errors import SplitfillError

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def error_response(status: int, message: str) -> Response:
    return json_response(_error(status, message), status, _ERROR_HEADERS.get(status))


def _error(status: int, message: str) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


class CallResponse(Response):
    """Sends a call's reply: as server-sent events, or as the pieces of one JSON document.

    Nothing is sent before the first piece is ready, so an early failure gets its own status.
    """

    def __init__(self, call: Call, pieces: AsyncIterator[bytes], events: bool) -> None:
        self._call, self._pieces, self._events = call, pieces, events
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        try:
            await until_one_ends(self._send(scope, receive, send), until_client_leaves())
        finally:
            self._call.close()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        try:
            first = await anext(self._pieces)
        except SplitfillError as error:
            await error_response(error.http_status, str(error))(scope, receive, send)
            return
        kind = b"text/event-stream; charset=utf-8" if self._events else b"application/json"
        headers = [(b"content-type", kind), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(first)
        try:
            async for piece in self._pieces:
                await write(piece)
        except SplitfillError as error:
            await write(b"".join(encode_events([_error(error.http_status, str(error))])))
        await write(b"data: [DONE]\n\n" if self._events else b"", more=False)
