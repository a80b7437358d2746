"""Rules in llguidance's Lark for a format's markup.

Its lexer is greedy and never goes back. So fixed text is written a word or a sign at a time, which leaves every
choice to the parser, and free text is lazy, so that it ends at the first place where it can.
"""

import re
from collections.abc import Callable

from router import work
from router.text.grammars import MAX_GRAMMAR_CHARS, quoted
from router.text.replies.format import ReplyFormat
from splitfill.errors import InvalidRequestError

ANY_TEXT = "/(?s:.*)/"
# For the tools, beside a constraint of the longest kind.
_MAX_CHARS = 2 * MAX_GRAMMAR_CHARS
_RULE, _LAZY, _TERMINAL = "r{}", "r{}[lazy]", "T{}"
# A JSON string stays whole, since it may compete with those of a schema.
_LEXEMES = re.compile(r'"[\w.-]+"|\w+|.', re.DOTALL)


class Rules:
    def __init__(self, form: ReplyFormat) -> None:
        self._form = form
        self._lines: list[str] = []
        self._names: dict[object, str] = {}
        self._chars = 0

    def add(self, body: str, kind: str = _RULE) -> str:
        """Returns the rule's name."""
        return self.named((body, kind), lambda: body, kind)

    def named(self, key: object, make_body: Callable[[], str], kind: str = _RULE) -> str:
        """A rule that is made once for its key, and so may refer to itself."""
        if key not in self._names:
            head = kind.format(len(self._names))
            self._names[key] = head.removesuffix("[lazy]")
            line = f"{head}: {make_body() or quoted('')}"
            self._lines.append(line)
            self._chars += len(line)
            work.spend(8 * len(line))
            if self._chars > _MAX_CHARS:
                raise InvalidRequestError(
                    f"The grammar for these tools has over {_MAX_CHARS} characters. Send fewer or smaller ones."
                )
        return self._names[key]

    def fixed(self, text: str) -> str:
        return self._joined(self._form.split(text))

    def tag(self, text: str) -> str:
        """Fixed text as one lazy lexeme, which wins over free text that starts with it."""
        return self.fixed(text) if len(self._form.split(text)) > 1 else self.add(quoted(text), _LAZY)

    def filled(self, pattern: str, slot: str, value: str) -> str:
        """The pattern with a request's text in its slot, where it is never a special token."""
        return self._joined([piece.replace(slot, value) for piece in self._form.split(pattern)])

    def until(self, terminal: str, closing: str) -> str:
        """Text that matches the terminal, and then the closing text."""
        plain, *rest = self._form.split(closing)
        ended = f"({terminal}) {quoted(plain)}" if plain else terminal
        return f"{self.add(ended, _TERMINAL)} {self._joined(['', *rest])}" if rest else self.add(ended, _LAZY)

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _joined(self, pieces: list[str]) -> str:
        words: list[str] = []
        for index, piece in enumerate(pieces):
            words += [f"<[{self._form.markers[piece]}]>"] if index % 2 else map(quoted, _LEXEMES.findall(piece))
        return " ".join(words)
