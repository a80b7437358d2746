"""Options into public messages, and public messages into results."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from splitfill.errors import InvalidRequestError
from splitfill.options import Document, Prompt, Sampling, ScoreOptions, TokenIds
from splitfill.results import (
    Choice,
    ContinuationScores,
    DocumentScores,
    FinishReason,
    Generation,
    LabelScores,
    RankedDocument,
    Scores,
    Usage,
    VersionSpan,
)
from splitfill.v1 import inference_pb2 as pb

SCORE_MODES = {"raw": pb.SCORE_MODE_RAW, "tempered": pb.SCORE_MODE_TEMPERED, "sampled": pb.SCORE_MODE_SAMPLED}
FINISH_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_ABORT: "abort",
}
# They can be iterated, but what comes out is not what was meant, or not in its order.
_NOT_LISTS = (str, bytes, bytearray, Mapping, Set)
_Prompt = TypeVar("_Prompt", bound=Document)
_Message = TypeVar("_Message", bound=Message)


def generate_request(
    prompts: Iterable[Prompt],
    sampling: Sampling,
    prompt_scores: ScoreOptions | None = None,
    output_scores: ScoreOptions | None = None,
    *,
    add_special_tokens: bool = True,
    skip_special_tokens: bool = True,
    return_text: bool = True,
    cache_salt: str = "",
    model: str | None = None,
) -> pb.GenerateRequest:
    _expect(Sampling, sampling)
    settings: dict[str, Any] = vars(sampling) | ({"stop": [sampling.stop]} if isinstance(sampling.stop, str) else {})
    if not isinstance(sampling.json_schema, str | None):
        with _well_typed("json_schema", "Give a schema as a dictionary or as JSON text."):
            settings["json_schema"] = json.dumps(sampling.json_schema)
    settings |= {name: _texts(name, settings[name]) for name in ("choice", "bad_words")}
    with _well_typed("allowed_token_ids"):
        settings["allowed_token_ids"] = _plain(sampling.allowed_token_ids)
    return _message(
        pb.GenerateRequest,
        prompts=[prompt_message(prompt, add_special_tokens) for prompt in batch(prompts)],
        sampling=_message(pb.Sampling, **settings),
        prompt_scores=_score_options(prompt_scores),
        output_scores=_score_options(output_scores),
        return_text=return_text,
        skip_special_tokens=skip_special_tokens,
        cache_salt=cache_salt,
        model=model,
    )


def items_request(
    context: Prompt,
    items: Sequence[Prompt],
    label_ids: TokenIds | Sequence[TokenIds] | None = None,
    *,
    add_special_tokens: bool = True,
    cache_salt: str = "",
    model: str | None = None,
) -> pb.ScoreItemsRequest:
    items = batch(items)
    with _well_typed("label_ids", "Give a list of token ids, or one for each item."):
        labels: Any = () if label_ids is None else label_ids
        per_item = len(labels) > 0 and np.ndim(labels[0]) > 0
        rows = [pb.TokenIds(ids=_plain(row)).ids for row in (labels if per_item else [labels])]
    if label_ids is not None and not all(rows):
        raise InvalidRequestError("A list of label ids is empty. Give at least one.")
    if per_item and len(rows) != len(items):
        raise InvalidRequestError(f"There are {len(rows)} lists of label ids for {len(items)} items. Match them.")
    return _message(
        pb.ScoreItemsRequest,
        context=prompt_message(context, add_special_tokens),
        items=[
            pb.Item(continuation=prompt_message(item, False), label_ids=rows[index] if per_item else ())
            for index, item in enumerate(items)
        ],
        label_ids=() if per_item else rows[0],
        cache_salt=cache_salt,
        model=model,
    )


def documents_request(
    documents: Iterable[Document], **arguments: Any
) -> tuple[pb.ScoreDocumentsRequest, dict[int, str]]:
    """The request, and the errors of the documents that could not be put in it."""
    request, errors = _message(pb.ScoreDocumentsRequest, **arguments), {}
    for index, document in enumerate(batch(documents)):
        try:
            request.documents.append(_document(document))
        except InvalidRequestError as error:
            request.documents.add()
            errors[index] = str(error)
    return request, errors


def _document(given: Document) -> pb.Document:
    if not isinstance(given, Mapping):
        return pb.Document(content=_content("A document", given))
    with _well_typed("tools", "Give a list of JSON objects."):
        tools = "" if given.get("tools") is None else given["tools"]
        document = pb.Document(tools=tools if isinstance(tools, str) else json.dumps(tools))
    if given.keys() - {"tools"} == {"messages"}:
        with _well_typed("messages", "Give a list of JSON objects."):
            document.content.messages = json.dumps(given["messages"])
    elif given.keys() - {"tools"} == {"prompt", "completion"}:
        document.prompt.CopyFrom(_content("prompt", given["prompt"]))
        document.content.CopyFrom(_content("completion", given["completion"]))
    else:
        raise InvalidRequestError(f"A document has {list(given)}. Give it messages, or prompt and completion.")
    return document


def _content(name: str, given: Any) -> pb.Content:
    with _well_typed(name, "It must be valid Unicode text, a flat list of token ids or a list of messages."):
        if isinstance(given, str):
            return pb.Content(text=given)
        if len(given := _plain(given)) and isinstance(given[0], Mapping):
            return pb.Content(messages=json.dumps(given))
        return pb.Content(tokens=pb.TokenIds(ids=given))


def document_scores(
    request: pb.ScoreDocumentsRequest, errors: dict[int, str], replies: Iterable[pb.DocumentsReply]
) -> list[DocumentScores]:
    by_document: list[list[pb.DocumentPart]] = [[] for _ in request.documents]
    for reply in replies:
        for part in reply.parts:
            by_document[part.index].append(part)
    results = []
    for index, (*parts, last) in enumerate(by_document):
        if last.HasField("error"):
            results.append(DocumentScores(error=errors.get(index, last.error)))
            continue
        totals, columns = last.totals, _document_columns(request, parts) if request.per_token else {}
        size = totals.bytes if totals.HasField("bytes") else None
        results.append(
            DocumentScores(totals.scored_tokens, totals.total_logprob, size, totals.weight_version, **columns)
        )
    return results


def _document_columns(request: pb.ScoreDocumentsRequest, parts: list[pb.DocumentPart]) -> dict[str, Any]:
    tokens = [part.tokens for part in parts if part.HasField("tokens")]
    ids = _column(tokens, "token_ids", np.int32)
    columns: dict[str, Any] = {"logprobs": np.full(len(ids), np.nan, np.float32)}
    if request.top_k:
        shape = len(ids), request.top_k
        columns |= {"top_ids": np.full(shape, -1, np.int32), "top_logprobs": np.full(shape, np.nan, np.float32)}
        if request.top_texts:
            columns["top_texts"] = np.full(shape, "", object)
    for part in parts:
        if span := part.scores if part.HasField("scores") else None:
            for name, column in columns.items():
                rows = column[span.start : span.start + len(span.token_ids)]
                rows.flat = np.array(getattr(part if name == "top_texts" else span, name), column.dtype)
    return columns | {"token_ids": ids, "texts": [text for span in tokens for text in span.texts] or None}


def rerank_request(query: str, documents: Iterable[str], **arguments: Any) -> pb.RerankRequest:
    return _message(pb.RerankRequest, query=query, documents=_texts("documents", documents), **arguments)


def ranked_documents(reply: pb.RerankReply) -> list[RankedDocument]:
    return [RankedDocument(each.index, each.relevance_score) for each in reply.results]


def _texts(name: str, texts: Iterable[str]) -> list[str]:
    if isinstance(texts, _NOT_LISTS) or not isinstance(texts, Iterable):
        raise InvalidRequestError(f"{name} is a list of strings, not one {type(texts).__name__}.")
    return list(texts)


def batch(prompts: Iterable[_Prompt]) -> list[_Prompt]:
    """As a list, since an iterator can be read only once."""
    if isinstance(prompts, _NOT_LISTS) or not isinstance(prompts, Iterable):
        raise InvalidRequestError(f"A batch is a list of prompts, not one {type(prompts).__name__}.")
    return list(prompts)


def prompt_message(prompt: Prompt, add_special_tokens: bool) -> pb.Prompt:
    with _well_typed("A prompt", "It must be valid Unicode text or a flat list of token ids."):
        if isinstance(prompt, str):
            return pb.Prompt(text=prompt, add_special_tokens=add_special_tokens)
        return pb.Prompt(tokens=pb.TokenIds(ids=_plain(prompt)))


@contextmanager
def _well_typed(name: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(
            f"{name} has a value of the wrong type or size ({error}). {remedy}".strip()
        ) from error


def _message(kind: type[_Message], **fields: Any) -> _Message:
    try:
        return kind(**fields)
    except (TypeError, ValueError):
        for name, value in fields.items():  # protobuf does not say which field it was
            with _well_typed(name):
                kind(**{name: value})
        raise


def _expect(kind: type, value: object) -> None:
    if not isinstance(value, kind):
        raise InvalidRequestError(f"Give these options as {kind.__name__}(...), not as {type(value).__name__}.")


def _plain(ids: TokenIds) -> Sequence[int]:
    if isinstance(ids, _NOT_LISTS):
        raise TypeError(f"{type(ids).__name__} is not a list of token ids")
    return ids.tolist() if hasattr(ids, "tolist") else ids


def _score_options(options: ScoreOptions | None) -> pb.ScoreOptions | None:
    if options is None:
        return None
    _expect(ScoreOptions, options)
    if options.mode not in SCORE_MODES:
        raise InvalidRequestError(f"mode is {options.mode!r}; it must be one of {', '.join(SCORE_MODES)}.")
    converted: dict[str, Any] = {"mode": SCORE_MODES[options.mode]}
    with _well_typed("named_ids"):
        converted["named_ids"] = _plain(options.named_ids)
    with _well_typed("named_ids_by_position"):
        converted["named_ids_by_position"] = [pb.TokenIds(ids=_plain(row)) for row in options.named_ids_by_position]
    return _message(pb.ScoreOptions, **(vars(options) | converted))


def fold(request: pb.GenerateRequest, parts: Iterable[pb.Part]) -> list[Generation]:
    """One Generation for each of the request's prompts, from all of a reply or a piece of it."""
    by_prompt: list[list[pb.Part]] = [[] for _ in request.prompts]
    for part in parts:
        by_prompt[part.prompt_index].append(part)
    return [_generation(request, its_parts) for its_parts in by_prompt]


