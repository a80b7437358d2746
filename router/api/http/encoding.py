"""JSON that is rendered while it is sent, so that a long reply never exists whole and holds up nobody."""

import asyncio
import base64
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import orjson

_SLICE_S = 0.002
# Stands for an Array or Text until it is reached. JSON never has this byte.
_HOLE = b"\0"


@dataclass
class Array:
    """A JSON array whose elements come in runs. They may hold Arrays too. It can be encoded once."""

    runs: Iterable[list[Any]]


@dataclass
class Text:
    """A JSON string that comes in pieces. It can be encoded once."""

    pieces: Iterable[str]


def in_base64(pieces: Iterable[bytes]) -> Iterator[str]:
    rest = b""
    for piece in pieces:
        rest += piece
        whole = len(rest) - len(rest) % 3
        yield base64.b64encode(rest[:whole]).decode()
        rest = rest[whole:]
    yield base64.b64encode(rest).decode()


def encode(value: object, inside: slice = slice(None)) -> Iterator[bytes]:
    deferred: list[Array | Text] = []

    def defer(long: Array | Text) -> orjson.Fragment:
        deferred.append(long)
        return orjson.Fragment(_HOLE)

    text = orjson.dumps(value, defer, orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_NON_STR_KEYS)[inside]
    if not deferred:
        yield text
        return
    first, *rest = text.split(_HOLE)
    yield first
    for long, following in zip(deferred, rest, strict=True):
        if isinstance(long, Text):
            yield b'"'
            yield from (orjson.dumps(piece)[1:-1] for piece in long.pieces)
            yield b'"' + following
            continue
        yield b"["
        for count, run in enumerate(filter(None, long.runs)):
            yield b"," if count else b""
            yield from encode(run, slice(1, -1))
        yield b"]" + following


def encode_events(events: Iterable[object]) -> Iterator[bytes]:
    for event in events:
        yield b"data: "
        yield from encode(event)
        yield b"\n\n"


async def in_slices(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Joins what a few milliseconds render, and gives other work a turn in between."""
    ready: list[bytes] = []
    until_s = time.monotonic() + _SLICE_S
    for piece in pieces:
        ready.append(piece)
        if time.monotonic() > until_s:
            yield b"".join(ready)
            await asyncio.sleep(0)
            ready, until_s = [], time.monotonic() + _SLICE_S
    if ready:
        yield b"".join(ready)
