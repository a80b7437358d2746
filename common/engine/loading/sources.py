"""From the name of a checkpoint's tensor to the `Source`s that write it into the model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from common.engine.layers.base import Loadable, Source
from common.engine.loading.stored import MISMATCH, StoredTensor
from splitfill.errors import StartupError

# What checkpoints may put before the names of the language model's own tensors.
_WRAPPERS = re.compile(r"^((model|transformer|language_model|decoder)\.)+")
# DDP wraps a model. torch.compile, FSDP and activation checkpoints may also wrap each of its layers.
_TORCH_WRAPPERS = re.compile(r"^(_orig_mod\.)?module\.|_orig_mod\.|_(fsdp|checkpoint)_wrapped_module\.")
_UNUSED = re.compile(
    r"\.(inv_freq|cos_cached|sin_cached|attn\.bias|attn\.masked_bias)$"  # buffers that older code saved
    r"|[._](input|output|activation|q|k|v|kv|prob)_(scale|zero_point)$"  # activations and KV are never quantised here
    r"|^encoder\.language_model\."  # DiffusionGemma's tied copies of its layers
)
HEAD = "lm_head.weight"


def unwrapped(name: str) -> str:
    name = _TORCH_WRAPPERS.sub("", name)
    name = name.replace("language_model.model.blocks.", "layers.")  # as transformers saves Kimi K2.5
    return _WRAPPERS.sub("", name)


class Sources:
    def __init__(self, model: nn.Module, embedding: str) -> None:
        """A model without a head of its own takes the head's tensor for `embedding`."""
        self.by_name: dict[str, list[Source]] = defaultdict(list)
        # How the names begin of tensors that a checkpoint may hold for submodules that the model lacks.
        self.unused_paths: tuple[str, ...] = ()
        for path, module in model.named_modules():
            if isinstance(module, Loadable):
                self.unused_paths += tuple(f"{path}.{name}." for name in module.unused)
                for source in module.sources(path):
                    self.by_name[source.name].append(source)
        self._aliases = {} if HEAD in self.by_name else {HEAD: embedding}
        self._owners = set(map(_owner, self.by_name))
        self._spare_owners: set[str] = set()

    def match(self, name: str, tensor: StoredTensor) -> list[tuple[Source, StoredTensor]]:
        """Each source that the tensor fills, with its part. Checks it, and reads no value."""
        matches, whole = [], self._aliases.get(unwrapped(name), unwrapped(name))
        for own, part in [(whole, tensor)] if whole in self.by_name else _parts(whole, tensor):
            if own not in self.by_name and self.matters(own):
                raise StartupError(
                    f"The checkpoint has {name}, but config.json gives the model no place for it. {MISMATCH}"
                )
            for source in self.by_name.get(own, ()):
                if part.shape != source.shape:
                    raise StartupError(
                        f"{name} has shape {tuple(part.shape)}, but config.json implies {source.shape}. {MISMATCH}"
                    )
                if isinstance(part.format, torch.dtype):
                    _check_plain(name, part.format)
                matches.append((source, part))
        return matches

    def note_spare(self, names: Iterable[str]) -> None:
        """Takes the names of the checkpoint's tensors that fill no source. An update may have such tensors too."""
        self._spare_owners = {_owner(unwrapped(name)) for name in names}

    def is_spare(self, name: str) -> bool:
        """Whether a tensor that fills no source belongs to the checkpoint all the same, as a vision tower's does."""
        return _owner(unwrapped(name)) in self._spare_owners | self._owners

    def matters(self, name: str) -> bool:
        """Whether a tensor of this name would change the scores."""
        name = unwrapped(name)
        return _owner(name) in self._owners and not _UNUSED.search(name) and not name.startswith(self.unused_paths)


def _check_plain(name: str, dtype: torch.dtype) -> None:
    if not dtype.is_floating_point:
        raise StartupError(f"{name} holds integers. Use a format that docs/quantisation.md lists.")
    if dtype.itemsize == 1:
        raise StartupError(
            f"{name} is {dtype}, but config.json gives no scales for it. "
            "Restore its quantization_config, or use the unquantised checkpoint."
        )


def _owner(name: str) -> str:
    """The layer or outermost module. Those that a model lacks, such as a vision tower, cannot change its scores."""
    return re.sub(r"(.*?\.\d+|[^.]*)\..*", r"\1", name, count=1)


def _parts(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """Some checkpoints hold all experts in one tensor."""
    experts, _, stacked = name.rpartition(".")
    if not (experts.endswith("experts") and stacked in ("gate_up_proj", "down_proj") and tensor.ndim == 3):
        yield name, tensor
        return
    parts = ["gate_proj", "up_proj"] if stacked == "gate_up_proj" else [stacked]
    for expert, matrix in enumerate(tensor):
        for part, values in zip(parts, matrix.chunk(len(parts)), strict=True):
            yield f"{experts}.{expert}.{part}.weight", values
