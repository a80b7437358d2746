"""Text to tokens and back. Each token gets the text that it adds, so tokens always join to the whole."""

import codecs
import json
import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from common.checkpoint.spelling import decoders_of, described, spelling_of
from common.protocol.records import Tokens
from router import work
from router.text.windows import WINDOW_CHARS, windows

# What the tokenizer allocates for a byte of text, when each is a token.
_TOKENIZER_BYTES = 512
_DECODED_TOKENS = 4096
# Where a text is cut, this many tokens may differ from those of the whole.
_DOUBTFUL_TOKENS = 32


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = self._continuing = tokenizer
        steps = {name: described(getattr(tokenizer, name)) for name in ("normalizer", "pre_tokenizer")}
        if (changed := _without_prefix(steps)) != steps:
            self._continuing = Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | changed))
            self._continuing.encode_special_tokens = tokenizer.encode_special_tokens
        # What the tokenizer puts before and after a text, such as BOS.
        sample = self._tokenizer.encode("a")
        own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None] or [len(sample)]
        self.before, self.after = sample.ids[: own[0]], sample.ids[own[-1] + 1 :]
        decoders = decoders_of(tokenizer)
        self.token_bytes, self.special = spelling_of(tokenizer, vocab_size)
        # Templates mark turns with these. Not all are special: DeepSeek's roles and Qwen's <think> are not.
        added = tokenizer.get_added_tokens_decoder().items()
        control = {index for index, token in added if token.special or token.content.startswith(("<", "["))}
        unknown = tokenizer.token_to_id(getattr(tokenizer.model, "unk_token", None) or "")
        self._control = np.array(sorted(control - {unknown}), np.int32)
        # SentencePiece puts a space before the first word, which is no part of the text.
        prepends = decoders.get("Metaspace", {"prepend_scheme": "never"}).get("prepend_scheme") != "never"
        self._strips_space = "Strip" in decoders or prepends
        self._plain = cache(self._spell_out)
        self.longest_token = max(map(len, self.token_bytes))
        self.labels = _labels(self.token_bytes)
        self._texts = np.array([data.decode(errors="replace") for data in self.token_bytes], object)
        self._is_partial = np.array(["\ufffd" in text for text in self._texts])

    def encode(
        self,
        text: str,
        add_special_tokens: bool,
        continues: bool = False,
        most_tokens: float = math.inf,
        with_cuts: bool = True,
    ) -> tuple[Tokens, Tokens | None]:
        """Token ids, and where in the text each token's piece ends.

        A text that `continues` another does not get the space that some tokenizers put before a first word.
        Raises TooLongError if the text proves to have over `most_tokens` before its end is reached.
        """
        tokenizer = self._continuing if continues else self._tokenizer

        def tokenize(piece: str, add_special_tokens: bool = False) -> Any:
            work.borrow(_TOKENIZER_BYTES * len(piece.encode()))
            return tokenizer.encode_batch([piece], add_special_tokens=add_special_tokens)[0]  # frees the GIL

        ids, offsets = [], []

        def keep(new_ids: list[int], new_offsets: list[tuple[int, int]], start: int = 0) -> None:
            work.spend(4 * (len(new_ids) + len(new_offsets)))
            ids.append(np.array(new_ids, np.int32))
            offsets.append(np.fromiter(chain.from_iterable(new_offsets), np.int32) + start)

        if len(text) <= WINDOW_CHARS:
            whole = tokenize(text, add_special_tokens)
            keep(whole.ids, whole.offsets if with_cuts else [])
        else:
            before, after = (self.before, self.after) if add_special_tokens else ([], [])
            keep(before, [(0, 0)] * len(before))
            for (start, _, encoding), own in windows(text, tokenize, most_tokens):
                keep(encoding.ids[own], encoding.offsets[own] if with_cuts else [], start)
            keep(after, [(0, 0)] * len(after))
        work.borrow(sum(each.nbytes for each in (*ids, *offsets, *offsets)))
        return np.concatenate(ids), _cuts(np.concatenate(offsets), len(text)) if with_cuts else None

    def encode_around(self, text: str, literal: Sequence[range], add_special_tokens: bool) -> tuple[Tokens, Tokens]:
        """As `encode`. But where the `literal` parts of the text spell a control token, they get ordinary ones."""
        ids, cuts = self.encode(text, add_special_tokens)
        assert cuts is not None
        plain: dict[int, list[int]] = {}
        for at in np.flatnonzero(np.isin(ids, self._control)).tolist():
            start, stop = cuts[at - 1] if at else 0, cuts[at]
            if any(text[max(start, part.start) : min(stop, part.stop)].strip() for part in literal):
                plain[at] = self._plain(int(ids[at]))
        if not plain:
            return ids, cuts
        runs = [plain.get(at, [token]) for at, token in enumerate(ids.tolist())]
        return np.fromiter(chain.from_iterable(runs), np.int32), cuts.repeat(list(map(len, runs)))

    def encode_part(
        self, text: str, count: int, from_end: bool = False, with_cuts: bool = False
    ) -> tuple[Tokens, Tokens | None]:
        """Tokenizes enough of a text to be sure of its first or last `count` tokens. It gives more, if it has more."""
        chars = 8 * (count + _DOUBTFUL_TOKENS)
        while True:
            ids, cuts = self.encode(text[-chars:] if from_end else text[:chars], False, with_cuts=with_cuts)
            if chars >= len(text) or len(ids) > count + _DOUBTFUL_TOKENS:
                return ids, cuts
            chars *= 4

    def head(self, text: str, most_tokens: int) -> str:
        """The start of a text, of at most this many tokens."""
        if len(text) < most_tokens and len(text.encode()) < most_tokens:
            return text
        _, cuts = self.encode_part(text, most_tokens, with_cuts=True)
        assert cuts is not None
        return text if len(cuts) <= most_tokens else text[: cuts[most_tokens - 1] if most_tokens else 0]

    def _spell_out(self, token: int) -> list[int]:
        """A character at a time, so that no part of it is a control token either."""
        pieces = (self.encode(each, False, continues=True)[0] for each in self._tokenizer.id_to_token(token) or "")
        return [each for piece in pieces for each in piece.tolist() if each != token]

    def names(self, tokens: Sequence[int]) -> list[str]:
        """As tokenizer.json spells them."""
        return [self._tokenizer.id_to_token(token) or "" for token in tokens]

    def prompt_texts(self, tokens: Sequence[int] | Tokens) -> list[str]:
        return list(chain.from_iterable(self.decode(np.asarray(tokens))))

    def decode(self, tokens: Tokens) -> Iterator[list[str]]:
        """The text that each token adds, a few thousand at a time."""
        decoder, strips_space = codecs.getincrementaldecoder("utf-8")("replace"), self._strips_space
        for first in range(0, len(tokens), _DECODED_TOKENS):
            ids = tokens[first : first + _DECODED_TOKENS]
            texts: list[str] = self._texts[ids].tolist()
            at = 0
            # From a token that is no text by itself, the decoder takes over until one ends a character.
            for start in [0, *np.flatnonzero(self._is_partial[ids]).tolist()]:
                if start < at:
                    continue
                for at in range(start + 1, len(ids) + 1):
                    texts[at - 1] = decoder.decode(self.token_bytes[ids[at - 1]], final=first + at == len(tokens))
                    if not decoder.getstate()[0]:
                        break
            if strips_space:
                word = next((at for at, token in enumerate(ids.tolist()) if token not in self.special), None)
                if word is not None:
                    texts[word], strips_space = texts[word].removeprefix(" "), False
            yield texts


