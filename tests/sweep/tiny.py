"""A tiny random checkpoint of any of transformers' causal families."""

import copy

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from common.engine.models import FAMILIES
from tests.support import checkpoints

MODEL_TYPES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *FAMILIES, "mistral3"})
_MOST_PARAMETERS = 3e7


def _each(names, value):
    return dict.fromkeys(names.split(), value)


# A config takes those of these that it has. Windows and chunks are shorter than the sweep's sequence, and what
# is neutral by default is not.
_SMALL = (
    _each("hidden_size d_model n_embd embedding_size word_embed_proj_dim emb_dim embed_dim", 64)
    | _each("intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner dff d_inner ffn_hidden_size", 96)
    | _each("intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size", 96)
    | _each("num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers", 4)
    | _each("num_attention_heads n_head n_heads num_heads attention_heads", 4)
    | _each("decoder_attention_heads encoder_attention_heads", 4)
    | _each("head_dim kv_channels d_head", 16)
    | _each("vocab_size vocab_size_per_layer_input", checkpoints.VOCAB_SIZE)
    | _each("max_position_embeddings n_positions max_seq_len max_target_positions", 256)
    | _each("moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size", 32)
    | _each("expert_ffn_hidden_size moe_shared_expert_intermediate_size", 32)
    | _each("num_experts num_local_experts n_routed_experts moe_num_experts", 8)
    | _each("num_experts_per_tok moe_k moe_topk top_k_experts", 2)
    | {"num_key_value_heads": 2, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "rotary_dim": 8}
    | {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
    | {"sliding_window": 19, "use_sliding_window": True, "max_window_layers": 2, "local_attention": 38}
    | {"attention_chunk_size": 40, "floor_scale": 32, "index_topk": 8, "index_n_heads": 32, "index_head_dim": 16}
    | {"logits_scaling": 3.0, "logit_scale": 0.5, "final_logit_softcapping": 5.0, "attn_logit_softcapping": 3.0}
    | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "is_decoder": True, "hidden_size_per_layer_input": 8}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    | {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16, "depth": 1}
)
# What a family needs beside that.
_OWN = {
    "granitemoehybrid": {"layer_types": ["attention"] * 4, "position_embedding_type": "rope"},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 19},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 2, "zero_expert_num": 4},
}


def _small(config):
    has = config.to_dict()
    settings = {key: value for key, value in _SMALL.items() if key in has}
    if "kv_lora_rank" in has:  # latent attention has keys for each head, and derives its head_dim
        settings = {key: value for key, value in settings.items() if key != "head_dim"} | {"num_key_value_heads": 4}
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            settings[name] = _small(part) | ({"model_type": part.model_type} if part.model_type else {})
    return settings | copy.deepcopy(_OWN.get(config.model_type, {}))


def write(folder, model_type, **changes):
    own = [name for name, (kind, _) in checkpoints.FAMILIES.items() if kind == model_type]
    if own and model_type in FAMILIES:
        return checkpoints.write_checkpoint(folder, own[0], **changes)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, **_small(transformers.AutoConfig.for_model(model_type)) | changes
    )
    with torch.device("meta"):
        count = auto_class(model_type).from_config(copy.deepcopy(config)).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it has {count:,} parameters")
    model = auto_class(model_type).from_config(config)
    # Many weights start at zero or one, which would hide a mix-up.
    for tensor in {id(each): each for each in model.state_dict(keep_vars=True).values()}.values():
        if tensor.is_floating_point():
            noise = 0.15 * torch.randn_like(tensor)
            tensor.data.copy_(noise) if tensor.ndim > 1 else tensor.data.add_(noise)
    for module in model.modules():  # as after training. transformers zeroes this row when it loads some families
        if getattr(module, "padding_idx", None) is not None and isinstance(module, torch.nn.Embedding):
            module.weight.data[module.padding_idx] = 0
    model.save_pretrained(folder)
    checkpoints.write_tokenizer(folder, checkpoints.byte_level_tokenizer())
    return str(folder)


def auto_class(model_type):
    causal = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText
