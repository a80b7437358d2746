"""The model families, by the `model_type` of their config.json."""

from common.engine.models.base import Model
from common.engine.models.deepseek import DeepSeek
from common.engine.models.diffusion_gemma import DiffusionGemma
from common.engine.models.gemma import Gemma
from common.engine.models.gemma4 import Gemma4
from common.engine.models.gpt2 import Gpt2
from common.engine.models.gpt_oss import GptOss
from common.engine.models.llama import Llama
from common.engine.models.qwen3_5 import Qwen35

FAMILIES: dict[str, type[Model]] = {
    "deepseek_v3": DeepSeek,
    "deepseek_v32": DeepSeek,
    "diffusion_gemma": DiffusionGemma,
    "gemma2": Gemma,
    "gemma3": Gemma,
    "gemma3_text": Gemma,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4,
    "gemma4_unified": Gemma4,
    "gemma4_unified_text": Gemma4,
    "glm_moe_dsa": DeepSeek,
    "gpt2": Gpt2,
    "gpt_oss": GptOss,
    "kimi_k25": DeepSeek,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "qwen3_5_moe_text": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Llama,
    "qwen3_next": Qwen35,
}
