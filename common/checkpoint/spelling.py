"""The bytes that each token adds to a text."""

import json
import re
from typing import Any, NamedTuple

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Spelling(NamedTuple):
    # By id. A model may have more rows than its tokenizer has tokens. Those ids add no text.
    token_bytes: list[bytes]
    special: frozenset[int]


def spelling_of(tokenizer: Tokenizer, vocab_size: int) -> Spelling:
    decoders, added = decoders_of(tokenizer), tokenizer.get_added_tokens_decoder()
    token_bytes, alphabet = [b""] * vocab_size, _byte_level_alphabet()
    for token, index in tokenizer.get_vocab().items():
        if index >= vocab_size:
            continue
        if index in added and ("ByteLevel" in decoders or not decoders):
            token_bytes[index] = token.encode()
        elif "ByteLevel" in decoders:
            token_bytes[index] = token.translate(alphabet).encode("latin-1", "replace")
        elif "ByteFallback" in decoders and (byte := _BYTE_TOKEN.fullmatch(token)):
            token_bytes[index] = bytes.fromhex(byte[1])
        else:
            token_bytes[index] = token.replace("▁", " ").encode()
    return Spelling(token_bytes, frozenset(index for index, token in added.items() if token.special))


def decoders_of(tokenizer: Tokenizer) -> dict[str, Any]:
    """The steps of its decoder, by type."""
    outer = described(tokenizer.decoder) or {}
    return {step.get("type"): step for step in outer.get("decoders", [outer])}


def described(step: Any) -> Any:
    """A step of the pipeline, as tokenizer.json has it."""
    return None if step is None else json.loads(step.__getstate__())


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others, in order, from U+0100 on."""
    unprintable = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    return {0x100 + index: byte for index, byte in enumerate(unprintable)}
