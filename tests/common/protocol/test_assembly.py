import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.cache.pages import Shard
from common.protocol.assembly import Assembler
from common.protocol.jobs import PROMPT, Lease
from common.protocol.messages import Fragment, ProtocolError
from common.protocol.records import Columns, narrow

COLUMNS = Columns(logprob=True, rank=True, top_k=2)
TOKENS = np.arange(1000, 1200, dtype=np.int32)


def fragment(positions, attempt=0, tokens=TOKENS):
    """The score of position p in attempt a is -p - a / 2."""
    records = np.zeros(len(positions), COLUMNS.dtype)
    records["token_ids"], records["logprobs"] = tokens[positions], -np.array(positions) - attempt / 2
    return Fragment(Lease("r", attempt), PROMPT, positions, COLUMNS, records)


@given(st.integers(1, 200), st.integers(1, 8), st.integers(1, 70), st.data())
def test_any_order_with_duplicates_releases_exactly_the_covered_prefix(length, ranks, chunk, data):
    start = data.draw(st.integers(0, length))
    first = max(start, 1)
    shares = [
        Shard(rank, ranks).own(at, min(at + chunk, length))
        for at in range(first, length, chunk)
        for rank in range(ranks)
    ]
    duplicates = data.draw(st.lists(st.sampled_from(shares), max_size=5)) if shares else []
    assembler, covered = Assembler(range(start, length), COLUMNS, TOKENS), set()
    for positions in data.draw(st.permutations(shares + duplicates)):
        assembler.write(fragment(positions))
        assembler.release()
        covered.update(positions)
        assert assembler.released == min(set(range(first, length + 1)) - covered)
    assert assembler.complete
    expected = [np.nan if position == 0 else -position for position in range(start, length)]
    np.testing.assert_array_equal(assembler.read(start, length)["logprobs"], expected)


@given(st.integers(1, 9), st.integers(1, 9))
def test_a_new_attempt_keeps_what_was_released_and_nothing_else(gap, resumed_from):
    assembler = Assembler(range(1, 11), COLUMNS, TOKENS)
    assembler.write(fragment(range(1, gap)))
    assembler.write(fragment(range(gap + 1, 11)))
    assembler.release()
    assembler.restart(1)
    assembler.write(fragment(range(1, 11), attempt=0))
    assert not assembler.release()
    assembler.write(fragment(range(min(gap, resumed_from), 11), attempt=1))
    assembler.release()
    assert assembler.read(1, 11)["logprobs"].tolist() == [-at - 0.5 * (at >= gap) for at in range(1, 11)]


def test_position_zero_is_the_only_null():
    null = Assembler(range(1), COLUMNS, TOKENS).read(0, 1)[0]
    assert (null["token_ids"], null["ranks"], null["top_ids"].tolist()) == (1000, 0, [-1, -1])
    assert np.isnan(null["logprobs"]) and np.isnan(null["top_logprobs"]).all()


def test_a_gap_is_an_error_and_not_a_zero():
    assembler = Assembler(range(5), COLUMNS, TOKENS)
    assembler.write(fragment(range(1, 5, 2)))
    assembler.release()
    assert not assembler.complete
    with pytest.raises(ProtocolError, match="2 has no result"):
        assembler.read(0, 5)


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (fragment(range(2, 4), tokens=TOKENS + 1), "other tokens"),
        (fragment(range(8, 11)), "outside"),
        (fragment(range(2, 4), attempt=1), "never opened"),
        (fragment(range(2, 4))._replace(columns=Columns(True)), "asks for"),
    ],
)
def test_a_fragment_at_odds_with_the_request_is_refused(bad, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        Assembler(range(10), COLUMNS, TOKENS).write(bad)


def test_output_fragments_must_agree_on_tokens():
    assembler = Assembler(range(5, 9), COLUMNS)
    assembler.write(fragment(range(5, 7)))
    with pytest.raises(ProtocolError, match="disagree"):
        assembler.write(fragment(range(6, 8), tokens=TOKENS + 1))


def test_narrowing_keeps_each_column_with_its_name():
    wide, slim = Columns(True, True, True, top_k=4, named=3), Columns(True, entropy=True, top_k=2, named=1)
    records = np.arange(3 * wide.dtype.itemsize // 4, dtype=np.int32).view(wide.dtype)
    narrowed = narrow(records, wide, slim)
    for name in slim.dtype.names:
        width = slim.dtype[name].shape
        np.testing.assert_array_equal(narrowed[name], records[name][:, : width[0]] if width else records[name])
