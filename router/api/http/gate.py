"""What every HTTP request passes first: it gets an id, and its API key is checked."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from common.net.security import WRONG_API_KEY, presents
from router.api.http.transport import error_response
from router.requests.calls import request_id

PROBES = ("/health", "/ready", "/live")


class Gate:
    """Plain ASGI, since Starlette's BaseHTTPMiddleware would hide a client's leaving."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._api_key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        state = scope["state"] = {"request_id": request_id(headers.get(b"x-request-id", b"").decode("latin-1"))}

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", state["request_id"].encode())]
            await send(message)

        admitted = (
            not self._api_key or scope["path"] in PROBES or presents(headers.get(b"authorization", b""), self._api_key)
        )
        await (self._app if admitted else error_response(401, WRONG_API_KEY))(scope, receive, send_with_id)
