"""Shows text and scores. Whatever comes from a file, a model or a server is text, never markup or control codes."""

import re
from bisect import bisect_right
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

# A token's colour changes at each of these surprises, in nats.
SURPRISE_STEPS = (1, 3, 7)
_STYLES = ("green", "yellow", "dark_orange", "bold white on red")
# All control characters but the line feed, those that reorder text, and bytes that were not text.
_UNSAFE = re.compile("[\0-\t\v-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def warn(message: str) -> None:
    stderr.print(escaped(message), style="red")


def note(message: str) -> None:
    stderr.print(escaped(message))


def surprise_level(logprob: float) -> int:
    return bisect_right(SURPRISE_STEPS, -logprob)


def style(logprob: float | None) -> str:
    return "dim" if logprob is None else _STYLES[surprise_level(logprob)]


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
    steps = zip([*(f"<{limit} " for limit in SURPRISE_STEPS), "more"], _STYLES, strict=True)
    return Text.assemble(("surprise in nats: ", "dim"), *steps)
