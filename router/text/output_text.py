"""A choice's text as its tokens come, cut at the first stop string."""

import codecs
from collections.abc import Sequence

from router.text.vocabulary import Vocabulary


class Trimmed(str):
    """The text of a token that does not add all its bytes to the output. `data` is what it does add."""

    data: bytes

    def __new__(cls, text: str, data: bytes) -> "Trimmed":
        trimmed = super().__new__(cls, text)
        trimmed.data = data
        return trimmed


class _Unseen(str):
    """The text of a skipped special token that a stop string spells. It is there to be matched, and `shown` is sent."""

    shown: Trimmed


class OutputText:
    """One choice's text. It holds back tokens whose text may turn out to begin a stop string."""

    def __init__(
        self, vocabulary: Vocabulary, stops: Sequence[str], skip_special: bool, include_stop: bool = False
    ) -> None:
        self.stopped_by: str | None = None
        self._vocabulary, self._stops, self._include_stop = vocabulary, stops, include_stop
        self._skipped = vocabulary.special if skip_special else frozenset()
        # The bytes of a character that is not whole yet.
        self._partial = b""
        self._held: list[str] = []
        # For each held token: its bytes, and whether they end inside a character.
        self._held_data: list[tuple[bytes, bool]] = []

    def push(self, token: int, *, silent: bool, last: bool, may_stop: bool) -> bool:
        """Whether the token completes a stop string. If so, the text is cut there. A stop token is `silent`."""
        data, silent, unseen = self._vocabulary.token_bytes[token], silent and not self._include_stop, False
        if token in self._skipped and not silent:
            spelling = data.decode(errors="replace")
            unseen = any(spelling in stop for stop in self._stops)
            silent = not unseen
        data = b"" if silent else data
        undecoded = self._partial + data
        piece, taken = codecs.utf_8_decode(undecoded, "replace", last)
        self._partial = undecoded[taken:]
        if unseen:
            piece = _Unseen(piece)
            piece.shown = Trimmed(piece.removesuffix(spelling), b"")
        self._held.append(Trimmed(piece, data) if silent else piece)
        self._held_data.append((data, bool(self._partial)))
        if not (self._stops and may_stop):
            return False
        text = "".join(self._held)
        old = len(text) - len(piece)
        found = [(at, stop) for stop in self._stops if (at := text.find(stop, max(0, old - len(stop) + 1))) >= 0]
        if found:
            at, self.stopped_by = min(found)
            self._cut(text[: at + len(self.stopped_by) * self._include_stop], at)
        return bool(found)

    def take(self, finished: bool) -> list[str]:
        """The texts of the next tokens that are safe to send."""
        if not self._stops:
            taken, self._held, self._held_data = self._held, [], []
            return taken
        count = len(self._held)
        if not finished:
            unsafe = self._longest_open_stop()
            while unsafe > 0 or (count and self._held_data[count - 1][1]):
                count -= 1
                unsafe -= len(self._held[count])
        taken = [piece.shown if isinstance(piece, _Unseen) else piece for piece in self._held[:count]]
        del self._held[:count], self._held_data[:count]
        return taken

    def _cut(self, text: str, stop_at: int) -> None:
        data = b"".join(own for own, _ in self._held_data)[: len(text.encode())]
        while data and data.decode(errors="replace") != text:  # U+FFFD may stand for fewer bytes than its own
            data = data[:-1]
        for index, (own, _) in enumerate(self._held_data):
            length = len(self._held[index])
            stop_at -= length
            if stop_at < 0 or not isinstance(self._held[index], _Unseen):
                self._held[index] = Trimmed(text[:length], data[: len(own)])
            text, data = text[length:], data[len(own) :]

    def _longest_open_stop(self) -> int:
        text = "".join(self._held)
        for at in range(max(0, len(text) - max(map(len, self._stops))), len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                return len(text) - at
        return 0
