"""Published models at full size: the facts of their configs, and the names, shapes and types of their tensors."""

import json

import torch

BF16, F32 = torch.bfloat16, torch.float32
_YARN = {"type": "yarn", "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
_DEEPSEEK_V3 = {"hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61, "tie_word_embeddings": False}
_DEEPSEEK_V3 |= {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_DEEPSEEK_V3 |= {"v_head_dim": 128, "moe_intermediate_size": 2048, "n_shared_experts": 1, "num_experts_per_tok": 8}
_DEEPSEEK_V3 |= {"norm_topk_prob": True, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}

CONFIGS = {
    "deepseek-v3.2": _DEEPSEEK_V3
    | {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"], "torch_dtype": "bfloat16"}
    | {"vocab_size": 129280, "num_attention_heads": 128, "num_key_value_heads": 128, "num_nextn_predict_layers": 1}
    | {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "first_k_dense_replace": 3, "routed_scaling_factor": 2.5}
    | {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048}
    | {"max_position_embeddings": 163840, "rope_theta": 10000, "rope_scaling": _YARN | {"factor": 40}}
    | {"quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}},
    "llama-3.1-70b": {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16"}
    | {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    | {"num_attention_heads": 64, "num_key_value_heads": 8, "tie_word_embeddings": False}
    | {"max_position_embeddings": 131072, "rope_theta": 500000.0}
    | {
        "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | {"original_max_position_embeddings": 8192}
    },
    "gpt-oss-120b": {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "tie_word_embeddings": False}
    | {"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36}
    | {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": True}
    | {"num_local_experts": 128, "num_experts_per_tok": 4, "sliding_window": 128}
    | {"layer_types": ["sliding_attention", "full_attention"] * 18}
    | {"max_position_embeddings": 131072, "rope_theta": 150000}
    | {"rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}}
    | {
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
        }
    },
    "kimi-k2.5": {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"], "dtype": "bfloat16"}
    | {"tie_word_embeddings": False, "vision_config": {"vt_hidden_size": 1152, "vt_num_hidden_layers": 27}}
    | {
        "text_config": _DEEPSEEK_V3
        | {"model_type": "kimi_k2", "vocab_size": 163840, "num_attention_heads": 64, "num_key_value_heads": 64}
        | {"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
        | {"num_nextn_predict_layers": 0}
        | {"max_position_embeddings": 262144, "rope_theta": 50000.0, "rope_scaling": _YARN | {"factor": 64.0}}
        | {
            "quantization_config": {
                "quant_method": "compressed-tensors",
                "format": "pack-quantized",
                "config_groups": {
                    "group_0": {
                        "targets": ["Linear"],
                        "weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32},
                    }
                },
                "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
            }
        }
    },
}


def write_config(folder, name):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return str(folder)


def headers(name):
    """The shape and type of each tensor of the published checkpoint."""
    if name == "deepseek-v3.2":
        return _deepseek()
    if name == "kimi-k2.5":
        return _kimi()
    return _llama() if name == "llama-3.1-70b" else _gpt_oss()


def _under(prefix, tensors):
    return {f"{prefix}.{name}": header for name, header in tensors.items()}


def _plain(name, *shape):
    return {f"{name}.weight": (shape, BF16)}


def _biased(name, *shape):
    return _plain(name, *shape) | {f"{name}.bias": (shape[:1], BF16)}


def _fp8(name, rows, columns):
    scales = -(-rows // 128), columns // 128
    return {f"{name}.weight": ((rows, columns), torch.float8_e4m3fn), f"{name}.weight_scale_inv": (scales, F32)}


def _int4(name, rows, columns):
    codes, scales = ((rows, columns // 8), torch.int32), ((rows, columns // 32), BF16)
    return _under(name, {"weight_packed": codes, "weight_scale": scales, "weight_shape": ((2,), torch.int32)})


def _mlp(matrix, hidden, inner):
    return matrix("gate_proj", inner, hidden) | matrix("up_proj", inner, hidden) | matrix("down_proj", hidden, inner)


def _decoder(vocab, hidden, layers):
    tensors = _plain("model.embed_tokens", vocab, hidden) | _plain("model.norm", hidden)
    norms = _plain("input_layernorm", hidden) | _plain("post_attention_layernorm", hidden)
    for index, (attention, mlp) in enumerate(layers):
        tensors |= _under(f"model.layers.{index}", norms | _under("self_attn", attention) | _under("mlp", mlp))
    return tensors | _plain("lm_head", vocab, hidden)


def _mla(matrix, heads):
    queries = matrix("q_a_proj", 1536, 7168) | _plain("q_a_layernorm", 1536) | matrix("q_b_proj", heads * 192, 1536)
    keys = matrix("kv_a_proj_with_mqa", 576, 7168) | _plain("kv_a_layernorm", 512)
    return queries | keys | matrix("kv_b_proj", heads * 256, 512) | matrix("o_proj", 7168, heads * 128)


def _moe(routed, shared, count):
    tensors = _plain("gate", count, 7168) | {"gate.e_score_correction_bias": ((count,), F32)}
    for expert in range(count):
        tensors |= _under(f"experts.{expert}", _mlp(routed, 7168, 2048))
    return tensors | _under("shared_experts", _mlp(shared, 7168, 2048))


def _deepseek():
    """Layer 61 predicts a second token."""
    indexer = _fp8("wq_b", 8192, 1536) | _fp8("wk", 128, 7168) | _plain("weights_proj", 64, 7168)
    indexer |= {"k_norm.weight": ((128,), F32), "k_norm.bias": ((128,), F32)}
    attention = _mla(_fp8, 128) | _under("indexer", indexer)
    layers = [(attention, _mlp(_fp8, 7168, 18432))] * 3 + [(attention, _moe(_fp8, _fp8, 256))] * 59
    mtp = _plain("embed_tokens", 129280, 7168) | _plain("eh_proj", 7168, 14336) | _plain("enorm", 7168)
    mtp |= _plain("hnorm", 7168) | _plain("shared_head.norm", 7168) | _plain("shared_head.head", 129280, 7168)
    return _decoder(129280, 7168, layers) | _under("model.layers.61", mtp)


def _kimi():
    """With a sample of its vision tower."""
    layers = [(_mla(_plain, 64), _mlp(_plain, 7168, 18432))] + [(_mla(_plain, 64), _moe(_int4, _plain, 384))] * 60
    block = _biased("wqkv", 3456, 1152) | _biased("wo", 1152, 1152) | _biased("mlp.fc0", 4304, 1152)
    vision = _under("encoder.blocks.0", block) | _biased("patch_embed.proj", 1152, 3, 14, 14)
    tensors = _under("vision_tower", vision) | _biased("mm_projector.proj.0", 4608, 4608)
    return tensors | _under("language_model", _decoder(163840, 7168, layers))


def _attention(matrix, hidden, queries, keys):
    tensors = matrix("q_proj", queries, hidden) | matrix("k_proj", keys, hidden) | matrix("v_proj", keys, hidden)
    return tensors | matrix("o_proj", hidden, queries)


def _llama():
    return _decoder(128256, 8192, [(_attention(_plain, 8192, 8192, 1024), _mlp(_plain, 8192, 28672))] * 80)


def _gpt_oss():
    mlp = _biased("router", 128, 2880)
    for name, rows in (("experts.gate_up_proj", 5760), ("experts.down_proj", 2880)):
        mlp |= {f"{name}_blocks": ((128, rows, 90, 16), torch.uint8), f"{name}_scales": ((128, rows, 90), torch.uint8)}
        mlp |= {f"{name}_bias": ((128, rows), BF16)}
    return _decoder(201088, 2880, [(_attention(_biased, 2880, 4096, 512) | {"sinks": ((64,), BF16)}, mlp)] * 36)
