"""Text to tokens and back. Each token gets the text that it adds, so tokens always join to the whole."""

import codecs
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitfill.errors import StartupError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    def __init__(self, tokenizer_file: Path, vocab_size: int) -> None:
        from tokenizers import Tokenizer  # a router that serves ids alone does without

        try:
            description = json.loads(tokenizer_file.read_bytes())
            self._tokenizer = Tokenizer.from_str(json.dumps(description))
        except Exception as error:  # the library raises nothing narrower
            raise StartupError(f"{tokenizer_file} is not a tokenizer ({error}). Download it again.") from None
        self._continuing = self._tokenizer
        changed = {name: _without_prefix(description.get(name)) for name in ("normalizer", "pre_tokenizer")}
        if any(step != description.get(name) for name, step in changed.items()):
            self._continuing = Tokenizer.from_str(json.dumps(description | changed))
        for tokenizer in (self._tokenizer, self._continuing):
            tokenizer.no_truncation()
            tokenizer.no_padding()
        outer = description.get("decoder") or {}
        decoders = {step.get("type"): step for step in outer.get("decoders", [outer])}
        added = self._tokenizer.get_added_tokens_decoder()
        self.special = frozenset(index for index, token in added.items() if token.special)
        # SentencePiece puts a space before the first word, which is no part of the text.
        prepends = decoders.get("Metaspace", {"prepend_scheme": "never"}).get("prepend_scheme") != "never"
        self._strips_space = "Strip" in decoders or prepends
        # A model may have more rows than its tokenizer has tokens. Those ids add no text.
        self.token_bytes = [b""] * vocab_size
        alphabet = _byte_level_alphabet()
        for token, index in self._tokenizer.get_vocab().items():
            if index >= vocab_size:
                continue
            if index in added:
                self.token_bytes[index] = token.encode()
            elif "ByteLevel" in decoders:
                self.token_bytes[index] = token.translate(alphabet).encode("latin-1", "replace")
            elif "ByteFallback" in decoders and (byte := _BYTE_TOKEN.fullmatch(token)):
                self.token_bytes[index] = bytes.fromhex(byte[1])
            else:
                self.token_bytes[index] = token.replace("▁", " ").encode()
        self.longest_token = max(map(len, self.token_bytes))
        self.labels = _labels(self.token_bytes)
        self._texts = np.array([data.decode(errors="replace") for data in self.token_bytes], object)
        self._is_partial = np.array(["\ufffd" in text for text in self._texts])

    def encode(self, text: str, add_special_tokens: bool, continues: bool = False) -> tuple[list[int], list[str]]:
        """Token ids, and the piece of the text as it was given that each stands for.

        A text that `continues` another does not get the space that some tokenizers put before a first word.
        """
        tokenizer = self._continuing if continues else self._tokenizer
        encoding = tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]  # frees the GIL
        if not encoding.ids:
            return [], []
        starts, ends = np.array(encoding.offsets).T
        # Tokens that split a character all claim it; the last of them gets it. Added tokens claim nothing.
        next_starts = np.append(np.where(ends[1:] > 0, starts[1:], len(text)), len(text))
        cuts = np.maximum.accumulate(np.minimum(ends, next_starts)).tolist()
        cuts[-1] = len(text)
        return encoding.ids, [text[start:stop] for start, stop in zip([0, *cuts], cuts, strict=False)]

    def names(self, tokens: Sequence[int]) -> list[str]:
        """As tokenizer.json spells them."""
        return [self._tokenizer.id_to_token(token) or "" for token in tokens]

    def prompt_texts(self, tokens: Sequence[int]) -> list[str]:
        ids = np.asarray(tokens)
        texts: list[str] = self._texts[ids].tolist()
        at = 0
        for start in np.flatnonzero(self._is_partial[ids]).tolist():
            if start >= at:
                at = self._decode_run(tokens, start, texts)
        if self._strips_space:
            first = next((at for at, token in enumerate(tokens) if token not in self.special), 0)
            texts[first] = texts[first].removeprefix(" ")
        return texts

    def _decode_run(self, tokens: Sequence[int], start: int, texts: list[str]) -> int:
        """Corrects `texts` from a token that is no text by itself, until one ends a character. Returns the next."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for at in range(start, len(tokens)):
            texts[at] = decoder.decode(self.token_bytes[tokens[at]], final=at == len(tokens) - 1)
            if not decoder.getstate()[0]:
                break
        return at + 1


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


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others, in order, from U+0100 on."""
    unprintable = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    return {0x100 + index: byte for index, byte in enumerate(unprintable)}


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
