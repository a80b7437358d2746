"""Quantised checkpoints, against their twins that transformers and compressed-tensors have multiplied out."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from common.cache.pages import Shard
from common.checkpoint import Checkpoint
from common.engine.loading import loader, stored, tensors
from splitfill import Settings
from splitfill.errors import StartupError
from tests.support import oracle
from tests.support.checkpoints import edited, write_checkpoint
from tests.support.engines import REFERENCE, logits_of, prefill_parts
from tests.support.quantised import write_quantised
from tests.sweep import tiny as any_tiny

PROMPT = oracle.random_prompt(40, 0)
UP = "model.layers.0.mlp.up_proj.weight"


def engine_of(model, **flags):
    return prefill_parts(model, **flags).engine


def assert_matches(engine, dequantised):
    expected = oracle.logits(dequantised, PROMPT)
    torch.testing.assert_close(logits_of(engine, PROMPT), expected, atol=oracle.TOLERANCE, rtol=0)


def bytes_of(model):
    return sum(own.nbytes for own in model.parameters())


def loaded(model):
    settings = Settings(str(model))
    return loader.load_model(Checkpoint(settings), REFERENCE, settings)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(("llama-biased", f"ct {format}") for format in ("fp8, tensor", "fp8, channel", "fp8, block", "int4")),
        *((family, "fp8") for family in ("deepseek", "glm", "qwen3-next", "gemma4")),
        ("qwen3-moe", "fp8, ue8m0"),
        ("qwen3.5-moe", "fp8, 128"),
        ("kimi", "ct int4, channel"),
        ("qwen3-moe", "ct int4"),
        ("gpt-oss", "mxfp4"),
    ],
)
@pytest.mark.slow
def test_weights_stay_as_the_file_has_them_and_give_the_bits_of_the_twin(tiny, twins, monkeypatch, family, format):
    monkeypatch.setattr(stored, "_PIECE_WEIGHTS", 1)
    quantised, dequantised = twins(family, format)
    engine = engine_of(quantised)
    assert_matches(engine, dequantised)
    assert torch.equal(logits_of(engine, PROMPT), logits_of(engine_of(dequantised), PROMPT))
    assert (logits_of(engine, PROMPT) - oracle.logits(tiny(family), PROMPT)).abs().max() > 0.01
    files = [load_file(f"{model}/model.safetensors").values() for model in (quantised, dequantised)]
    saved_bytes = sum(own.nbytes for own in files[1]) - sum(own.nbytes for own in files[0])
    assert bytes_of(loaded(dequantised)) - bytes_of(loaded(quantised)) > 0.8 * saved_bytes


def test_groups_that_the_products_do_not_take_are_multiplied_out_with_a_warning(twins, caplog):
    quantised, dequantised = twins("llama", "ct int4, 16")
    assert_matches(engine_of(quantised), dequantised)
    assert "multiplied out" in caplog.text


@pytest.mark.parametrize(("kind", "format"), [("mixtral", "fp8"), ("phi3", "ct int4")])
def test_a_family_on_the_layers_of_transformers(tmp_path, kind, format):
    quantised, dequantised = write_quantised(any_tiny.write(tmp_path / "plain", kind), tmp_path, format)
    assert_matches(engine := engine_of(quantised), dequantised)
    assert bytes_of(engine.model) < 0.8 * bytes_of(engine_of(dequantised).model)


@pytest.mark.parametrize(("family", "format"), [("qwen3-moe", "fp8"), ("llama", "ct int4"), ("gpt-oss", "mxfp4")])
def test_a_model_with_random_weights_has_the_formats_of_its_config_and_takes_real_ones(twins, tmp_path, family, format):
    quantised, dequantised = twins(family, format)
    shutil.copy(f"{quantised}/config.json", tmp_path)
    engine = engine_of(tmp_path, random_weights=True)
    assert 0.1 < logits_of(engine, PROMPT).std() < 10
    assert bytes_of(engine.model) == pytest.approx(bytes_of(engine_of(quantised).model), rel=0.03)
    for name, tensor in engine.model.pairing.pair(tensors.open_tensors([Path(quantised, "model.safetensors")])).items():
        engine.model.load(name, tensor)
    assert_matches(engine, dequantised)


def test_a_quantised_matrix_takes_no_plain_values(twins):
    with pytest.raises(StartupError, match=r"up_proj\.weight comes as torch\.float32, but the model holds it as e4m3"):
        loaded(twins("llama", "fp8").quantised).load(UP, torch.zeros(96, 64))


@pytest.mark.parametrize(
    ("family", "format", "changes"),
    [
        ("qwen3-moe", "fp8, 128", {"moe_intermediate_size": 2048}),
        ("gpt-oss", "mxfp4", {"intermediate_size": 2048}),
        ("gpt-oss", None, {"intermediate_size": 2048}),
        ("llama", "fp8, 128", {"intermediate_size": 5 * 2048}),
        ("llama", "ct int4", {"intermediate_size": 5 * 2048}),
        ("llama", None, {"intermediate_size": 5 * 2048}),
    ],
)
def test_a_rank_reads_only_its_share_and_in_pieces(tmp_path, monkeypatch, family, format, changes):
    """By the system's count. Three ranks divide five experts unevenly, and 80 blocks of an MLP as 26, 27 and 27."""
    model = write_checkpoint(tmp_path / "plain", family, **changes)
    model = write_quantised(model, tmp_path, format).quantised if format else model
    saved, part = load_file(f"{model}/model.safetensors"), ".mlp." if family == "llama" else ".experts."
    divided_bytes = sum(own.nbytes for name, own in saved.items() if part in name)
    other_bytes = sum(own.nbytes for own in saved.values()) - divided_bytes
    pieces, read = [], tensors._read
    monkeypatch.setattr(tensors, "_read", lambda *place: (piece := read(*place), pieces.append(piece.numel()))[0])
    monkeypatch.setattr(stored, "_PIECE_WEIGHTS", 1 << 16)
    monkeypatch.setattr(loader, "checksum", lambda *_: 0)  # test_version.py counts its reads
    for rank, share in enumerate([26 / 80, 27 / 80, 27 / 80] if family == "llama" else [1 / 5, 2 / 5, 2 / 5]):
        checkpoint = Checkpoint(settings := Settings(model, shard_weights=True))
        own = loader.build_model(checkpoint, REFERENCE.ops, settings, Shard(rank, 3))
        headers, before = tensors.open_tensors(checkpoint.files.weights), bytes_read()
        loader._read_weights(own, headers, torch.device("cpu"), Shard(rank, 3))
        assert bytes_read() - before == pytest.approx(other_bytes + share * divided_bytes, rel=0.01)
        assert bytes_of(own) == pytest.approx(other_bytes + share * divided_bytes, rel=0.02)
    assert max(pieces) <= 1 << 17


