"""The forms in which the checkpoints of each family come."""

import shutil

import pytest
import torch

from splitfill.errors import StartupError
from tests.support import oracle
from tests.support.checkpoints import edited, write_checkpoint
from tests.support.engines import logits_of, prefill_parts

PROMPT = oracle.random_prompt(60, 0)


def our_logits(model, **flags):
    return logits_of(prefill_parts(model, **flags).engine, PROMPT)


def assert_matches(model, reference):
    torch.testing.assert_close(our_logits(model), oracle.logits(reference, PROMPT), atol=oracle.TOLERANCE, rtol=0)


@pytest.mark.parametrize("family", ["gemma3-vision", "gemma4-moe", "gemma4-unified", "kimi"])
def test_the_language_model_in_a_multimodal_wrapper(tiny, family):
    assert_matches(tiny(family), tiny(family))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek-v3", {"q_lora_rank": None}),
        ("deepseek-v3", {"rope_interleave": False, "norm_topk_prob": False, "n_shared_experts": 2}),
        ("glm", {"indexer_types": None, "index_topk_pattern": "FSSF"}),
        ("gemma4", {"attention_bias": True, "use_double_wide_mlp": False, "tie_word_embeddings": False}),
        ("gpt-oss", {"attention_bias": False, "intermediate_size": 40, "swiglu_alpha": 1.1}),
    ],
    ids=str,
)
def test_variants(tmp_path, family, changes):
    model = write_checkpoint(tmp_path, family, **changes)
    assert_matches(model, model)


def test_kimi_k2_is_read_as_deepseek_v3_without_its_code(tiny, tmp_path):
    remote = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    assert_matches(edited(tiny("deepseek-v3"), tmp_path, model_type="kimi_k2", auto_map=remote), tiny("deepseek-v3"))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("glm", {"indexer_types": ["full", "shared", "shared", "shared"]}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "attention_factor": 2.0}}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.3}}),
        ("llama", {"rope_parameters": {"rope_type": "proportional", "original_max_position_embeddings": 64}}),
    ],
    ids=str,
)
def test_an_added_key_means_what_it_means_to_transformers(tiny, tmp_path, family, changes):
    model = edited(tiny(family), tmp_path, **changes)
    assert_matches(model, model)


def test_qwen3_moe_with_a_window_and_experts_in_every_second_layer(tmp_path):
    changes = {"decoder_sparse_step": 2, "mlp_only_layers": [], "norm_topk_prob": False}
    model = write_checkpoint(tmp_path, "qwen3-moe", use_sliding_window=True, sliding_window=9, **changes)
    assert_matches(model, model)


def without(*keys):
    return lambda config: {key: value for key, value in config.items() if key not in keys}


def with_a_window_for_one_layer(config):
    return config | {"text_config": config["text_config"] | {"per_layer_config": {"1": {"sliding_window": 4}}}}


def with_global_heads(config):
    text = without("per_layer_config", "rope_parameters")(config["text_config"])
    return config | {"text_config": text | {"global_head_dim": 32, "num_global_key_value_heads": 1}}


