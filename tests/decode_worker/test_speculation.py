import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.protocol.jobs import Job, Lease, Sampling
from decode_worker.ngram import LONGEST_MATCH, SHORTEST_MATCH, PromptLookup
from decode_worker.speculation import MOST_DRAFTS, MOST_ROWS, Speculation
from splitfill import StartupError
from tests.support.engines import decode_parts


def slow_match(log):
    """The length of the longest suffix that came before, and what followed it the last time."""
    for size in range(min(LONGEST_MATCH, len(log) - 1), SHORTEST_MATCH - 1, -1):
        for end in range(len(log) - 1, size - 1, -1):
            if log[end - size : end] == log[-size:]:
                return size, log[end]
    return 0, None


@given(st.lists(st.integers(0, 2), min_size=1, max_size=60))
def test_a_lookup_finds_the_latest_of_the_longest_matches(tokens):
    lookup, log = PromptLookup(), np.array(tokens, np.int32)
    lookup.follow(log, len(log))
    assert (lookup.matched, lookup.draft(log, 1)[0] if lookup.matched else None) == slow_match(tokens)


def test_a_lookup_follows_its_passage_and_says_how_its_guesses_fared():
    log, lookup = np.array([1, 2, 3, 4, 5, 9, 1, 2, 3, 4, 7, 8, 7, 8], np.int32), PromptLookup()
    assert lookup.follow(log, 8) == [] and lookup.draft(log, 3) == [3, 4, 5]
    assert lookup.follow(log, 11) == [(2, True), (3, True), (4, False)] and not lookup.matched
    assert lookup.follow(log, 14) == [] and lookup.draft(log, 5) == [7, 8, 7, 8, 7]


def rate(chances, counts, step_rows):
    tokens = len(counts) + sum(np.cumprod(own[:count]).sum() for own, count in zip(chances, counts, strict=True))
    return tokens / (step_rows + len(counts) + sum(counts))


@given(st.lists(st.lists(st.floats(0, 1), max_size=3), min_size=1, max_size=3), st.sampled_from([1.5, 6, 100]))
def test_no_other_counts_give_more_tokens_in_the_same_time(chances, step_rows):
    speculation = Speculation(step_rows)
    best = max(rate(chances, each, step_rows) for each in np.ndindex(*(len(own) + 1 for own in chances)))
    assert rate(chances, speculation.counts(chances), step_rows) == pytest.approx(best)


def test_drafts_shorten_as_the_batch_grows_down_to_none():
    speculation = Speculation(6, 1.03)
    lengths = [max(speculation.counts([[0.85] * MOST_DRAFTS] * choices)) for choices in (1, 4, 12, 40)]
    assert lengths == sorted(set(lengths), reverse=True) and lengths[-1] == 0
    assert not speculation.suits(256) and not Speculation(100).suits(256)
    assert sum(Speculation(1000).counts([[1.0] * MOST_DRAFTS] * 60)) == MOST_ROWS - 60


def test_drafting_stops_while_guesses_fail_and_starts_again_when_they_hold():
    speculation, job = Speculation(6, 1.03), Job(Lease("r", 0), np.zeros(1, np.int32), 1, (0,), Sampling(10_000))

    def drafts_at_the_end(tokens):
        log, lookup = np.array(tokens, np.int32), PromptLookup()
        for length in range(1, len(log) + 1):
            chances = speculation.ngram_chances(job, lookup, log, length)
        return speculation.counts([chances])[0]

    assert drafts_at_the_end([1, 2, 3, 1, 2]) > 0
    assert drafts_at_the_end([token for other in range(3, 200) for token in (other, 1, 2)]) == 0
    assert drafts_at_the_end([token for at in range(10, 400, 2) for token in (at, at + 1, 5, 6) * 2] + [10, 11]) > 0


@pytest.mark.parametrize(("family", "cause"), [("qwen3-next", "recurrent layers"), ("diffusion", "denoises")])
def test_a_model_that_cannot_speculate_refuses_only_when_told_to(tiny, family, cause):
    assert decode_parts(tiny(family)).speculation is None
    with pytest.raises(StartupError, match=cause):
        decode_parts(tiny(family), speculate="ngram")
