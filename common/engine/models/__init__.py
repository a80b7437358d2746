"""The model families, by the `model_type` of their config.json."""

from common.checkpoint import Checkpoint
from common.engine.models.base import Model
from common.engine.models.deepseek import DeepSeek
from common.engine.models.diffusion_gemma import DiffusionGemma
from common.engine.models.gemma import Gemma
from common.engine.models.gpt2 import Gpt2
from common.engine.models.llama import Llama
from splitfill.errors import StartupError
from splitfill.settings import Settings

# How the names of architectures end that have a language-model head.
_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForBlockDiffusion")
FAMILIES: dict[str, type[Model]] = {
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


def family_of(checkpoint: Checkpoint, settings: Settings) -> type[Model]:
    family, architectures = FAMILIES.get(checkpoint.model_type), checkpoint.architectures or ["ForCausalLM"]
    if family is None or not any(name.endswith(_HEADS) for name in architectures):
        raise StartupError(
            f"{checkpoint.name} is a {checkpoint.model_type!r} model ({', '.join(architectures)}), which "
            f"Splitfill does not implement. Choose a causal language model of type {', '.join(FAMILIES)}."
        )
    if settings.indexer_dtype != "auto" and family is not DeepSeek:
        raise StartupError(f"--indexer-dtype is for sparse attention, which {checkpoint.name} lacks. Leave it out.")
    return family
