"""A span's scores in each of the shapes that clients know. Every method gives one entry a position."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from router.requests.reading import Span
from router.text.output_text import Trimmed
from router.text.vocabulary import Vocabulary

# JSON has no minus infinity.
LOWEST_LOGPROB = -9999.0


class Logprobs:
    """A position's alternatives are its `top_k` likeliest tokens or, if there are any, the `named` ones."""

    def __init__(
        self, vocabulary: Vocabulary | None, top_k: int | None, named: Sequence[int] = (), as_ids: bool = False
    ) -> None:
        self._vocabulary, self._top_k, self._named, self._as_ids = vocabulary, top_k or 0, named, as_ids

    def texts(self, span: Span) -> list[str]:
        if self._as_ids:
            return self.labels(span.records["token_ids"])
        return span.texts or [""] * len(span.records)

    def labels(self, ids: NDArray[Any]) -> list[Any]:
        if self._vocabulary and not self._as_ids:
            labels: list[Any] = self._vocabulary.labels[ids].tolist()
            return labels
        return np.strings.add("token_id:", ids.astype(str)).tolist()  # type: ignore[no-any-return]

    def own(self, span: Span) -> list[float | None]:
        return nulled(span, finite(span.records["logprobs"]) if span.scored else [])

    def by_label(self, span: Span) -> list[dict[str, float] | None]:
        """OpenAI's completions. The token itself goes last, where it changes nothing if it is among the others."""
        if not span.scored:
            return nulled(span, [])
        ids, values = self.alternatives(span)
        if ids.shape[1] == 1:  # what lm-eval asks for, at a third of the cost
            best = self.labels(ids[:, 0]), finite(values[:, 0])
            own = self.labels(span.records["token_ids"]), finite(span.records["logprobs"])
            return nulled(span, [{a: x, b: y} for a, x, b, y in zip(*best, *own, strict=True)])
        labels = self.labels(np.column_stack([ids, span.records["token_ids"]]))
        rows = finite(np.column_stack([values, span.records["logprobs"]]))
        return nulled(span, list(map(dict, map(zip, labels, rows))))

    def by_id(self, span: Span) -> list[dict[int, Any] | None]:
        """vLLM's prompt_logprobs. The token itself goes first."""
        if not span.scored:
            return nulled(span, [])
        ids, values = self.alternatives(span)
        ids = np.column_stack([span.records["token_ids"], ids])
        rows = finite(np.column_stack([span.records["logprobs"], values]))
        ranks = range(1, self._top_k + 1)
        entries = [
            {
                token: {"logprob": logprob, "rank": rank, "decoded_token": label}
                for token, logprob, label, rank in zip(*columns, (own_rank, *ranks), strict=True)
            }
            for own_rank, *columns in zip(
                span.records["ranks"].tolist(), ids.tolist(), rows, self.labels(ids), strict=True
            )
        ]
        return nulled(span, entries)

    def with_bytes(self, span: Span) -> list[dict[str, Any]]:
        """OpenAI's chat. The bytes of the tokens themselves join to the message."""
        assert self._vocabulary
        data = self._vocabulary.token_bytes
        ids, values = self.alternatives(span)
        ids = np.column_stack([span.records["token_ids"], ids])
        rows = finite(np.column_stack([span.records["logprobs"], values]))
        entries = []
        for text, *columns in zip(span.texts or (), ids.tolist(), self.labels(ids), rows, strict=True):
            own, *others = (
                {"token": label, "logprob": logprob, "bytes": list(data[token])}
                for token, label, logprob in zip(*columns, strict=True)
            )
            if isinstance(text, Trimmed):
                own["bytes"] = list(text.data)
            entries.append(own | {"top_logprobs": others})
        return entries

    def with_ranks(self, span: Span) -> list[dict[str, Any]]:
        """vLLM's token API. Before 0.32 it gave `token` in place of `token_id`, and prime-rl still reads that."""
        ids, values = self.alternatives(span)
        ranks = [None] * len(self._named) or range(1, self._top_k + 1)
        others = [
            [{"token_id": i, "logprob": logprob, "rank": rank} for i, logprob, rank in zip(*row, ranks, strict=True)]
            for row in zip(ids.tolist(), finite(values), strict=True)
        ]
        own = span.records["token_ids"]
        columns = own.tolist(), self.labels(own), self.own(span), span.records["ranks"].tolist(), others
        names = "token_id", "token", "logprob", "rank", "top_logprobs"
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

    def alternatives(self, span: Span) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        records = span.records
        if self._named:
            return np.tile(np.array(self._named, np.int32), (len(records), 1)), records["named_logprobs"]
        if self._top_k:
            return records["top_ids"][:, : self._top_k], records["top_logprobs"][:, : self._top_k]
        return np.empty((len(records), 0), np.int32), np.empty((len(records), 0), np.float32)


def finite(logprobs: NDArray[np.float32]) -> list[Any]:
    values: list[Any] = np.maximum(logprobs, LOWEST_LOGPROB).tolist()
    return values


def nulled(span: Span, entries: list[Any]) -> list[Any]:
    """With null for position 0, and for positions that were not scored."""
    if not span.scored:
        return [None] * len(span.records)
    return [None, *entries[1:]] if span.start == 0 else entries
