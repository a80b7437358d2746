"""What every HTTP request passes first: it gets an id, and its origin and API key are checked."""

import re

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from common.net.security import WRONG_API_KEY, presents
from router.api.http.transport import error_response
from router.requests.calls import request_id
from splitfill.settings import Settings

PROBES = ("/health", "/health_generate", "/ready", "/live")
# The one GET that changes something. SGLang's clients send it.
FLUSH_BY_GET = "/flush_cache"
# Hosts that DNS rebinding cannot point at this server.
_FIXED_HOST = re.compile(r"(localhost|[0-9.]+|\[[0-9a-f:.]+\])(:\d+)?")


class Gate:
    """Plain ASGI, since Starlette's BaseHTTPMiddleware would hide a client's leaving."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._api_key, self._origins = app, settings.api_key, settings.origins
        self._admit: ASGIApp = self._check_key
        if self._origins:  # before the key, which a preflight does not have
            shown = ["X-Request-Id", "Retry-After"]
            self._admit = CORSMiddleware(self._check_key, self._origins, ["*"], ["*"], expose_headers=shown)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        state = scope["state"] = {"request_id": request_id(headers.get(b"x-request-id", b"").decode("latin-1"))}

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", state["request_id"].encode())]
            await send(message)

        app = self._admit
        if page := self._foreign_page(headers, scope["path"]):
            app = error_response(403, f"Requests from {page} are refused. To allow a page, see --allowed-origins.")
        await app(scope, receive, send_with_id)

    async def _check_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        admitted = (
            not self._api_key
            or scope["path"] in PROBES
            or presents(dict(scope["headers"]).get(b"authorization", b""), self._api_key)
        )
        await (self._app if admitted else error_response(401, WRONG_API_KEY))(scope, receive, send)

    def _foreign_page(self, headers: dict[bytes, bytes], path: str) -> str | None:
        """Only browsers send these headers, and a page cannot change them."""
        if "*" in self._origins:
            return None
        if b"origin" not in headers:  # an image or a frame names no origin; a link that the user follows is let in
            foreign = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
            is_link = headers.get(b"sec-fetch-dest") == b"document" and path != FLUSH_BY_GET
            return "another site's page" if foreign and not is_link else None
        origin, host = headers[b"origin"].decode("latin-1"), headers.get(b"host", b"").decode("latin-1")
        # Our own /docs. A page under DNS rebinding looks the same, so without a key only fixed hosts count.
        own = origin.partition("://")[2] == host and (self._api_key or _FIXED_HOST.fullmatch(host))
        return None if own or origin in self._origins else f"the web page at {origin[:200]!r}"
