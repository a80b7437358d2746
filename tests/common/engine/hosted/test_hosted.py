"""Families that run on transformers' layers. `python -m tests.sweep` tries all of them; this is a sample."""

import contextlib
import shutil
from functools import cache
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.olmo2 import modeling_olmo2

from common.checkpoint import Checkpoint
from common.engine.backends.backend import reference_backend
from common.engine.backends.device import Device
from common.engine.hosted import bits
from common.engine.loading.loader import load_model
from splitfill import Sampling, ScoreOptions, Settings
from splitfill.errors import StartupError
from tests.support import oracle
from tests.support.bits import bits_of
from tests.support.checkpoints import edited
from tests.support.clusters import in_process
from tests.support.engines import decode_parts, logits_of, prefill_parts
from tests.sweep import tiny as any_tiny
from tests.sweep.check import MATCHES, REFUSED, SAME_BITS, check

PROMPT = oracle.random_prompt(30, 0)


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    return cache(lambda model_type: any_tiny.write(tmp_path_factory.mktemp(model_type), model_type))


def our_logits(model, **flags):
    return logits_of(prefill_parts(model, **flags).engine, PROMPT)


def resaved(model, folder, change):
    copy = shutil.copytree(model, folder / "resaved")
    save_file(change(load_file(copy / "model.safetensors")), copy / "model.safetensors", {"format": "pt"})
    return str(copy)


@pytest.mark.parametrize(
    "model_type",
    [
        "gpt_neox",
        "phi",  # a bias in the head
        "granitemoehybrid",  # scaled logits, and an infinity in config.json
        "falcon",  # layers that drop their arguments, and transposed weights
        "vaultgemma",  # soft caps, and windows in some layers
        "phimoe",  # a window that is only in the mask
        "qwen2_moe",  # experts, stacked as they load
        "minicpm3",  # keys wider than values
        "opt",  # learned positions
        "mistral3",  # a wrapper
    ],
)
@pytest.mark.slow
def test_a_family_matches_transformers_with_the_same_bits(model_type):
    assert (result := check(model_type)).verdict == SAME_BITS, result


def test_a_family_of_our_own_can_be_put_on_these_layers(tiny):
    assert (result := check("gpt2", "transformers")).verdict == SAME_BITS, result
    fingerprints = [decode_parts(tiny("gpt2"), model_impl=way).identity.fingerprint for way in ("auto", "transformers")]
    assert fingerprints[0] != fingerprints[1]


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"] * 2}, "layers of type"),
        ("bloom", {}, "attention"),
        ("bert", {"is_decoder": False}, "neither causal nor a sliding window"),
        ("roberta", {}, "differ by .* between a whole sequence and its pieces"),
        ("granite_swa", {}, r"takes sinks \(s_aux\)"),
        ("olmoe", {"sliding_window": 100}, "window of 100 in some kinds of attention only"),
    ],
)
def test_a_family_that_we_would_serve_wrongly_is_refused(model_type, changes, reason, tmp_path):
    with pytest.raises(StartupError, match=reason):
        prefill_parts(any_tiny.write(tmp_path, model_type, **changes))


@pytest.mark.parametrize(("model_type", "cp"), [("cohere2", 3), ("mixtral", 8)])
@pytest.mark.slow
def test_a_cluster_with_chunks_a_cache_and_ranks_without_rows(hosted, model_type, cp):
    model, sampling = hosted(model_type), Sampling(max_tokens=25, n=2, seed=1, ignore_eos=True)
    prompts = [oracle.random_prompt(150, 0), [*oracle.random_prompt(150, 0)[:140], 5, 6], [7, 8]]
    with in_process(model, cp=cp, chunk_tokens=50, same_bits=True) as cluster:
        for prompt in prompts:
            generation = cluster.client.generate(
                prompt, sampling, prompt_scores=ScoreOptions(top_k=2), output_scores=ScoreOptions()
            )
            oracle.assert_generation_matches(generation, model)
            choice = generation.choices[1]
            again = cluster.client.score(prompt + choice.token_ids.tolist(), ScoreOptions(start=len(prompt)))
            assert bits_of(again) == bits_of(choice.scores)
        assert cluster.status()["cached_tokens"]


