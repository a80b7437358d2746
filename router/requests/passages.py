"""A document of the public API as tokens, and which of them are scored."""

from typing import Any, NamedTuple

import numpy as np

from common.protocol.records import Tokens
from router import work
from router.requests.limits import MAX_TOKENS
from router.requests.model import ServedModel
from router.requests.prompts import checked_ids
from router.text import turns
from router.text.json_pieces import load
from router.text.messages import for_template
from router.text.vocabulary import Vocabulary
from router.text.windows import TooLongError
from splitfill.errors import InvalidRequestError
from splitfill.v1 import inference_pb2 as pb

_MAX_MESSAGES = 4096


class Passage(NamedTuple):
    tokens: Tokens
    # In order, apart, and never with position 0.
    scored: list[range]
    # Its text, and where each token ends in it. None without a tokenizer.
    text: str = ""
    cuts: Tokens | None = None

    def head(self, count: int) -> "Passage":
        scored = [range(each.start, min(each.stop, count)) for each in self.scored if each.start < count]
        return Passage(self.tokens[:count], scored, self.text, None if self.cuts is None else self.cuts[:count])

    @property
    def scored_bytes(self) -> int | None:
        if (cuts := self.cuts) is None:
            return None
        return sum(len(self.text[cuts[each.start - 1] : cuts[each.stop - 1]].encode()) for each in self.scored)


def passage_of(document: pb.Document, model: ServedModel, add_special_tokens: bool, bos: int | None) -> Passage:
    """`bos` goes before a document that has none."""
    content, prompt = document.content, document.prompt
    kind = content.WhichOneof("kind")
    if prompt.WhichOneof("kind") not in (None, kind):
        raise InvalidRequestError("The prompt and the completion differ in kind. Give two texts, ids or messages.")
    if document.tools and kind != "messages":
        raise InvalidRequestError("tools are for the chat template. Give messages, or drop them.")
    if not (content.text or content.messages or len(content.tokens.ids)):
        raise InvalidRequestError(f"The {'completion' if document.HasField('prompt') else 'text'} is empty.")
    if kind == "tokens":
        passage = _of_ids(document, model)
    elif model.vocabulary is None:
        raise InvalidRequestError(f"{model.name} has no tokenizer.json. Send token ids, not text.")
    elif kind == "text":
        passage = _of_text(prompt.text, content.text, model.vocabulary, add_special_tokens)
    else:
        passage = _of_messages(document, model, model.vocabulary)
    tokens, scored, text, cuts = passage
    if not len(tokens):
        raise InvalidRequestError("The text has no tokens.")
    work.spend(8 * len(tokens) + 4 * len(text))
    tokens = checked_ids("The document", tokens, model)
    # A text that spells BOS out has that as a token of its own.
    has_bos = (
        add_special_tokens and model.vocabulary and model.vocabulary.before if kind == "text" else tokens[0] == bos
    )
    if bos is not None and not has_bos:
        tokens, cuts = np.insert(tokens, 0, bos), None if cuts is None else np.insert(cuts, 0, 0)
        scored = [range(each.start + 1, each.stop + 1) for each in scored]
    return Passage(tokens, [kept for each in scored if (kept := range(max(1, each.start), each.stop))], text, cuts)


def _of_ids(document: pb.Document, model: ServedModel) -> Passage:
    before = checked_ids("The prompt", document.prompt.tokens.ids, model)
    tokens = np.concatenate([before, checked_ids("The document", document.content.tokens.ids, model)])
    scored = [range(len(before), len(tokens))]
    if model.vocabulary is None:
        return Passage(tokens, scored)
    pieces, lengths = [], []
    for texts in model.vocabulary.decode(tokens):
        work.borrow(8 * len(tokens))
        work.give_way()
        pieces.append("".join(texts))
        lengths.append(np.fromiter(map(len, texts), np.int32))
    return Passage(tokens, scored, "".join(pieces), np.concatenate(lengths).cumsum(dtype=np.int32))


def _of_text(prompt: str, own: str, vocabulary: Vocabulary, add_special_tokens: bool) -> Passage:
    try:
        tokens, cuts = vocabulary.encode(text := prompt + own, add_special_tokens, most_tokens=MAX_TOKENS)
    except TooLongError:
        raise InvalidRequestError(f"The text has over {MAX_TOKENS} tokens. Split it.") from None
    assert cuts is not None
    first = turns.token_at(cuts, len(prompt)) if prompt else 0
    return Passage(tokens, [range(first, len(tokens))], text, cuts)


def _of_messages(document: pb.Document, model: ServedModel, vocabulary: Vocabulary) -> Passage:
    if not model.chat_template:
        raise InvalidRequestError("This model has no chat template. Start the server with --chat-template.")
    before = _objects("The prompt", document.prompt.messages or "[]")
    messages = before + _objects("messages", document.content.messages)
    if len(messages) > _MAX_MESSAGES:
        raise InvalidRequestError(f"The conversation has over {_MAX_MESSAGES} messages. Split it.")
    for index, message in enumerate(messages):
        if not isinstance(message.get("role"), str):
            raise InvalidRequestError(f'Message {index} has no role. Write it as {{"role": ..., "content": ...}}.')
        if not (isinstance(content := message.get("content"), str | None) or _are_objects(content)):
            raise InvalidRequestError(f"The content of message {index} must be a string or a list of text parts.")
        if not _are_objects(message.get("tool_calls") or []):
            raise InvalidRequestError(f"The tool_calls of message {index} must be a list of objects.")
    if not any(message["role"] == "assistant" for message in messages[len(before) :]):
        raise InvalidRequestError("No message has the role assistant, so there is nothing to score.")
    tools = _objects("tools", document.tools or "[]") or None
    stop_ids = model.generation_config.get("eos_token_id", ())
    text, tokens, cuts, found = turns.rendered(
        model.chat_template, vocabulary, stop_ids, list(map(for_template, messages)), tools
    )
    return Passage(tokens, [turn for index, turn in found.items() if index >= len(before)], text, cuts)


def _objects(name: str, text: str) -> list[dict[str, Any]]:
    try:
        value: list[dict[str, Any]] = load(data := text.encode(), len(data), verbatim=True)
    except ValueError as error:
        raise InvalidRequestError(f"{name} cannot be read as JSON: {error}") from None
    if not _are_objects(value):
        raise InvalidRequestError(f"{name} must be a list of objects.")
    return value


def _are_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)