def prompt_scores(request: pb.GenerateRequest, parts: Iterable[pb.Part]) -> list[Scores]:
    return [replace(g.prompt_scores, usage=g.usage) for g in fold(request, parts) if g.prompt_scores is not None]


def continuation_scores(items: Iterable[pb.ItemScores]) -> list[ContinuationScores]:
    return [
        ContinuationScores(
            np.array(item.token_ids, np.int32),
            np.array(item.logprobs, np.float32),
            item.total_logprob,
            item.greedy,
            _usage(item.usage),
        )
        for item in sorted(items, key=lambda item: item.index)
    ]


def label_scores(items: Iterable[pb.ItemScores]) -> list[LabelScores]:
    ordered = sorted(items, key=lambda item: item.index)
    return [LabelScores(np.array(item.label_logprobs, np.float32), _usage(item.usage)) for item in ordered]


def _usage(usage: pb.Usage) -> Usage:
    return Usage(**{name: getattr(usage, name) for name in Usage.__annotations__})


def _generation(request: pb.GenerateRequest, parts: list[pb.Part]) -> Generation:
    prompt: list[pb.Span] = []
    outputs: dict[int, list[pb.Output]] = defaultdict(list)
    usage = None
    for part in parts:
        if part.HasField("prompt"):
            prompt.append(part.prompt)
        elif part.HasField("output"):
            outputs[part.output.choice].append(part.output)
        elif part.HasField("usage"):
            usage = _usage(part.usage)
    choices = []
    for index, pieces in sorted(outputs.items()):
        spans = [piece.span for piece in pieces]
        choices.append(
            Choice(
                index=index,
                token_ids=_column(spans, "token_ids", np.int32),
                text="".join(text for span in spans for text in span.texts),
                finish_reason=FINISH_REASONS.get(pieces[-1].finish_reason),
                scores=_scores(spans, request.output_scores) if request.HasField("output_scores") else None,
                weight_versions=tuple(_weight_versions(pieces)),
            )
        )
    scores = _scores(prompt, request.prompt_scores) if prompt and request.HasField("prompt_scores") else None
    return Generation(_column(prompt, "token_ids", np.int32), scores, choices, usage)


