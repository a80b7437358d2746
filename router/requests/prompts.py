"""Prompts as token ids that the model can take."""

from typing import Any

import numpy as np

from common.protocol.records import Tokens
from router import work
from router.requests.limits import ENTRY_BYTES, within
from router.requests.model import ServedModel
from router.requests.query import Prompt, Query
from router.text.windows import TooLongError
from splitfill.errors import ContextLengthError, InvalidRequestError
from splitfill.options import TokenIds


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
        work.spend(ENTRY_BYTES * min(len(values), model.vocab_size))
        work.borrow(4 * len(values))
        for _, piece in work.pieces(checked_ids(name, values, model)):
            distinct.update(piece.tolist())
    return distinct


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


def truncated(prompt: Prompt, query: Query, model: ServedModel) -> Prompt:
    """As vLLM does it: a text keeps the tokens that the tokenizer adds, such as BOS."""
    keep, max_tokens, vocabulary = query.truncate or 0, query.sampling.max_tokens, model.vocabulary
    if keep == -1:
        keep = max(1, model.max_model_len - (1 if max_tokens is None else max(0, max_tokens)))
    within("truncate_prompt_tokens, unless it is -1,", keep, 1, model.max_model_len)
    keeps_end = query.truncation_side == "left"

    def kept(ids: Any, count: int) -> Any:
        return ids[max(0, len(ids) - count) :] if keeps_end else ids[:count]

    if not isinstance(prompt.content, str):
        return Prompt(kept(prompt.content, keep))
    if vocabulary is None:
        return prompt
    before, after = ([], []) if prompt.add_special_tokens is False else (vocabulary.before, vocabulary.after)
    room = max(0, keep - len(before) - len(after))
    own, _ = vocabulary.encode_part(prompt.content, room, keeps_end)
    return prompt if len(own) <= room else Prompt(kept([*before, *kept(own, room).tolist(), *after], keep))
