"""Reaches a server: the one at --url, or one that is started for --model."""

import json
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.client import HTTPException
from typing import Any
from urllib.parse import SplitResult, urlsplit

from splitfill._addresses import is_loopback, join_address
from splitfill._cli.terminal import stderr
from splitfill._launch.local import LocalCluster
from splitfill.client import Client
from splitfill.errors import AuthenticationError, InvalidRequestError, UnavailableError
from splitfill.settings import Settings, check_key

_DEFAULT_URL = "http://127.0.0.1:8000"
_TIMEOUT_S = 10


@contextmanager
def connected(
    url: str | None, model: str | None, api_key: str | None, tls_ca: str | None, **flags: Any
) -> Iterator[Client]:
    """`flags` are settings for the server that `model` starts."""
    with ExitStack() as stack:
        if model and url:
            raise InvalidRequestError("--url names a running server, and --model starts one. Give only one of them.")
        if model:
            with stderr.status("Starting the model ..."):
                cluster = stack.enter_context(LocalCluster(Settings(model, grpc_port=0, http=False, **flags)))
            address, tls = cluster.grpc_address, False
        else:
            address, tls = _grpc_address(url, api_key, tls_ca)
        yield stack.enter_context(Client(address, api_key=api_key, tls=tls, tls_ca=tls_ca if tls else None))


def fetch_status(url: str | None, api_key: str | None, tls_ca: str | None) -> dict[str, Any]:
    parts = _split(url)
    if not parts.scheme.startswith("http"):
        raise InvalidRequestError(f"The status is served over HTTP. Give a --url such as {_DEFAULT_URL}.")
    check_key("--api-key", api_key, InvalidRequestError)
    # OpenAI's clients are given a URL that ends in /v1, and people paste that.
    root = f"{parts.scheme}://{parts.netloc}{parts.path.partition('/v1')[0].rstrip('/')}"
    request = urllib.request.Request(f"{root}/status")
    if api_key:
        request.add_unredirected_header("Authorization", f"Bearer {api_key}")
    context = ssl.create_default_context(cafile=tls_ca) if parts.scheme == "https" else None
    proxies = urllib.request.ProxyHandler({} if is_loopback(parts.hostname or "") else None)
    opener = urllib.request.build_opener(proxies, urllib.request.HTTPSHandler(context=context))
    try:
        with opener.open(request, timeout=_TIMEOUT_S) as reply:
            status = json.load(reply)
    except (OSError, HTTPException, ValueError) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code == 401:
            raise AuthenticationError(f"{root} wants its API key. Set SPLITFILL_API_KEY or --api-key.") from None
        cause = getattr(error, "reason", error)
        remedy = "Start one with `splitfill serve MODEL`, or check --url."
        if isinstance(cause, ssl.SSLCertVerificationError):
            remedy = "If its certificate is from your own authority, give --tls-ca."
        raise UnavailableError(f"No Splitfill server answers at {root} ({cause}). {remedy}") from None
    if not (isinstance(status, dict) and "grpc_port" in status):
        raise UnavailableError(f"The server at {root} is not Splitfill. Check --url.")
    return status


def _grpc_address(url: str | None, api_key: str | None, tls_ca: str | None) -> tuple[str, bool]:
    parts = _split(url)
    if parts.scheme.startswith("grpc"):
        return parts.netloc, parts.scheme == "grpcs"
    status = fetch_status(url, api_key, tls_ca)
    return join_address(parts.hostname or "", status["grpc_port"]), status["grpc_tls"]


def _split(url: str | None) -> SplitResult:
    try:
        parts = urlsplit(url or _DEFAULT_URL)
        if parts.scheme in ("http", "https", "grpc", "grpcs") and parts.hostname:
            return parts
    except ValueError:
        pass
    raise InvalidRequestError(f"--url is {url!r}. Write it as http://HOST:PORT, or grpc://HOST:PORT for the gRPC port.")
