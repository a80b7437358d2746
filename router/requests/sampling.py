"""A request's sampling settings, checked and with every default resolved."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from common.protocol.jobs import Sampling
from router import work
from router.requests.limits import ENTRY_BYTES, MAX_BAD_WORD_CHARS, MAX_BAD_WORDS, MAX_STOP_CHARS, MAX_STOPS, within
from router.requests.model import ServedModel
from router.requests.prompts import checked_ids, distinct_ids
from router.requests.query import Query
from router.text.grammars import grammar_of
from splitfill import options
from splitfill.errors import InvalidRequestError

# Below this, dividing by a temperature could overflow; sampling takes it as 0.
COLDEST = 1e-6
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


def truncates(sampling: Any, model: ServedModel) -> bool:
    """Whether a token is drawn from fewer ids than all. `sampling` has a value for each of these settings."""
    greedy = sampling.temperature < COLDEST
    return bool(greedy or 0 < sampling.top_k < model.vocab_size or sampling.top_p < 1 or sampling.min_p > 0)


def stop_strings(asked: options.Sampling) -> Sequence[str]:
    return [asked.stop] if isinstance(asked.stop, str) else asked.stop


def _check_stops(stops: Sequence[str], model: ServedModel) -> None:
    within("The number of stop strings", len(stops), 0, MAX_STOPS)
    for stop in stops:
        within("The length of a stop string", len(stop), 1, MAX_STOP_CHARS)
    if stops and model.vocabulary is None:
        raise InvalidRequestError(f"{model.name} has no tokenizer.json. Use stop_token_ids, not stop.")


def check_denoising(query: Query, model: ServedModel) -> None:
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


def resolve_sampling(asked: options.Sampling, model: ServedModel) -> Sampling:
    def setting(name: str) -> Any:
        neutral, low, high = SAMPLING_RANGES[name]
        value = model.generation_config.get(name) if getattr(asked, name) is None else getattr(asked, name)
        within(name, neutral if value is None else value, low, high)
        return neutral if value is None else value

    _check_stops(stop_strings(asked), model)
    logit_bias = dict.fromkeys(model.generation_config.get("suppress_tokens", ()), -math.inf)
    work.spend(ENTRY_BYTES * len(logit_bias))
    if asked.logit_bias:
        within("The number of ids in logit_bias", len(asked.logit_bias), 0, model.vocab_size)
        work.spend(ENTRY_BYTES * len(asked.logit_bias))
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
        temperature=temperature if temperature >= COLDEST else 0.0,
        top_k=top_k if 0 < top_k < model.vocab_size else 0,
        top_p=setting("top_p"),
        min_p=setting("min_p"),
        repetition_penalty=setting("repetition_penalty"),
        presence_penalty=setting("presence_penalty"),
        frequency_penalty=setting("frequency_penalty"),
        logit_bias=logit_bias,
        grammar=grammar_of(asked),
        allowed_ids=frozenset(distinct_ids("allowed_token_ids", asked.allowed_token_ids, model)),
        bad_words=_bad_words(asked.bad_words, model),
    )


def check_constraints(sampling: Sampling, model: ServedModel) -> None:
    if sampling.constrained and model.denoises:
        raise InvalidRequestError(
            f"{model.name} denoises whole blocks, so its output cannot follow a schema, a grammar, allowed_token_ids "
            "or bad_words. Leave them out."
        )
    if sampling.grammar and model.vocabulary is None:
        raise InvalidRequestError(f"{model.name} has no tokenizer.json, which a schema or grammar needs.")
    if sampling.grammar and not sampling.stop_ids:
        raise InvalidRequestError(
            "Output under a grammar ends in a stop token. Drop ignore_eos, or give stop_token_ids."
        )


def _bad_words(words: Sequence[str], model: ServedModel) -> bytes:
    within("The number of bad_words", len(words), 0, MAX_BAD_WORDS)
    flat: list[int] = []
    for word in map(str.lstrip, words):
        within("The length of a bad word, without the spaces before it,", len(word), 1, MAX_BAD_WORD_CHARS)
        if model.vocabulary is None:
            raise InvalidRequestError(f"{model.name} has no tokenizer.json. Use logit_bias, not bad_words.")
        for spelling in (word, f" {word}"):
            if len(ids := model.vocabulary.encode(spelling, False, continues=True, with_cuts=False)[0]):
                flat += [*checked_ids("A bad word", ids, model).tolist(), -1]
    return np.array(flat, "<i4").tobytes()
