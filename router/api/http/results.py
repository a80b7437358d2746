"""A call's parts, sorted by prompt and choice. A streamed event renders the new ones, a plain reply all."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Any

import numpy as np

from common.protocol.jobs import PROMPT
from common.protocol.masks import masks_of
from common.protocol.records import Records
from router.api.http.encoding import Array
from router.requests.calls import Part
from router.requests.reading import Span
from splitfill.results import Usage

# The size of a span that renders in about two milliseconds.
SPAN_BYTES = 16 << 10
_SHORT_BYTES = SPAN_BYTES // 4


def _joined(first: Records, second: Records) -> Records:
    if first.dtype.hasobject:
        return np.concatenate([first, second])
    return np.frombuffer(first.tobytes() + second.tobytes(), first.dtype)  # several times faster


class Spans(list[Span]):
    """Consecutive positions of a prompt, of a choice, or of both."""

    def add(self, span: Span) -> None:
        """Joins short spans, since rendering has a cost for each."""
        last = self[-1] if self else None
        alike = last is not None and (last.scored, last.version) == (span.scored, span.version)
        if last is None or not alike or last.records.nbytes + span.records.nbytes > _SHORT_BYTES:
            self.append(span)
        else:
            records = _joined(last.records, span.records)
            texts = None if span.texts is None else (last.texts or []) + span.texts
            self[-1] = span._replace(start=last.start, records=records, texts=texts)

    def since(self, position: int) -> "Spans":
        return Spans(span.cut(position, span.stop) for span in self if span.stop > position)

    def rows(self, render: Callable[[Span], list[Any]]) -> Array | list[Any]:
        """One short span, as most events have, is rendered at once: to defer it would cost more."""
        if len(self) == 1 and 0 < self[0].records.nbytes <= _SHORT_BYTES:
            return render(self[0])
        return Array(render(span) for span in self if len(span.records))

    @property
    def token_ids(self) -> Array | list[int]:
        return self.rows(lambda span: span.records["token_ids"].tolist())

    @property
    def masks(self) -> Iterator[bytes]:
        return chain.from_iterable(masks_of(span.records) for span in self)

    @property
    def text(self) -> str:
        return "".join([text for span in self for text in span.texts or ()])

    def weight_versions(self, prompt_length: int) -> list[dict[str, Any]]:
        """Of an output, over its own indexes."""
        runs = [list(run) for _, run in groupby((span for span in self if len(span.records)), lambda s: s.version)]
        return [
            {"version": run[0].version, "start": run[0].start - prompt_length, "end": run[-1].stop - prompt_length}
            for run in runs
        ]

    @property
    def finish_reason(self) -> str | None:
        return self[-1].finish_reason if self else None


@dataclass
class Results:
    """Of one prompt."""

    index: int
    prompt: Spans = field(default_factory=Spans)
    outputs: dict[int, Spans] = field(default_factory=dict)
    usage: Usage | None = None


def gather(parts: Iterable[Part], by_prompt: dict[int, Results]) -> dict[int, Results]:
    for index, content in parts:
        results = by_prompt.get(index) or by_prompt.setdefault(index, Results(index))
        if isinstance(content, Usage):
            results.usage = content
        elif content.choice == PROMPT:
            results.prompt.add(content)
        else:
            results.outputs.setdefault(content.choice, Spans()).add(content)
    return by_prompt
