"""Which of a model's matrices each of an adapter's tensors belongs to."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from common.engine.adapters.config import SUPPORTED, LoraConfig
from common.engine.layers.lora import Factors
from common.engine.loading.sources import unwrapped
from common.engine.loading.stored import StoredTensor
from common.engine.models.base import Model
from splitfill.errors import StartupError

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
# The parts of a multimodal model that text never passes through.
_TOWERS = re.compile(r"(vision_\w+|visual|audio_\w+|embed_vision|embed_audio|multi_modal_projector|mm_projector)\.")
_TYPES = torch.float64, torch.float32, torch.float16, torch.bfloat16
_OTHER_MODEL = "Check that the adapter was trained on this model."


class Pair(NamedTuple):
    a: StoredTensor
    b: StoredTensor
    scale: float

    def read(self) -> Factors:
        factors = Factors(self.a.read().float(), self.b.read().float() * self.scale)
        for tensor, values in zip((self.a, self.b), factors, strict=True):
            if not values.isfinite().all():
                raise StartupError(f"The adapter's {tensor.name} holds NaN or infinity. Its training has diverged.")
        return factors


def pair_tensors(model: Model, config: LoraConfig, tensors: Mapping[str, StoredTensor]) -> dict[str, Pair]:
    """By the name that `MatrixModule.adaptable` gives their matrix. Reads no values."""
    if not model.takes_adapters:
        raise StartupError(f"A diffusion model takes no adapters. {SUPPORTED}")
    shapes = {name: shape for path, module in model.matrices for name, shape in module.adaptable(path).items()}
    by_module: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        name = name.replace("_orig_mod.", "").removeprefix(_PREFIX)
        if _TOWERS.match(unwrapped(name)) or unwrapped(name).startswith(model.sources.unused_paths):
            continue
        if not (found := _FACTOR.fullmatch(name)) or unwrapped(found["module"]) not in shapes:
            raise StartupError(f"The adapter has {tensor.name}, {_why_not(name, bool(found))}")
        by_module[found["module"]][found["factor"]] = tensor
    if not by_module:
        raise StartupError(f"The adapter has no tensor for the language model. {_OTHER_MODEL}")
    pairs = {unwrapped(name): _pair(config, name, shapes[unwrapped(name)], both) for name, both in by_module.items()}
    if len(pairs) < len(by_module):
        raise StartupError("The adapter has two names for one matrix. Save it again with PEFT's save_pretrained.")
    return pairs


def _pair(config: LoraConfig, module: str, shape: tuple[int, int], both: Mapping[str, StoredTensor]) -> Pair:
    if not config.targets(module):
        raise StartupError(
            f"The adapter has tensors for {module}, which its target_modules, exclude_modules or layers_to_transform "
            "leave out. Check that adapter_config.json belongs to these weights."
        )
    (outputs, inputs), rank = shape, config.rank(module)
    for factor, expected in ("A", (rank, inputs)), ("B", (outputs, rank)):
        if (tensor := both.get(factor)) is None:
            raise StartupError(f"The adapter has no lora_{factor} for {module}. Save it again.")
        if tensor.shape != expected:
            raise StartupError(
                f"The adapter's {tensor.name} has shape {tensor.shape}, but this model and a rank of {rank} imply "
                f"{expected}. {_OTHER_MODEL}"
            )
        if tensor.format not in _TYPES:
            raise StartupError(f"The adapter's {tensor.name} is not a float of 16 bits or more. Save it unquantised.")
    return Pair(both["A"], both["B"], config.scale(module))


def _why_not(name: str, is_factor: bool) -> str:
    if re.search(r"(^|\.)(lm_head|embed_\w+|wte|wpe|lora_embedding_[AB])(\.|$)", name):
        return f"but the head and the embeddings take no adapters. {SUPPORTED}"
    if ".experts." in name:
        return f"but routed experts take no adapters. {SUPPORTED}"
    if is_factor:
        return f"but the model has no linear layer of that name that takes adapters. {_OTHER_MODEL}"
    return f"which is neither a lora_A nor a lora_B weight. {SUPPORTED}"
