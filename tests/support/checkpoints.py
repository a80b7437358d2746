"""Tiny random checkpoints of each family, written by transformers."""

import json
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
    "gpt2": ("gpt2", _COMMON | {"n_embd": 64, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True}),
}


def write_checkpoint(folder, family, seed=0, **overrides):
    kind, settings = FAMILIES[family]
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **settings | overrides)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start at one and biases at zero, which would hide a mix-up
                parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder, max_shard_size="200KB" if family == "qwen2" else "1GB")
    write_tokenizer(folder, byte_level_tokenizer())
    return str(folder)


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