def bytes_read():
    """By this thread, since clusters of other tests may be running."""
    return int(re.search(r"rchar: (\d+)", Path("/proc/thread-self/io").read_text())[1])


def with_weights(**changes):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32} | changes
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        *(({"quant_method": method, "bits": 4}, f"'{method}'") for method in ("awq", "gptq", "bitsandbytes", "gguf")),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "'NVFP4'"),
        (with_weights(type="float") | {"format": "nvfp4-pack-quantized"}, "'nvfp4-pack-quantized'"),
        (with_weights(num_bits=8), "int8 weights"),
        (with_weights(symmetric=False), "zero points"),
        (with_weights(actorder="group"), "activation ordering"),
        (with_weights(group_size=None), "group_size"),
        (with_weights() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (with_weights() | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (with_weights() | {"ignore": ["re:("]}, "malformed"),
        ({"quant_method": "fp8"}, "weight_block_size None"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, r"_scale_inv has shape \(\d, \d\)"),
        (with_weights(), r"has model\S+weight, but not \S+weight_scale\."),
        (None, "gives no scales"),
    ],
)
def test_other_formats_are_refused_by_name(twins, tmp_path, config, complaint):
    with pytest.raises(StartupError, match=complaint):
        loaded(edited(twins("llama", "fp8").quantised, tmp_path, quantization_config=config))


def test_gguf_is_refused_by_name(tmp_path):
    Path(tmp_path, "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(StartupError, match="GGUF files are not read"):
        loaded(tmp_path)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda saved: saved.pop(UP + "_scale_inv"), "but not .*up_proj.weight_scale_inv"),
        (lambda saved: saved[UP + "_scale_inv"][1].fill_(torch.inf), "A scale of .*up_proj.weight is not finite"),
        (lambda saved: saved[UP].view(torch.uint8)[5, 5].fill_(255), "up_proj.weight holds NaN"),
        (lambda saved: saved.update({UP: saved[UP].float()}), "up_proj.weight has the scales"),
    ],
)
def test_a_damaged_quantised_matrix(twins, tmp_path, change, complaint):
    path = shutil.copytree(twins("llama", "fp8").quantised, tmp_path / "model") / "model.safetensors"
    change(saved := {name: own.clone() for name, own in load_file(path).items()})
    save_file(saved, path)
    with pytest.raises(StartupError, match=complaint):
        loaded(path.parent)
