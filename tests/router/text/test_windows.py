"""A text in windows has the tokens that it has as a whole."""

import random

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from router.text import vocabulary as vocabulary_module
from router.text import windows
from router.text.vocabulary import Vocabulary
from tests.support.checkpoints import DISTILGPT2, SMOLLM, sentencepiece_tokenizer

WORDS = [
    "the",
    " dog",
    " ",
    "\n",
    "1",
    "234",
    ",",
    "a",
    "你好",
    "🦊",
    "e\u0301",
    "'s",
    "<eos>",
    "<|endoftext|>",
    "=",
    "Q",
]
# Groups of digits that are counted from the left, and from the right.
PATTERNS = {"left": r"\p{N}{1,3}|\s*[\r\n]+|\s+(?!\S)| ?\p{L}+", "right": r"\d{1,3}(?=(?:\d{3})*\b)"}


@pytest.fixture(scope="module", params=[SMOLLM, "left", "right", "sentencepiece"])
def path(request, tmp_path_factory):
    if request.param == SMOLLM:
        return hf_hub_download(SMOLLM, "tokenizer.json")
    tokenizer, steps = sentencepiece_tokenizer(), tokenizers.pre_tokenizers
    if request.param in PATTERNS:
        tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(DISTILGPT2, "tokenizer.json"))
        split = steps.Split(tokenizers.Regex(PATTERNS[request.param]), "isolated")
        tokenizer.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
        tokenizer.normalizer = tokenizers.normalizers.NFC()
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A <e>", special_tokens=[("<e>", 50256)])
    tokenizer.save(str(file := tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"))
    return file


def test_ids_and_cuts_are_those_of_the_whole(path, monkeypatch):
    reference = tokenizers.Tokenizer.from_file(str(path))
    vocabulary = Vocabulary(reference, 50_257)
    monkeypatch.setattr(windows, "WINDOW_CHARS", 2048)
    for seed in range(12):
        draw = random.Random(seed)
        repeats = [1] * 300 + [2, 9, 70] * 5 + [1001, 3001] * (seed % 2)
        text = "".join(draw.choice(WORDS) * draw.choice(repeats) for _ in range(1500))
        monkeypatch.setattr(vocabulary_module, "WINDOW_CHARS", len(text))
        _, whole_cuts = vocabulary.encode(text, seed < 8)
        monkeypatch.setattr(vocabulary_module, "WINDOW_CHARS", 0)
        expected = reference.encode(text, add_special_tokens=seed < 8).ids
        ids, cuts = vocabulary.encode(text, seed < 8, most_tokens=len(expected))
        assert ids.tolist() == expected and cuts.tolist() == whole_cuts.tolist()


@pytest.mark.parametrize(("unit", "factor"), [("12,3", 2), ("1", 4), ("the dog ", 10)])
def test_a_text_that_is_too_long_is_refused_by_its_start(unit, factor):
    tokenizer, seen = sentencepiece_tokenizer(), []

    def encode(piece):
        seen.append(len(piece))
        return tokenizer.encode(piece, add_special_tokens=False)

    with pytest.raises(windows.TooLongError):
        list(windows.windows(unit * 1_100_000, encode, 40_000))
    assert sum(seen) < 2 * factor * 40_000
