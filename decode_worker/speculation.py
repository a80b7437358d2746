"""How many drafts a step runs. A draft is accepted only if it is drawn anyway, so this decides speed alone."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from operator import mul
from typing import Protocol, TypeVar

from common.protocol.jobs import Job
from common.protocol.records import Tokens
from decode_worker.ngram import LONGEST_MATCH, PromptLookup

MOST_DRAFTS = 12
# A step with drafts has at most this many rows, and half as many choices.
MOST_ROWS = 128
# How many of the latest guesses an estimate rests on.
_MEMORY = 256
_GUESS_PRIOR = 0.8


class Drafting(Protocol):
    """A choice, with its sources of drafts."""

    job: Job
    tokens: Tokens
    length: int
    lookup: PromptLookup
    guesses: dict[int, int]


Choice = TypeVar("Choice", bound=Drafting)


class Acceptance:
    """The acceptance rate of each kind of guess. Those that were not run count too, so drafting can start again."""

    def __init__(self) -> None:
        self._estimates: dict[Hashable, tuple[float, int]] = {}

    def chance(self, kind: Hashable, prior: float) -> float:
        return self._estimates.get(kind, (prior, 0))[0]

    def note(self, kind: Hashable, prior: float, held: bool) -> None:
        chance, count = self._estimates.get(kind, (prior, 8))
        self._estimates[kind] = chance + (held - chance) / (count + 1), min(count + 1, _MEMORY)


class Speculation:
    """A step takes as long as its rows and `step_rows` more, since the weights are read once for all.

    Drafts run only if they should make it `least_gain` times as productive.
    """

    def __init__(self, step_rows: float, least_gain: float = 1.0, ngrams: bool = True) -> None:
        self._step_rows, self._least_gain, self.acceptance = step_rows, least_gain, Acceptance()
        self._ngrams = ngrams
        self.drafted = self.accepted = 0

    def suits(self, choices: int) -> bool:
        """Whether drafts could pay in a batch of this size, even if all of them held."""
        best = (self._step_rows + choices) / choices * MOST_ROWS / (self._step_rows + MOST_ROWS) if choices else 0
        return choices <= MOST_ROWS // 2 and best > self._least_gain

    def choose(self, ready: Sequence[Choice]) -> dict[Choice, list[int]]:
        """The drafts that are worth their rows."""
        chances = [self.ngram_chances(each.job, each.lookup, each.tokens, each.length) for each in ready]
        guessed = {}
        for at, each in enumerate(ready):  # a guess runs unless the n-gram promises more tokens
            if each.length in each.guesses and each.length + 1 < each.job.longest:
                chance = self.guess_chance(each.job)
                if chance >= sum(accumulate(chances[at], mul)):
                    chances[at], guessed[each] = [chance], [each.guesses[each.length]]
        counts = zip(ready, self.counts(chances), strict=True)
        return {each: guessed.get(each) or each.lookup.draft(each.tokens, count) for each, count in counts if count}

    def ngram_chances(self, job: Job, lookup: PromptLookup, log: Tokens, length: int) -> list[float]:
        """For each draft that the choice could have next, the chance that it holds if all before it have."""
        if not self._ngrams:
            return []
        sampled = job.sampling.temperature > 0
        for matched, held in lookup.follow(log, length):
            self.acceptance.note((sampled, matched), _prior(matched), held)
        count = min(MOST_DRAFTS, job.longest - length - 1) if lookup.matched else 0
        matches = [min(lookup.matched + ahead, LONGEST_MATCH) for ahead in range(count)]
        return [self.acceptance.chance((sampled, matched), _prior(matched)) for matched in matches]

    def guess_chance(self, job: Job) -> float:
        """That a guess of the layer for multi-token prediction holds."""
        return self.acceptance.chance(("mtp", job.sampling.temperature > 0), _GUESS_PRIOR)

    def note_guess(self, job: Job, held: bool) -> None:
        self.acceptance.note(("mtp", job.sampling.temperature > 0), _GUESS_PRIOR, held)

    def counts(self, chances: Sequence[Sequence[float]]) -> list[int]:
        """The number of drafts for each choice that gives the most tokens in a given time. The likeliest go first."""
        counts, rows, tokens = [0] * len(chances), len(chances), float(len(chances))
        drafts = sorted((-chance, at) for at, own in enumerate(chances) for chance in accumulate(own, mul))
        plain_rate = tokens / (self._step_rows + rows)
        for unlikelihood, at in drafts[: MOST_ROWS - rows]:
            if -unlikelihood <= tokens / (self._step_rows + rows):
                break
            counts[at], rows, tokens = counts[at] + 1, rows + 1, tokens - unlikelihood
        return counts if tokens / (self._step_rows + rows) >= self._least_gain * plain_rate else [0] * len(chances)


def _prior(matched: int) -> float:
    return matched / (matched + 4)
