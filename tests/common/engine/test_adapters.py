"""Adapters on one engine, against PEFT. tests/end_to_end/test_adapters.py has them in a cluster."""

import gc
import shutil
import weakref
from itertools import pairwise

import pytest
import torch

from common.cache.pages import StatePages
from common.engine.adapters import check_adapter
from common.engine.backends.backend import reference_backend
from common.engine.backends.device import Device
from common.engine.batch import SequenceRows
from common.engine.loading.stored import StoredTensor
from splitfill.errors import StartupError
from tests.support import oracle
from tests.support.adapters import read_adapter, write_adapter
from tests.support.engines import decode_parts, logits_of
from tests.sweep import tiny as any_tiny

PROMPT = oracle.random_prompt(40, 0)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLA = ["q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
DELTA_NET = ["in_proj_qkvz", "in_proj_ba", "out_proj"]
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def load(engine, digest, folder):
    check_adapter(engine.model, *read_adapter(folder))
    with torch.inference_mode():
        engine.load_adapter(digest, *read_adapter(folder))


@torch.inference_mode()
def run(engine, adapters, bounds=(0, 40)):
    """The logits of the prompt under each adapter, all in one batch, from one step between each two bounds."""
    steps = []
    for start, stop in pairwise(bounds):
        sequences = []
        for at, adapter in enumerate(adapters):
            pages, state = range(3 * at, 3 * at + 3), StatePages(at if start else -1, at)
            sequences.append(SequenceRows(range(start, stop), stop, pages, start, state=state, adapter=adapter))
        hidden = engine.forward(sequences, torch.tensor(PROMPT[start:stop] * len(adapters)))
        steps.append(torch.stack([engine.head.logits(own).clone() for own in hidden.chunk(len(adapters))]))
    return torch.cat(steps, 1)


def assert_matches(logits, model):
    expected = oracle.logits(model, PROMPT).log_softmax(1)
    torch.testing.assert_close(logits.log_softmax(1), expected, atol=oracle.TOLERANCE, rtol=0)


def assert_serves(model, folders, **flags):
    """Alone as PEFT does, and with the same bits in a mixed batch, in chunks and token by token."""
    engine = decode_parts(model, **flags).engine
    alone = {"": run(engine, [""])[0]}
    for folder in folders:
        load(engine, folder, folder)
        (alone[folder],) = run(engine, [folder])
        assert_matches(alone[folder], folder)
        assert (alone[folder] - alone[""]).abs().max() > 0.1
    mixed = [folders[0], "", *folders[1:], folders[0]]
    for adapter, logits in zip(mixed, run(engine, mixed, (0, 25, 38, 39, 40)), strict=True):
        assert torch.equal(logits, alone[adapter])


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": None},  # PEFT's choice: q and v of the fused three
        {"target_modules": ["up_proj", "k_proj"], "r": 40, "use_rslora": True},
        {"rank_pattern": {"k_proj": 2, r"^model\.layers\.1\.mlp\..*": 7}, "alpha_pattern": {"1.self_attn.v_proj": 20}},
        {"target_modules": ATTENTION, "layers_to_transform": [1], "layers_pattern": "layers"},
        {"target_modules": ATTENTION, "layers_to_transform": 0, "exclude_modules": ["k_proj"]},
        {"target_modules": r".*\.0\..*(o|down)_proj", "lora_dropout": 0.5, "init_lora_weights": "gaussian"},
        {"dtype": torch.bfloat16, "init_lora_weights": "mica"},
        {"dtype": torch.float16, "init_lora_weights": "orthogonal", "task_type": None},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_what_peft_can_be_told(tiny, tmp_path, settings):
    model = tiny("llama-biased")
    assert_serves(model, [write_adapter(tmp_path / "a", model, 1, **settings), write_adapter(tmp_path / "b", model)])


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt2", "all-linear"),
        ("gemma3-vision", ATTENTION),  # in the vision tower too
        ("gemma4", "all-linear"),
        ("gemma4-unified", "all-linear"),  # values are keys
        ("gemma4-moe", r".*language_model.*(_proj|router\.proj)"),
        ("qwen3.5", "all-linear"),
        ("qwen3-next", [*ATTENTION, *DELTA_NET, "shared_expert_gate", "shared_expert.down_proj"]),
        ("gpt-oss", "all-linear"),
        ("kimi", MLA),
        ("deepseek", [*MLA, "wq_b", "wk", "shared_experts.down_proj"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "some",
)
def test_every_kind_of_projection(tiny, tmp_path, family, targets):
    assert_serves(tiny(family), [write_adapter(tmp_path, tiny(family), target_modules=targets)])


def test_a_quantised_base(twins, tmp_path):
    quantised, dequantised = twins("llama", "fp8")
    assert_serves(quantised, [write_adapter(tmp_path, dequantised)])


@pytest.mark.parametrize("model_type", ["phi3", "gpt2", "falcon", "opt", "minicpm3"])
def test_a_family_on_transformers_layers(tmp_path, model_type):
    model = any_tiny.write(tmp_path / "model", model_type)
    assert_serves(model, [write_adapter(tmp_path / "adapter", model)], model_impl="transformers")


@pytest.mark.parametrize(("family", "targets"), [("llama", "all-linear"), ("deepseek-v3", MLA)])
def test_torchs_products_which_a_card_uses(tiny, tmp_path, monkeypatch, family, targets):
    folder, logits = write_adapter(tmp_path, tiny(family), target_modules=targets), {}
    for dtype in torch.float32, torch.bfloat16:
        monkeypatch.setattr("decode_worker.engine.open_backend", lambda *_, own=dtype: reference_backend(Device(), own))
        load(engine := decode_parts(tiny(family)).engine, "a", folder)
        logits[dtype] = run(engine, ["a", "", "a"])
    exact, rounded = logits.values()
    assert_matches(exact[2], folder)
    assert (rounded[2] - exact[2]).abs().median() < (exact[1] - exact[2]).abs().median() / 5


@pytest.fixture(scope="module")
def engine(tiny):
    return decode_parts(tiny("llama")).engine


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), tiny("llama"))


