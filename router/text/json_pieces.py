"""Parses JSON within its limits, a bounded piece at a time.

A container that is longer than a piece is cut at its own commas, and orjson parses each run of elements. Lists of
integers become arrays, which take a tenth of the memory.
"""

import contextlib
import mmap
import re
import struct
from array import array
from typing import Any

import numpy as np
import orjson

from router import work
from router.requests.limits import MAX_TOKENS, within
from splitfill.errors import InvalidRequestError

PIECE_BYTES = 1 << 16
MAX_NESTING = 64
# Parsed, a string, array or object takes up to thirty times the bytes that it came in.
MAX_CONTAINERS = 1 << 20
MAX_VALUES = MAX_TOKENS + MAX_CONTAINERS
_VALUE_BYTES, _STRING_BYTES, _CONTAINER_BYTES = 40, 64, 128
# A chat template or the reply gets these as they are, so they have lists and no arrays.
_VERBATIM = ("messages", "chat_template_kwargs", "tools", "documents")
_BOM = b"\xef\xbb\xbf"
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_IS_MARK = bytes(byte in b'"[]{}' for byte in range(256))
_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int32)
_SPACE, _SCALAR = re.compile(rb"[ \t\r\n]*"), re.compile(rb"[^,\]} \t\r\n]*")
_CLOSER = {b"[": b"]", b"{": b"}"}
# A surrogate pair, as two escapes.
_LONGEST_CHARACTER = 12


def load(data: bytes | mmap.mmap, size: int, verbatim: bool = False) -> Any:
    """The value of the first `size` bytes. The pages of a mapping are given back as they are read."""
    if verbatim and size <= PIECE_BYTES:  # such as a tool call's arguments, which may nest deeper than a body
        work.spend(_VALUE_BYTES * size)
        return orjson.loads(data[:size])
    return _Parser(data, size).document(pack=not verbatim)


class _Parser:
    def __init__(self, data: bytes | mmap.mmap, size: int) -> None:
        self._data, self._size = data, size
        self._at = len(_BOM) if data[: len(_BOM)] == _BOM else 0
        self._freed = 0
        self._strings = self._containers = self._values = 0

    def document(self, pack: bool) -> Any:
        if self._size <= PIECE_BYTES:
            return self._parse(self._piece(), 0)
        value = self._value(0, pack)
        if self._next():
            raise self._invalid("unexpected content after the document")
        return value

    def _piece(self) -> bytes:
        work.check()
        if isinstance(self._data, mmap.mmap) and self._at - self._freed > 1 << 20:
            self._freed = self._at - self._at % mmap.PAGESIZE
            self._data.madvise(mmap.MADV_DONTNEED, 0, self._freed)
        return self._data[self._at : min(self._at + PIECE_BYTES, self._size)]

    def _next(self) -> bytes:
        """Skips white space. The byte after it is left unread, and is empty at the end."""
        while piece := self._piece():
            spaces = _length(_SPACE, piece)
            self._at += spaces
            if spaces < len(piece):
                return piece[spaces : spaces + 1]
        return b""

    def _expect(self, *allowed: bytes) -> bytes:
        if (found := self._next()) not in allowed:
            raise self._invalid(f"expected {' or '.join(repr(each.decode()) for each in allowed)}")
        self._at += 1
        return found

    def _value(self, depth: int, pack: bool) -> Any:
        first = self._next()
        if first == b'"':
            return self._string()
        if first in _CLOSER:
            self._at += 1
            self._count(0, 1, 0, depth + 1)
            return self._container(first, depth, pack)
        piece = self._piece()
        scalar = piece[: _length(_SCALAR, piece)]
        value = self._parse(scalar, depth)
        self._at += len(scalar)
        return value

    def _container(self, opener: bytes, depth: int, pack: bool) -> Any:
        closer, whole = _CLOSER[opener], None
        while True:
            self._next()
            piece = self._piece()
            if (end := _end_of_run(piece)) >= 0:
                run = self._parse(opener + piece[:end] + closer, depth, pack and opener == b"[")
                self._at += end
            elif opener == b"[":
                run = [self._value(depth + 1, pack)]
            else:
                if self._next() != b'"':
                    raise self._invalid("expected a key")
                key = self._string()
                self._expect(b":")
                run = {key: self._value(depth + 1, pack and key not in _VERBATIM)}
            closed = self._expect(b",", closer) == closer
            if not run and (whole is not None or not closed):
                raise self._invalid("a comma has no value beside it")
            whole = run if whole is None else _joined(whole, run)
            if closed:
                return whole
            self._count(0, 0, 1, depth)
            work.give_way()

    def _string(self) -> str:
        self._at += 1
        self._count(1, 0, 0, 0)
        parts: list[str] = []
        while True:
            piece = self._piece()
            end = _without_escapes(piece).find(b'"')
            if end < 0 and len(piece) < PIECE_BYTES:
                raise self._invalid("a string does not end")
            # A cut inside a character does not parse, so one of the next shorter ones is tried.
            for stop in [end] if end >= 0 else range(len(piece), len(piece) - _LONGEST_CHARACTER, -1):
                with contextlib.suppress(orjson.JSONDecodeError):
                    parts.append(orjson.loads(b'"%b"' % piece[:stop]))
                    break
            else:
                raise self._invalid("a string has a bad character or escape")
            self._at += stop + (end >= 0)
            work.spend(len(parts[-1]) * (2 if parts[-1].isascii() else 8))
            if end >= 0:
                if not all(map(str.isascii, parts)):  # one wide character makes all of them wide
                    work.spend(3 * sum(map(len, parts)))
                return "".join(parts)

    def _parse(self, text: bytes, depth: int, pack: bool = False) -> Any:
        """Measures the text first. Its outermost brackets, if it has any, were counted with their container."""
        if pack and (ids := _plain_ids(text)):
            self._count(0, 0, len(ids) - 1, depth + 1)
            work.spend(8 * len(ids))
            return ids
        skeleton = _without_escapes(text).translate(None, _ALL_BUT_STRUCTURE)
        outside_strings = b"".join(skeleton.split(b'"')[::2])
        brackets = outside_strings.translate(None, b",")
        strings, containers = skeleton.count(b'"') // 2, len(brackets) // 2
        commas = len(outside_strings) - len(brackets)
        nesting = depth + len(brackets)
        if nesting > MAX_NESTING:
            nesting = depth + int(_STEP[np.frombuffer(brackets, np.uint8)].cumsum().max())
        self._count(strings, max(0, containers - 1), commas, nesting)
        # Packed, true and false would become 1 and 0. Both have an "e".
        pack = pack and not strings and b"{" not in brackets and b"e" not in text
        size = (4 * len(text) if strings else 0) + _STRING_BYTES * strings + _CONTAINER_BYTES * containers
        work.spend(size + (8 if pack else _VALUE_BYTES) * commas)
        try:
            value = orjson.loads(text)
        except orjson.JSONDecodeError as error:
            raise self._invalid(error.msg, error.pos) from None
        if pack and value:
            try:
                return _packed(value) if containers == 1 else [_packed(row) for row in value]
            except (TypeError, struct.error):
                work.spend(_VALUE_BYTES * commas)
        return value

    def _count(self, strings: int, containers: int, values: int, nesting: int) -> None:
        self._strings += strings
        self._containers += containers
        self._values += values
        within("The nesting of the body", nesting, 0, MAX_NESTING)
        within("The number of strings in the body", self._strings, 0, MAX_CONTAINERS)
        within("The number of arrays and objects in the body", self._containers, 0, MAX_CONTAINERS)
        within("The number of values in the body", self._values, 0, MAX_VALUES)

    def _invalid(self, cause: str, offset: int = 0) -> InvalidRequestError:
        return InvalidRequestError(f"The body is not valid JSON in UTF-8: {cause}, near byte {self._at + offset}.")


