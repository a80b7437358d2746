"""Shows text and scores. Whatever comes from a file, a model or a server is text, never markup or control codes."""

import math
import re
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

# A token gets the first style whose surprise, in nats, it stays under.
_STYLES = [(1, "green"), (3, "yellow"), (7, "dark_orange"), (math.inf, "bold white on red")]
# All control characters but the line feed, those that reorder text, and bytes that were not text.
_UNSAFE = re.compile("[\0-\t\v-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def warn(message: str) -> None:
    stderr.print(escaped(message), style="red")


def style(logprob: float | None) -> str:
    return "dim" if logprob is None else next((name for limit, name in _STYLES if -logprob < limit), _STYLES[-1][1])


def coloured(tokens: Sequence[str], logprobs: Sequence[float | None]) -> Text:
    """A character that is split over tokens is as surprising as all of them together."""
    text, pending = Text(), 0.0
    for token, logprob in zip(tokens, logprobs, strict=True):
        pending += logprob or 0.0
        if token:
            text.append(escaped(token), style(None if logprob is None else pending))
            pending = 0.0
    return text


def legend() -> Text:
    steps = [(f"<{limit} " if limit < math.inf else "more", name) for limit, name in _STYLES]
    return Text.assemble(("surprise in nats: ", "dim"), *steps)