def test_an_adapter_needs_no_file_and_leaves_nothing_behind(engine, adapter, tmp_path):
    before = logits_of(engine, PROMPT[:5])
    load(engine, "a", copy := shutil.copytree(adapter, tmp_path / "copy"))
    shutil.rmtree(copy)
    assert_matches(run(engine, ["a"])[0], adapter)
    held = weakref.ref(engine.model.layers[0].mlp.down_proj.adapters["a"].up.data)
    engine.unload_adapter("a")
    gc.collect()
    assert held() is None and torch.equal(logits_of(engine, PROMPT[:5]), before)
    with pytest.raises(LookupError, match="not loaded"):
        run(engine, ["a"])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head.*the head and the embeddings"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "the head and the embeddings"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"bias": "all"}, "bias 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"alora_invocation_tokens": [3, 4]}, "activated LoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"init_lora_weights": "olora"}, "init_lora_weights 'olora'"),
        ({"task_type": "FEATURE_EXTRACTION"}, "task_type"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_what_peft_writes_and_we_lack_is_refused(engine, tiny, tmp_path, settings, reason):
    with pytest.raises(StartupError, match=reason):
        check_adapter(engine.model, *read_adapter(write_adapter(tmp_path, tiny("llama"), **settings)))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"peft_type": None}, "peft_type None"),
        ({"use_next_years_lora": True}, "use_next_years_lora"),
        ({"r": 8}, r"shape \(4, 96\).*rank of 8"),
        ({"r": 0}, "r 0"),
        ({"lora_alpha": "16"}, "lora_alpha '16'"),
        ({"lora_alpha": float("nan")}, "lora_alpha nan"),
        ({"alpha_pattern": {"(": 2}}, "alpha_pattern"),
        ({"rank_pattern": ["q_proj"]}, "rank_pattern"),
        ({"target_modules": ["q_proj"]}, "down_proj, which its target_modules"),
        ({"target_modules": 3}, "target_modules 3"),
        ({"exclude_modules": ".*q_proj"}, "q_proj, which its"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_config_that_is_wrong_is_refused(engine, adapter, changes, reason):
    config, tensors = read_adapter(adapter)
    with pytest.raises(StartupError, match=reason):
        check_adapter(engine.model, config | changes, tensors)


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        (f"{Q}.lora_B.weight", None, "no lora_B"),
        (f"{Q}.lora_B.weight", torch.zeros(32, 4), r"shape \(32, 4\)"),
        (f"{Q}.lora_B.weight", torch.full((64, 4), torch.nan), "NaN"),
        (f"{Q}.lora_A.weight", torch.zeros(4, 64, dtype=torch.int8), "not a float"),
        (f"{Q}.base_layer.weight", torch.zeros(64, 64), "neither"),
        (f"{Q.replace('.0.', '.2.')}.lora_A.weight", torch.zeros(4, 64), "no linear layer"),
    ],
    ids=["missing", "shape", "nan", "type", "extra", "layer"],
)
def test_tensors_that_are_wrong_are_refused_and_none_is_loaded(engine, adapter, name, values, reason):
    config, tensors = read_adapter(adapter)
    tensors.pop(name) if values is None else tensors.update({name: StoredTensor.of(name, values)})
    with pytest.raises(StartupError, match=reason):
        check_adapter(engine.model, config, tensors)
    with pytest.raises(StartupError, match=reason):
        engine.load_adapter("wrong", config, tensors)
    assert not any("wrong" in getattr(module, "adapters", ()) for module in engine.model.modules())


def test_experts_diffusion_and_an_empty_file_are_refused(tiny, engine, adapter, tmp_path):
    moe, (config, tensors) = decode_parts(tiny("qwen3-moe")).engine.model, read_adapter(adapter)
    with pytest.raises(StartupError, match=r"target_parameters.*experts"):
        check_adapter(moe, *read_adapter(write_adapter(tmp_path, tiny("qwen3-moe"))))
    name = "base_model.model.model.layers.0.mlp.experts.1.up_proj.lora_A.weight"  # as with transformers 4
    with pytest.raises(StartupError, match="routed experts"):
        check_adapter(moe, config, {name: StoredTensor.of(name, torch.zeros(4, 64))})
    with pytest.raises(StartupError, match="diffusion"):
        check_adapter(decode_parts(tiny("diffusion")).engine.model, config, tensors)
    with pytest.raises(StartupError, match="no tensor"):
        check_adapter(engine.model, config, {})