@pytest.mark.parametrize(
    ("changes", "longest", "reason"),
    [
        ({"floor_scale": 200}, 40, "neither causal nor a sliding window"),
        ({"attention_chunk_size": 256}, 31, "by itself"),
    ],
    ids=["chunks", "temperature"],
)
@pytest.mark.slow
def test_llama_4_is_served_up_to_where_it_is_plain(tmp_path, monkeypatch, changes, longest, reason):
    """Without that limit the probe sees both, though they begin far beyond its length."""
    model = any_tiny.write(tmp_path, "llama4_text", **changes)
    assert Checkpoint(Settings(model)).max_model_len == longest
    torch.testing.assert_close(our_logits(model), oracle.logits(model, PROMPT), atol=oracle.TOLERANCE, rtol=0)
    monkeypatch.setattr("common.engine.hosted.model.max_model_len", lambda *_: 256)
    with pytest.raises(StartupError, match=reason):
        prefill_parts(model)


def test_rope_that_changes_with_the_length_is_served_below_that_length(tmp_path, monkeypatch):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    model = any_tiny.write(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    assert Checkpoint(Settings(model)).max_model_len == 64
    torch.testing.assert_close(our_logits(model), oracle.logits(model, PROMPT), atol=oracle.TOLERANCE, rtol=0)
    monkeypatch.setattr("common.engine.hosted.model.max_model_len", lambda *_: 256)
    with pytest.raises(StartupError, match="changes with the length"):
        prefill_parts(model)


def test_rows_that_meet_outside_attention_are_refused(hosted, monkeypatch):
    model, plain = hosted("olmo2"), modeling_olmo2.Olmo2MLP.forward
    monkeypatch.setattr(modeling_olmo2.Olmo2MLP, "forward", lambda mlp, x: plain(mlp, x + 0.01 * x.cumsum(1)))
    with pytest.raises(StartupError, match="state beside its keys and values"):
        prefill_parts(model)


@pytest.mark.parametrize(("model_type", "refused"), [("bigbird_pegasus", True), ("olmoe", False)])
def test_the_rounding_of_16_bits_neither_hides_a_fault_nor_counts_as_one(hosted, model_type, refused):
    settings, backend = Settings(hosted(model_type)), reference_backend(Device(), torch.bfloat16)
    with pytest.raises(StartupError, match="counts positions by itself") if refused else contextlib.nullcontext():
        assert load_model(Checkpoint(settings), backend, settings).layer_states[0].tensors[0].dtype == "bfloat16"


@pytest.mark.parametrize(("model_type", "rotations"), [("olmo2", 8), ("cohere", 0)])
def test_our_rope_takes_over_only_where_it_agrees(hosted, monkeypatch, model_type, rotations):
    """Cohere turns neighbours, not halves."""
    engine = prefill_parts(hosted(model_type)).engine
    rowwise = engine.backend.ops.rowwise
    monkeypatch.setattr(rowwise, "rotate_and_store", kernel := mock.Mock(wraps=rowwise.rotate_and_store))
    expected = oracle.logits(hosted(model_type), PROMPT)
    torch.testing.assert_close(logits_of(engine, PROMPT), expected, atol=oracle.TOLERANCE, rtol=0)
    assert kernel.call_count == rotations


def test_a_config_without_a_longest_context(tmp_path):
    model = any_tiny.write(tmp_path, "bloom")
    assert [Checkpoint(Settings(model, max_model_len=asked)).max_model_len for asked in (None, 9000)] == [2048, 9000]


def test_a_model_without_the_same_bits_says_so(hosted, caplog):
    assert check("deepseek_v2").verdict == MATCHES
    assert "does not give the same bits" in caplog.text
    with pytest.raises(StartupError, match=r"--same-bits cannot be kept.*polar"):
        prefill_parts(hosted("deepseek_v2"), same_bits=True)
    assert check("mamba").verdict == REFUSED


@pytest.mark.parametrize("name", [*bits.UNIFORM.split(), "rsqrt", "sum", "mean", "softmax"])
def test_the_operators_that_we_trust_give_a_row_the_same_bits_alone(name):
    over_rows = (-1,) if name in ("sum", "mean", "softmax") else ()
    for width in (2, 3, 7, 8, 17, 96, 577):
        x = 4 * torch.rand(67, width, generator=torch.Generator().manual_seed(width))
        alone = torch.cat([getattr(torch, name)(row, *over_rows) for row in x.split(1)])
        assert torch.equal(alone, getattr(torch, name)(x, *over_rows)), width


def test_a_running_model_takes_other_weights_by_their_published_names(hosted, tmp_path):
    other = resaved(hosted("mixtral"), tmp_path, lambda saved: {name: own.flip(0) for name, own in saved.items()})
    engine, tensors = prefill_parts(hosted("mixtral")).engine, load_file(f"{other}/model.safetensors")
    assert "model.layers.0.block_sparse_moe.experts.3.w1.weight" in tensors
    for name, tensor in tensors.items():
        engine.model.load(name, tensor)
    torch.testing.assert_close(logits_of(engine, PROMPT), oracle.logits(other, PROMPT), atol=oracle.TOLERANCE, rtol=0)


def test_experts_that_were_saved_stacked(hosted, tmp_path):
    model = resaved(hosted("mixtral"), tmp_path, lambda _: oracle.reference_model(hosted("mixtral")).state_dict())
    assert torch.equal(our_logits(model), our_logits(hosted("mixtral")))


@pytest.mark.parametrize(
    "change",
    [
        lambda saved: saved | {"lm_head.weight": saved["model.embed_tokens.weight"].flip(0)},
        lambda saved: {name.removeprefix("model."): tensor for name, tensor in saved.items()},
        lambda saved: {name: tensor.bfloat16() for name, tensor in saved.items()},
        lambda saved: saved | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)},
    ],
    ids=["a head of its own", "a base model", "bfloat16", "an old buffer"],
)
def test_weights_as_trainers_save_them(hosted, tmp_path, change):
    model = resaved(hosted("smollm3"), tmp_path, change)
    torch.testing.assert_close(our_logits(model), oracle.logits(model, PROMPT), atol=oracle.TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda saved: {name: own for name, own in saved.items() if "experts.5.w3" not in name}, "has no tensor"),
        (lambda saved: saved | {"model.layers.1.self_attn.q_proj.bias": torch.ones(64)}, "no place for it"),
        (lambda saved: saved | {"model.layers.1.block_sparse_moe.experts.8.w2.weight": torch.ones(64, 96)}, "no place"),
        (lambda saved: saved | {"model.norm.weight": torch.ones(1)}, r"has shape \(1,\)"),
    ],
)
def test_tensors_that_do_not_fit(hosted, tmp_path, change, complaint):
    with pytest.raises(StartupError, match=complaint):
        prefill_parts(resaved(hosted("mixtral"), tmp_path, change))


def test_random_weights_need_only_the_config(hosted, tmp_path):
    shutil.copy(f"{hosted('mixtral')}/config.json", tmp_path)
    logits = our_logits(tmp_path, random_weights=True)
    assert logits.isfinite().all() and logits.std() > 0.1


def test_a_setting_that_transformers_rejects_is_named(hosted, tmp_path):
    with pytest.raises(StartupError, match="spiral"):
        prefill_parts(edited(hosted("olmo2"), tmp_path, hidden_act="spiral"))
