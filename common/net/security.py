"""Who may call a port: the key that it wants, and its TLS."""

import contextlib
import hmac
import logging
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from splitfill.errors import StartupError
from splitfill.settings import Settings

# Services find each other by address, so they check each other's certificates against this name.
CLUSTER_NAME = "splitfill"
WRONG_API_KEY = "The API key is missing or wrong. Send the server's --api-key as 'Authorization: Bearer KEY'."
_WRONG_SECRET = "The cluster secret is missing or wrong. Give every service the same SPLITFILL_CLUSTER_SECRET."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Guard:
    key: str | None = field(default=None, repr=False)
    refusal: str = _WRONG_SECRET
    server_tls: grpc.ServerCredentials | None = None
    channel_tls: grpc.ChannelCredentials | None = None

    def interceptors(self) -> list[Any]:
        return [_KeyCheck(self.key, self.refusal)] if self.key else []


_cluster = Guard()


def cluster_guard() -> Guard:
    return _cluster


def guard_cluster(settings: Settings) -> None:
    """From now on, every link of this process to another service has these settings' secret and TLS."""
    global _cluster
    _cluster = Guard(settings.cluster_secret)
    if settings.cluster_tls_cert and settings.cluster_tls_key and settings.cluster_tls_ca:
        files = settings.cluster_tls_cert, settings.cluster_tls_key, settings.cluster_tls_ca
        with _usable("--cluster-tls-cert, --cluster-tls-key and --cluster-tls-ca", f" for the name {CLUSTER_NAME!r}"):
            _shake_hands(*files)
            cert, key, ca = (Path(file).read_bytes() for file in files)
        server_tls = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=True)
        _cluster = Guard(_cluster.key, _WRONG_SECRET, server_tls, grpc.ssl_channel_credentials(ca, key, cert))


def public_guard(settings: Settings) -> Guard:
    tls = None
    if settings.tls_cert and settings.tls_key:
        with _usable("--tls-cert and --tls-key"):
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, "")
            pair = Path(settings.tls_key).read_bytes(), Path(settings.tls_cert).read_bytes()
        tls = grpc.ssl_server_credentials([pair])
    return Guard(settings.api_key, WRONG_API_KEY, tls)


def presents(authorization: str | bytes, key: str) -> bool:
    scheme, _, given = (authorization.encode() if isinstance(authorization, str) else authorization).partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), key.encode())


class _KeyCheck(grpc.aio.ServerInterceptor):
    def __init__(self, key: str, refusal: str) -> None:
        self._key, self._refusal = key, refusal
        self._warned = False

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        authorization = dict(details.invocation_metadata).get("authorization", "")
        if details.method.startswith("/grpc.health.v1.Health/") or presents(authorization, self._key):
            return await continuation(details)
        if not self._warned:  # a misconfigured peer tries again many times a second
            self._warned = True
            logger.warning("Refused a call. %s", self._refusal)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, _: Any, context: Any) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, self._refusal)


@contextlib.contextmanager
def _usable(flags: str, name: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(
            f"Cannot use {flags}: {error}. Give PEM files: a valid certificate{name}, and its key without a password."
        ) from None


def _shake_hands(cert: str, key: str, ca: str) -> None:
    """With itself, in memory. Between services, a bad certificate would only show as links that never come up."""
    there, back, ends = ssl.MemoryBIO(), ssl.MemoryBIO(), []
    for protocol, pipes in ((ssl.PROTOCOL_TLS_CLIENT, (back, there)), (ssl.PROTOCOL_TLS_SERVER, (there, back))):
        context = ssl.SSLContext(protocol)
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(ca)
        context.load_cert_chain(cert, key, "")
        serving = protocol == ssl.PROTOCOL_TLS_SERVER
        ends.append(context.wrap_bio(*pipes, serving, None if serving else CLUSTER_NAME))
    for end in 3 * ends:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
