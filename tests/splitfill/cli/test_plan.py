"""`splitfill plan`. The expected sizes come from the published parameter counts and KV shapes."""

import json
import shlex
import subprocess
import sys
from functools import cache

import pytest
from typer.testing import CliRunner

from common.engine.planning import Planner
from decode_worker import sizing as decode_sizing
from prefill_worker import sizing as prefill_sizing
from splitfill import Settings, cli
from splitfill._cli.layouts import Chooser, Layout
from splitfill._cli.plan import bytes_of, plan_with
from splitfill.errors import InvalidRequestError, StartupError
from splitfill.settings import Assignment
from tests.support import published

GB = 10**9


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return cache(lambda name: published.write_config(tmp_path_factory.mktemp("config"), name))


@cache
def sizing(settings, module):
    planner = Planner(Assignment(settings, ""), module.planned_tokens, module.__name__.partition("_")[0])
    return cache(lambda method, *arguments: getattr(planner, method)(*arguments))


def plan(model, cards, card_gb, **flags):
    settings = Settings(model, **flags)
    both = {"prefill": sizing(settings, prefill_sizing), "decode": sizing(settings, decode_sizing)}
    return plan_with(both, settings, cards, card_gb * GB)


@pytest.mark.parametrize(
    ("name", "cards", "card_gb", "flags", "weights_gb", "token_bytes"),
    [
        ("deepseek-v3.2", 16, 141, "--cp 8 --decode-ranks 8 --shard-weights", 103, 61 * (576 + 128) * 2),
        ("llama-3.1-70b", 8, 80, "--cp 4 --decode-ranks 4 --shard-weights", 28.4 + 112.7 / 4, 80 * 2 * 8 * 128 * 2),
        ("gpt-oss-120b", 5, 141, "--prefill 3 --decode 2", 65.3, None),
        ("kimi-k2.5", 16, 141, "--cp 8 --decode-ranks 8 --shard-weights", 1014.7 * 18 / 32 / 8 + 23.4, 61 * 576 * 2),
    ],
)
@pytest.mark.slow
def test_published_models(config, name, cards, card_gb, flags, weights_gb, token_bytes):
    found = plan(config(name), cards, card_gb, speculate="off")
    assert found["command"] == ["splitfill", "serve", config(name), *flags.split(), "--speculate", "off"]
    assert not found["notes"]
    for worker in found["workers"].values():
        assert worker["weights_bytes"] == pytest.approx([weights_gb * GB] * len(worker["weights_bytes"]), rel=0.01)
    if token_bytes:  # the pool takes all but 4% of the card, and a few GB for the process and its steps
        left_gb = 0.96 * card_gb - weights_gb - found["workers"]["decode"]["kv_tokens"] * token_bytes / GB
        assert 2 < left_gb < 5


@pytest.mark.slow
def test_the_layer_for_drafts_is_counted(config):
    """Its experts have 11.3e9 bytes, and the rest 0.47e9. Prefill leaves the experts out."""
    drafting, plain = (plan(config("deepseek-v3.2"), 16, 141, speculate=way)["workers"] for way in ("auto", "off"))
    for role, added_gb in ("prefill", 0.47), ("decode", 0.47 + 11.3 / 8):
        added = drafting[role]["weights_bytes"][0] - plain[role]["weights_bytes"][0]
        assert added == pytest.approx(added_gb * GB, rel=0.03)
    assert drafting["decode"]["kv_tokens"] < plain["decode"]["kv_tokens"] * 61 / 62


@pytest.mark.slow
def test_eight_cards_only_score_with_deepseek_and_smaller_ones_cannot(config):
    found = plan(config("deepseek-v3.2"), 8, 141)
    assert found["command"][3:] == ["--cp", "8", "--decode", "0", "--shard-weights"]
    assert "Generating needs 14 cards" in found["notes"][0] and found["longest_tokens"] == 163840
    with pytest.raises(StartupError, match=r"take 103\.2 GB of the 75\.7 GB .* use 16 cards"):
        plan(config("deepseek-v3.2"), 8, 80)


@pytest.mark.slow
def test_a_longer_sequence_takes_more_cards_or_is_refused(config):
    found = plan(config("llama-3.1-70b"), 8, 141, max_model_len=131072)
    assert found["longest_tokens"] == 131072 and found["command"][-2:] == ["--max-model-len", "131072"]
    with pytest.raises(StartupError, match=r"leaves KV for [\d,]+ tokens, not 131,072.*lower --max-model-len"):
        plan(config("llama-3.1-70b"), 3, 80, max_model_len=131072)
    with pytest.raises(StartupError, match="use larger cards"):
        plan(config("llama-3.1-70b"), 64, 24)


def test_small_models_share_a_card_and_hosted_ones_say_what_is_unknown(tiny):
    found = plan(tiny("llama"), 1, 24)
    assert found["command"][3:] == [] and found["notes"] == ["Prefill and decode share the card."]
    hosted = plan(tiny("llama"), 2, 24, model_impl="transformers")
    assert hosted["workers"]["decode"]["kv_tokens"] is None and "known only once" in hosted["notes"][0]
    assert hosted["workers"]["decode"]["weights_bytes"] == pytest.approx(
        found["workers"]["decode"]["weights_bytes"], rel=0.02
    )


@pytest.mark.parametrize("least", range(1, 20))
def test_the_smallest_groups_are_found_and_every_layout_fits_its_cards(least):
    def holds(role, layout):
        ranks = layout.groups[role][1]
        return ranks >= least + (role == "decode") if layout.shard_weights else least == 1

    chooser = Chooser(holds, divisible=True)
    smallest = chooser.smallest(generates=True)
    assert smallest == (Layout() if least == 1 else Layout(1, least, 1, least + 1, True))
    for cards in range(smallest.processes, 100):
        layout = chooser.filled(smallest, cards)
        assert (
            cards - layout.prefill < layout.processes <= cards and holds("prefill", layout) and holds("decode", layout)
        )


@pytest.mark.parametrize(("size", "count"), [("141GB", 141 * GB), ("81559 MiB", 81559 << 20), ("1.5gib", 3 << 29)])
def test_sizes(size, count):
    assert bytes_of(size) == count


@pytest.mark.parametrize("size", ["141", "GB", "0GB", "-1GB", "80G", "1e3GB"])
def test_a_size_needs_a_number_and_a_known_unit(size):
    with pytest.raises(InvalidRequestError, match="such as 141GB"):
        bytes_of(size)


def run(*arguments):
    command = [sys.executable, "-m", "splitfill", "plan", *arguments, "--cards", "3", "--card-memory", "141GB"]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_command_prints_flags_that_serve_takes(config, monkeypatch):
    shown = run(config("llama-3.1-70b"), "--decode", "0", "--no-prefix-cache").stdout
    assert "65.6 GB, 2 × 66.1 GB" in shown  # 74, 75 and 75 of an MLP's 224 blocks
    given = []
    monkeypatch.setattr(cli, "LocalCluster", lambda settings: (given.append(settings), sys.exit()))
    CliRunner().invoke(cli.app, shlex.split(shown.splitlines()[-1])[1:])
    assert given == [Settings(config("llama-3.1-70b"), cp=3, decode=0, shard_weights=True, prefix_cache=False)]


@pytest.mark.slow
def test_the_command_writes_json_and_names_a_missing_config(config, tmp_path):
    assert json.loads(run(config("gpt-oss-120b"), "--json").stdout) == plan(config("gpt-oss-120b"), 3, 141)
    refused = run(str(tmp_path))
    assert refused.returncode == 1 and "no config.json" in refused.stderr and "Traceback" not in refused.stderr
