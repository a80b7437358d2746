"""Reads a request's released results as the parts of a reply, with their text."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from common.protocol.assembly import Assembler
from common.protocol.jobs import PROMPT
from common.protocol.masks import masks_of, size_of
from common.protocol.records import Records, bare
from router.fleet.request import Request
from router.text.output_text import OutputText
from splitfill.results import FinishReason, Usage

# Output tokens that one read turns into text, at most. A reader that has stalled can be millions behind.
_READ_TOKENS = 1024


class Span(NamedTuple):
    """Consecutive positions of a prompt or of one choice; all are scored or none is."""

    choice: int
    start: int
    records: Records
    texts: list[str] | None
    finish_reason: FinishReason | None = None
    # With the reason "stop": the string or token id that was met.
    stopped_by: str | int | None = None
    # The weights that made an output.
    version: str = ""

    @property
    def stop(self) -> int:
        return self.start + len(self.records)

    @property
    def scored(self) -> bool:
        return "logprobs" in (self.records.dtype.names or ())

    def cut(self, start: int, stop: int) -> "Span":
        """Those of its positions that lie between these."""
        rows = slice(max(0, start - self.start), max(0, stop - self.start))
        ending = (self.finish_reason, self.stopped_by) if stop >= self.stop else (None, None)
        texts = self.texts and self.texts[rows]
        return Span(self.choice, self.start + rows.start, self.records[rows], texts, *ending, self.version)

    @property
    def size_bytes(self) -> int:
        size = self.records.nbytes + (4 * (len("".join(self.texts)) + len(self.texts)) if self.texts else 0)
        return size + 4 * sum(map(size_of, masks_of(self.records))) if self.records.dtype.hasobject else size

    def pieces(self, most_bytes: int) -> Iterator["Span"]:
        longest_text = max(map(len, self.texts)) if self.texts else 0
        widest_mask = max(map(size_of, masks)) if (masks := masks_of(self.records)) else 0
        rows = max(1, most_bytes // (self.records.itemsize + 4 * (longest_text + widest_mask) + 4))
        for first in range(self.start, self.stop, rows):
            yield self.cut(first, first + rows)


@dataclass(slots=True)
class _Cursor:
    """How far one choice has been read."""

    output: Assembler
    text: OutputText | None
    # The first position that has no text yet, and the first that has not been given out.
    decoded: int
    sent: int
    finished: bool = False

    @property
    def behind(self) -> bool:
        return self.text is not None and self.decoded < self.output.released and not self.text.stopped_by


class Reader:
    """`new_text` makes a choice's OutputText; `stop_choice` is called when one meets a stop string."""

    def __init__(
        self,
        request: Request,
        choices: int,
        prompt_texts: list[str] | None,
        new_text: Callable[[], OutputText] | None,
        stop_choice: Callable[[Request, int], None],
    ) -> None:
        self.request = request
        self._choices, self._prompt_texts, self._stop_choice = choices, prompt_texts, stop_choice
        self._prompt_sent, first = 0, request.job.prompt_length
        self._cursors = {
            choice: _Cursor(output, new_text() if new_text else None, first, first)
            for choice, output in request.outputs.items()
        }
        self.behind = self.done = False

    def read(self) -> list[Span | Usage]:
        """All that is new, unless it leaves the reader `behind`. The last thing that it ever gives is the usage."""
        request, job = self.request, self.request.job
        parts: list[Span | Usage] = [*self._read_prompt()] if self._prompt_sent < job.prompt_length else []
        unread, request.unread = request.unread, set()
        room = _READ_TOKENS
        for choice in sorted(unread):
            if (cursor := self._cursors[choice]).finished:
                continue
            if cursor.text:
                room -= self._decode(choice, cursor, cursor.text, room)
            if behind := cursor.behind:
                request.unread.add(choice)
            parts += self._read_choice(choice, cursor, None if behind else request.finish_reasons.get(choice))
        self.behind = bool(request.unread)
        if request.ended and not (request.error or self.behind):
            if not job.choices:
                empty = bare(job.tokens[:0])
                parts += [Span(choice, job.prompt_length, empty, [], "length") for choice in range(self._choices)]
            output_tokens = sum(cursor.sent - job.prompt_length for cursor in self._cursors.values())
            parts.append(
                Usage(
                    job.prompt_length,
                    output_tokens,
                    request.cached_tokens or 0,
                    request.retractions,
                    request.weight_version,
                )
            )
            self.done = True
        return parts

    def _read_prompt(self) -> Iterator[Span]:
        prompt, tokens, texts = self.request.prompt, self.request.job.tokens, self._prompt_texts
        for stop in (prompt.positions.start, prompt.released):
            if (start := self._prompt_sent) < stop:
                records = prompt.read(start, stop) if start in prompt.positions else bare(tokens[start:stop])
                self._prompt_sent = stop
                yield Span(PROMPT, start, records, texts and texts[start:stop])

    def _read_choice(self, choice: int, cursor: _Cursor, reason: FinishReason | None) -> list[Span]:
        """A span ends where the weights change, and where scores begin."""
        output, start, scores_start = cursor.output, cursor.sent, self.request.job.output_scoring.start
        texts = cursor.text.take(finished=reason is not None) if cursor.text else None
        stop = cursor.sent = output.released if texts is None else start + len(texts)
        spans = []
        for first, last, version in self.request.versions[choice].runs(start, stop):
            own_texts = texts and texts[first - start : last - start]
            span = Span(choice, first, output.read(first, last), own_texts, None, None, version)
            if first < scores_start:
                unscored, span = span.cut(first, scores_start), span.cut(scores_start, last)
                spans.append(unscored._replace(records=bare(unscored.records["token_ids"])))
            if last > scores_start:
                spans.append(span)
        if reason:
            cursor.finished = True
            end = spans.pop() if spans else Span(choice, stop, output.read(stop, stop), texts)  # an abort has no token
            stop_string = cursor.text.stopped_by if cursor.text else None
            stopped_by = (stop_string or int(end.records["token_ids"][-1])) if reason == "stop" else None
            spans.append(end._replace(finish_reason=reason, stopped_by=stopped_by))
        return spans

    def _decode(self, choice: int, cursor: _Cursor, text: OutputText, most: int) -> int:
        """Returns how many tokens it took."""
        request, start, released = self.request, cursor.decoded, cursor.output.released
        reason = request.finish_reasons.get(choice)
        unstoppable = request.job.prompt_length + request.job.sampling.min_tokens
        for token in cursor.output.read(start, min(released, start + most))["token_ids"].tolist():
            cursor.decoded += 1
            last = reason is not None and cursor.decoded == released
            if text.push(token, silent=last and reason == "stop", last=last, may_stop=cursor.decoded > unstoppable):
                self._stop_choice(request, choice)
                break
        return cursor.decoded - start
