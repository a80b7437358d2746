"""The model families, by the `model_type` of their config.json."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from common.checkpoint import Checkpoint
from common.engine.kernels.plain import Kernels, Linear
from common.engine.models.gpt2 import Gpt2
from common.engine.models.llama import Llama
from common.engine.models.weights import Weights
from common.engine.pool import TokenState
from common.engine.step import StepContext
from splitfill.errors import StartupError


class Model(Protocol):
    """A model's mathematics. It knows nothing of requests, pages or ranks."""

    hidden_size: int
    # What each layer stores for a token.
    layer_states: Sequence[Sequence[TokenState]]
    # Final hidden states to float32 logits.
    head: Linear

    def forward(self, tokens: Tensor, step: StepContext) -> Tensor:
        """The final hidden state of each row."""
        ...


FAMILIES: dict[str, Callable[[dict[str, Any], Weights, Kernels], Model]] = {
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
}


def load_model(checkpoint: Checkpoint, kernels: Kernels, random_weights: bool) -> Model:
    config = checkpoint.config
    family = FAMILIES.get(config.get("model_type", ""))
    architectures = config.get("architectures") or ["ForCausalLM"]
    if family is None or not any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures):
        raise StartupError(
            f"{checkpoint.name} is a {config.get('model_type')!r} model ({', '.join(architectures)}), which "
            f"Splitfill does not implement. Choose a causal language model of type {', '.join(FAMILIES)}."
        )
    if config.get("quantization_config"):
        raise StartupError(f"{checkpoint.name} is quantised, which is not supported. Use the unquantised checkpoint.")
    try:
        model = family(config, Weights(None if random_weights else checkpoint.weight_files, kernels.device), kernels)
    except KeyError as key:
        raise StartupError(f"The config.json of {checkpoint.name} lacks {key}. Add it.") from None
    except torch.OutOfMemoryError:
        raise StartupError(
            f"The weights of {checkpoint.name} do not fit this worker's share of {kernels.device}. Every worker "
            "holds them whole: free some memory, or start fewer workers (--decode 0 is enough for scoring)."
        ) from None
    dim = max((state.shape[-1] for states in model.layer_states for state in states if state.name == "kv"), default=0)
    if kernels.largest_head_dim and dim > kernels.largest_head_dim:
        raise StartupError(
            f"{checkpoint.name} has attention heads of size {dim}, but the GPU's kernels take at most "
            f"{kernels.largest_head_dim}. Use --device cpu."
        )
    return model
