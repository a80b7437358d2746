"""A corpus's rows as documents, and their scores as results. The CLI and `splitfill.data` share this."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from splitfill.client import Client, DocumentArguments
from splitfill.errors import InvalidRequestError
from splitfill.options import Document, Prompt
from splitfill.results import DocumentScores

Row = Mapping[str, Any]
Result = dict[str, Any]
_ID_FIELDS = ("token_ids", "input_ids", "ids")
# Those that hold a list, which a CSV file has as JSON text.
LIST_FIELDS = (*_ID_FIELDS, "continuations", "messages", "tools")
# A row is scored by a field of the first group that it has any of. Chat datasets often have a `text` beside the rest.
_FIELD_GROUPS = ("text", *_ID_FIELDS, "continuations"), ("messages", "completion")


@dataclass(frozen=True)
class Options:
    """All that a result depends on, beside the model and the row."""

    input_field: str | None = None
    per_token: bool = False
    top_k: int = 0
    add_special_tokens: bool = True
    prompt_field: str | None = None
    window: int | None = None
    stride: int | None = None
    bos: bool = False

    @property
    def scored_fields(self) -> tuple[str, ...]:
        if self.input_field or self.prompt_field:
            return (self.input_field or "completion",)
        return tuple(name for group in _FIELD_GROUPS for name in group)

    @property
    def arguments(self) -> DocumentArguments:
        return {
            "per_token": self.per_token,
            "top_k": self.top_k,
            "add_special_tokens": self.add_special_tokens,
            "window": self.window,
            "stride": self.stride,
            "bos": self.bos,
        }


def results_of(client: Client, rows: Sequence[Row], options: Options) -> list[Result]:
    """A bad row's result has an `error`."""
    results: dict[int, Result] = {}
    documents: dict[int, Document] = {}
    for index, row in enumerate(rows):
        try:
            if has_continuations(row, options):
                results[index] = _continuations(client, row, options)
            else:
                documents[index] = document_of(row, options)
        except InvalidRequestError as error:
            results[index] = {"error": str(error)}
    if documents:
        scores = client.score_documents(list(documents.values()), **options.arguments)
        results |= dict(zip(documents, map(_result, scores), strict=True))
    return [results[index] for index in range(len(rows))]


def has_continuations(row: Row, options: Options) -> bool:
    return "continuations" in row and _scored_field(row, options) == "continuations"


def document_of(row: Row, options: Options) -> Document:
    name = _scored_field(row, options)
    value = row[name]
    if name == "messages" and isinstance(value, str) and not options.input_field:  # as some tables hold them
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise InvalidRequestError("messages must be a list of objects, or that as JSON text.") from None
    is_chat = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
    tools = {"tools": row["tools"]} if is_chat and row.get("tools") else {}
    if before := options.prompt_field or (name == "completion" and not options.input_field and "prompt"):
        if row.get(before) is None:
            raise InvalidRequestError(f"It has {name} but no {before}. Name the field before it with --prompt-field.")
        if is_chat:
            return {"prompt": row[before], "completion": value} | tools
        return {"prompt": _prompt(row[before], before), "completion": _prompt(value, name)}
    if is_chat or (name == "messages" and not options.input_field):
        return {"messages": value} | tools
    return _prompt(value, name)


def _scored_field(row: Row, options: Options) -> str:
    """A table has null for a field that a row lacks."""
    names = options.scored_fields
    for group in _FIELD_GROUPS if len(names) > 1 else [names]:
        present = [name for name in group if row.get(name) is not None]
        if len(present) > 1:
            raise InvalidRequestError(f"It has {' and '.join(present)}. Name the one to score with --input-field.")
        if present:
            return present[0]
    if null := next((name for name in names if name in row), None):
        raise InvalidRequestError(f"Its {null} is null, so there is nothing to score.")
    raise InvalidRequestError(f"It has no field {' or '.join(names)}. Name the one to score with --input-field.")


def _result(scores: DocumentScores) -> Result:
    if scores.error:
        return {"error": scores.error}
    result = summary(scores.scored_tokens, scores.total_logprob, scores.bytes)
    if scores.token_ids is not None and scores.logprobs is not None:
        result |= {"token_ids": scores.token_ids.tolist(), "tokens": scores.texts}
        unscored = list(map(math.isnan, scores.logprobs.tolist()))
        for name in ("logprobs", "top_ids", "top_logprobs"):
            if (column := getattr(scores, name)) is not None:
                result[name] = [None if skip else cell for cell, skip in zip(column.tolist(), unscored, strict=True)]
    return result


def _continuations(client: Client, row: Row, options: Options) -> Result:
    if not isinstance(row["continuations"], list):
        raise InvalidRequestError("continuations must be a list, even of one.")
    if options.top_k:
        raise InvalidRequestError("Continuations have no alternatives. Drop --top-k, or score whole texts.")
    if options.window or options.stride or options.bos or options.prompt_field:
        raise InvalidRequestError(
            "Continuations take no --window, --stride, --bos or --prompt-field. Drop it, or give prompt and completion."
        )
    context = _prompt(row.get("context"), "context")
    continuations = [_prompt(each, "Each of continuations") for each in row["continuations"]]
    scored = client.score_continuations(context, continuations, add_special_tokens=options.add_special_tokens)
    results = []
    for given, scores in zip(continuations, scored, strict=True):
        result = summary(
            len(scores.logprobs), scores.total_logprob, len(given.encode()) if isinstance(given, str) else None
        )
        tokens = {"token_ids": scores.token_ids.tolist(), "logprobs": scores.logprobs.tolist()}
        results.append(result | {"greedy": scores.greedy} | (tokens if options.per_token else {}))
    return {"continuations": results, "best": max(range(len(results)), key=lambda at: results[at]["total_logprob"])}


def _prompt(value: object, name: str) -> Prompt:
    if isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int}):
        return value
    raise InvalidRequestError(f"{name} must be a string or a list of token ids.")


def summary(count: int, total_logprob: float, size: int | None) -> Result:
    return {
        "scored_tokens": count,
        "total_logprob": total_logprob,
        "perplexity": math.exp(min(-total_logprob / count, 700)) if count else None,  # a float overflows a little above
        "bytes": size,
        "bits_per_byte": -total_logprob / math.log(2) / size if size else None,
    }
