"""Tiny checkpoints with a layer for multi-token prediction, named as DeepSeek's are, and transformers' run of it."""

import json
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.support import oracle
from tests.support.checkpoints import write_checkpoint


def write_with_mtp(folder, family, seed=0):
    """The layer's attention and experts are those of another random model's first and last layers."""
    donor = load_file(f"{write_checkpoint(folder, family, seed + 100)}/model.safetensors")
    path = Path(write_checkpoint(folder, family, seed, num_nextn_predict_layers=1), "model.safetensors")
    tensors, config = load_file(path), json.loads(Path(folder, "config.json").read_text())
    count, hidden = config["num_hidden_layers"], config["hidden_size"]
    layer = {
        name.removeprefix(prefix): values
        for name, values in donor.items()
        if name.startswith(prefix := f"model.layers.{count - 1 if '.mlp.' in name else 0}.")
    }
    layer |= {f"{name}.weight": 1 + 0.2 * torch.randn(hidden) for name in ("enorm", "hnorm", "shared_head.norm")}
    layer["eh_proj.weight"] = 0.2 * torch.randn(hidden, 2 * hidden)
    layer["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    layer["shared_head.head.weight"] = tensors["lm_head.weight"]
    tensors |= {f"model.layers.{count}.{name}": values for name, values in layer.items()}
    save_file({name: values.clone() for name, values in tensors.items()}, path, {"format": "pt"})
    return str(folder)


@cache
def _reference(folder):
    """transformers looks for the layer at its published number, and describes it for DeepSeek V3 alone."""
    model = oracle.reference_model.__wrapped__(folder)
    config = model.config
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{config.num_hidden_layers}.*"]
    if config.model_type != "deepseek_v3":
        config.num_mtp_layers, config.mtp_layer_types, config.mtp_mlp_layer_types = (
            1,
            config.layer_types[:1],
            ["sparse"],
        )
    mtp = MtpModel.from_pretrained(model).eval()
    if config.model_type == "glm_moe_dsa":  # whose layers also return their selection
        mtp.layers[0].mtp_block.register_forward_hook(lambda _, __, output: output[0])
    return model, mtp


@torch.no_grad()
def mtp_logits(folder, tokens):
    """Row i predicts position i + 2."""
    (model, mtp), ids = _reference(folder), torch.tensor([[int(token) for token in tokens]])
    hidden = model(ids[:, :-1], output_hidden_states=True).hidden_states[-1]
    positions = torch.arange(1, len(tokens))[None]
    return mtp.shared_head(mtp.forward_layer(0, hidden, positions, None, ids[:, 1:]))[0]
