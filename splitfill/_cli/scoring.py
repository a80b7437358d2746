"""Scores entries, many at a time, and gives their results in order."""

import math
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from splitfill._cli.entries import Entry
from splitfill._cli.terminal import warn
from splitfill.client import Client
from splitfill.errors import InvalidRequestError, SplitfillError
from splitfill.options import Prompt, ScoreOptions

Result = dict[str, Any]
_PROMPT_FIELDS = ("text", "token_ids", "input_ids", "ids")


@dataclass(frozen=True)
class Options:
    """All that a result depends on, beside the model and the entry."""

    input_field: str | None = None
    per_token: bool = False
    top_k: int = 0
    add_special_tokens: bool = True


def scored(client: Client, entries: Iterable[Entry], options: Options, width: int) -> Generator[tuple[Entry, Result]]:
    """A bad entry's result is an error. A fault of the server's is raised, so that a rerun tries the entry again."""
    pending: deque[tuple[Entry, Future[Result]]] = deque()
    threads = ThreadPoolExecutor(width)
    try:
        for entry in entries:
            pending.append((entry, threads.submit(_result, client, entry, options)))
            while pending and (len(pending) >= 2 * width or pending[0][1].done()):
                oldest, future = pending.popleft()
                yield oldest, future.result()
        for entry, future in pending:
            yield entry, future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # closing the client ends the calls in flight


def _result(client: Client, entry: Entry, options: Options) -> Result:
    try:
        if entry.problem:
            raise InvalidRequestError(entry.problem)
        return _score(client, entry.fields, options)
    except SplitfillError as error:
        if type(error) is SplitfillError:  # such as NaN in the model: the entry's fault, if the server is still well
            client.score([0, 0])
        elif not isinstance(error, InvalidRequestError):
            raise
        return {"line": entry.line, "error": str(error)}


def _score(client: Client, fields: dict[str, Any], options: Options) -> Result:
    names = [options.input_field] if options.input_field else [*_PROMPT_FIELDS, "continuations"]
    present = [name for name in names if name in fields]
    if not present:
        raise InvalidRequestError(f"It has no field {' or '.join(names)}. Name the one to score with --input-field.")
    if len(present) > 1:
        raise InvalidRequestError(f"It has {' and '.join(present)}. Name the one to score with --input-field.")
    if present[0] == "continuations":
        return _continuations(client, fields, options)
    asked, prompt = ScoreOptions(top_k=options.top_k), _prompt(fields[present[0]], present[0])
    scores = client.score(prompt, asked, add_special_tokens=options.add_special_tokens, return_text=options.per_token)
    result = _summary(len(scores) - 1, scores.total_logprob)
    if options.per_token:
        result |= {"token_ids": scores.token_ids.tolist(), "tokens": scores.texts}
        for name in ("logprobs", "top_ids", "top_logprobs"):
            if (column := getattr(scores, name)) is not None:
                result[name] = [None, *column[1:].tolist()]
    return result


def _continuations(client: Client, fields: dict[str, Any], options: Options) -> Result:
    if not isinstance(fields["continuations"], list):
        raise InvalidRequestError("continuations must be a list, even of one.")
    if options.top_k:
        raise InvalidRequestError("Continuations have no alternatives. Drop --top-k, or score whole texts.")
    context = _prompt(fields.get("context"), "context")
    continuations = [_prompt(each, "Each of continuations") for each in fields["continuations"]]
    results = []
    for scores in client.score_continuations(context, continuations, add_special_tokens=options.add_special_tokens):
        tokens = {"token_ids": scores.token_ids.tolist(), "logprobs": scores.logprobs.tolist()}
        summary = _summary(len(scores.logprobs), scores.total_logprob) | {"greedy": scores.greedy}
        results.append(summary | (tokens if options.per_token else {}))
    return {"continuations": results, "best": max(range(len(results)), key=lambda at: results[at]["total_logprob"])}


def _prompt(value: object, name: str) -> Prompt:
    if isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value)):
        return value
    raise InvalidRequestError(f"{name} must be a string or a list of token ids.")


def _summary(count: int, total_logprob: float) -> Result:
    return {"scored_tokens": count, "total_logprob": total_logprob, "perplexity": perplexity(count, total_logprob)}


def perplexity(count: int, total_logprob: float) -> float | None:
    return math.exp(min(-total_logprob / count, 700)) if count else None  # a float overflows a little above


@dataclass
class Tally:
    entries: int = 0
    bad: int = 0
    tokens: int = 0
    total_logprob: float = 0.0

    def add(self, entry: Entry, result: Result) -> None:
        self.entries += 1
        if "error" in result:
            self.bad += 1
            warn(f"Line {entry.line}: {result['error']}")
        self.tokens += result.get("scored_tokens", 0)
        self.total_logprob += result.get("total_logprob", 0.0)
