"""The model families, by the `model_type` of their config.json."""

from common.engine.models.base import Model
from common.engine.models.deepseek import DeepSeek
from common.engine.models.diffusion_gemma import DiffusionGemma
from common.engine.models.gemma import Gemma
from common.engine.models.gpt2 import Gpt2
from common.engine.models.llama import Llama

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
