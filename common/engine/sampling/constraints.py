"""The tokens that a draw may take: by grammar, by list, and without bad words. All of it follows from the log."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from common.checkpoint import Checkpoint
from common.checkpoint.spelling import spelling_of
from common.checkpoint.tokenizer import read_tokenizer
from common.engine.sampling.readout import Readout
from common.grammar import Grammars, error_of
from common.protocol.jobs import Job

Bitmap = NDArray[np.uint8]


class Constraints:
    """Make it at start-up: indexing a vocabulary would hold up a step, and its files may have changed by then."""

    def __init__(self, vocab_size: int, grammars: Grammars | None = None) -> None:
        self.vocab_size, self.grammars = vocab_size, grammars

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Constraints":
        tokenizer, size = read_tokenizer(checkpoint.files), checkpoint.vocab_size
        return cls(size, None if tokenizer is None else Grammars(*spelling_of(tokenizer.backend_tokenizer, size)))

    def follow(self, job: Job) -> "Constraint":
        return Constraint(job, self.vocab_size, self.grammars)


class Constraint:
    """Follows the output of one choice."""

    def __init__(self, job: Job, vocab_size: int, grammars: Grammars | None) -> None:
        self._job, self._vocab_size, self._grammars, sampling = job, vocab_size, grammars, job.sampling
        suppressed = [token for token, bias in sampling.logit_bias.items() if bias == -math.inf]
        self._always_allowed = _allowed(sampling.allowed_ids, vocab_size) & ~_bitmap(suppressed, vocab_size)
        self._stops = _bitmap(sampling.stop_ids, vocab_size)
        self._word_ends = _word_ends(sampling.bad_words)
        self._output: list[int] = []
        self._matcher: LLMatcher | None = None

    def restrict(self, draws: Sequence[Readout], last_token: int) -> list[Readout]:
        """Gives each of a step's draws its bitmask, or a fault.

        The first draw follows `last_token`, which the log may still lack. Each other follows a draft, and the drafts
        are rolled back before this returns.
        """
        log, position, output = draws[0].tokens, draws[0].positions.start, self._output
        known = self._job.prompt_length + len(output)
        new = [*log[known : position - 1].tolist(), last_token] if known < position else []
        output += new
        if self._job.sampling.grammar and self._matcher is None:
            assert self._grammars, "the router refuses a grammar without a tokenizer"
            self._matcher, new = self._grammars.matcher(self._job.sampling.grammar), output
        if not self._consume(new):  # a stop token is refused too, if a step was launched before it was read
            return [self._refused(draw) for draw in draws]
        restricted, drafted = [self._restricted(draws[0])], 0
        for draw, draft in zip(draws[1:], log[position:][: len(draws) - 1].tolist(), strict=True):
            if not self._consume([draft]):
                break
            output.append(draft)
            drafted += 1
            restricted.append(self._restricted(draw))
        restricted += map(self._refused, draws[len(restricted) :])
        del output[len(output) - drafted :]
        if self._matcher and len(draws) > 1 and (self._matcher.is_error() or not self._matcher.rollback(drafted)):
            self._matcher = None  # a draft ran into a limit, so the next call replays the output on a new matcher
        return restricted

    def _consume(self, tokens: list[int]) -> bool:
        return not (self._matcher and tokens) or self._matcher.try_consume_tokens(tokens) == len(tokens)

    def _restricted(self, draw: Readout) -> Readout:
        allowed, output = self._always_allowed.copy(), self._output
        if self._matcher:
            by_grammar = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            # The bit after the last id says that the text may end. Then the request's stop tokens are allowed.
            may_end = by_grammar[self._vocab_size >> 3] >> (self._vocab_size & 7) & 1
            allowed &= by_grammar | self._stops if may_end else by_grammar
        if len(output) < self._job.sampling.min_tokens:
            allowed &= ~self._stops
        for length, ends in self._word_ends.items():
            if length <= len(output) and (banned := ends.get(tuple(output[len(output) - length :]))):
                allowed &= ~_bitmap(banned, self._vocab_size)
        if not allowed.any() or (self._matcher and self._matcher.is_error()):
            return self._refused(draw)
        return draw._replace(allowed=allowed)

    def _refused(self, draw: Readout) -> Readout:
        where = f"after {len(self._output)} tokens of output"
        if self._matcher and self._matcher.is_error():
            fault = f"The grammar fails {where}: {error_of(self._matcher)}. Simplify it."
        else:
            fault = f"No token can follow {where}. Loosen the grammar, allowed_token_ids, bad_words or min_tokens."
        return draw._replace(allowed=np.zeros_like(self._always_allowed), fault=fault)


def _bitmap(ids: Collection[int], vocab_size: int) -> Bitmap:
    """As long as llguidance's, which has whole words and one more id."""
    bitmap, array = np.zeros(4 * (vocab_size // 32 + 1), np.uint8), np.fromiter(ids, np.int64, len(ids))
    np.bitwise_or.at(bitmap, array >> 3, (1 << (array & 7)).astype(np.uint8))
    return bitmap


@lru_cache(16)
def _allowed(ids: frozenset[int], vocab_size: int) -> Bitmap:
    return _bitmap(ids or range(vocab_size), vocab_size)


@lru_cache(16)
def _word_ends(bad_words: bytes) -> dict[int, dict[tuple[int, ...], list[int]]]:
    """The last tokens of the words, by the number of tokens before them and then by those tokens."""
    ends: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(dict)
    flat = np.frombuffer(bad_words, "<i4")
    for word in np.split(flat, np.flatnonzero(flat < 0) + 1)[:-1]:
        *start, last, _ = word.tolist()
        ends[len(start)].setdefault(tuple(start), []).append(last)
    return ends
