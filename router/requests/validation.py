"""Checks a request once, fills in its defaults, and turns each of its prompts into a job."""

import math
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from common.protocol.jobs import Job, Lease, Sampling, Scoring
from common.protocol.records import Columns, Tokens
from router import work
from router.requests.query import Prompt, Query
from router.text.chat_template import ChatTemplate
from router.text.output_text import OutputText
from router.text.vocabulary import Vocabulary, cut
from router.text.windows import TooLongError
from splitfill import options
from splitfill.errors import ContextLengthError, InvalidRequestError, NotFoundError
from splitfill.options import ScoreOptions, TokenIds
from splitfill.settings import LogprobsMode

MAX_BODY_BYTES = 64 << 20
MAX_PROMPTS = 4096
# Over all of a request's prompts.
MAX_TOKENS = 1 << 24
MAX_CHOICES = 128
# Prompts × n.
MAX_SEQUENCES = 1 << 16
MAX_TOP_K = 1024
MAX_NAMED_IDS = 4096
# Positions × (1 + top_k + named ids), over all of a request's prompts and choices.
MAX_SCORES = 1 << 25
# In all of a request's sampling masks. It can only be checked as they come.
MAX_MASK_IDS = 1 << 26
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_SALT_CHARS = 1024
_LISTED_NAMES = 8
# Below this, dividing by a temperature could overflow; sampling takes it as 0.
_COLDEST = 1e-6
_UNSCORED = Scoring()
_NO_IDS: Tokens = np.empty((1, 0), np.int32)
# In memory: a job, an id in a set or dictionary, and a short string in a list.
JOB_BYTES, _ENTRY_BYTES, _STRING_BYTES = 1024, 128, 64
_Shared = TypeVar("_Shared")
# The options that a checkpoint can give a default for: the value that does nothing, the lowest and the highest.
SAMPLING_RANGES: dict[str, tuple[float, float, float]] = {
    "temperature": (1.0, 0, 1e6),
    "top_k": (0, -1, math.inf),
    "top_p": (1.0, 0, 1),
    "min_p": (0.0, 0, 1),
    "repetition_penalty": (1.0, 1e-3, 1e3),
    "presence_penalty": (0.0, -2, 2),
    "frequency_penalty": (0.0, -2, 2),
}
# gRPC cannot tell these at zero from unset, so only OpenAI's routes take the checkpoint's.
PENALTIES = ("presence_penalty", "frequency_penalty")
# Options that shape the draw of one token after another, with the values at which they do nothing.
_TOKEN_BY_TOKEN: dict[str, tuple[float, ...]] = {
    "temperature": (1,),
    "top_k": (0, -1),
    "top_p": (1,),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "min_tokens": (0,),
}


@dataclass(frozen=True)
class ServedModel:
    name: str
    vocab_size: int
    max_model_len: int
    generation_config: dict[str, Any]
    vocabulary: Vocabulary | None
    chat_template: ChatTemplate | None = None
    # Whether it makes blocks of tokens by denoising, on a schedule of its own.
    denoises: bool = False
    may_load_adapters: bool = False
    # The flags of these names, for OpenAI's and vLLM's routes.
    logprobs_mode: LogprobsMode = "raw_logprobs"
    temper_prompt_logprobs: bool = False
    return_sampling_mask: bool = False
    # The names of the LoRA adapters that are loaded now. Any thread may ask.
    adapters: Callable[[], Collection[str]] = tuple

    def adapter(self, asked: str | None) -> str:
        """The adapter that a request's `model` names. Empty for the model itself."""
        if asked and asked in self.adapters():
            return asked
        if asked and asked != self.name:
            names = [self.name, *sorted(self.adapters())]
            listed = " or ".join(repr(name[:200]) for name in names[:_LISTED_NAMES])
            others = ", or another that /v1/models lists" if len(names) > _LISTED_NAMES else ""
            raise NotFoundError(f"The model {asked[:200]!r} is not served here. Ask for {listed}{others}.")
        return ""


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
        sampling = self._once(asked, partial(_sampling, asked, model))
        if model.denoises and asked.max_tokens != 0:
            _check_denoising(query, model)
        if query.spares_prompt and sampling.repetition_penalty != 1:
            sampling = replace(sampling, spares_prompt=True)
        # Each query draws a seed of its own.
        return replace(sampling, seed=random.getrandbits(63)) if repeated and asked.seed is None else sampling

    def job(
        self, query: Query, sampling: Sampling, prompt: Prompt, name: str, lease: Lease
    ) -> tuple[Job, Tokens | None]:
        work.spend(JOB_BYTES)
        tokens, cuts = prompt_tokens(prompt, name, self._model, with_cuts=query.return_text)
        length, n = len(tokens), query.sampling.n
        self._tokens += length
        within("The number of tokens in all prompts", self._tokens, 1, MAX_TOKENS)
        max_tokens = _max_tokens(query, name, length, self._model, self._longest)
        within(f"max_tokens is {max_tokens}, and min_tokens", sampling.min_tokens, 0, max_tokens)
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
            within("The temperature of scores", temperature, _COLDEST, 1e6)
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


