"""Keeps a server's queue full of rows, in bounded memory, and gives their results in order."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Generic, NamedTuple, TypeVar

from splitfill._rows import Options, Result, Row, results_of
from splitfill.client import Client
from splitfill.errors import InvalidRequestError, OverloadedError, SplitfillError

Key = TypeVar("Key")

# The rows in flight are spread over at least this many calls, so that the end of one leaves the server enough to do.
_LEAST_CALLS, _MOST_CALLS = 8, 64
_CALL_ROWS, _CALL_CHARS = 256, 1 << 15
# Past the first few, a long row counts as one for each of this many characters. A deep queue only delays results.
_FIRST_ROWS, _ROW_CHARS = 64, 512
# Results wait for those before them. This many times the rows in flight may, within the next limit.
_SLACK = 4
_HELD_BYTES = 256 << 20
# What a character of a row takes while it is held, and what each column of its tokens adds.
_CHAR_BYTES, _COLUMN_BYTES = 8, 16
# A full server is tried again after each of these.
_WAITS_S = (0.1, 0.2, 0.5, 1, 2, 4, *[8] * 15)


class Work(NamedTuple, Generic[Key]):
    key: Key
    # None passes through, with an empty result.
    row: Row | None
    chars: int


class _Call(NamedTuple, Generic[Key]):
    keys: list[Key]
    results: Future[list[Result]]
    row_chars: int
    held_bytes: int


def scored(client: Client, work: Iterable[Work[Key]], options: Options, width: int) -> Generator[tuple[Key, Result]]:
    """`width` rows are in flight. A fault of the server's is raised, so that a rerun tries those rows again."""
    call_rows = max(1, min(_CALL_ROWS, width // _LEAST_CALLS))
    char_bytes = _CHAR_BYTES + options.per_token * _COLUMN_BYTES * (2 + options.top_k)
    calls: deque[_Call[Key]] = deque()
    batch: list[Work[Key]] = []
    chars, threads = 0, ThreadPoolExecutor(_MOST_CALLS)

    def send() -> None:
        nonlocal batch, chars
        results = threads.submit(_results, client, [each.row for each in batch], options)
        row_chars = sum(each.chars for each in batch if each.row is not None)
        calls.append(_Call([each.key for each in batch], results, row_chars, chars * char_bytes))
        batch, chars = [], 0

    def is_full(running: list[_Call[Key]]) -> bool:
        if (rows := sum(len(call.keys) for call in running)) >= _FIRST_ROWS:
            rows = max(rows, sum(call.row_chars for call in running) // _ROW_CHARS)
        if len(running) >= _MOST_CALLS or rows >= width:
            return True
        held_rows, held_bytes = sum(len(call.keys) for call in calls), sum(call.held_bytes for call in calls)
        return held_rows >= _SLACK * width or (held_bytes >= _HELD_BYTES and len(calls) > 1)

    try:
        for each in work:
            batch.append(each)
            chars += each.chars
            # An idle server gets a row at once, since the next may be long in coming.
            alone = each.row is not None and "continuations" in each.row  # they are a call of their own anyway
            if calls and not (alone or calls[-1].results.done()) and len(batch) < call_rows and chars < _CALL_CHARS:
                continue
            send()
            while True:
                running = [call for call in calls if not call.results.done()]
                while calls and not (running and calls[0] is running[0]):
                    call = calls.popleft()
                    yield from zip(call.keys, call.results.result(), strict=True)
                if not is_full(running):
                    break
                wait([call.results for call in running], return_when=FIRST_COMPLETED)
        if batch:
            send()
        while calls:
            call = calls.popleft()
            yield from zip(call.keys, call.results.result(), strict=True)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # closing the client ends the calls in flight


def _results(client: Client, rows: Sequence[Row | None], options: Options) -> list[Result]:
    results = iter(_insisting(client, [row for row in rows if row is not None], options))
    return [{} if row is None else next(results) for row in rows]


def _insisting(client: Client, rows: Sequence[Row], options: Options) -> list[Result]:
    """Rows that are too much for one call go in halves."""
    waits_s = iter(_WAITS_S)
    while True:
        try:
            return results_of(client, rows, options)
        except SplitfillError as error:
            if isinstance(error, InvalidRequestError) or type(error) is SplitfillError:
                client.score_documents([], **options.arguments)  # raises, unless the rows are the cause
                if len(rows) == 1:
                    return [{"error": str(error)}]
            elif not isinstance(error, OverloadedError) or (wait_s := next(waits_s, None)) is None:
                raise
            else:
                time.sleep(wait_s)
        if half := len(rows) // 2:
            return _insisting(client, rows[:half], options) + _insisting(client, rows[half:], options)
