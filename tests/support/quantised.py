"""Quantised copies of a checkpoint. Each has a float32 twin, which others' code has multiplied out."""

import json
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# Routers, and the indexer's weights of its heads.
_PLAIN = ("gate", "router", "weights_proj")


class Twins(NamedTuple):
    quantised: str
    dequantised: str


def write_quantised(source, folder, format):
    twins = Twins(*(str(shutil.copytree(source, Path(folder, name))) for name in Twins._fields))
    plain = load_file(f"{source}/model.safetensors")
    stored, restored = FORMATS[format](plain, twins.quantised)
    for model, tensors in zip(twins, (stored, restored), strict=True):
        tensors = {name: own for name, own in plain.items() if name not in restored} | tensors
        save_file({name: own.contiguous() for name, own in tensors.items()}, f"{model}/model.safetensors")
    return twins


def _linear_weights(plain):
    matrices = {name: own for name, own in plain.items() if own.ndim == 2 and name.endswith(".weight")}
    return {
        name: own
        for name, own in matrices.items()
        if (".layers." in name or ".blocks." in name) and "vision" not in name and name.split(".")[-2] not in _PLAIN
    }


def _declare(folder, **config):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))


def _fp8(plain, folder, block, scale_fmt="float"):
    """transformers takes only whole blocks, so the last ones are padded for it."""
    _declare(folder, quant_method="fp8", activation_scheme="dynamic", weight_block_size=block, scale_fmt=scale_fmt)
    quantiser = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt))
    stored, restored = {}, {}
    for name, weight in _linear_weights(plain).items():
        rows, columns = weight.shape
        padded = F.pad(weight, (0, -columns % block[1], 0, -rows % block[0]))
        pair = Fp8Quantize(quantiser).convert({"weight": padded})
        stored[name], stored[name + "_scale_inv"] = pair["weight"][:rows, :columns], pair["weight_scale_inv"]
        restored[name] = Fp8Dequantize(quantiser).convert(pair)["weight"][:rows, :columns].float()
    return stored, restored


def _mxfp4(plain, folder):
    """transformers can write it only on a GPU, so codes and scales are random."""
    _declare(folder, quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn", "lm_head"])
    draw = partial(torch.randint, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    stored, restored = {}, {}
    for name in (name for name, own in plain.items() if own.ndim == 3):
        experts, inputs, outputs = plain[name].shape
        grid = experts, outputs, inputs // 32
        blocks, scales = draw(256, (*grid, 16)), draw(121, 125, grid)
        stored |= {name + "_blocks": blocks, name + "_scales": scales}
        restored[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return stored, restored


def _compressed_tensors(plain, folder, preset, dtype=torch.bfloat16, **changes):
    """The package takes linear modules, which transformers' experts are not. So it gets a tree of bare ones."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    tree, layers = nn.Module(), {}
    for name, weight in _linear_weights(plain).items():
        parts = name.split(".")[:-1]
        for path in (".".join(parts[:count]) for count in range(1, len(parts))):
            if path not in dict(tree.named_modules()):
                tree.set_submodule(path, nn.Module())
        layers[name] = nn.Linear(*weight.shape[::-1], bias=False, dtype=dtype).requires_grad_(False)
        layers[name].weight.copy_(weight)
        tree.set_submodule(".".join(parts), layers[name])
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    quantization.apply_quantization_config(tree, quantization.QuantizationConfig(config_groups={"group_0": scheme}))
    for layer in layers.values():
        grid = torch.atleast_2d(layer.weight_scale).shape
        peaks = F.adaptive_max_pool2d(layer.weight.abs()[None], grid).view_as(layer.weight_scale)
        layer.weight_scale.data.copy_(calculate_qparams(-peaks, peaks, scheme.weights)[0])
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.quantization_config.ignore = ["lm_head"]
    compressor.compress_model(tree)
    compressor.update_config(folder)
    stored = {name: own.clone() for name, own in tree.state_dict().items()}
    for layer in layers.values():  # it multiplies in the type of the scales
        layer.weight_scale.data = layer.weight_scale.data.float()
    compressor.decompress_model(tree)
    return stored, {name: layer.weight.data.float() for name, layer in layers.items()}


FORMATS = {
    "fp8": partial(_fp8, block=(16, 32)),
    "fp8, 128": partial(_fp8, block=(128, 128)),
    "fp8, ue8m0": partial(_fp8, block=(32, 64), scale_fmt="ue8m0"),
    "mxfp4": _mxfp4,
    "ct fp8, tensor": partial(_compressed_tensors, preset="FP8"),
    "ct fp8, channel": partial(_compressed_tensors, preset="FP8_DYNAMIC"),
    "ct fp8, block": partial(_compressed_tensors, preset="FP8_BLOCK", dtype=torch.float32, block_structure=[16, 32]),
    "ct int4": partial(_compressed_tensors, preset="W4A16", group_size=32),
    "ct int4, channel": partial(
        _compressed_tensors, preset="W4A16", dtype=torch.float16, strategy="channel", group_size=None
    ),
    "ct int4, 16": partial(_compressed_tensors, preset="W4A16", group_size=16),
}
