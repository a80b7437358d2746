"""Which implementation serves a checkpoint."""

from common.checkpoint import Checkpoint
from common.engine.models import FAMILIES
from common.engine.models.base import Model
from splitfill.errors import StartupError
from splitfill.settings import Settings

# How the names of architectures end that have a language-model head.
_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForBlockDiffusion")


def family_of(checkpoint: Checkpoint, settings: Settings) -> type[Model]:
    family, architectures = FAMILIES.get(checkpoint.model_type), checkpoint.architectures or ["ForCausalLM"]
    if family is None or not any(name.endswith(_HEADS) for name in architectures):
        raise StartupError(
            f"{checkpoint.name} is a {checkpoint.model_type!r} model ({', '.join(architectures)}), which "
            f"Splitfill does not implement. Choose a causal language model of type {', '.join(FAMILIES)}."
        )
    if settings.indexer_dtype != "auto" and not hasattr(checkpoint.config, "index_topk"):
        raise StartupError(f"--indexer-dtype is for sparse attention, which {checkpoint.name} lacks. Leave it out.")
    return family