@pytest.mark.parametrize(
    ("family", "edit", "older"),
    [
        ("gemma2", without("layer_types", "rope_parameters"), {"rope_theta": 1e4}),
        (
            "gemma3",
            without("layer_types", "rope_parameters"),
            {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        ("qwen3-moe", without("num_local_experts"), {"num_experts": 5}),
        ("diffusion", with_global_heads, {}),
        ("gemma4-moe", with_global_heads, {}),
        ("kimi", lambda config: config | {"text_config": config["text_config"] | {"model_type": "kimi_k2"}}, {}),
        (
            "deepseek",
            lambda config: (
                without("mlp_layer_types", "rope_parameters")(config)
                | {"rope_scaling": without("rope_type", "rope_theta")(config["rope_parameters"]) | {"type": "yarn"}}
            ),
            {"rope_theta": 1e4, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 1},
        ),
    ],
)
def test_configs_as_they_were_published(tiny, tmp_path, family, edit, older):
    assert_matches(edited(tiny(family), tmp_path, edit=edit, **older), tiny(family))


@pytest.mark.parametrize("family", ["qwen3-moe", "gemma2", "deepseek", "diffusion", "gemma4", "gpt-oss", "glm"])
def test_random_weights_need_only_the_config(tiny, tmp_path, family):
    shutil.copy(f"{tiny(family)}/config.json", tmp_path)
    logits = our_logits(tmp_path, random_weights=True)
    assert logits.isfinite().all() and logits.std() > 0.1


@pytest.mark.parametrize(
    ("family", "changes", "complaint"),
    [
        ("deepseek", {"scoring_func": "softmax"}, "scoring_func 'softmax'.*'sigmoid' only"),
        ("deepseek", {"n_group": 3}, "Correct n_group"),
        ("deepseek", {"index_topk": 0}, "index_topk 0"),
        ("deepseek", {"index_topk_freq": 2}, "index_topk_freq 2"),
        ("deepseek-v3", {"index_topk": 8}, "index_topk 8"),
        ("deepseek-v3", {"n_group": None}, "Correct n_group"),
        ("deepseek-v3", {"topk_method": "greedy"}, "topk_method 'greedy'"),
        ("kimi", {"text_config": {"model_type": "llama"}}, "model_type 'llama'"),
        ("glm", {"indexer_rope_interleave": False}, "indexer_rope_interleave False"),
        ("glm", {"indexer_types": ["shared", "full", "full", "full"]}, "indexer_types.*begin with 'full'"),
        ("glm", {"indexer_types": ["full"] * 4}, "no tensor layers.1.self_attn.indexer"),
        ("gpt-oss", {"experts_per_token": 4}, "experts_per_token 4"),
        ("glm", {"layer_types": ["full_attention"] * 4}, "layer_types 'full_attention'"),
        ("gemma4", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, "no rope_scaling"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers 4"),
        ("gemma4", {"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input 300"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all'"),
        *(
            (family, {"is_causal": False}, "is_causal False")
            for family in ("llama", "gpt2", "gemma2", "glm", "gpt-oss")
        ),
        ("qwen3", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "rms_norm_eps for layer 1"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads 3"),
        ("mistral", {"sliding_window": -1}, "sliding_window -1"),
        ("qwen3-moe", {"num_experts_per_tok": 6}, "6 of 5 experts"),
        ("gemma2", {"hidden_activation": "relu"}, "hidden_activation 'relu'"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention True"),
        ("gemma3", {"layer_types": ["chunked_attention"] * 2}, "layer_types 'chunked_attention'"),
        ("gemma3", {"layer_types": ["full_attention"]}, r"num_hidden_layers` \(2\).*`layer_types` \(1\)"),
        ("deepseek", {"mlp_layer_types": ["dense"]}, r"num_hidden_layers` \(2\).*`mlp_layer_types` \(1\)"),
        ("diffusion", {"tie_word_embeddings": False}, "tie_word_embeddings False"),
        ("diffusion", {"canvas_length": 0}, "no usable canvas_length"),
        ("diffusion", {"edit": with_a_window_for_one_layer}, "sliding_window for layer 1"),
        ("diffusion", {"file": "generation_config.json", "max_denoising_steps": 0}, "max_denoising_steps 0"),
        ("diffusion", {"file": "generation_config.json", "t_min": 2.0}, "Make t_max the larger"),
        ("diffusion", {"file": "generation_config.json", "sampler_config": {"_cls_name": "Other"}}, "entropy-bound"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(tiny, tmp_path, family, changes, complaint):
    with pytest.raises(StartupError, match=complaint):
        our_logits(edited(tiny(family), tmp_path, **changes))


def test_fp8_index_keys_need_an_indexer(tiny):
    with pytest.raises(StartupError, match="--indexer-dtype is for sparse attention"):
        our_logits(tiny("gemma2"), indexer_dtype="fp8")
