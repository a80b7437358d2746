"""The layer for multi-token prediction: its logits, and which workers load it."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from common.engine.batch import SequenceRows
from common.engine.loading.live import LiveEngine
from common.protocol.messages import first_difference
from splitfill.errors import StartupError
from tests.common.engine.loading.test_live import bundle_of, saved, update
from tests.support import oracle
from tests.support.engines import decode_parts, logits_of, poison, prefill_parts
from tests.support.mtp import mtp_logits, write_with_mtp
from tests.support.quantised import write_quantised

TOKENS = oracle.random_prompt(50, 0)
LAYER = "model.layers.2."


@torch.inference_mode()
def assert_matches(engine, folder):
    tokens, count = torch.tensor(TOKENS), len(TOKENS) - 1
    rows = [SequenceRows(range(count), count, range(count))]
    poison(engine.pool)
    output = engine.model.mtp(engine.forward(rows, tokens[:-1]), tokens[1:], engine.step(rows))
    assert (engine.head.logits(output) - mtp_logits(folder, TOKENS)).abs().max() < oracle.TOLERANCE


@pytest.mark.parametrize("family", ["deepseek-v3", "deepseek", "glm"])
def test_its_logits_match_transformers(with_mtp, family):
    assert_matches(decode_parts(with_mtp(family)).engine, with_mtp(family))


def test_in_fp8_too(with_mtp, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.quantised._PLAIN", ("gate", "weights_proj", "eh_proj", "embed_tokens", "head"))
    quantised, dequantised = write_quantised(with_mtp("deepseek"), tmp_path, "fp8")
    engine = decode_parts(quantised).engine
    assert engine.model.mtp.mlp.experts.down_proj.quantised
    assert_matches(engine, dequantised)
    assert not first_difference(
        prefill_parts(quantised).identity.fingerprint, decode_parts(quantised).identity.fingerprint
    )


def test_it_changes_the_layout_and_neither_the_scores_nor_the_version(with_mtp):
    folder = with_mtp("deepseek")
    prefill, decode, plain = prefill_parts(folder), decode_parts(folder), decode_parts(folder, speculate="ngram")
    assert prefill.identity.fingerprint == decode.identity.fingerprint
    assert "--speculate mtp" in first_difference(prefill.identity.fingerprint, plain.identity.fingerprint)
    assert decode.identity.fingerprint["weights"] == plain.identity.fingerprint["weights"]
    assert torch.equal(logits_of(decode.engine, TOKENS), logits_of(plain.engine, TOKENS))
    assert not prefill.engine.model.mtp.mlp.experts.down_proj.weight.numel()
    assert not plain.engine.model.mtp and not prefill_parts(folder, decode=0).engine.model.mtp


def without(source, folder, dropped, indexed):
    path = shutil.copytree(source, folder / "model") / "model.safetensors"
    tensors = {name: each.clone() for name, each in saved(source).items() if not name.startswith(dropped)}
    safetensors.torch.save_file(tensors, path)
    if indexed:
        index = {"weight_map": dict.fromkeys(tensors, path.rename(path.with_name("shard.safetensors")).name)}
        Path(f"{path}.index.json").write_text(json.dumps(index))
    return path.parent


@pytest.mark.parametrize(
    ("dropped", "indexed", "cause"),
    [
        (LAYER, False, "transformers leaves out"),
        (LAYER, True, "docs/speculation.md"),
        (f"{LAYER}mlp.experts.3.up", True, "no tensor layers.2.mlp.experts.3.up_proj"),
    ],
)
@pytest.mark.parametrize("parts", [prefill_parts, decode_parts])
def test_files_without_the_layer_serve_unless_it_is_asked_for(with_mtp, tmp_path, parts, dropped, indexed, cause):
    folder = without(with_mtp("deepseek"), tmp_path, dropped, indexed)
    assert parts(folder).identity.fingerprint == parts(with_mtp("deepseek"), speculate="off").identity.fingerprint
    with pytest.raises(StartupError, match=f"--speculate mtp needs .*{cause}"):
        parts(folder, speculate="mtp")


def test_other_families_refuse_it(tiny):
    with pytest.raises(StartupError, match="--speculate mtp needs a layer"):
        decode_parts(tiny("llama"), speculate="mtp")


def test_an_update_is_whole_without_the_layer_and_replaces_it_if_it_has_it(with_mtp, tmp_path):
    newer = write_with_mtp(tmp_path / "newer", "deepseek", seed=1)
    tensors, engine = saved(newer), decode_parts(with_mtp("deepseek")).engine
    bundle = bundle_of({name: each for name, each in tensors.items() if not name.startswith(LAYER)}, tmp_path)
    coverage = LiveEngine(engine).survey(bundle.index().items)
    assert len(coverage.filled) == coverage.total and not update(engine, bundle)
    bundle = bundle_of(tensors, tmp_path)
    assert LiveEngine(engine).survey(bundle.index().items).total == coverage.total
    assert not update(engine, bundle) and not update(prefill_parts(with_mtp("deepseek")).engine, bundle)
    assert_matches(engine, newer)


@torch.inference_mode()
def test_an_update_without_the_layer_may_follow_one_with_it(with_mtp, tmp_path):
    folder = with_mtp("deepseek")
    live, tensors = LiveEngine(engine := decode_parts(folder).engine), saved(folder)
    live.load(bundle_of(tensors, tmp_path))
    live.load(bundle_of({name: each for name, each in tensors.items() if not name.startswith(LAYER)}, tmp_path))
    assert_matches(engine, folder)
