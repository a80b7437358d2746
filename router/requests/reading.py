"""Reads a request's released results as the parts of a reply, with their text."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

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
        mask_ids = sum(map(size_of, masks_of(self.records)))
        return self.records.nbytes + 4 * mask_ids + sum(4 * len(text) + 4 for text in self.texts or ())

    def pieces(self, most_bytes: int) -> Iterator["Span"]:
        longest_text = max(map(len, self.texts)) if self.texts else 0
        widest_mask = max(map(size_of, masks)) if (masks := masks_of(self.records)) else 0
        rows = max(1, most_bytes // (self.records.itemsize + 4 * (longest_text + widest_mask) + 4))
        if len(self.records) <= rows:
            yield self
            return
        for first in range(self.start, self.stop, rows):
            yield self.cut(first, first + rows)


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
        self._texts = {choice: new_text() for choice in request.outputs} if new_text else {}
        self._prompt_sent = 0
        self._decoded = dict.fromkeys(request.outputs, request.job.prompt_length)
        self._sent = dict(self._decoded)
        self._finished: set[int] = set()
        self.behind = self.done = False

    def read(self) -> list[Span | Usage]:
        """All that is new, unless it leaves the reader `behind`. The last thing that it ever gives is the usage."""
        request, job = self.request, self.request.job
        parts: list[Span | Usage] = [*self._read_prompt()]
        unread, request.unread = request.unread, set()
        room = _READ_TOKENS
        for choice in sorted(unread - self._finished):
            if choice in self._texts:
                room -= self._decode(choice, room)
            if self._is_behind(choice):
                request.unread.add(choice)
            parts += self._read_choice(choice)
        self.behind = bool(request.unread)
        if request.ended and not (request.error or self.behind):
            if not job.choices:
                empty = bare(job.tokens[:0])
                parts += [Span(choice, job.prompt_length, empty, [], "length") for choice in range(self._choices)]
            output_tokens = sum(sent - job.prompt_length for sent in self._sent.values())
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

    def _read_choice(self, choice: int) -> list[Span]:
        output, start, texts = self.request.outputs[choice], self._sent[choice], None
        reason = None if self._is_behind(choice) else self.request.finish_reasons.get(choice)
        if choice in self._texts:
            texts = self._texts[choice].take(finished=reason is not None)
        stop = self._sent[choice] = output.released if texts is None else start + len(texts)
        if reason:
            self._finished.add(choice)
        records = output.read(start, stop)
        unscored = min(max(0, self.request.job.output_scoring.start - start), len(records))
        spans = []
        if unscored:
            spans.append(Span(choice, start, bare(records["token_ids"][:unscored]), texts and texts[:unscored]))
        if unscored < len(records):
            spans.append(Span(choice, start + unscored, records[unscored:], texts and texts[unscored:]))
        runs = self.request.versions[choice].runs(start, stop)
        if len(runs) == 1:
            spans = [span._replace(version=runs[0][2]) for span in spans]
        else:
            cuts = (span.cut(first, last)._replace(version=version) for span in spans for first, last, version in runs)
            spans = [span for span in cuts if len(span.records)]
        if reason and not spans:  # an abort brings no token
            spans.append(Span(choice, stop, records, texts))
        if reason:
            stop_string = self._texts[choice].stopped_by if choice in self._texts else None
            stopped_by = (stop_string or int(records["token_ids"][-1])) if reason == "stop" else None
            spans[-1] = spans[-1]._replace(finish_reason=reason, stopped_by=stopped_by)
        return spans

    def _is_behind(self, choice: int) -> bool:
        text = self._texts.get(choice)
        return bool(text and not text.stopped_by and self._decoded[choice] < self.request.outputs[choice].released)

    def _decode(self, choice: int, most: int) -> int:
        """Returns how many tokens it took."""
        request, output, start = self.request, self.request.outputs[choice], self._decoded[choice]
        reason = request.finish_reasons.get(choice)
        for token in output.read(start, min(output.released, start + most))["token_ids"].tolist():
            self._decoded[choice] += 1
            last = reason is not None and self._decoded[choice] == output.released
            may_stop = self._decoded[choice] - request.job.prompt_length > request.job.sampling.min_tokens
            if self._texts[choice].push(token, silent=last and reason == "stop", last=last, may_stop=may_stop):
                self._stop_choice(request, choice)
                break
        return self._decoded[choice] - start
