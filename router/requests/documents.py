"""Documents of any length. Each window becomes an ordinary job, and its scores go back to their positions."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from common.protocol.jobs import PROMPT, Job, Lease, Scoring
from common.protocol.records import Columns, Records, bare
from router import work
from router.requests.calls import Call, Part
from router.requests.limits import (
    JOB_BYTES,
    MAX_PROMPTS,
    MAX_SCORES,
    MAX_SEQUENCES,
    MAX_TOP_K,
    MAX_WINDOW_TOKENS,
    check_salt,
    within,
)
from router.requests.model import ServedModel
from router.requests.passages import Passage, passage_of
from router.requests.reading import Span
from router.requests.validation import Prepared
from router.text.vocabulary import cut
from splitfill.errors import InvalidRequestError
from splitfill.results import Usage
from splitfill.v1 import inference_pb2 as pb

_PIECE_BYTES = 1 << 20
# Texts that are made between two turns of the event loop.
_PIECE_TEXTS = 8192
_LONGEST_ERROR = 2000
# A document's index, and its tokens, some of its scores, its totals or its error.
Result = tuple[int, Span | pb.DocumentTotals | str]


class Window(NamedTuple):
    """It holds the positions from `start` to `stop`, and scores those from `first` on."""

    start: int
    first: int
    stop: int


def windows(scored: Sequence[range], size: int, stride: int) -> Iterator[Window]:
    """Each scored position is in exactly one. The model reads `size` tokens, and predicts one more."""
    stop = 0
    for run in scored:
        while (first := max(stop, run.start)) < run.stop:
            stop = min(max(first + stride, size + 1), scored[-1].stop)
            yield Window(max(0, stop - size - 1), first, stop)


@dataclass(slots=True)
class _Document:
    passage: Passage
    totals: pb.DocumentTotals
    open_windows: int
    # Of each scored run in each window. They are added exactly, so their order does not matter.
    sums: list[float] = field(default_factory=list)


class DocumentScoring:
    """`most_jobs` is what the router may hold, and `pool_tokens` what a prefill group can."""

    def __init__(
        self,
        asked: pb.ScoreDocumentsRequest,
        documents: Sequence[pb.Document],
        model: ServedModel,
        most_jobs: int,
        pool_tokens: int | None,
    ) -> None:
        within("The number of documents", len(documents), 0, MAX_PROMPTS)
        self._size = asked.window if asked.HasField("window") else model.max_model_len
        self._stride = asked.stride if asked.HasField("stride") else self._size
        within("window", self._size, 1, model.max_model_len)
        within("stride", self._stride, 1, self._size)
        within("top_k", asked.top_k, 0, min(MAX_TOP_K, model.vocab_size))
        within("head", asked.head, asked.HasField("head"), math.inf)
        check_salt(asked.cache_salt)
        if asked.top_k and not asked.per_token:
            raise InvalidRequestError("top_k needs per_token. Set that too.")
        if asked.top_texts and not (asked.top_k and model.vocabulary):
            raise InvalidRequestError("top_texts needs top_k, and a model with a tokenizer.json.")
        self._bos = model.eos_token_id if model.bos_token_id is None else model.bos_token_id
        if asked.bos and self._bos is None:
            raise InvalidRequestError(f"{model.name} has no tokenizer that names BOS or EOS. Drop bos.")
        self._asked, self._given, self._model, self._adapter = asked, documents, model, model.adapter(asked.model)
        self._most_windows, self._pool_tokens = min(most_jobs, MAX_SEQUENCES), pool_tokens or math.inf
        self._documents: dict[int, _Document] = {}
        self._errors: dict[int, str] = {}
        # For each job, its document and its window.
        self._places: list[tuple[int, Window]] = []

    def jobs(self, call_id: str, arrival_s: float) -> list[Prepared]:
        asked, tokens, scores = self._asked, 0, 0
        prepared: list[Prepared] = []
        columns = Columns(logprob=True, top_k=asked.top_k)
        for index in range(len(self._given)):
            work.spend(JOB_BYTES)
            try:
                whole, own = self._read(self._given[index])
            except InvalidRequestError as error:
                self._errors[index] = str(error)[:_LONGEST_ERROR]
                continue
            passage = whole.head(asked.head) if asked.head else whole
            totals = pb.DocumentTotals(scored_tokens=sum(map(len, passage.scored)), bytes=passage.scored_bytes)
            self._documents[index] = _Document(passage, totals, len(own))
            for window in own:
                work.spend(JOB_BYTES)
                tokens, scores = tokens + window.stop - window.start, scores + window.stop - window.first
                self._check_size("The request", len(prepared) + 1, tokens, scores)
                # The last token is predicted and never read, so a job may have one more than the context.
                job = Job(
                    Lease(f"{call_id}-{len(prepared):05}", 0),
                    whole.tokens[window.start : window.stop],
                    window.stop - window.start,
                    prompt_scoring=Scoring(columns, start=window.first - window.start),
                    arrival_s=arrival_s,
                    cache_salt=asked.cache_salt,
                    adapter=self._adapter,
                )
                prepared.append(Prepared(job, None))
                self._places.append((index, window))
        return prepared

    async def results(self, call: Call) -> AsyncIterator[Iterator[Result]]:
        """What is ready, each time that something is. Each iterator must be used up before the next."""
        yield self._opening()
        scores: dict[int, list[Records]] = defaultdict(list)
        async for batch in call.batches(_PIECE_BYTES):
            yield self._stitched(batch, scores)
        failed = {self._places[job][0]: str(error) for job, error in sorted(call.failures.items(), reverse=True)}
        yield iter(failed.items())

    def top_texts(self, span: Span) -> list[str]:
        if not (self._asked.top_texts and span.scored and self._model.vocabulary):
            return []
        return list(self._model.vocabulary.labels[span.records["top_ids"].ravel()])

    def _read(self, document: pb.Document) -> tuple[Passage, list[Window]]:
        asked = self._asked
        add_special_tokens = asked.add_special_tokens or not asked.HasField("add_special_tokens")
        passage = passage_of(document, self._model, add_special_tokens, self._bos if asked.bos else None)
        own, tokens, scores = [], 0, 0
        for window in windows(passage.scored, self._size, self._stride):
            if asked.head:
                if window.first >= asked.head:
                    break
                window = window._replace(stop=min(window.stop, asked.head))
            if (rows := window.stop - window.start - 1) > self._pool_tokens:
                raise InvalidRequestError(
                    f"A window needs KV for {rows} tokens, but a pool holds {self._pool_tokens}. "
                    "Give a smaller window, or start the server with a larger --kv-tokens."
                )
            own.append(window)
            tokens, scores = tokens + rows + 1, scores + window.stop - window.first
            self._check_size("The document", len(own), tokens, scores)
        return passage, own

    def _check_size(self, name: str, count: int, tokens: int, scores: int) -> None:
        if count > self._most_windows or tokens > MAX_WINDOW_TOKENS:
            raise InvalidRequestError(
                f"{name} needs over {self._most_windows} windows, or over {MAX_WINDOW_TOKENS} tokens in all of them. "
                "Split it, or raise the stride."
            )
        if scores * (1 + self._asked.top_k) > MAX_SCORES:
            raise InvalidRequestError(
                f"{name} asks for over {MAX_SCORES} scores (tokens × alternatives). Split it, or lower top_k."
            )

    def _opening(self) -> Iterator[Result]:
        yield from self._errors.items()
        for index, document in self._documents.items():
            if self._asked.per_token:
                yield from ((index, span) for span in _token_spans(document.passage))
            if not document.open_windows:
                yield index, document.totals

    def _stitched(self, batch: list[Part], scores: dict[int, list[Records]]) -> Iterator[Result]:
        for job, content in batch:
            if not isinstance(content, Usage):
                if content.scored:
                    scores[job].append(content.records)
                continue
            (index, window), records = self._places[job], np.concatenate(scores.pop(job))
            document = self._documents[index]
            runs = document.passage.scored
            for run in runs[bisect_right(runs, window.first, key=lambda run: run.stop) :]:
                if run.start >= window.stop:
                    break
                span = Span(PROMPT, window.first, records, None).cut(run.start, run.stop)
                document.sums.append(float(span.records["logprobs"].sum(dtype=np.float64)))
                if self._asked.per_token:
                    yield from ((index, piece) for piece in span.pieces(self._piece_bytes(records)))
            document.open_windows -= 1
            if not document.open_windows:
                document.totals.total_logprob = math.fsum(document.sums)
                document.totals.weight_version = content.weight_version
                yield index, document.totals

    def _piece_bytes(self, records: Records) -> int:
        """Of records, so that they fit a reply with the names of their top ids."""
        if not (self._asked.top_texts and self._model.vocabulary):
            return _PIECE_BYTES
        name_bytes = 4 * self._model.vocabulary.longest_token + 32
        return records.itemsize * (min(_PIECE_TEXTS, _PIECE_BYTES // name_bytes) // self._asked.top_k)


def _token_spans(passage: Passage) -> Iterator[Span]:
    tokens, _, text, cuts = passage
    for start in range(0, len(tokens), _PIECE_TEXTS):
        rows, texts = slice(start, start + _PIECE_TEXTS), None
        if cuts is not None:
            offset = cuts[start - 1] if start else 0
            texts = cut(text[offset : cuts[rows][-1]], cuts[rows] - offset)
        yield from Span(PROMPT, start, bare(tokens[rows]), texts).pieces(_PIECE_BYTES)
