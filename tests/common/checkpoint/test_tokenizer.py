"""A tokenizer's files as publishers write them, against the libraries that wrote them."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import transformers

from common.checkpoint.files import Files
from common.checkpoint.tokenizer import read_tokenizer
from router.text.vocabulary import Vocabulary
from splitfill import StartupError
from tests.support.checkpoints import (
    BOS,
    CHAT_TEMPLATE,
    DISTILGPT2,
    EOS,
    SMOLLM,
    byte_level_tokenizer,
    edited,
    sentencepiece_tokenizer,
    write_tokenizer,
)

TEXTS = ["the quick dog", "def f():\n    return 1", "naïve 東京 🦊", "a\n\n1", "It's 12345  apples. "]


def vocabulary_of(model, size=1000):
    return Vocabulary(read_tokenizer(Files(str(model), None)).backend_tokenizer, size)


def ids_of(vocabulary, text, special=True):
    return vocabulary.encode(text, special)[0].tolist()


@pytest.fixture
def folder(tiny, tmp_path):
    """With a config and no tokenizer."""
    shutil.copy(Path(tiny("llama"), "config.json"), tmp_path)
    return tmp_path


def test_added_tokens_go_through_the_decoder(folder):
    """Gemma 3 has runs of spaces as added tokens, and DeepSeek has that character in the names of its own."""
    gemma, deepseek = sentencepiece_tokenizer(), byte_level_tokenizer()
    gemma.add_tokens([tokenizers.AddedToken("▁" * 4, normalized=False)])
    deepseek.add_special_tokens(["<｜end▁of▁sentence｜>"])
    for tokenizer, token, text in [(gemma, "▁" * 4, "    "), (deepseek, *["<｜end▁of▁sentence｜>"] * 2)]:
        write_tokenizer(folder, tokenizer)
        vocabulary, ids = vocabulary_of(folder), [tokenizer.token_to_id(each) for each in ("d", token, "o")]
        assert "".join(vocabulary.prompt_texts(ids)) == tokenizer.decode(ids, False) == f"d{text}o"
        assert vocabulary.token_bytes[ids[1]] == text.encode()


def test_a_token_that_only_tokenizer_config_adds(folder):
    tokenizer = byte_level_tokenizer()
    new = tokenizer.get_vocab_size()
    write_tokenizer(folder, tokenizer, added_tokens_decoder={new: {"content": "<think>", "special": False}})
    vocabulary, text = vocabulary_of(folder), "the<think> dog"
    ids = ids_of(vocabulary, text)
    assert new in ids and ids == transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    assert "".join(vocabulary.prompt_texts(ids)) == text


def test_an_added_token_that_would_get_another_id_is_refused(folder):
    write_tokenizer(folder, byte_level_tokenizer(), added_tokens_decoder={320: {"content": "<think>"}})
    with pytest.raises(StartupError, match="gives '<think>' the id 320"):
        vocabulary_of(folder)


@pytest.mark.parametrize(
    ("file_adds_bos", "stated", "before", "after"),
    [
        (False, {"add_bos_token": True, "add_eos_token": False}, [BOS], []),
        (False, {}, [], []),
        (True, {}, [BOS], []),
        (True, {"add_bos_token": None}, [BOS], []),
        (True, {"add_bos_token": True}, [BOS], []),
        (True, {"add_bos_token": False}, [], []),
        (True, {"add_eos_token": True}, [BOS], [EOS]),
    ],
)
def test_tokenizer_config_says_what_is_added(folder, file_adds_bos, stated, before, after):
    tokenizer = sentencepiece_tokenizer()
    if not file_adds_bos:
        tokenizer.post_processor = tokenizers.processors.ByteLevel()
    write_tokenizer(folder, tokenizer, bos_token={"__type": "AddedToken", "content": "<bos>"}, **stated)
    vocabulary = vocabulary_of(folder)
    for text in ("the dog", "the dog " * 5000):  # the second goes in windows
        own = tokenizer.encode(text, add_special_tokens=False).ids
        assert (ids_of(vocabulary, text), ids_of(vocabulary, text, False)) == (before + own + after, own)


def test_the_files_pipeline_stands_where_transformers_has_its_own():
    """SmolLM2 was trained with digits split off first, a step that transformers' GPT2Tokenizer lacks."""
    file = tokenizers.Tokenizer.from_file(str(Files(SMOLLM, None).find("tokenizer.json")))
    vocabulary = vocabulary_of(SMOLLM, 49152)
    assert [ids_of(vocabulary, text) for text in TEXTS] == [file.encode(text).ids for text in TEXTS]
    assert vocabulary.names(ids_of(vocabulary, "a\n\n1")) == ["a", "ĊĊ", "1"]


