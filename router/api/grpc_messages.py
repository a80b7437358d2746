"""gRPC requests as queries. A long message is parsed a bounded piece at a time."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError

from router import work
from router.requests.limits import MAX_BAD_WORDS, MAX_NAMED_IDS, MAX_PROMPTS, MAX_STOPS, MAX_TOKENS, within
from router.requests.model import ServedModel
from router.requests.query import Element, Item, Lazy, Query, item_of, prompt_of
from router.text.grammars import MAX_GRAMMAR_CHARS
from splitfill._messages import SCORE_MODES
from splitfill.errors import InvalidRequestError
from splitfill.options import Sampling, ScoreOptions
from splitfill.v1 import inference_pb2 as pb

_PIECE_BYTES = 1 << 16
# Parsed, a byte can be an id of eight, in an array that has doubled; a field can be a message.
_GROWTH, _FIELD_BYTES = 16, 256
# The bulk of a request. An element of these is parsed when it is read, and not kept.
_BULK = ("prompts", "items", "documents", "named_ids_by_position")
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_LAST_BYTE = re.compile(rb"[\x00-\x7f]")
_MODES = {code: name for name, code in SCORE_MODES.items()}
_ONLY_SCORE = Sampling(max_tokens=0, temperature=1)


class Received:
    """A request's `message`, from which the bulk is missing if the request is long."""

    def __init__(self, kind: Any, data: bytes, model: ServedModel) -> None:
        self._model = model
        self._bulk: dict[str, list[memoryview]] = defaultdict(list)
        longest = MAX_TOKENS if kind is pb.ScoreDocumentsRequest else max(model.max_model_len, MAX_NAMED_IDS)
        # The most elements that a repeated field can have in any request that is not refused.
        self._most = {
            "prompts": ("The number of prompts", MAX_PROMPTS),
            "items": ("The number of items", MAX_PROMPTS),
            "documents": ("The number of documents", MAX_PROMPTS),
            "choice": ("The number of choices", MAX_GRAMMAR_CHARS // 2),
            "bad_words": ("The number of bad_words", MAX_BAD_WORDS),
            "stop": ("The number of stop strings", MAX_STOPS),
            "logit_bias": ("The number of ids in logit_bias", model.vocab_size),
            "named_ids": ("The number of named ids at a position", MAX_NAMED_IDS),
            "label_ids": ("The number of label ids", MAX_NAMED_IDS),
            "named_ids_by_position": ("The number of lists of named ids", model.max_model_len),
            "ids": ("The number of tokens in one list", longest),
        }
        work.spend(len(data) + _GROWTH * min(len(data), _PIECE_BYTES))
        self.message = self._parse(kind, memoryview(data), work.spend)

    def query(self) -> Query:
        message = self.message
        prompts = self._elements(message, "", "prompts", pb.Prompt, prompt_of)
        query = partial(Query, prompts, cache_salt=message.cache_salt, adapter=self._model.adapter(message.model))
        if isinstance(message, pb.ScoreRequest):
            return query(_ONLY_SCORE, self._scores("options"), None, message.return_text)
        given: dict[str, Any] = {field.name: value for field, value in message.sampling.ListFields()}
        given["stop"] = list(message.sampling.stop)
        sampling = Sampling(**given)
        of_prompt, of_output = (
            self._scores(name) if message.HasField(name) else None for name in ("prompt_scores", "output_scores")
        )
        skip_special = message.skip_special_tokens or not message.HasField("skip_special_tokens")
        return query(sampling, of_prompt, of_output, message.return_text, skip_special)

    def items(self) -> Sequence[Item]:
        return self._elements(self.message, "", "items", pb.Item, item_of)

    def documents(self) -> Sequence[pb.Document]:
        return self._elements(self.message, "", "documents", pb.Document, lambda document: document)

    def _scores(self, name: str) -> ScoreOptions:
        asked = getattr(self.message, name)
        within("The score mode", asked.mode, pb.SCORE_MODE_RAW, pb.SCORE_MODE_SAMPLED)
        given: dict[str, Any] = {field.name: value for field, value in asked.ListFields()}
        given["mode"] = _MODES[asked.mode]
        if rows := self._elements(asked, name, "named_ids_by_position", pb.TokenIds, lambda row: row.ids):
            given["named_ids_by_position"] = rows
        return ScoreOptions(**given)

    def _elements(
        self, parent: Any, path: str, name: str, kind: Any, convert: Callable[[Any], Element]
    ) -> Sequence[Element]:
        if unparsed := self._bulk.get(path + name):
            return Lazy(lambda data: convert(self._parse(kind, data, partial(_borrow, len(data)))), unparsed)
        return Lazy(convert, getattr(parent, name))

    def _parse(self, kind: Any, data: memoryview, charge: Callable[[int], None]) -> Any:
        try:
            if len(data) <= _PIECE_BYTES:
                return kind.FromString(data)
            self._merge(message := kind(), "", data, charge)
            return message
        except (DecodeError, IndexError):
            raise InvalidRequestError(f"The request does not hold a valid {kind.DESCRIPTOR.full_name}.") from None

    def _merge(self, message: Any, path: str, data: memoryview, charge: Callable[[int], None]) -> None:
        for number, tag, payload, whole in _fields(data):
            work.check()
            if not (field := message.DESCRIPTOR.fields_by_number.get(number)):
                continue
            if payload is not None and field.message_type and field.name in _BULK:
                charge(_FIELD_BYTES)
                self._bulk[path + field.name].append(payload)
                self._check_count(field.name, self._bulk[path + field.name])
            elif payload is not None and field.message_type and not field.is_repeated:
                getattr(message, field.name).SetInParent()
                self._merge(getattr(message, field.name), path + field.name, payload, charge)
            else:
                packed = payload is not None and field.is_repeated and field.type == field.TYPE_INT64
                for piece in _packed_pieces(tag, payload) if payload and packed else [whole]:
                    charge((5 if field.type == field.TYPE_STRING else _GROWTH) * len(piece))
                    message.MergeFromString(piece)
                    self._check_count(field.name, getattr(message, field.name))

    def _check_count(self, name: str, elements: Any) -> None:
        if name in self._most and len(elements) > self._most[name][1]:
            raise InvalidRequestError("{} is over {}, which is the limit.".format(*self._most[name]))


def varint(number: int) -> bytes:
    encoded = []
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def _borrow(size: int, _: int) -> None:
    """For an element, of which the limits let at most a context's worth of ids be parsed."""
    work.borrow(_GROWTH * size)


def _fields(data: memoryview) -> Iterator[tuple[int, int, memoryview | None, memoryview]]:
    """Each field's number, its tag, its payload if it has a length, and all its bytes."""
    at = 0

    def number() -> int:
        nonlocal at
        value = 0
        for shift in range(0, 70, 7):
            value |= (data[at] & 0x7F) << shift
            at += 1
            if data[at - 1] < 0x80:
                return value
        raise DecodeError

    while at < len(data):
        start, tag, payload = at, number(), None
        if tag & 7 == _VARINT:
            number()
        elif tag & 7 == _DELIMITED:
            size = number()
            payload, at = data[at : at + size], at + size
        else:
            at += _FIXED_BYTES.get(tag & 7, len(data))
        if at > len(data) or tag < 8:
            raise DecodeError
        yield tag >> 3, tag, payload, data[start:at]


def _packed_pieces(tag: int, payload: memoryview) -> Iterator[bytes]:
    """A packed field may come in several parts, each of whole numbers."""
    while payload:
        last = _LAST_BYTE.search(payload[: _PIECE_BYTES + 10], _PIECE_BYTES)
        size = last.end() if last else min(len(payload), _PIECE_BYTES + 10)
        yield varint(tag) + varint(size) + payload[:size]
        payload = payload[size:]
