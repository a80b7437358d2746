"""Grammars in llguidance's Lark, compiled for a vocabulary."""

from collections.abc import Collection, Sequence
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# Otherwise a text that the grammar forces could only be spelled with the tokens that the tokenizer would choose.
_ANY_SPELLING = '\n%llguidance {"no_forcing": true}\n'
_LIMITS = LLParserLimits(verbose_errors=False)
_CACHED_GRAMMARS = 32
# llguidance panics at a token of over 1,024 bytes, and adds one to a special token. A grammar allows no longer one.
_LONGEST_TOKEN = 1023


class _Tokens:
    """What llguidance asks of a tokenizer. It never has text to encode, since nothing is forced."""

    bos_token_id = None

    def __init__(self, token_bytes: Sequence[bytes], special: Collection[int]) -> None:
        usable = [data if len(data) <= _LONGEST_TOKEN else b"" for data in token_bytes]
        self.tokens, self.eos_token_id = [*usable, b"<|end of grammar|>"], len(usable)
        self.special_token_ids = [*(token for token in special if token < len(token_bytes)), self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return []


class Grammars:
    """Each request has stop tokens of its own. So in a mask, the id after the last says that the text may end."""

    def __init__(self, token_bytes: Sequence[bytes], special: Collection[int]) -> None:
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Tokens(token_bytes, special)))
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self.compile)

    def compile(self, lark: str) -> LLMatcher:
        return LLMatcher(
            self._tokenizer, LLMatcher.grammar_from_lark(lark + _ANY_SPELLING), log_level=0, limits=_LIMITS
        )

    def matcher(self, lark: str) -> LLMatcher:
        """A new one, at the start of the text."""
        return self._compiled(lark).deep_copy()


def error_of(matcher: LLMatcher) -> str:
    """Without the excerpt of the grammar that follows it."""
    cause = matcher.get_error().replace("<non-verbose/>", "")
    lines = [line.strip() for line in cause.splitlines() if not line.startswith("  ")]
    return " ".join(lines).strip().rstrip(".")[:500]
