"""Divides a choice's text into reasoning, content and calls as it comes, by a response template.

transformers' own ResponseParser copies all the text at every step, and loses a part that it cannot read.
"""

import math
import re
from collections.abc import Iterable, Mapping
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import regex  # type: ignore[import-untyped]
from transformers.utils.chat_parsing.response_templates import ResponseTemplateField

from router import work
from router.text.chat_template import REASONING_NAMES
from router.text.replies.calls import BREAK, Call, read_calls
from router.text.replies.format import CALLS, ReplyFormat
from router.text.replies.tools import Tool

_PIECE_CHARS = 1024
# Kept of the text that has been read, for patterns that look behind.
_CONTEXT_CHARS = 160
# Undecided text longer than this is searched again only when it has grown by a quarter.
_SHORT_CHARS = 256
_ESCAPES = re.compile(r"\\.", re.DOTALL)


@dataclass(frozen=True)
class Expected:
    """What a request wants of its replies."""

    tools: Mapping[str, Tool] = field(default_factory=dict)
    one_call: bool = False
    # A grammar holds the calls, so that one which lacks the syntax's trigger is text.
    strict: bool = False
    # A grammar holds the content, so that nothing in it is markup.
    verbatim: bool = False
    separate_reasoning: bool = True


class Parsed(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]


class _Marker(NamedTuple):
    whole: Any
    # Its partial match is the first place where more text could change what `whole` finds.
    undecided: Any
    opens: ResponseTemplateField | None


@cache
def _compiled(pattern: str, at_start: bool) -> tuple[Any, Any]:
    pattern = rf"\G\s*?(?:{pattern})" if at_start else f"(?:{pattern})"
    return regex.compile(pattern, regex.DOTALL), regex.compile(pattern + "\n?\udc01", regex.DOTALL)


def _marker(pattern: Any, opens: ResponseTemplateField | None = None, at_start: bool = False) -> _Marker:
    return _Marker(*_compiled(pattern.pattern, at_start), opens)