def test_a_vocabulary_and_merges(tmp_path):
    published = Files(DISTILGPT2, None)
    for path in map(published.find, ("config.json", "vocab.json", "merges.txt")):
        shutil.copy(path, tmp_path)
    vocabulary, file = (
        vocabulary_of(tmp_path, 50257),
        tokenizers.Tokenizer.from_file(str(published.find("tokenizer.json"))),
    )
    for text in [*TEXTS, "a<|endoftext|>b"]:
        assert ids_of(vocabulary, text) == file.encode(text).ids
        assert "".join(vocabulary.prompt_texts(file.encode(text).ids)) == text


def test_a_sentencepiece_model(folder):
    trained = io.BytesIO()
    as_llamas = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(Path(__file__).read_text("utf-8").splitlines()),
        model_writer=trained,
        vocab_size=500,
        remove_extra_whitespaces=False,
        minloglevel=2,
        **as_llamas,
    )
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    stated = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(stated))
    vocabulary, own = vocabulary_of(folder), sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    for text in TEXTS:
        assert ids_of(vocabulary, text) == own.encode(text, add_bos=True)
        assert "".join(vocabulary.prompt_texts(own.encode(text))) == text


@pytest.mark.parametrize("has_pipeline", [True, False])
def test_a_checkpoints_code_is_never_run(folder, caplog, has_pipeline):
    tokenizer = byte_level_tokenizer()
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    write_tokenizer(folder, tokenizer, auto_map={"AutoTokenizer": ["own.Own", None]}, tokenizer_class="Own")
    if has_pipeline:
        assert ids_of(vocabulary_of(folder), "the dog") == tokenizer.encode("the dog").ids
    else:
        (folder / "tokenizer.json").unlink()
        tokenizer.save_model(str(folder))
        assert read_tokenizer(Files(str(folder), None)) is None
        assert "token ids only" in caplog.text and "never runs" in caplog.text
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_editors_save_them(tiny, tmp_path, encoding):
    model = Path(edited(tiny("llama"), tmp_path))
    (model / "chat_template.jinja").write_text(CHAT_TEMPLATE + "é", "utf-8")
    for path in [*model.glob("*.json"), model / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert read_tokenizer(Files(str(model), None)).chat_template == CHAT_TEMPLATE + "é"
    assert ids_of(vocabulary_of(model), TEXTS[2]) == ids_of(vocabulary_of(tiny("llama")), TEXTS[2])


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("tokenizer.json", b"{", r"Cannot build a tokenizer from tokenizer\.json"),
        ("tokenizer_config.json", b"{", r"tokenizer_config\.json cannot be read as JSON"),
        ("chat_template.jinja", "é!".encode("cp1252"), r"chat_template\.jinja is not UTF-8"),
    ],
)
def test_a_broken_file_is_named(tiny, tmp_path, name, data, cause):
    Path(model := edited(tiny("llama"), tmp_path), name).write_bytes(data)
    with pytest.raises(StartupError, match=cause):
        vocabulary_of(model)


def test_a_vocabulary_without_a_pipeline_is_read_without_torch(folder):
    byte_level_tokenizer().save_model(str(folder))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    program = (
        "import sys; sys.modules['torch'] = None; from common.checkpoint.tokenizer import *;"
        "print(read_tokenizer(Files(sys.argv[1], None)).encode('the dog'))"
    )
    root = Path(__file__).parents[3]
    printed = subprocess.check_output([sys.executable, "-c", program, folder], cwd=root)
    assert json.loads(printed) == byte_level_tokenizer().encode("the dog").ids
