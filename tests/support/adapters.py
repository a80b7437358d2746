"""LoRA adapters, written by PEFT."""

import json
import warnings
from pathlib import Path

import peft
import torch

from common.engine.loading.tensors import open_tensors
from tests.support.oracle import reference_model


def write_adapter(folder, model, seed=0, dtype=torch.float32, **settings):
    """As after training: PEFT starts with a factor of zeros, which would hide everything."""
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    with warnings.catch_warnings(action="ignore"):  # about settings that it corrects
        adapted = peft.get_peft_model(reference_model.__wrapped__(model), peft.LoraConfig(**settings))
        for name, parameter in adapted.named_parameters():
            if "lora_A" in name or "lora_B" in name:
                parameter.data.normal_(0, 0.1)
        adapted.to(dtype).save_pretrained(folder)
    return str(folder)


def read_adapter(folder):
    """Its config and its tensors, as an engine takes them."""
    config = json.loads(Path(folder, "adapter_config.json").read_text())
    return config, open_tensors([Path(folder, "adapter_model.safetensors")])