class _Text:
    """Content or reasoning, without the white space that touches markup."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._space: list[str] = []
        self._begun = self._at_markup = False
        self.to_skip: float = 0

    def add(self, text: str) -> None:
        if self.to_skip:
            skipped = int(min(self.to_skip, len(text) - len(text.lstrip())))
            text, self.to_skip = text[skipped:], self.to_skip - skipped if skipped == len(text) else 0
        if text:
            self._at_markup = False
            if words := text.rstrip():
                self.pieces += [*self._space, words]
                self._space, self._begun = [], True
            self._space.append(text[len(words) :])

    def interrupt(self, to_skip: float = math.inf, separator: str | None = None) -> None:
        """White space before the markup is kept only to part the text from more that follows."""
        self.to_skip, self._at_markup = to_skip, True
        if not self._begun:
            self._space = []
        elif separator:
            self._space = [separator]

    def finish(self) -> None:
        self.pieces += [] if self._at_markup else self._space

    def take(self) -> str:
        text, self.pieces = "".join(self.pieces), []
        return text


@dataclass
class _OpenCall:
    captures: dict[str, str]
    opening: str
    # All that the model wrote of it, which is content if it cannot be read.
    written: list[str]
    body: list[str] = field(default_factory=list)
    # Of the body, the pieces that have been searched for quotation marks, and whether a JSON string is open there.
    searched: int = 0
    in_string: bool = False


class ReplyParser:
    def __init__(self, form: ReplyFormat, expected: Expected, prompted: str = "") -> None:
        """`prompted` is the start of the reply, which the prompt has written. It is not given out again."""
        self._form, self._expected = form, expected
        self._spellings = {token: spelling for spelling, token in form.markers.items()}
        self._longest = max(map(len, form.markers), default=0)
        self._reasoning, self._content = _Text(), _Text()
        self._calls: list[Call] = []
        self.call_count = 0
        # Special tokens that the request does not want to see, and the end of the text since the last special one.
        self._hidden: set[str] = set()
        self._plain = self._last_special = ""
        # The text is read up to `_at`. Of the rest, the first `_prompted` characters are the prompt's.
        self._text, self._at, self._prompted = "", 0, len(prompted)
        self._waiting: list[str] = []
        self._waiting_chars = 0
        # A template may have no opening for reasoning, if replies begin with it.
        implicit = form.template.implicit or ""
        self._field = form.template.fields[implicit] if implicit in REASONING_NAMES else None
        self._call: _OpenCall | None = None
        self._read_chars = self._opened_at = 0
        self._has_content = False
        self._used: set[str] = set() if expected.tools else {CALLS}
        self._markers = self._next_markers()
        self._feed(prompted)
        if expected.verbatim:
            self._content.to_skip = 0

    @property
    def is_reasoning(self) -> bool:
        return self._field is not None and self._field.name in REASONING_NAMES

    def fork(self) -> "ReplyParser":
        """For another choice."""
        twin = copy(self)
        for name in ("_reasoning", "_content", "_calls", "_hidden", "_waiting", "_call", "_used"):
            setattr(twin, name, deepcopy(getattr(self, name)))
        return twin

    def push(self, tokens: Iterable[int], texts: Iterable[str]) -> None:
        """Each token has the text that it adds to the output, which a skipped special token does not."""
        plain: list[str] = []
        for token, text in zip(tokens, texts, strict=True):
            if (spelling := self._spellings.get(token)) is None:
                plain.append(text)
                self._last_special = ""
                continue
            if not text.endswith(spelling):
                self._hidden.add(spelling)
            self._feed(self._broken_up("".join(plain) + text.removesuffix(spelling)))
            self._feed(spelling)  # by itself, or it could be cut in two and then not be hidden
            plain, self._plain, self._last_special = [], "", spelling
        self._feed(self._broken_up("".join(plain)))

    def finish(self, by_model: bool) -> None:
        """`by_model` is false if something cut the reply short."""
        self._scan(is_last=True)
        if call := self._call:
            assert self._field
            call.body = ["".join(call.body).removesuffix(self._last_special if by_model else "")]
            # JSON shows by itself whether it is whole.
            self._end_call(call, self._field, may_be_whole=by_model or self._field.content == "json")
        self._field = None
        self._reasoning.finish()
        self._content.finish()

    def take(self, with_reasoning: bool = True) -> Parsed:
        """What is new, and certain."""
        calls, self._calls = self._calls, []
        return Parsed(self._reasoning.take() if with_reasoning else "", self._content.take(), calls)

    def _broken_up(self, text: str) -> str:
        """A BREAK before the last character of each spelling of a special token, so that it is no markup."""
        if not self._longest:
            return text
        old, text = len(self._plain), self._plain + text
        self._plain = text[-self._longest :]
        for spelling in self._form.markers:
            if spelling in text:
                at = max(0, old - len(spelling) + 1)
                text = text[:at] + text[at:].replace(spelling, spelling[:-1] + BREAK + spelling[-1])
        return text[old:]

    def _feed(self, text: str) -> None:
        for start in range(0, len(text), _PIECE_CHARS):
            work.check()
            self._waiting.append(text[start : start + _PIECE_CHARS])
            self._waiting_chars += len(self._waiting[-1])
            undecided = len(self._text) - self._at
            if undecided <= _SHORT_CHARS or 4 * self._waiting_chars >= undecided:
                self._scan(is_last=False)

    def _scan(self, is_last: bool) -> None:
        first = max(0, self._at - _CONTEXT_CHARS)
        self._text, self._at = self._text[first:] + "".join(self._waiting), self._at - first
        self._waiting, self._waiting_chars = [], 0
        while True:
            text, at, markers = self._text, self._at, self._markers
            partial = () if is_last else (each.undecided.search(text, at, partial=True) for each in markers)
            decided = min((found.start() for found in partial if found), default=len(text))
            matches = [(found, each) for each in markers if (found := each.whole.search(text, at))]
            # Between parts, an empty match that opens none would be found for ever.
            matches = [(found, each) for found, each in matches if found[0] or each.opens or self._field]
            found, marker = min(matches, key=lambda pair: (pair[0].start(), -pair[0].end()), default=(None, None))
            if found is None or marker is None or (found.start() >= decided and not is_last):
                self._add(*self._read(decided))
                if self._markers is markers:
                    return
                continue
            self._add(*self._read(found.start()))
            if self._markers is markers:  # or content has begun, which makes some of them text
                self._meet(found, marker)

    def _read(self, stop: int) -> tuple[str, str]:
        """The text up to there, and the part of it that the model wrote."""
        text, self._at = self._text[self._at : stop], stop
        own, self._prompted = text[self._prompted :], max(0, self._prompted - len(text))
        self._read_chars += len(text)
        return text, own

    def _add(self, text: str, own: str) -> None:
        if self._call:
            self._call.body.append(text)
            self._call.written.append(own)
        elif self.is_reasoning:
            self._show(self._reasoning if self._expected.separate_reasoning else self._content, text, own)
        else:
            self._show(self._content, text, own)
            if not self._has_content and text.strip():
                self._has_content = True
                self._markers = self._next_markers()

    def _show(self, part: _Text, text: str, own: str) -> None:
        if text[: len(text) - len(own)].strip():  # the model goes on from the prompt's words
            part.to_skip = 0
        for spelling in self._hidden:
            own = own.replace(spelling, "")
        part.add(own.replace(BREAK, ""))

    def _meet(self, found: Any, marker: _Marker) -> None:
        start, captures = self._read_chars, {key: each for key, each in found.groupdict().items() if each is not None}
        if self._call and self._is_in_string(self._call):
            self._add(*self._read(found.end()))
            if not found[0]:
                self._markers = []
            return
        text, own = self._read(found.end())
        if (part := marker.opens or self._field) is None:
            return
        if marker.opens:
            self._opened_at = start
        elif not part.repeats or self._read_chars == self._opened_at:
            self._used.add(part.name)
        if self._call:
            self._call.captures |= captures
            self._call.written.append(own)
            self._end_call(self._call, part, may_be_whole=True)
        elif part.name == CALLS:
            self._call = _OpenCall(captures, text, [own])
        elif part.name in REASONING_NAMES and not self._expected.separate_reasoning:
            self._show(self._content, text, own)
        elif part.name in REASONING_NAMES:
            gap = self._form.syntax.after_reasoning
            self._reasoning.interrupt(separator=part.join)
            self._content.interrupt(len(gap) * gap.isspace() if self._expected.verbatim else math.inf)
        elif marker.opens:
            self._content.interrupt(0, part.join)
        self._field = marker.opens
        self._markers = self._next_markers()

    def _is_in_string(self, call: _OpenCall) -> bool:
        """In JSON, an argument can hold the text that closes a call."""
        if self._field is None or self._field.content != "json" or self._field.content_args:
            return False
        quotes = _ESCAPES.sub("", "".join(call.body[call.searched :])).count('"')
        call.searched, call.in_string = len(call.body), call.in_string != bool(quotes % 2)
        return call.in_string

    def _end_call(self, call: _OpenCall, part: ResponseTemplateField, may_be_whole: bool) -> None:
        expected, body, self._call, self._field = self._expected, "".join(call.body), None, None
        written = "".join(call.written)
        # A call that is all in the prompt is not the model's.
        is_call = (
            may_be_whole and bool(written) and (not expected.strict or self._form.syntax.trigger in call.opening + body)
        )
        if calls := read_calls(body, part, call.captures, expected.tools) if is_call else []:
            calls = calls[: 1 - self.call_count] if expected.one_call else calls
            self._calls += calls
            self.call_count += len(calls)
            self._content.interrupt()
        else:
            self._add(written, written)

    def _next_markers(self) -> list[_Marker]:
        template, verbatim = self._form.template, self._expected.verbatim
        if part := self._field:
            is_content = part.name not in (CALLS, *REASONING_NAMES)
            return [] if part.close_re is None or (verbatim and is_content) else [_marker(part.close_re)]
        markers = []
        for part in template.fields.values():
            # Where content needs no markup, a tag in the midst of it opens no reasoning.
            at_start = verbatim or (part.name in REASONING_NAMES and template.implicit is not None)
            if part.open_re is not None and part.name not in self._used and not (at_start and self._has_content):
                markers.append(_marker(part.open_re, part, at_start))
        if template.implicit is None:  # a reply of several messages has a header for each
            markers += [] if verbatim and self._has_content else [_marker(template.start_anchor_re, None, verbatim)]
        elif not verbatim and (closing := template.fields[template.implicit].close_re):
            markers.append(_marker(closing))
        return markers
