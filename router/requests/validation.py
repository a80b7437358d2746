"""Checks a request once, fills in its defaults, and turns each of its prompts into a job."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from common.protocol.jobs import Job, Lease, Sampling, Scoring
from common.protocol.records import Columns, Tokens
from router.text.output_text import OutputText
from router.text.vocabulary import Vocabulary
from splitfill.errors import InvalidRequestError
from splitfill.v1 import inference_pb2 as pb

if TYPE_CHECKING:
    from router.text.chat_template import ChatTemplate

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
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_SALT_CHARS = 1024
# Below this, dividing by a temperature could overflow; sampling takes it as 0.
_COLDEST = 1e-6
_UNSCORED = Scoring()
# Options that shape the draw of one token after another, with the values at which they do nothing.
_TOKEN_BY_TOKEN: dict[Any, tuple[float, ...]] = {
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
    chat_template: "ChatTemplate | None" = None
    # Whether it makes blocks of tokens by denoising, on a schedule of its own.
    denoises: bool = False


class Prepared(NamedTuple):
    job: Job
    # The text of each prompt token, if the request wants text.
    prompt_texts: list[str] | None
    choices: int = 1
    # Makes each choice's text, if the request wants it or has stop strings.
    new_text: Callable[[], OutputText] | None = None


@dataclass
class Tally:
    """What a call has asked for so far. Its limits hold over all its requests."""

    prompts: int = 0
    sequences: int = 0
    tokens: int = 0
    scores: int = 0


def prepare(
    request: pb.GenerateRequest,
    model: ServedModel,
    request_id: str,
    arrival_s: float,
    longest_generation: int | None,
    tally: Tally | None = None,
) -> list[Prepared]:
    tally = tally or Tally()
    first = tally.prompts
    if not request.prompts:
        raise InvalidRequestError("The request has no prompts. Send at least one.")
    tally.prompts += len(request.prompts)
    within("The number of prompts", tally.prompts, 1, MAX_PROMPTS)
    _check_stops(request.sampling.stop, model)
    sampling = _sampling(request.sampling, model)
    if model.denoises and (request.sampling.max_tokens or not request.sampling.HasField("max_tokens")):
        _check_denoising(request, model)
    n = request.sampling.n if request.sampling.HasField("n") else 1
    within("n", n, 1, MAX_CHOICES)
    tally.sequences += n * len(request.prompts)
    within("The number of prompts times n", tally.sequences, 1, MAX_SEQUENCES)
    check_salt(request.cache_salt)
    prepared, new_text = [], _text_maker(request, model)
    for index, prompt in enumerate(request.prompts, first):
        name = f"Prompt {index}" if tally.prompts > 1 else "The prompt"
        tokens, texts = prompt_tokens(prompt, name, model, want_text=request.return_text)
        length = len(tokens)
        tally.tokens += length
        within("The number of tokens in all prompts", tally.tokens, 1, MAX_TOKENS)
        max_tokens = _max_tokens(request.sampling, name, length, model, longest_generation)
        within(f"max_tokens is {max_tokens}, and min_tokens", sampling.min_tokens, 0, max_tokens)
        of_prompt = of_output = _UNSCORED
        if request.HasField("prompt_scores"):
            if request.prompt_scores.mode == pb.SCORE_MODE_SAMPLED:
                raise InvalidRequestError("Prompt tokens were not sampled. Ask for raw or tempered prompt scores.")
            within(f"{name} has {length} tokens, and the start of its scores", request.prompt_scores.start, 0, length)
            of_prompt = _scoring(request.prompt_scores, range(length), sampling, model)
            tally.scores += _count(of_prompt, length)
        if request.HasField("output_scores"):
            of_output = _scoring(request.output_scores, range(length, length + max_tokens), sampling, model)
            tally.scores += n * _count(of_output, length + max_tokens)
        _check_score_count(tally.scores)
        job = Job(
            lease=Lease(f"{request_id}-{index:04}", 0),
            tokens=tokens,
            prompt_length=length,
            choices=tuple(range(n)) if max_tokens else (),
            sampling=replace(sampling, max_tokens=max_tokens) if max_tokens else sampling,
            prompt_scoring=of_prompt,
            output_scoring=of_output,
            arrival_s=arrival_s,
            cache_salt=request.cache_salt,
        )
        prepared.append(Prepared(job, texts, n, new_text))
    return prepared


def within(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise InvalidRequestError(f"{name} is {value}; it must be {bounds}.")


def checked_ids(name: str, values: Iterable[int], model: ServedModel) -> Tokens:
    try:
        ids = np.asarray(values, np.int64)
    except OverflowError:
        raise InvalidRequestError(f"{name} has a token id far outside the vocabulary.") from None
    if len(ids) and (outside := (ids < 0) | (ids >= model.vocab_size)).any():
        raise InvalidRequestError(
            f"{name} has token id {ids[outside.argmax()]} at index {outside.argmax()}, outside the vocabulary. "
            f"Use the ids of {model.name}, which run from 0 to {model.vocab_size - 1}."
        )
    return ids.astype(np.int32)


def check_salt(salt: str) -> None:
    within("The length of cache_salt", len(salt), 0, MAX_SALT_CHARS)


def prompt_tokens(
    prompt: pb.Prompt,
    name: str,
    model: ServedModel,
    *,
    want_text: bool = False,
    add_special_tokens: bool = True,
    may_be_empty: bool = False,
    continues: bool = False,
) -> tuple[Tokens, list[str] | None]:
    """`add_special_tokens` is the default, for a prompt that does not say."""
    vocabulary, texts = model.vocabulary, None
    too_long = (
        f"but the limit is {model.max_model_len} tokens. Shorten it, or raise --max-model-len if the model allows."
    )
    ids: Sequence[int] = prompt.tokens.ids
    if prompt.HasField("text"):
        if vocabulary is None:
            raise InvalidRequestError(f"{model.name} has no tokenizer.json. Send token ids, not text.")
        if len(prompt.text) > model.max_model_len * vocabulary.longest_token:
            raise InvalidRequestError(f"{name} has {len(prompt.text)} characters, {too_long}")
        if prompt.HasField("add_special_tokens"):
            add_special_tokens = prompt.add_special_tokens
        ids, texts = vocabulary.encode(prompt.text, add_special_tokens, continues)
    if not (ids or may_be_empty):
        raise InvalidRequestError(f"{name} is empty. Send at least one token.")
    if len(ids) > model.max_model_len:
        raise InvalidRequestError(f"{name} has {len(ids)} tokens, {too_long}")
    tokens = checked_ids(name, ids, model)
    if not want_text or vocabulary is None:
        return tokens, None
    return tokens, texts or vocabulary.prompt_texts(tokens.tolist())


def _text_maker(request: pb.GenerateRequest, model: ServedModel) -> Callable[[], OutputText] | None:
    stops = list(request.sampling.stop)
    if model.vocabulary is None or not (request.return_text or stops):
        return None
    skip_special = request.skip_special_tokens or not request.HasField("skip_special_tokens")
    return partial(OutputText, model.vocabulary, stops, skip_special, request.sampling.include_stop_text)


def _max_tokens(asked: pb.Sampling, name: str, length: int, model: ServedModel, longest: int | None) -> int:
    room = model.max_model_len - length
    if not asked.HasField("max_tokens"):
        fits = min(room, (longest or model.max_model_len) - length)
        wanted = max(1, min(fits, model.generation_config.get("max_new_tokens") or fits))
    else:
        within("max_tokens", wanted := asked.max_tokens, 0, math.inf)
    if wanted > room:
        raise InvalidRequestError(
            f"{name} has {length} tokens and max_tokens is {wanted}, but together they may be "
            f"{model.max_model_len}. Shorten the prompt, or lower max_tokens to {room}."
        )
    return wanted


def _check_stops(stops: Sequence[str], model: ServedModel) -> None:
    within("The number of stop strings", len(stops), 0, MAX_STOPS)
    for stop in stops:
        within("The length of a stop string", len(stop), 1, MAX_STOP_CHARS)
    if stops and model.vocabulary is None:
        raise InvalidRequestError(f"{model.name} has no tokenizer.json. Use stop_token_ids, not stop.")


def _check_denoising(request: pb.GenerateRequest, model: ServedModel) -> None:
    why = f"has no meaning for {model.name}, which denoises whole blocks on a schedule of its own"
    for field, value in request.sampling.ListFields():
        if field.name == "logit_bias" or value not in _TOKEN_BY_TOKEN.get(field.name, [value]):
            raise InvalidRequestError(f"{field.name} {why}. Leave it out.")
    if request.output_scores.mode == pb.SCORE_MODE_SAMPLED:
        raise InvalidRequestError(f"A score as sampled {why}. Ask for raw or tempered scores.")


def _sampling(asked: pb.Sampling, model: ServedModel) -> Sampling:
    def setting(name: Any, neutral: float, low: float, high: float) -> Any:
        value = getattr(asked, name) if asked.HasField(name) else model.generation_config.get(name)
        within(name, neutral if value is None else value, low, high)
        return neutral if value is None else value

    for name in ("presence_penalty", "frequency_penalty"):
        within(name, getattr(asked, name), -2, 2)
    if asked.logit_bias:
        checked_ids("logit_bias", list(asked.logit_bias), model)
    for token, bias in asked.logit_bias.items():
        within(f"The logit_bias of {token}", bias, -100, 100)
    stop_ids = set(checked_ids("stop_token_ids", asked.stop_token_ids, model).tolist() if asked.stop_token_ids else ())
    if not asked.ignore_eos and (eos := model.generation_config.get("eos_token_id")) is not None:
        stop_ids.update(token for token in np.ravel(eos).tolist() if 0 <= token < model.vocab_size)
    if asked.min_tokens and len(stop_ids) == model.vocab_size:
        raise InvalidRequestError("Every token is a stop token, so min_tokens cannot be met. Drop one of them.")
    temperature, top_k = setting("temperature", 1.0, 0, 1e6), setting("top_k", 0, -1, math.inf)
    return Sampling(
        min_tokens=asked.min_tokens,
        stop_ids=frozenset(stop_ids),
        seed=asked.seed if asked.HasField("seed") else random.getrandbits(63),
        temperature=temperature if temperature >= _COLDEST else 0.0,
        top_k=top_k if 0 < top_k < model.vocab_size else 0,
        top_p=setting("top_p", 1.0, 0, 1),
        min_p=setting("min_p", 0.0, 0, 1),
        repetition_penalty=setting("repetition_penalty", 1.0, 1e-3, 1e3),
        presence_penalty=asked.presence_penalty,
        frequency_penalty=asked.frequency_penalty,
        logit_bias=dict(asked.logit_bias),
    )


def _scoring(options: pb.ScoreOptions, positions: range, sampling: Sampling, model: ServedModel) -> Scoring:
    within("The top_k of scores (logprobs)", options.top_k, 0, min(MAX_TOP_K, model.vocab_size))
    within("The start of scores", options.start, 0, math.inf)
    within("The score mode", options.mode, pb.SCORE_MODE_RAW, pb.SCORE_MODE_SAMPLED)
    temperature = 1.0
    if options.mode == pb.SCORE_MODE_TEMPERED:
        temperature = options.temperature if options.HasField("temperature") else sampling.temperature or 1.0
        within("The temperature of scores", temperature, _COLDEST, 1e6)
    elif options.HasField("temperature"):
        raise InvalidRequestError("Only tempered scores take a temperature. Set their mode to tempered.")
    start = min(max(options.start, positions.start), positions.stop)
    named = _named_ids(options, positions.stop - start, model)
    columns = Columns(True, options.rank, options.entropy, options.top_k, named.shape[1])
    return Scoring(columns, start, temperature, options.mode == pb.SCORE_MODE_SAMPLED, named, start)


def _named_ids(options: pb.ScoreOptions, positions: int, model: ServedModel) -> Tokens:
    rows = [row.ids for row in options.named_ids_by_position]
    if rows and options.named_ids:
        raise InvalidRequestError("Give named_ids or named_ids_by_position, not both.")
    if rows and len(rows) != positions:
        raise InvalidRequestError(
            f"There are {len(rows)} lists of named ids, but {positions} positions are scored. Give one for each."
        )
    rows = rows or [options.named_ids]
    if not any(rows):
        return np.empty((1, 0), np.int32)
    lengths = np.array([len(row) for row in rows])
    within("The number of named ids at a position", lengths.max(), 0, MAX_NAMED_IDS)
    _check_score_count(len(rows) * lengths.max())
    named = np.full((len(rows), lengths.max()), -1, np.int32)
    flat = np.concatenate([np.asarray(row, np.int64) for row in rows])
    named[np.arange(named.shape[1]) < lengths[:, None]] = checked_ids("The list of named ids", flat, model)
    return named


def _count(scoring: Scoring, stop: int) -> int:
    return (stop - scoring.start) * (1 + scoring.columns.top_k + scoring.columns.named)


def _check_score_count(count: int) -> None:
    if count > MAX_SCORES:
        raise InvalidRequestError(
            f"The request asks for over {MAX_SCORES} scores (positions × alternatives). "
            "Split it, or lower top_k or max_tokens."
        )