def truncates(sampling: Any, model: ServedModel) -> bool:
    """Whether a token is drawn from fewer ids than all. `sampling` has a value for each of these settings."""
    greedy = sampling.temperature < _COLDEST
    return bool(greedy or 0 < sampling.top_k < model.vocab_size or sampling.top_p < 1 or sampling.min_p > 0)


def within(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise InvalidRequestError(f"{name} is {value}; it must be {bounds}.")


def checked_ids(name: str, values: TokenIds, model: ServedModel) -> Tokens:
    ids = np.empty(len(values), np.int32)
    for start, piece in work.pieces(values):
        try:
            wide = np.asarray(piece, np.int64)
        except OverflowError:
            raise InvalidRequestError(f"{name} has a token id far outside the vocabulary.") from None
        if (outside := wide.view(np.uint64) >= model.vocab_size).any():  # the negative ones too
            raise InvalidRequestError(
                f"{name} has token id {wide[outside.argmax()]} at index {start + outside.argmax()}, outside the "
                f"vocabulary. Use the ids of {model.name}, which run from 0 to {model.vocab_size - 1}."
            )
        ids[start : start + len(wide)] = wide
    return ids


def distinct_ids(name: str, values: TokenIds, model: ServedModel) -> set[int]:
    distinct: set[int] = set()
    if len(values):
        work.spend(_ENTRY_BYTES * min(len(values), model.vocab_size))
        work.borrow(4 * len(values))
        for _, piece in work.pieces(checked_ids(name, values, model)):
            distinct.update(piece.tolist())
    return distinct


def check_salt(salt: str) -> None:
    within("The length of cache_salt", len(salt), 0, MAX_SALT_CHARS)


def too_long(finding: str, model: ServedModel) -> ContextLengthError:
    remedy = "Shorten it, or raise --max-model-len if the model allows."
    return ContextLengthError.of(model.max_model_len, f"{finding}, but the limit is {model.max_model_len}. {remedy}")


def prompt_tokens(
    prompt: Prompt,
    name: str,
    model: ServedModel,
    *,
    with_cuts: bool = False,
    add_special_tokens: bool = True,
    may_be_empty: bool = False,
    continues: bool = False,
) -> tuple[Tokens, Tokens | None]:
    """The ids and, for a text, where each ends in it. `add_special_tokens` is for a prompt that does not say."""
    vocabulary, ids, cuts = model.vocabulary, prompt.content, None
    if isinstance(ids, str):
        if vocabulary is None:
            raise InvalidRequestError(f"{model.name} has no tokenizer.json. Send token ids, not text.")
        if len(ids) > model.max_model_len * vocabulary.longest_token:
            raise too_long(f"{name} has {len(ids)} characters", model)
        if prompt.add_special_tokens is not None:
            add_special_tokens = prompt.add_special_tokens
        try:
            ids, cuts = vocabulary.encode(ids, add_special_tokens, continues, model.max_model_len, with_cuts)
        except TooLongError:
            raise too_long(f"{name} has over {model.max_model_len} tokens", model) from None
    if not (len(ids) or may_be_empty):
        raise InvalidRequestError(f"{name} is empty. Send at least one token.")
    if len(ids) > model.max_model_len:
        raise too_long(f"{name} has {len(ids)} tokens", model)
    work.spend(4 * len(ids))
    return checked_ids(name, ids, model), cuts


def _texts(query: Query, index: int, tokens: Tokens, cuts: Tokens | None, model: ServedModel) -> list[str] | None:
    if not query.return_text or model.vocabulary is None:
        return None
    if cuts is None:
        work.spend(8 * len(tokens))  # the strings are the vocabulary's
        return model.vocabulary.prompt_texts(tokens)
    text = str(query.prompts[index].content)
    work.spend(_STRING_BYTES * len(tokens) + len(text))
    return cut(text, cuts)


def _text_maker(query: Query, model: ServedModel) -> Callable[[], OutputText] | None:
    stops = _stops(query.sampling)
    if model.vocabulary is None or not (query.return_text or stops):
        return None
    return partial(OutputText, model.vocabulary, stops, query.skip_special_tokens, query.sampling.include_stop_text)


def _stops(asked: options.Sampling) -> Sequence[str]:
    return [asked.stop] if isinstance(asked.stop, str) else asked.stop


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


def _check_stops(stops: Sequence[str], model: ServedModel) -> None:
    within("The number of stop strings", len(stops), 0, MAX_STOPS)
    for stop in stops:
        within("The length of a stop string", len(stop), 1, MAX_STOP_CHARS)
    if stops and model.vocabulary is None:
        raise InvalidRequestError(f"{model.name} has no tokenizer.json. Use stop_token_ids, not stop.")


def _check_denoising(query: Query, model: ServedModel) -> None:
    why = f"has no meaning for {model.name}, which denoises whole blocks on a schedule of its own"
    for name, neutral in _TOKEN_BY_TOKEN.items():
        # As lm-eval asks when it scores. The one token is the best at its position, as every committed one is.
        greedy = name == "temperature" and (query.sampling.temperature, query.sampling.max_tokens) == (0, 1)
        if getattr(query.sampling, name) not in (None, *neutral) and not greedy:
            raise InvalidRequestError(f"{name} {why}. Leave it out.")
    if query.sampling.logit_bias:
        raise InvalidRequestError(f"logit_bias {why}. Leave it out.")
    if query.output_scores and query.output_scores.mode == "sampled":
        raise InvalidRequestError(f"A score as sampled {why}. Ask for raw or tempered scores.")
    if query.output_scores and query.output_scores.sampling_mask:
        raise InvalidRequestError(f"A sampling mask {why}. Leave it out.")


def _sampling(asked: options.Sampling, model: ServedModel) -> Sampling:
    def setting(name: str) -> Any:
        neutral, low, high = SAMPLING_RANGES[name]
        value = model.generation_config.get(name) if getattr(asked, name) is None else getattr(asked, name)
        within(name, neutral if value is None else value, low, high)
        return neutral if value is None else value

    _check_stops(_stops(asked), model)
    logit_bias = dict.fromkeys(model.generation_config.get("suppress_tokens", ()), -math.inf)
    work.spend(_ENTRY_BYTES * len(logit_bias))
    if asked.logit_bias:
        within("The number of ids in logit_bias", len(asked.logit_bias), 0, model.vocab_size)
        work.spend(_ENTRY_BYTES * len(asked.logit_bias))
        checked_ids("logit_bias", list(asked.logit_bias), model)
        for token, bias in asked.logit_bias.items():
            within(f"The logit_bias of {token}", bias, -100, 100)
            logit_bias.setdefault(token, bias)
    stop_ids = distinct_ids("stop_token_ids", asked.stop_token_ids, model)
    if not asked.ignore_eos:
        stop_ids.update(eos for eos in model.generation_config.get("eos_token_id", ()) if eos < model.vocab_size)
    if asked.min_tokens and len(stop_ids) == model.vocab_size:
        raise InvalidRequestError("Every token is a stop token, so min_tokens cannot be met. Drop one of them.")
    temperature, top_k = setting("temperature"), setting("top_k")
    return Sampling(
        min_tokens=asked.min_tokens,
        stop_ids=frozenset(stop_ids),
        seed=random.getrandbits(63) if asked.seed is None else asked.seed,
        temperature=temperature if temperature >= _COLDEST else 0.0,
        top_k=top_k if 0 < top_k < model.vocab_size else 0,
        top_p=setting("top_p"),
        min_p=setting("min_p"),
        repetition_penalty=setting("repetition_penalty"),
        presence_penalty=setting("presence_penalty"),
        frequency_penalty=setting("frequency_penalty"),
        logit_bias=logit_bias,
    )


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
