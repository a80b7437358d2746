"""Checks a request once, fills in its defaults, and turns each of its prompts into a job."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from common.protocol.jobs import Job, Lease, Sampling, Scoring
from common.protocol.records import Columns, Tokens
from router import work
from router.requests.limits import (
    JOB_BYTES,
    MAX_CHOICES,
    MAX_NAMED_IDS,
    MAX_PROMPTS,
    MAX_SCORES,
    MAX_SEQUENCES,
    MAX_TOKENS,
    MAX_TOP_K,
    STRING_BYTES,
    check_salt,
    within,
)
from router.requests.model import ServedModel
from router.requests.prompts import checked_ids, prompt_tokens, truncated
from router.requests.query import Prompt, Query
from router.requests.sampling import (
    COLDEST,
    check_constraints,
    check_denoising,
    resolve_sampling,
    stop_strings,
    truncates,
)
from router.text.output_text import OutputText
from router.text.replies.format import Stage
from router.text.replies.grammar import reply_grammar
from router.text.vocabulary import cut
from splitfill.errors import ContextLengthError, InvalidRequestError
from splitfill.options import ScoreOptions, TokenIds

_UNSCORED = Scoring()
_NO_IDS: Tokens = np.empty((1, 0), np.int32)
_Shared = TypeVar("_Shared")


class Prepared(NamedTuple):
    job: Job
    # The text of each prompt token, if the request wants text.
    prompt_texts: list[str] | None
    choices: int = 1
    # Makes each choice's text, if the request wants it or has stop strings.
    new_text: Callable[[], OutputText] | None = None


def prepare(
    queries: Sequence[Query], model: ServedModel, longest_generation: int | None, name: str, arrival_s: float
) -> list[Prepared]:
    """Prompts are numbered through all the queries, and the limits hold over all of them."""
    if not (count := sum(len(query.prompts) for query in queries)):
        raise InvalidRequestError("The request has no prompts. Send at least one.")
    within("The number of prompts", count, 1, MAX_PROMPTS)
    for query in queries:
        within("n", query.sampling.n, 1, MAX_CHOICES)
        check_salt(query.cache_salt)
    sequences = sum(query.sampling.n * len(query.prompts) for query in queries)
    within("The number of prompts times n", sequences, 1, MAX_SEQUENCES)
    maker = _JobMaker(model, longest_generation, arrival_s)
    made: list[tuple[Query, Job, Tokens | None, int]] = []
    for query in queries:
        sampling = maker.sampling(query)
        for own, prompt in enumerate(query.prompts):
            label = f"Prompt {len(made)}" if count > 1 else "The prompt"
            made.append((query, *maker.job(query, sampling, prompt, label, Lease(f"{name}-{len(made):04}", 0)), own))
    # Texts take the most memory, so they wait until nothing can be refused any more.
    return [
        Prepared(job, _texts(query, own, job.tokens, cuts, model), query.sampling.n, _text_maker(query, model))
        for query, job, cuts, own in made
    ]


class _JobMaker:
    """Counts what a call has asked for so far, and builds each setting once for all the jobs that share it."""

    def __init__(self, model: ServedModel, longest_generation: int | None, arrival_s: float) -> None:
        self._model, self._longest, self._arrival_s = model, longest_generation, arrival_s
        self._tokens = self._scores = 0
        self._shared: dict[int, Any] = {}

    def sampling(self, query: Query) -> Sampling:
        asked, model = query.sampling, self._model
        repeated = id(asked) in self._shared
        sampling = self._once(asked, partial(resolve_sampling, asked, model))
        if model.denoises and asked.max_tokens != 0:
            check_denoising(query, model)
        if query.reply_grammar:
            sampling = replace(sampling, grammar=query.reply_grammar)
        check_constraints(sampling, model)
        if query.spares_prompt and sampling.repetition_penalty != 1:
            sampling = replace(sampling, spares_prompt=True)
        # Each query draws a seed of its own.
        return replace(sampling, seed=random.getrandbits(63)) if repeated and asked.seed is None else sampling

    def job(
        self, query: Query, sampling: Sampling, prompt: Prompt, name: str, lease: Lease
    ) -> tuple[Job, Tokens | None]:
        work.spend(JOB_BYTES)
        if query.truncate is not None:
            prompt = truncated(prompt, query, self._model)
        tokens, cuts = prompt_tokens(prompt, name, self._model, with_cuts=query.return_text)
        length, n = len(tokens), query.sampling.n
        self._tokens += length
        within("The number of tokens in all prompts", self._tokens, 1, MAX_TOKENS)
        max_tokens = _max_tokens(query, name, length, self._model, self._longest)
        within(f"max_tokens is {max_tokens}, and min_tokens", sampling.min_tokens, 0, max_tokens)
        if sampling.grammar and not query.reply_grammar:
            sampling = self._after_reasoning(sampling, tokens)
        of_prompt = of_output = _UNSCORED
        if query.prompt_scores:
            if query.prompt_scores.mode == "sampled":
                raise InvalidRequestError("Prompt tokens were not sampled. Ask for raw or tempered prompt scores.")
            if query.prompt_scores.sampling_mask:
                raise InvalidRequestError("Prompt tokens were not sampled. Ask for the sampling_mask of the output.")
            within(f"{name} has {length} tokens, and the start of its scores", query.prompt_scores.start, 0, length)
            of_prompt = self._scoring(query.prompt_scores, range(length), 1, sampling)
        if query.output_scores:
            if query.output_scores.sampling_mask and not truncates(sampling, self._model):
                raise InvalidRequestError(
                    "Nothing is truncated, so a sampling_mask would be the whole vocabulary. Set top_k, top_p or min_p."
                )
            of_output = self._scoring(query.output_scores, range(length, length + max_tokens), n, sampling)
        job = Job(
            lease=lease,
            tokens=tokens,
            prompt_length=length,
            choices=tuple(range(n)) if max_tokens else (),
            sampling=replace(sampling, max_tokens=max_tokens) if max_tokens else sampling,
            prompt_scoring=of_prompt,
            output_scoring=of_output,
            arrival_s=self._arrival_s,
            cache_salt=query.cache_salt,
            adapter=query.adapter,
        )
        return job, cuts

    def _after_reasoning(self, sampling: Sampling, tokens: Tokens) -> Sampling:
        """If the prompt ends inside the model's reasoning, the constraint waits until that is over."""
        form, vocabulary = self._model.reply_format, self._model.vocabulary
        if not (form and vocabulary and form.syntax.reasoning):
            return sampling
        pieces = []
        for texts in vocabulary.decode(tokens):
            pieces.append("".join(texts))
            work.borrow(16 * len(tokens))
        if form.turn("".join(pieces), is_chat=False)[1] is not Stage.REASONING:
            return sampling
        wrap = partial(reply_grammar, form, Stage.REASONING, sampling.grammar)
        return replace(sampling, grammar=self._once(sampling.grammar, wrap))

    def _once(self, setting: object, build: Callable[[], _Shared]) -> _Shared:
        if id(setting) not in self._shared:
            self._shared[id(setting)] = build()
        built: _Shared = self._shared[id(setting)]
        return built

    def _scoring(self, asked: ScoreOptions, positions: range, choices: int, sampling: Sampling) -> Scoring:
        within("The top_k of scores (logprobs)", asked.top_k, 0, min(MAX_TOP_K, self._model.vocab_size))
        within("The start of scores", asked.start, 0, math.inf)
        temperature = 1.0
        if asked.mode == "tempered":
            temperature = sampling.temperature or 1.0 if asked.temperature is None else asked.temperature
            within("The temperature of scores", temperature, COLDEST, 1e6)
        elif asked.temperature is not None:
            raise InvalidRequestError("Only tempered scores take a temperature. Set their mode to tempered.")
        start = min(max(asked.start, positions.start), positions.stop)
        rows, count = asked.named_ids_by_position, positions.stop - start
        if len(rows) and len(asked.named_ids):
            raise InvalidRequestError("Give named_ids or named_ids_by_position, not both.")
        if len(rows) not in (0, count):
            raise InvalidRequestError(
                f"There are {len(rows)} lists of named ids, but {count} positions are scored. Give one for each."
            )

        def scores_with(named: int) -> int:
            within("The number of named ids at a position", named, 0, MAX_NAMED_IDS)
            if (total := self._scores + choices * count * (1 + asked.top_k + named)) > MAX_SCORES:
                raise InvalidRequestError(
                    f"The request asks for over {MAX_SCORES} scores (positions × alternatives). "
                    "Split it, or lower top_k or max_tokens."
                )
            return total

        build = partial(_named_ids, rows if len(rows) else [asked.named_ids], scores_with, self._model)
        named = self._once(rows if len(rows) else asked.named_ids, build)
        self._scores = scores_with(named.shape[1])
        columns = Columns(True, asked.rank, asked.entropy, asked.top_k, named.shape[1], asked.sampling_mask)
        return Scoring(columns, start, temperature, asked.mode == "sampled", named, start)


