"""A model's one way in for weights, at start and while it runs."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from common.checkpoint import Checkpoint
from common.engine.backends.device import Device
from common.engine.loading import loader
from common.engine.loading.family import family_of
from common.engine.models.base import Model
from splitfill import Sampling, ScoreOptions, Settings
from splitfill.errors import StartupError
from tests.support import oracle
from tests.support.bits import generation_bits
from tests.support.checkpoints import edited, write_checkpoint
from tests.support.clusters import in_process
from tests.support.engines import REFERENCE, decode_parts, logits_of, prefill_parts

PROMPT = oracle.random_prompt(20, 0)
GREEDY = Sampling(max_tokens=8, temperature=0, ignore_eos=True)


def generate(cluster):
    return cluster.client.generate(
        PROMPT, GREEDY, prompt_scores=ScoreOptions(top_k=2), output_scores=ScoreOptions(top_k=2)
    )


def tensors_of(model):
    return {name: tensor for path in Path(model).glob("*.safetensors") for name, tensor in load_file(path).items()}


def resaved(model, folder, change):
    copy = shutil.copytree(model, folder / "resaved")
    save_file(change(tensors_of(model)), copy / "model.safetensors", {"format": "pt"})
    return str(copy)


@pytest.mark.parametrize(
    "family",
    ["llama-biased", "qwen3-moe", "gemma3", "gpt2", "deepseek", "gemma4", "gpt-oss", "deepseek-v3", "glm", "qwen3.5"],
)
def test_a_running_model_takes_other_weights_and_gives_their_scores(tiny, tmp_path, monkeypatch, family):
    """The second request replays the steps that the first one recorded."""
    other, running, allocate = write_checkpoint(tmp_path, family, seed=1), [], Model.allocate
    with in_process(other) as cluster:
        expected = generate(cluster)
    monkeypatch.setattr(Model, "allocate", lambda model, *rest: (running.append(model), allocate(model, *rest))[1])
    with in_process(tiny(family), prefix_cache=False) as cluster:
        assert generation_bits(generate(cluster)) != generation_bits(expected)
        assert len(running) == 2
        for model in running:
            addresses = {name: own.data_ptr() for name, own in model.named_parameters()}
            for name, tensor in tensors_of(other).items():
                model.load(name, tensor)
            assert addresses == {name: own.data_ptr() for name, own in model.named_parameters()}
        updated = generate(cluster)
    oracle.assert_greedy(updated, other, GREEDY.max_tokens)
    assert generation_bits(updated) == generation_bits(expected)


def test_a_diffusion_model_saved_with_its_tied_copies(tiny, tmp_path):
    def with_copies(saved):
        decoder = {name: tensor for name, tensor in saved.items() if ".decoder.layers." in name}
        return {name.replace("decoder", "encoder.language_model"): own.clone() for name, own in decoder.items()} | saved

    models = resaved(tiny("diffusion"), tmp_path, with_copies), tiny("diffusion")
    assert torch.equal(*(logits_of(prefill_parts(model).engine, PROMPT) for model in models))


def test_kimi_k25_with_the_names_that_its_publisher_uses(tiny, tmp_path):
    def renamed(saved):
        return {name.replace("model.blocks.", "model.layers."): own for name, own in saved.items()}

    models = resaved(tiny("kimi"), tmp_path, renamed), tiny("kimi")
    assert "language_model.model.layers.0.input_layernorm.weight" in tensors_of(models[0])
    assert torch.equal(*(logits_of(prefill_parts(model).engine, PROMPT) for model in models))


def test_gemma_4_with_the_key_and_value_weights_of_layers_that_share_kv(tiny, tmp_path):
    def copied(saved):
        names = [f"model.layers.{{}}.self_attn.{part}.weight" for part in ("k_proj", "v_proj", "k_norm")]
        return saved | {name.format(3): saved[name.format(0)].clone() for name in names}

    models = resaved(tiny("gemma4"), tmp_path, copied), tiny("gemma4")
    assert torch.equal(*(logits_of(prefill_parts(model).engine, PROMPT) for model in models))


@pytest.mark.parametrize(
    "rename",
    [lambda name: f"_orig_mod.{name}", lambda name: re.sub(r"(layers\.\d+)", r"\1._orig_mod", name)],
    ids=["whole", "by layer"],
)
def test_a_model_that_was_saved_compiled(tiny, tmp_path, rename):
    compiled = resaved(tiny("llama"), tmp_path, lambda saved: {rename(name): own for name, own in saved.items()})
    assert torch.equal(*(logits_of(prefill_parts(model).engine, PROMPT) for model in (compiled, tiny("llama"))))


def test_settings_that_change_no_score_are_not_checked(tiny, tmp_path):
    models = edited(tiny("llama"), tmp_path, use_cache=None, torch_dtype="auto", dtype=None), tiny("llama")
    assert torch.equal(*(logits_of(prefill_parts(model).engine, PROMPT) for model in models))


def test_a_tensor_that_does_not_fit_changes_nothing(tiny):
    engine = prefill_parts(tiny("llama")).engine
    before = logits_of(engine, PROMPT)
    for name, tensor, complaint in [
        ("model.layers.0.self_attn.k_proj.weight", torch.zeros(64, 64), r"has shape \(64, 64\).*\(32, 64\)"),
        ("model.layers.0.self_attn.k_proj.bias", torch.zeros(32), "no place for it"),
        ("policy.model.norm.weight", torch.zeros(64), "has no tensor policy.model"),
        ("model.norm.weight", torch.zeros(64, dtype=torch.int32), "holds integers"),
    ]:
        with pytest.raises(StartupError, match=complaint):
            engine.model.load(name, tensor)
    assert torch.equal(logits_of(engine, PROMPT), before)


@pytest.mark.parametrize(
    "family",
    [
        "qwen2",
        "gemma2",
        "gpt2",
        "deepseek",
        "diffusion",
        "gemma4",
        "gemma4-moe",
        "gpt-oss",
        "kimi",
        "glm",
        "qwen3.5",
        "qwen3-next",
    ],
)
def test_a_model_is_built_without_memory_and_has_a_source_for_every_parameter(tiny, family):
    checkpoint = Checkpoint(settings := Settings(tiny(family)))
    kind = family_of(checkpoint, settings)
    model = kind(REFERENCE.ops, kind.read_config(checkpoint.config, settings))
    assert all(own.is_meta for own in model.parameters())
    model.allocate(torch.device("cpu"), dict.fromkeys(model.sources.by_name, torch.float32))
    for own in model.parameters():
        own.fill_(torch.nan)
    for name, tensor in tensors_of(tiny(family)).items():
        if "vision" not in name and "mm_projector" not in name:
            model.load(name, tensor)
    assert [name for name, own in model.named_parameters() if own.isnan().any()] == []


def test_files_may_be_overwritten_or_cut_short_under_a_server(tiny, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "served")
    other = Path(write_checkpoint(tmp_path / "other", "llama", seed=1))
    with in_process(str(model), prefix_cache=False) as cluster:
        before = generate(cluster)
        shutil.copyfile(other / "model.safetensors", model / "model.safetensors")
        assert generation_bits(generate(cluster)) == generation_bits(before)
        os.truncate(model / "model.safetensors", 0)
        assert generation_bits(generate(cluster)) == generation_bits(before)
    oracle.assert_greedy(before, tiny("llama"), GREEDY.max_tokens)


def test_weights_that_change_while_they_load_are_refused(tiny, tmp_path, monkeypatch):
    model, read = shutil.copytree(tiny("llama"), tmp_path / "model"), loader._read_weights
    monkeypatch.setattr(
        loader, "_read_weights", lambda *given: (os.utime(model / "model.safetensors"), read(*given))[1]
    )
    with pytest.raises(StartupError, match="changed while they were being loaded"):
        prefill_parts(model)


@pytest.mark.parametrize(
    "change",
    [
        lambda saved: saved | {"lm_head.weight": saved["model.embed_tokens.weight"].clone()},
        lambda saved: saved | {"lm_head.weight": saved["model.embed_tokens.weight"].flip(0)},
        lambda saved: {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in saved.items()},
        lambda saved: (
            saved | {"model.layers.0.self_attn.rotary_emb.cos_cached": torch.ones(8), "v_head.bias": torch.ones(1)}
        ),
        lambda saved: {
            name: tensor.half() if "k_proj" in name else tensor.bfloat16() for name, tensor in saved.items()
        },
    ],
    ids=["tied head saved twice", "a head of its own", "only the head", "tensors that do not matter", "mixed types"],
)
def test_weights_as_trainers_save_them(tiny, tmp_path, change):
    model = resaved(tiny("qwen3"), tmp_path, change)
    ours = logits_of(prefill_parts(model).engine, PROMPT)
    torch.testing.assert_close(ours, oracle.logits(model, PROMPT), atol=oracle.TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("family", "config", "flags", "complaint"),
    [
        ("llama", {"model_type": "t5"}, {}, "'t5' model, which transformers does not have as a causal"),
        ("llama", {"model_type": "home-made"}, {}, "'home-made', which transformers does not know"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, {}, "LlamaForSequenceClassification"),
        ("llama", {"quantization_config": {"bits": 4}}, {}, "quantised"),
        ("llama", {"rope_parameters": {"rope_type": "spiral"}}, {}, "'spiral'; supported are"),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, {}, "low_freq_factor"),
        ("llama", {"intermediate_size": 97}, {}, r"has shape \(64, 96\), but config.json implies \(64, 97\)"),
        ("llama", {"num_hidden_layers": 3}, {}, "no tensor layers.2"),
        ("llama", {"vocab_size": None}, {}, "refuses the config.json.*vocab_size"),
        ("llama", {"vocab_size": 0}, {}, "no usable vocab_size"),
        ("llama-biased", {"mlp_bias": False}, {}, r"has model.layers.0.mlp.\w+.bias, but config.json gives"),
        ("llama", {}, {"max_model_len": 2000}, "takes at most 1024"),
        ("llama", {}, {"dtype": "float16"}, "the CPU computes in float32 or bfloat16"),
        ("llama", {}, {"dtype": "bfloat16", "same_bits": True}, "--same-bits needs float32 on the CPU"),
        ("llama", {}, {"kv_tokens": 10**13}, "Lower --kv-tokens"),
    ],
)
def test_a_model_that_cannot_be_served(tiny, tmp_path, family, config, flags, complaint):
    model = edited(tiny(family), tmp_path, **config)
    for parts in (prefill_parts, decode_parts):
        with pytest.raises(StartupError, match=complaint):
            parts(model, **flags)


def test_same_bits_is_refused_for_experts_on_a_card(tiny):
    settings = Settings(tiny("qwen3-moe"), same_bits=True)
    with pytest.raises(StartupError, match="--same-bits cannot be kept"):
        loader.load_model(Checkpoint(settings), REFERENCE._replace(device=Device("cuda")), settings)


@pytest.mark.parametrize(
    ("name", "keep_bytes", "complaint"),
    [
        ("model.safetensors", None, "--random-weights"),
        ("model.safetensors", 5000, "not a whole safetensors file"),
        ("config.json", 50, "cannot be read as JSON"),
    ],
)
def test_a_damaged_checkpoint(tiny, tmp_path, name, keep_bytes, complaint):
    file = shutil.copytree(tiny("llama"), tmp_path / "model") / name
    os.truncate(file, keep_bytes) if keep_bytes else file.unlink()
    with pytest.raises(StartupError, match=complaint):
        decode_parts(file.parent)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_editors_save_it(tiny, tmp_path, encoding):
    path = shutil.copytree(tiny("llama"), tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert torch.equal(*(logits_of(prefill_parts(model).engine, PROMPT) for model in (path.parent, tiny("llama"))))