def _weight_versions(pieces: list[pb.Output]) -> Iterator[VersionSpan]:
    end = 0
    for version, run in groupby((each for each in pieces if each.span.token_ids), lambda each: each.weight_version):
        yield VersionSpan(version, end, end := end + sum(len(piece.span.token_ids) for piece in run))


def _column(spans: list[pb.Span], name: str, dtype: Any) -> NDArray[Any]:
    pieces = [np.array(getattr(span, name), dtype) for span in spans] or [np.empty(0, dtype)]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _scores(spans: list[pb.Span], options: pb.ScoreOptions) -> Scores:
    scored = [span for span in spans if span.logprobs]
    named = max((len(row.ids) for row in options.named_ids_by_position), default=len(options.named_ids))

    def matrix(name: str, dtype: Any, width: int) -> NDArray[Any] | None:
        return _column(scored, name, dtype).reshape(-1, width) if width else None

    return Scores(
        start=scored[0].start if scored else spans[-1].start + len(spans[-1].token_ids),
        token_ids=_column(scored, "token_ids", np.int32),
        logprobs=_column(scored, "logprobs", np.float32),
        ranks=_column(scored, "ranks", np.int32) if options.rank else None,
        entropies=_column(scored, "entropies", np.float32) if options.entropy else None,
        top_ids=matrix("top_ids", np.int32, options.top_k),
        top_logprobs=matrix("top_logprobs", np.float32, options.top_k),
        named_logprobs=matrix("named_logprobs", np.float32, named),
        texts=[text for span in scored for text in span.texts] if any(span.texts for span in spans) else None,
        sampling_masks=_masks(scored) if options.sampling_mask else None,
    )


def _masks(spans: list[pb.Span]) -> list[NDArray[np.int32]]:
    return np.split(_column(spans, "mask_ids", np.int32), _column(spans, "mask_sizes", np.int32).cumsum())[:-1]
