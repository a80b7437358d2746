"""`splitfill verify`, with real processes on both sides."""

import re

import numpy as np
import pytest

from splitfill import Scores, Settings
from splitfill._cli import verify
from tests.support.checkpoints import byte_level_tokenizer, edited, write_tokenizer
from tests.sweep import tiny as any_tiny

pytestmark = pytest.mark.slow


def test_it_passes_on_a_model_that_is_served_rightly(splitfill, tmp_path):
    model = any_tiny.write(tmp_path, "gpt_neox")
    table = splitfill("verify", model, "--device", "cpu", "--chunk-tokens", 50, "--same-bits").stdout
    for check in ("Token ids", "Chat template", "Prompt scores", "Continuation", "Same bits"):
        assert re.search(f"{check} +ok", table), table
    assert "own error in float32" in table


def test_what_only_our_reading_of_the_files_has_is_no_difference(splitfill, tiny, tmp_path):
    model = edited(tiny("deepseek-v3"), tmp_path, model_type="kimi_k2")
    write_tokenizer(model, byte_level_tokenizer(), bos_token="<eos>", add_bos_token=True)
    (tmp_path / "own.jinja").write_text("{% for each in messages %}{{ each.content }}!{% endfor %}")
    flags = "--device", "cpu", "--decode", 0, "--tokens", 40, "--chat-template", tmp_path / "own.jinja"
    table = splitfill("verify", model, *flags).stdout
    assert re.search("Token ids +note", table) and re.search("Chat template +ok", table), table


def test_rounding_between_groups_of_different_sizes_is_no_fault(splitfill, tiny):
    flags = "--device", "cpu", "--tokens", 40, "--decode-ranks", 2, "--shard-weights"
    table = " ".join(splitfill("verify", tiny("llama"), *flags).stdout.split())
    assert "Continuation ok" in table and "Decode ranks ok the continuation on 1 more" in table, table
    assert re.search("Same bits note .* sharded dense layers", table), table


def test_it_passes_on_a_quantised_checkpoint(splitfill, twins):
    flags = "--device", "cpu", "--tokens", 40, "--decode", 0
    assert re.search("Prompt scores +ok", splitfill("verify", twins("deepseek", "fp8").quantised, *flags).stdout)


def test_it_fails_on_a_real_difference(splitfill, tmp_path, monkeypatch):
    """The cluster has a model whose norms have another epsilon than the one that transformers is given."""
    model, ask = any_tiny.write(tmp_path, "llama"), verify._ask_transformers

    def after_a_change(*arguments):
        any_tiny.write(tmp_path, "llama", rms_norm_eps=1e-4)
        return ask(*arguments)

    monkeypatch.setattr(verify, "_ask_transformers", after_a_change)
    table = splitfill("verify", model, "--device", "cpu", "--decode", 0, "--tokens", 40, status=1).stdout
    assert re.search("Token ids +ok", table) and re.search("Prompt scores +DIFFERS", table), table


def test_random_weights_cannot_be_compared(splitfill, tiny):
    assert "--random-weights" in splitfill("verify", tiny("llama"), "--random-weights", status=1).stderr


def verdicts(same_bits=False, rescored=-2.0, output=-2.0, best=-2.0, our_chat=None, **theirs):
    def scores(start, *logprobs):
        return Scores(start, np.zeros(len(logprobs), np.int32), np.array(logprobs, np.float32))

    texts = [[1, 2]] * len(verify._TEXTS)
    ours = verify.Observed(texts, our_chat, scores(0, np.nan, -1), scores(2, output), scores(0, np.nan, -1, rescored))
    exact = {"own": [-1, -2], "best": [-1, best]}
    answer = {"texts": texts, "dtype": "float32", "wider": "float64", "exact": exact, "rounded": exact} | theirs
    return {row.check: row.passed for row in verify.compare(ours, answer, Settings("m", same_bits=same_bits))}


@pytest.mark.parametrize(
    ("changes", "check", "passed"),
    [
        ({"texts": [[3]] * 7}, "Token ids", False),
        ({"texts": [[3]] * 7, "file texts": [[1, 2]] * 7}, "Token ids", None),
        ({"texts": [[3]] * 7, "file texts": [[3]] * 7}, "Token ids", False),
        ({"chat": [[1]]}, "Chat template", False),
        ({"our_chat": [[1]]}, "Chat template", None),
        ({"our_chat": [[1]], "chat": [[2]]}, "Chat template", False),
        ({"output": -2.01}, "Continuation", False),
        ({"output": -2.01, "rounded": {"own": [-1.01, -2]}}, "Continuation", True),
        ({"best": -1.9}, "Continuation", False),
        ({"rescored": -2.000001}, "Same bits", None),
        ({"rescored": -2.000001, "same_bits": True}, "Same bits", False),
    ],
)
def test_what_counts_as_a_difference(changes, check, passed):
    assert verdicts(**changes)[check] is passed


@pytest.mark.parametrize(
    ("tokens", "logprobs", "passed"),
    [
        ([1, 2, 3], [-1, -2, -3], True),
        ([1, 2, 3], [-1, -2, -3.01], False),
        ([1, 2, 3], [-1, np.nan, -3], False),
        ([1, 7, 8], [-1, -2, -9], True),  # a tie, after which it goes its own way
        ([1, 7, 8], [-1, -2.01, -3], False),
    ],
)
def test_what_counts_as_a_difference_on_another_decode_rank(tokens, logprobs, passed):
    best = np.array([-1.0, -2, -3])
    output, copy = Scores(0, np.array([1, 2, 3]), best), Scores(0, np.array(tokens), np.array(logprobs))
    ours = verify.Observed(None, None, output, output, output, copies=(output, copy))
    assert verify._decode_ranks(ours, best, 1e-3).passed is passed