def cut(text: str, cuts: Tokens) -> list[str]:
    """The piece of the text, as it was given, that each token stands for."""
    stops = cuts.tolist()
    return [text[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def _cuts(offsets: Tokens, length: int) -> Tokens:
    """Tokens that split a character all claim it; the last of them gets it. Added tokens claim nothing."""
    starts, ends = offsets[::2], offsets[1::2]
    cuts = np.full(len(ends), length, np.int32)
    cuts[:-1] = np.maximum.accumulate(np.minimum(ends[:-1], np.where(ends[1:] > 0, starts[1:], length)))
    return cuts


def _without_prefix(step: Any) -> Any:
    """A normalizer or pre-tokenizer of tokenizer.json, changed to put nothing before the text."""
    if isinstance(step, list):
        return [_without_prefix(each) for each in step]
    if not isinstance(step, dict):
        return step
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    if step.get("type") == "Metaspace":
        return {name: value for name, value in step.items() if name != "add_prefix_space"} | {"prepend_scheme": "never"}
    if step.get("type") == "ByteLevel" and step.get("add_prefix_space"):
        return step | {"add_prefix_space": False}
    return {name: _without_prefix(value) for name, value in step.items()}


def _labels(token_bytes: list[bytes]) -> NDArray[np.object_]:
    """A distinct name for every id. Where two print alike, the later one, never a fallback byte, keeps the text."""
    labels, taken = np.empty(len(token_bytes), object), {""}
    for index, data in reversed(list(enumerate(token_bytes))):
        try:
            label = data.decode()
        except UnicodeDecodeError:
            label = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        labels[index] = f"token_id:{index}" if label in taken else label
        taken.add(labels[index])
    return labels
