"""transformers' causal language model, and the two ways in which we run it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from common.engine.hosted.attention import Attend, attention_function, mask_function
from common.engine.hosted.errors import UnsupportedError
from common.engine.hosted.weights import mix_experts

_OURS = "splitfill"
_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "attention"}

AttentionInterface.register(_OURS, attention_function)
AttentionMaskInterface.register(_OURS, mask_function)
ExpertsInterface.register(_OURS, mix_experts)


class _AtHead(Exception):
    """Ends a forward pass before it makes logits. Its argument is the head's input."""


def build(hf: Any, dtype: torch.dtype, tied: bool) -> Any:
    """On `meta`. What can be refused without any weights is refused here."""
    if type(hf) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedError(f"transformers has no causal language model of type {hf.model_type!r}")
    if kinds := set(getattr(hf, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnsupportedError(f"it has layers of type {' and '.join(sorted(kinds))}")
    if hf.is_encoder_decoder or getattr(hf, "add_cross_attention", False):
        raise UnsupportedError("it attends to an encoder")
    if hf.model_type == "mistral" and getattr(hf, "layer_types", None):
        raise UnsupportedError("its layer_types belong to the model_type 'ministral'")
    family: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(hf)]
    if not family._can_set_attn_implementation():
        raise UnsupportedError("it has attention code of its own")
    hf = copy.deepcopy(hf)
    hf.tie_word_embeddings = tied
    with torch.device("meta"):
        return family._from_config(hf, dtype=dtype, attn_implementation="eager").eval()


class Decoder:
    def __init__(self, model: Any) -> None:
        self.model, self.head = model, model.get_output_embeddings()
        if not isinstance(self.head, nn.Linear):
            raise UnsupportedError("its head is not one matrix")
        self.head.register_forward_pre_hook(self._stop)
        model.config._attn_implementation = model.config._experts_implementation = _OURS

    def compute_buffers(self, device: torch.device) -> None:
        """Those that no checkpoint holds, such as RoPE's frequencies. Call while the weights are still on `meta`."""
        computed = [(each, name) for each in self.model.modules() for name in each._non_persistent_buffers_set]
        computed = [(module, name) for module, name in computed if getattr(module, name) is not None]
        for module, name in computed:
            setattr(module, name, torch.zeros_like(getattr(module, name), device="cpu"))
        for module in self.model.modules():
            module._is_hf_initialized = False
        self.model.initialize_weights()
        for module, name in computed:
            setattr(module, name, getattr(module, name).to(device))

    def rows(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The head's input. Each row is a sequence of its own in the batch, so rows can only meet in `attend`.

        The probe also gives tokens as [1, length]: one sequence, whose positions the model counts by itself.
        """
        ids, placed = (tokens[:, None], {"position_ids": positions[:, None]}) if tokens.ndim == 1 else (tokens, {})
        unpadded = torch.ones_like(ids, dtype=torch.bool)
        vars(unpadded)["splitfill_attend"] = attend
        try:
            self.model(input_ids=ids, attention_mask=unpadded, **placed, use_cache=False, splitfill_attend=attend)
        except _AtHead as reached:
            hidden: Tensor = reached.args[0]
            return hidden.reshape(ids.numel(), self.head.in_features)
        raise UnsupportedError("it never calls its head")

    def whole(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        """The logits of one sequence, by transformers' own masks, attention and head. For the probe alone."""
        given = {} if positions is None else {"position_ids": positions[None]}
        with self._eager():
            logits: Tensor = self.model(input_ids=tokens[None], use_cache=False, **given).logits[0]
        return logits.float()

    @contextmanager
    def _eager(self) -> Iterator[None]:
        self.model.config._attn_implementation = "eager"
        try:
            yield
        finally:
            self.model.config._attn_implementation = _OURS

    def _stop(self, head: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if self.model.config._attn_implementation == _OURS:
            raise _AtHead(inputs[0])
