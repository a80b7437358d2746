"""Tiny random checkpoints of each family, written by transformers."""

import copy
import json
import shutil
from pathlib import Path

import tokenizers
import torch
import transformers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
# More than the tokenizer has, and no multiple of any tile.
VOCAB_SIZE = 333
EOS = 0
MAX_LEN = 1024
# Of the SentencePiece-style tokenizer; the byte-level one adds none.
BOS = 1
CHAT_TEMPLATE = """\
{{ bos_token or '' }}
{%- for message in messages %}
    {% if message.role not in ('system', 'user', 'assistant') %}
        {{ raise_exception('There is no role ' + message.role) }}
    {% endif %}
[{{ message.role }}] {{ message.content | trim }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{{ mood }}{% endif %}"""
_CORPUS = ["the quick brown fox jumps over the lazy dog, and then the other dog says hello to the world"] * 3

# Weights are drawn wide, so that scores differ enough between positions to expose a shift.
_COMMON = {"vocab_size": VOCAB_SIZE, "initializer_range": 0.2, "bos_token_id": EOS, "eos_token_id": EOS}
_DECODER = _COMMON | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": MAX_LEN,
}


_GEMMA = _DECODER | {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 19, "pad_token_id": None}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA3 = _GEMMA | {
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    }
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 128}
_MLA = _DECODER | _EXPERTS | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "n_routed_experts": 8}
_MLA |= {"n_group": 4, "topk_group": 2, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}}
_MLA |= {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 24}
# With few heads the ReLU leaves ties at zero, which transformers breaks at will.
_DEEPSEEK = _MLA | {"index_topk": 8, "index_n_heads": 32, "index_head_dim": 16}
_ONE_GROUP = {"n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}
_GLM = _DEEPSEEK | _ONE_GROUP | {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]}
_GLM |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
_KIMI = _MLA | _ONE_GROUP | {"rope_parameters": _MLA["rope_parameters"] | {"beta_fast": 1.0, "beta_slow": 1.0}}
_GPT_OSS = _DECODER | {"head_dim": 16, "sliding_window": 19, "num_local_experts": 5, "num_experts_per_tok": 2}
_GPT_OSS |= {"intermediate_size": 64, "swiglu_limit": 2.0, "rope_parameters": _YARN | {"truncate": False}}
_GEMMA4 = _DECODER | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 19, "final_logit_softcapping": 5.0}
_GEMMA4 |= {"layer_types": _GEMMA["layer_types"]}
# Like the published E2B: the last three layers read the KV of the second and the third.
_GEMMA4_SMALL = _GEMMA4 | {"num_hidden_layers": 6, "num_kv_shared_layers": 3, "use_double_wide_mlp": True}
_GEMMA4_SMALL |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2}
_PER_LAYER = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB_SIZE}
_VALUES_ARE_KEYS = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_MOE = _GEMMA4 | _VALUES_ARE_KEYS | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
_GEMMA4_MOE |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_GEMMA4_VISION = _VISION | {"model_type": "gemma4_vision", "num_key_value_heads": 1, "head_dim": 16}
CANVAS = 8
_DIFFUSION = _DECODER | {"head_dim": 16, "global_head_dim": 32, "num_global_key_value_heads": 1, "sliding_window": 12}
_DIFFUSION |= {"layer_types": _GEMMA["layer_types"], "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
# At full strength a random model never settles on a canvas, and each step multiplies rounding errors by five.
_DAMPED = ("post_attention_layernorm.weight", "post_feedforward_layernorm.weight", "conditioning.down_proj.weight")
# Loose enough for random weights: a step keeps some draws and not others, and some canvases end early.
DENOISING = {"max_denoising_steps": 6, "t_max": 0.9, "t_min": 0.2, "stability_threshold": 1}
DENOISING |= {
    "confidence_threshold": 0.1,
    "sampler_config": {"_cls_name": "EntropyBoundSamplerConfig", "entropy_bound": 0.5},
}
# Three key heads leave ranks with two, one and none.
_HYBRID = _DECODER | {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_HYBRID |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 12, "head_dim": 32}
_HYBRID |= {"linear_value_head_dim": 40}
_HYBRID_MOE = _HYBRID | _EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 24}


def _rope(kind, **settings):
    return ("llama", _DECODER | {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}})


