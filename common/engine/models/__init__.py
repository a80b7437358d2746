"""The model families, by the `model_type` of their config.json."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from common.checkpoint import Checkpoint
from common.engine.kernels.plain import Kernels, Linear
from common.engine.models.deepseek import DeepSeek
from common.engine.models.diffusion_gemma import DiffusionGemma
from common.engine.models.gemma import Gemma
from common.engine.models.gpt2 import Gpt2
from common.engine.models.llama import Llama
from common.engine.models.weights import Weights, fp8_block
from common.engine.pool import TokenState
from common.engine.step import StepContext
from splitfill.errors import StartupError
from splitfill.settings import Settings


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


@runtime_checkable
class DiffusionModel(Model, Protocol):
    """Its forward pass only scores and stores KV. Tokens come from denoising a canvas."""

    def denoise(self, tokens: Tensor, soft_embeddings: Tensor, step: StepContext) -> Tensor:
        """Final hidden states, each of which predicts its own position. The first step's soft embeddings are zero."""
        ...

    def soft_embeddings(self, probabilities: Tensor) -> Tensor:
        """What the next step is told of this one's distributions."""
        ...


# How the names of architectures end that have a language-model head.
_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForBlockDiffusion")
FAMILIES: dict[str, Callable[[dict[str, Any], Weights, Kernels], Model]] = {
    "deepseek_v32": DeepSeek,
    "diffusion_gemma": DiffusionGemma,
    "gemma2": Gemma,
    "gemma3": Gemma,
    "gemma3_text": Gemma,
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
    "qwen3_moe": Llama,
}


def load_model(checkpoint: Checkpoint, kernels: Kernels, settings: Settings) -> Model:
    config: dict[str, Any] = checkpoint.config | {"indexer_dtype": settings.indexer_dtype}
    family = FAMILIES.get(config.get("model_type", ""))
    architectures = config.get("architectures") or ["ForCausalLM"]
    if family is None or not any(name.endswith(_HEADS) for name in architectures):
        raise StartupError(
            f"{checkpoint.name} is a {config.get('model_type')!r} model ({', '.join(architectures)}), which "
            f"Splitfill does not implement. Choose a causal language model of type {', '.join(FAMILIES)}."
        )
    if settings.indexer_dtype != "auto" and family is not DeepSeek:
        raise StartupError(f"--indexer-dtype is for sparse attention, which {checkpoint.name} lacks. Leave it out.")
    block = fp8_block(config)
    weights = Weights(None if settings.random_weights else checkpoint.weight_files, kernels.device, block)
    try:
        model = family(config, weights, kernels)
    except KeyError as key:
        raise StartupError(f"The config.json of {checkpoint.name} lacks {key}. Add it.") from None
    except torch.OutOfMemoryError:
        raise StartupError(
            f"The weights of {checkpoint.name} do not fit this worker's share of {kernels.device}. Every worker "
            "holds them whole: free some memory, or start fewer workers (--decode 0 is enough for scoring)."
        ) from None
    dims = [state.shape[-1] for states in model.layer_states for state in states if state.name == "kv"]
    dim = max(dims, default=config.get("kv_lora_rank", 0))
    if kernels.largest_head_dim and dim > kernels.largest_head_dim:
        raise StartupError(
            f"{checkpoint.name} has attention heads of size {dim}, but the GPU's kernels take at most "
            f"{kernels.largest_head_dim}. Use --device cpu."
        )
    return model
