import codecs

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from router.text.output_text import OutputText
from router.text.vocabulary import Vocabulary, cut
from tests.support.checkpoints import VOCAB_SIZE, byte_level_tokenizer, sentencepiece_tokenizer

TEXTS = st.text(st.sampled_from("the dog \n\t\0é你好，🦊\u0301") | st.characters(codec="utf-8", exclude_characters="▁"))


@pytest.fixture(scope="module", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def vocabulary(request):
    return Vocabulary(plain(request.param()), VOCAB_SIZE)


def plain(tokenizer):
    return tokenizers.Tokenizer.from_str(tokenizer.to_str())


def written(vocabulary, tokens, stops=()):
    """The pieces that a stream of these tokens sends, and whether a stop string ended it."""
    text, pieces = OutputText(vocabulary, stops, skip_special=True), []
    for count, token in enumerate(tokens, 1):
        stopped = text.push(token, silent=False, last=count == len(tokens), may_stop=True)
        pieces += text.take(finished=stopped or count == len(tokens))
        if stopped:
            assert len(pieces) == count
            return pieces, True
    return pieces, False


@given(text=TEXTS.filter(bool), special=st.booleans())
def test_pieces_join_to_the_text(vocabulary, text, special):
    ids, cuts = vocabulary.encode(text, special)
    pieces = cut(text, cuts)
    assert len(ids) == len(pieces)
    assert "".join(pieces) == text


@given(text=TEXTS.filter(bool))
def test_ids_decode_to_the_text(vocabulary, text):
    ids, _ = vocabulary.encode(text, add_special_tokens=False)
    assert "".join(vocabulary.prompt_texts(ids)) == text


@given(tokens=st.lists(st.integers(2, VOCAB_SIZE - 1), min_size=1))
def test_any_ids_get_the_texts_of_a_decoder_that_reads_them_in_turn(vocabulary, tokens):
    tokens = [vocabulary.token_bytes.index(b"a"), *tokens]
    decoder, data = codecs.getincrementaldecoder("utf-8")("replace"), [vocabulary.token_bytes[each] for each in tokens]
    expected = [*map(decoder.decode, data[:-1]), decoder.decode(data[-1], final=True)]
    assert vocabulary.prompt_texts(tokens) == expected


def test_a_split_character_belongs_to_its_last_token(vocabulary):
    ids, cuts = vocabulary.encode("你好", add_special_tokens=False)
    assert cut("你好", cuts)[-6:] == vocabulary.prompt_texts(ids)[-6:] == ["", "", "你", "", "", "好"]


def test_every_id_has_a_label_of_its_own(vocabulary):
    assert len(set(vocabulary.labels)) == VOCAB_SIZE
    assert "bytes:\\xe4" in vocabulary.labels
    assert vocabulary.labels[-1] == f"token_id:{VOCAB_SIZE - 1}"


@given(tokens=st.lists(st.integers(2, VOCAB_SIZE - 1), min_size=1))
def test_output_is_its_bytes_decoded_at_once(vocabulary, tokens):
    pieces, _ = written(vocabulary, tokens)
    assert len(pieces) == len(tokens)
    assert "".join(pieces) == b"".join(vocabulary.token_bytes[token] for token in tokens).decode(errors="replace")


@given(text=st.text("the 你", min_size=1), stop=st.text("the 你", min_size=1, max_size=4))
def test_output_ends_where_a_stop_string_begins(vocabulary, text, stop):
    tokens, _ = vocabulary.encode(text, add_special_tokens=False)
    whole = "".join(written(vocabulary, tokens)[0])
    pieces, stopped = written(vocabulary, tokens, [stop])
    assert ("".join(pieces), stopped) == (whole.partition(stop)[0], stop in whole)


@given(text=st.text("th 你好", min_size=1), stop=st.text("th 你好", min_size=1, max_size=3), noise=st.integers(2, 257))
def test_the_bytes_of_tokens_join_to_the_cut_text(vocabulary, text, stop, noise):
    tokens = [noise, *vocabulary.encode(text, add_special_tokens=False)[0]]
    pieces, _ = written(vocabulary, tokens, [stop])
    data = [getattr(piece, "data", vocabulary.token_bytes[token]) for piece, token in zip(pieces, tokens, strict=False)]
    assert b"".join(data).decode(errors="replace") == "".join(pieces)


@pytest.mark.parametrize(
    ("stops", "expected", "stopped"),
    [
        (["<eos>"], "a", True),
        (["b<eos>c"], "a", True),
        (["<eos>c"], "ab", True),
        (["<eos>x"], "abc", False),
        (["o", "<"], "abc", False),
        (["bc"], "a", True),
    ],
)
def test_a_stop_string_may_spell_a_special_token_which_is_still_skipped(vocabulary, stops, expected, stopped):
    tokens = [vocabulary.token_bytes.index(piece) for piece in (b"a", b"<eos>", b"b", b"<eos>", b"c")]
    pieces, was_stopped = written(vocabulary, tokens, stops)
    data = [getattr(piece, "data", vocabulary.token_bytes[token]) for piece, token in zip(pieces, tokens, strict=False)]
    assert ("".join(pieces), b"".join(data).decode(), was_stopped) == (expected, expected, stopped)


@pytest.mark.parametrize("prefixer", ["Prepend", "Metaspace", "ByteLevel"])
@pytest.mark.parametrize("text", [" the dog", "zy dog", "\nthe"])
def test_a_text_that_continues_another_gets_no_space_of_its_own(prefixer, text):
    tokenizer, steps = sentencepiece_tokenizer(), tokenizers.pre_tokenizers
    if prefixer == "Metaspace":
        tokenizer.normalizer = tokenizers.normalizers.Sequence([])
        tokenizer.pre_tokenizer = steps.Sequence([steps.Metaspace(prepend_scheme="first")])
    elif prefixer == "ByteLevel":
        tokenizer = byte_level_tokenizer()
        tokenizer.pre_tokenizer = steps.ByteLevel(add_prefix_space=True)
    vocabulary = Vocabulary(plain(tokenizer), VOCAB_SIZE)

    def spelled(text, continues):
        return b"".join(
            vocabulary.token_bytes[token] for token in vocabulary.encode(text, False, continues)[0]
        ).decode()

    assert (spelled("dog", continues=False), spelled(text, continues=True)) == (" dog", text)