FAMILIES = {
    "llama": ("llama", _DECODER),
    "llama-biased": ("llama", _DECODER | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": _rope(
        "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
    ),
    "linear": _rope("linear", factor=4.0),
    "dynamic": _rope("dynamic", factor=2.0),
    "yarn": _rope("yarn", factor=8.0, original_max_position_embeddings=128),
    "longrope": _rope(
        "longrope",
        factor=2.0,
        original_max_position_embeddings=512,
        short_factor=[1 + i / 4 for i in range(8)],
        long_factor=[4.0] * 8,
    ),
    "mistral": ("mistral", _DECODER | {"sliding_window": 21}),
    "qwen2": ("qwen2", _DECODER | {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}),
    "qwen3": ("qwen3", _DECODER | {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3-moe": (
        "qwen3_moe",
        _DECODER
        | _EXPERTS
        | {"num_experts": 5, "norm_topk_prob": True, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    ),
    "qwen3.5": ("qwen3_5_text", _HYBRID | {"attention_bias": True, "rope_parameters": _YARN}),
    "qwen3.5-moe": ("qwen3_5_moe_text", _HYBRID_MOE),
    "qwen3-next": ("qwen3_next", _HYBRID_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3-vision": ("gemma3", {"text_config": _GEMMA3, "vision_config": _VISION, "initializer_range": 0.2}),
    "gemma4": ("gemma4_text", _GEMMA4_SMALL | _PER_LAYER),
    "gemma4-moe": ("gemma4", {"text_config": _GEMMA4_MOE, "vision_config": _GEMMA4_VISION, "initializer_range": 0.2}),
    "gemma4-unified": ("gemma4_unified", {"text_config": _GEMMA4_SMALL | _VALUES_ARE_KEYS, "initializer_range": 0.2}),
    "gpt-oss": ("gpt_oss", _GPT_OSS),
    "deepseek-v3": ("deepseek_v3", _MLA),
    "kimi": (
        "kimi_k25",
        {"text_config": _KIMI, "vision_config": _VISION, "projection_hidden_size": 16, "tie_word_embeddings": False},
    ),
    "glm": ("glm_moe_dsa", _GLM),
    "deepseek": ("deepseek_v32", _DEEPSEEK),
    "diffusion": (
        "diffusion_gemma",
        {
            "text_config": _DIFFUSION,
            "vision_config": _GEMMA4_VISION,
            "canvas_length": CANVAS,
            "initializer_range": 0.2,
        },
    ),
    "gpt2": ("gpt2", _COMMON | {"n_embd": 64, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True}),
}


def auto_class(kind):
    return transformers.AutoModelForImageTextToText if kind == "kimi_k25" else transformers.AutoModelForCausalLM


def write_checkpoint(folder, family, seed=0, dtype=torch.float32, **overrides):
    kind, settings = FAMILIES[family]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings) | overrides)
    if family == "diffusion":
        model = transformers.DiffusionGemmaForBlockDiffusion(config)
        model.generation_config = model.generation_config_class(**copy.deepcopy(DENOISING))
    else:
        model = auto_class(kind).from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith("bias"):  # ones and zeros would hide a mix-up
                parameter.add_(0.2 * torch.randn_like(parameter))
        for name, parameter in model.named_parameters():
            if family == "diffusion" and name.endswith(_DAMPED):
                parameter.mul_(0.4)
            if name.endswith("A_log"):  # as drawn, most heads would forget within a token or two
                parameter.uniform_(-6, 1)
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "e_score_correction_bias")):
                buffer.add_(0.2 * torch.randn_like(buffer))
    model.to(dtype).save_pretrained(folder, max_shard_size="200KB" if family == "qwen2" else "1GB")
    write_tokenizer(folder, byte_level_tokenizer())
    return str(folder)


def edited(source, folder, file="config.json", edit=dict, **changes):
    """A copy of a checkpoint, with other settings in one of its files."""
    path = shutil.copytree(source, folder / "model") / file
    path.write_text(json.dumps(edit(json.loads(path.read_text())) | changes))
    return str(path.parent)


def write_tokenizer(folder, tokenizer, **settings):
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>", "chat_template": CHAT_TEMPLATE}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config | settings))


def byte_level_tokenizer():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(_CORPUS, vocab_size=300, special_tokens=["<eos>"], show_progress=False)
    return tokenizer


def sentencepiece_tokenizer():
    """As Llama 2's: it adds BOS and a leading space, and falls back to bytes."""
    learner = tokenizers.SentencePieceBPETokenizer()
    learner.train_from_iterator(_CORPUS, vocab_size=70, special_tokens=[], show_progress=False)
    learned = json.loads(learner.to_str())["model"]
    pieces = ["<eos>", "<bos>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = [tuple(merge) for merge in learned["merges"]]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.add_special_tokens(["<eos>", "<bos>"])
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS)])
    return tokenizer
