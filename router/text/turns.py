"""Finds the assistant's turns in a rendered conversation, whatever its template.

Templates rewrite earlier turns, so the rendering of a conversation's start need not be the start of its rendering.
Instead it is rendered again with a mark at the end of each message. A turn begins after the previous message's mark and
the generation prompt, and ends with the first end-of-turn token after its own mark.
"""

import re
import uuid
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from common.protocol.records import Tokens
from router import work
from router.text.chat_template import ChatTemplate, Message
from router.text.vocabulary import Vocabulary
from splitfill.errors import InvalidRequestError

_NONCE = uuid.uuid4().hex
# A message's index, and a letter for the part of it that the mark follows.
_MARK, _MARKS = f"{_NONCE}x{{}}{{}}".format, re.compile(rf"{_NONCE}x(\d+[cf])")
# Templates trim a message, and look at the tag that ends it. The mark goes before both.
_CLOSING_TAG = re.compile(r"</\w+>$")
_LONGEST_TAG = 64
_TAG = re.compile(r"<[^<>]*>|\[[^\[\]]*\]")
# What a generation prompt is made of. Half a tag is no match.
_WORD = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)
_QUESTION = {"role": "user", "content": "?"}


class Rendered(NamedTuple):
    text: str
    tokens: Tokens
    cuts: Tokens
    # The tokens of each of the assistant's turns, by the index of its message.
    turns: dict[int, range]


def rendered(
    template: ChatTemplate, vocabulary: Vocabulary, stop_ids: Collection[int], messages: list[Message], tools: Any
) -> Rendered:
    variables = {"add_generation_prompt": False, "tools": tools}
    text = template.render(messages, variables)
    marked = [_marked(message, index) for index, message in enumerate(messages)]
    plain, ends = _without_marks(template.render(marked, variables))
    for index, message in enumerate(messages):
        if index not in ends and marked[index].get("tool_calls") != message.get("tool_calls"):
            raise InvalidRequestError(f"The model's chat template leaves out the tool call of message {index}.")
    if plain != text:
        raise InvalidRequestError(
            "The chat template depends on how a message ends, so the assistant's turns cannot be found. "
            "Give the rendered text as prompt and completion."
        )
    tokens, cuts = vocabulary.encode(text, add_special_tokens=False)
    assert cuts is not None
    stops = np.flatnonzero(np.isin(tokens, list(stop_ids)))
    turns, stop = {}, 0
    starts = dict(_starts(template, messages, tools, text, ends))
    for index, start in starts.items():
        first, last = max(stop, token_at(cuts, start)), max(start, ends.get(index, 0))
        following = starts.get(index + 1) or ends.get(index + 1) or starts.get(index + 2) or len(text)
        later = stops[stops.searchsorted(max(first, token_at(cuts, last))) :]
        if len(later) and cuts[later[0]] <= following:
            stop = int(later[0]) + 1
        else:  # a base model does not stop at its template's tag, and some templates have none
            tags = [at + len(tag) for tag in _closing_tags(template) if (at := text.find(tag, last, following)) >= 0]
            end = min(tags, default=len(text.rstrip()) if index == len(messages) - 1 else last)
            stop = int(cuts.searchsorted(np.int32(end))) + 1
        turns[index] = range(first, min(stop, len(tokens)))
    return Rendered(text, tokens, cuts, turns)


def token_at(cuts: Tokens, offset: int) -> int:
    """The first token that reaches past this place. If a character is split, those before its last add no text."""
    at = int(cuts.searchsorted(np.int32(offset)))
    return at + 1 if offset and at < len(cuts) and cuts[at] == offset else at


def _starts(
    template: ChatTemplate, messages: list[Message], tools: Any, text: str, ends: dict[int, int]
) -> Iterator[tuple[int, int]]:
    """Where in the text each of the assistant's messages begins: after as much of the generation prompt as is there."""
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    variables = {"add_generation_prompt": True, "tools": tools and tools[:1]}
    for previous, index in zip([*answers[:1], *answers], answers, strict=False):
        work.check()
        if not index:  # no template renders an empty conversation
            opened, closed = (template.render([_QUESTION], {"add_generation_prompt": each}) for each in (True, False))
            prompt = opened.removeprefix(closed)
            yield index, _after(text, max(0, text.find("".join(_WORD.findall(prompt)[:2]))), prompt)
            continue
        # Only the first and the last exchange, and only their marks, or the work would grow with the square.
        kept = [*range(min(answers[0], 1)), *range(max(1, answers[0] - 1), answers[0]), *range(previous, index)]
        probe = [_marked(messages[at], at, alone=True) for at in kept]
        prompt, marks = _without_marks(template.render(probe, variables))
        anchor = max(marks.keys() & ends.keys(), key=marks.__getitem__, default=None)
        yield index, _after(text, 0, prompt) if anchor is None else _after(text, ends[anchor], prompt[marks[anchor] :])


def _after(text: str, offset: int, prompt: str) -> int:
    for word in _WORD.finditer(prompt):
        if not text.startswith(word[0], offset):
            break
        offset += len(word[0])
    return offset


def _marked(message: Message, index: int, alone: bool = False) -> Message:
    """With a mark after its content, and after the name of the last function that it calls."""

    def mark(text: str) -> str:
        end = len(text.rstrip())
        if tag := _CLOSING_TAG.search(text, max(0, end - _LONGEST_TAG), end):
            end = len(text[: tag.start()].rstrip())
        return ("" if alone else text[:end]) + _MARK(index, "c") + text[end:] if end else text

    content = message["content"]
    if isinstance(content, str):
        message = message | {"content": mark(content)}
    elif content:
        message = message | {"content": [*content[:-1], content[-1] | {"text": mark(content[-1]["text"])}]}
    if calls := message.get("tool_calls"):
        function = calls[-1].get("function")
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            named = calls[-1] | {"function": function | {"name": function["name"] + _MARK(index, "f")}}
            message = message | {"tool_calls": [*calls[:-1], named]}
    return message


def _without_marks(marked: str) -> tuple[str, dict[int, int]]:
    """The text, and where in it each message's last mark stood."""
    pieces, offset = _MARKS.split(marked), 0
    places: dict[str, int] = {}
    for piece, mark in zip(pieces[::2], pieces[1::2], strict=False):
        places.setdefault(mark, offset := offset + len(piece))  # a tool's answer may repeat the function's name
    return "".join(pieces[::2]), {int(mark[:-1]): offset for mark, offset in places.items()}


@lru_cache(maxsize=4)
def _closing_tags(template: ChatTemplate) -> set[str]:
    """The tag that follows an answer, at the end of a conversation and within one."""
    tags = set()
    for following in ([], [_QUESTION]):
        messages = [_QUESTION, {"role": "assistant", "content": _NONCE}, *following]
        rest = template.render(messages, {"add_generation_prompt": False}).partition(_NONCE)[2]
        if tag := _TAG.match(rest.lstrip()):
            tags.add(tag[0])
    return tags
