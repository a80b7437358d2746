"""Which implementation serves a checkpoint."""

from common.checkpoint import Checkpoint
from common.engine.models import FAMILIES
from common.engine.models.base import Model
from splitfill.errors import StartupError
from splitfill.settings import Settings

# How the names of architectures end that have a language-model head.
_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForBlockDiffusion")
# Multimodal models that score text exactly as their language model does.
_PLAIN_WRAPPERS = ("mistral3",)


def family_of(checkpoint: Checkpoint, settings: Settings) -> type[Model]:
    architectures = checkpoint.architectures or ["ForCausalLM"]
    if not any(name.endswith(_HEADS) for name in architectures):
        raise StartupError(
            f"{checkpoint.name} is a {checkpoint.model_type!r} model ({', '.join(architectures)}) without the head "
            "of a causal language model. Choose one that has it; docs/models.md lists the families."
        )
    family = FAMILIES.get(checkpoint.model_type) if settings.model_impl == "auto" else None
    if settings.indexer_dtype != "auto" and not hasattr(checkpoint.config, "index_topk"):
        raise StartupError(f"--indexer-dtype is for sparse attention, which {checkpoint.name} lacks. Leave it out.")
    return family or _hosted(checkpoint)


def _hosted(checkpoint: Checkpoint) -> type[Model]:
    # Late, since transformers' modelling code takes seconds to import.
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from common.engine.hosted.model import Hosted

    # Another wrapper may change what its language model computes, where the probe would not see it.
    if checkpoint.model_type not in {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *_PLAIN_WRAPPERS}:
        raise StartupError(
            f"{checkpoint.name} is a {checkpoint.model_type!r} model, which transformers does not have as a causal "
            "language model. docs/models.md lists the families."
        )
    return Hosted
