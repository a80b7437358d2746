"""What every dialect needs of HTTP: bounded JSON bodies, errors, and replies that notice a client leaving."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import orjson
from fastapi import Request, Response
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from common.links import until_one_ends
from router.calls import Call
from router.validation import MAX_BODY_BYTES
from splitfill.errors import InvalidRequestError, SplitfillError

Body = TypeVar("Body", bound=BaseModel)
_INLINE_BYTES = 1 << 16


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def error_response(status: int, message: str) -> Response:
    return json_response(_error(status, message), status, {"Retry-After": "1"} if status in (429, 503) else None)


def _error(status: int, message: str) -> dict[str, Any]:
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


async def read_body(request: Request, schema: type[Body]) -> Body:
    too_large = HTTPException(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Split it into several requests.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise InvalidRequestError("The body was cut short.") from None
    return _parse(data, schema) if len(data) <= _INLINE_BYTES else await asyncio.to_thread(_parse, data, schema)


def _parse(data: bytearray, schema: type[Body]) -> Body:
    try:
        content = orjson.loads(data.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(content, dict):
        raise InvalidRequestError("The body must be a JSON object.")
    try:
        # Clients send null for "use the default", but max_tokens gives it a meaning of its own.
        return schema.model_validate({k: v for k, v in content.items() if v is not None or k == "max_tokens"})
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        field = str(first["loc"][0])
        expected = schema.model_fields[field].description
        raise InvalidRequestError(f"{field} must be {expected}." if expected else f"{field}: {first['msg']}.") from None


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
        headers = [(b"content-type", kind), (b"cache-control", b"no-cache"), (b"x-request-id", self._call.id.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(first)
        try:
            async for piece in self._pieces:
                await write(piece)
        except SplitfillError as error:
            await write(event(_error(error.http_status, str(error))))
        await write(b"data: [DONE]\n\n" if self._events else b"", more=False)


def event(content: object) -> bytes:
    return b"data: " + orjson.dumps(content) + b"\n\n"
