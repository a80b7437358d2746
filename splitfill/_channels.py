"""gRPC channels that present a key and may use TLS, for clients and between services."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from splitfill._addresses import is_loopback, split_address
from splitfill.errors import InvalidRequestError
from splitfill.settings import check_key

_CALL_KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")


def client_tls(tls: bool, ca_file: str | None) -> grpc.ChannelCredentials | None:
    if ca_file:
        return grpc.ssl_channel_credentials(Path(ca_file).read_bytes())
    return grpc.ssl_channel_credentials() if tls else None


def open_channel(address: str, key: str | None, tls: grpc.ChannelCredentials | None) -> grpc.Channel:
    options = _proxy_options(address)
    channel = grpc.secure_channel(address, tls, options) if tls else grpc.insecure_channel(address, options)
    _present(channel, key)
    return channel


def open_async_channel(
    address: str, key: str | None, tls: grpc.ChannelCredentials | None, options: Sequence[tuple[str, Any]] = ()
) -> grpc.aio.Channel:
    options = [*options, *_proxy_options(address)]
    channel = grpc.aio.secure_channel(address, tls, options) if tls else grpc.aio.insecure_channel(address, options)
    _present(channel, key)
    return channel


def _proxy_options(address: str) -> list[tuple[str, Any]]:
    """gRPC would send even loopback traffic to the environment's proxy, whose loopback is another machine's."""
    try:
        host, _ = split_address(re.sub(r"^(dns|ipv4|ipv6):/*", "", address), default_port=443)
    except ValueError:
        return []
    return [("grpc.enable_http_proxy", 0)] if is_loopback(host) else []


def _present(channel: object, key: str | None) -> None:
    """gRPC's call credentials need TLS, and its interceptors put a queue in the way of every streamed message."""
    if not key:
        return
    check_key("The API key", key, InvalidRequestError)

    def with_key(make_method: Any, *arguments: Any, **named: Any) -> Any:
        return partial(make_method(*arguments, **named), metadata=(("authorization", f"Bearer {key}"),))

    for kind in _CALL_KINDS:
        setattr(channel, kind, partial(with_key, getattr(channel, kind)))