def _plain_ids(text: bytes) -> "array[int] | None":
    """A flat list of token ids, as clients write it. Without an object for each, it is read faster."""
    text = text[1:-1] + b","
    codes = np.frombuffer(text.replace(b", ", b",") if b" " in text else text, np.uint8)
    digits, stops = codes - ord("0"), np.flatnonzero(codes == ord(","))
    if np.count_nonzero(digits > 9) > len(stops):
        return None
    starts = np.append(0, stops[:-1] + 1)
    lengths = stops - starts
    if lengths.min() < 1 or lengths.max() > 9 or ((digits.take(starts) == 0) & (lengths > 1)).any():
        return None
    ids = np.zeros(len(stops), np.int32)
    for place in range(lengths.max()):
        ids += digits.take(stops - 1 - place, mode="clip") * (lengths > place) * np.int32(10**place)
    return array("i", ids.tobytes())


def _packed(numbers: list[int]) -> "array[int]":
    return array("i", struct.pack(f"{len(numbers)}i", *numbers))  # twice as fast as from the list


def _length(pattern: re.Pattern[bytes], piece: bytes) -> int:
    match = pattern.match(piece)
    return match.end() if match else 0


def _without_escapes(text: bytes) -> bytes:
    """As long as before, with no quotes but those that begin and end strings."""
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text


def _end_of_run(piece: bytes) -> int:
    """The piece starts at an element. Where its container ends, or else has its last comma; -1 if neither is in it."""
    if not any(mark in piece for mark in b'"[]{}'):
        return piece.rfind(b",")
    piece = _without_escapes(piece)
    marks = np.flatnonzero(np.frombuffer(piece.translate(_IS_MARK), np.bool_))
    kinds = np.frombuffer(piece, np.uint8)[marks]
    outside_strings = (kinds == ord('"')).cumsum() % 2 == 0
    depths = (_STEP[kinds] * outside_strings).cumsum()
    if (ended := depths < 0).any():
        return int(marks[ended.argmax()])
    edges = np.concatenate([[0], marks, [len(piece)]])
    for gap in np.flatnonzero(np.append(True, outside_strings & (depths == 0)))[::-1]:
        if (comma := piece.rfind(b",", edges[gap], edges[gap + 1])) >= 0:
            return comma
    return -1


def _joined(whole: Any, run: Any) -> Any:
    if isinstance(whole, dict):
        whole.update(run)
        return whole
    if isinstance(whole, array) and not isinstance(run, array):
        work.spend(_VALUE_BYTES * len(whole))
        whole = [number for _, piece in work.pieces(whole) for number in piece]
    if isinstance(whole, list) and isinstance(run, array):
        work.spend(_VALUE_BYTES * len(run))
    whole.extend(run)
    return whole