def _texts(query: Query, index: int, tokens: Tokens, cuts: Tokens | None, model: ServedModel) -> list[str] | None:
    if not query.return_text or model.vocabulary is None:
        return None
    if cuts is None:
        work.spend(8 * len(tokens))  # the strings are the vocabulary's
        return model.vocabulary.prompt_texts(tokens)
    text = str(query.prompts[index].content)
    work.spend(STRING_BYTES * len(tokens) + len(text))
    return cut(text, cuts)


def _text_maker(query: Query, model: ServedModel) -> Callable[[], OutputText] | None:
    stops = stop_strings(query.sampling)
    if model.vocabulary is None or not (query.return_text or stops):
        return None
    return partial(OutputText, model.vocabulary, stops, query.skip_special_tokens, query.sampling.include_stop_text)


def _max_tokens(query: Query, name: str, length: int, model: ServedModel, longest: int | None) -> int:
    room = model.max_model_len - length
    if (asked := query.sampling.max_tokens) is None:
        fits = min(room, (longest or model.max_model_len) - length)
        wanted = max(1, fits if query.fills_context else min(fits, model.generation_config.get("max_new_tokens", fits)))
    else:
        within("max_tokens", wanted := asked, 0, math.inf)
    if wanted > room:
        raise ContextLengthError.of(
            model.max_model_len,
            f"{name} has {length} tokens and max_tokens is {wanted}, but together they may be "
            f"{model.max_model_len}. Shorten the prompt, or lower max_tokens to {room}.",
        )
    return wanted


def _named_ids(rows: Sequence[TokenIds] | Any, check_width: Callable[[int], object], model: ServedModel) -> Tokens:
    """Padded with -1."""
    width = 0
    for row in rows:
        work.check()
        if len(row) > width:
            check_width(width := len(row))
    if not width:
        return _NO_IDS
    work.spend(4 * len(rows) * width)
    named = np.empty((len(rows), width), np.int32)
    for padded, row in zip(named, rows, strict=True):
        work.check()
        padded[: len(row)], padded[len(row) :] = checked_ids("The list of named ids", row, model), -1
    return named
