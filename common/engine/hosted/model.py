"""A `Model` around transformers' implementation of a family."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from common.cache.state import LayerState
from common.checkpoint.config import max_model_len
from common.engine.backends.backend import Backend, Operators
from common.engine.backends.formats import Format
from common.engine.backends.reference.gemm import Matrix
from common.engine.hosted import adapters, probe
from common.engine.hosted.attention import MaskRule, StepAttention, Survey
from common.engine.hosted.bits import OurActivations
from common.engine.hosted.decoder import Decoder, build
from common.engine.hosted.errors import UnsupportedError
from common.engine.hosted.fusing import fuse
from common.engine.hosted.names import ConvertedSources
from common.engine.hosted.weights import HeldMatrix, hold_weights
from common.engine.loading.sources import Sources
from common.engine.models.base import Model, ModelConfig
from common.engine.step import Step
from splitfill.errors import StartupError
from splitfill.settings import Settings


@dataclass(frozen=True, kw_only=True)
class HostedConfig(ModelConfig):
    # transformers' config of the language model.
    hf: Any
    max_model_len: int


class Hosted(Model):
    """What its layers store, and what follows its head, is known once it has weights and `examine` has run."""

    config: HostedConfig
    # transformers' code may wait for the device, or branch on a tensor's values.
    capturable = False

    def __init__(self, ops: Operators, config: HostedConfig) -> None:
        super().__init__(ops, config)
        self._ops, self.lm_head = ops, None
        with _refusing(config.hf.model_type):
            self._decoder = decoder = Decoder(build(config.hf, ops.dtype, config.tied))
        self._held = hold_weights(ops, decoder.model)
        self.held = nn.ModuleList(self._held)
        self._matrices = [each for each in self._held if isinstance(each, HeldMatrix)]
        self.embedding_name = next(
            each for each in self._matrices if any(place.module is decoder.head for place in each.places)
        ).name
        self.config = replace(config, hidden_size=decoder.head.in_features)
        self._states: list[LayerState] = []
        self._logit_scale, self._widest_row, self._replaces = 1.0, 0, False

    @staticmethod
    def read_config(hf: Any, settings: Settings) -> HostedConfig:
        longest = max_model_len(hf, settings)
        return HostedConfig(
            vocab_size=hf.vocab_size, hidden_size=1, tied=hf.tie_word_embeddings, hf=hf, max_model_len=longest
        )

    @cached_property
    def sources(self) -> Sources:
        return ConvertedSources(self, self._held, build(self.config.hf, self._ops.dtype, self.config.tied))

    def allocate(self, device: torch.device, stored: Mapping[str, Format]) -> None:
        self._decoder.compute_buffers(device)
        super().allocate(device, stored)

    @torch.inference_mode()
    def examine(self, backend: Backend) -> list[str]:
        with _refusing(self.config.hf.model_type):
            batch_variant = self._probe(backend)
        return ["GPU kernels"] if backend.device.is_card else batch_variant

    def _probe(self, backend: Backend) -> list[str]:
        decoder, longest, device = self._decoder, self.config.max_model_len, backend.device.torch
        positions, survey = torch.tensor([longest // 2, longest - 1], device=device), Survey(self._ops, longest)
        fuse(decoder.model, self._ops.rowwise, device)
        with (
            (activations := OurActivations(self._ops.rowwise)),
            adapters.finding_adaptable(self._matrices, len(positions)),
        ):
            decoder.rows(torch.zeros_like(positions), positions, survey)
        self._replaces = activations.needed and not backend.device.is_card
        if not survey.states:
            raise UnsupportedError("it has no attention, or one that transformers does not let us replace")
        self._states = survey.states
        self.check_head_dim(backend)
        self._logit_scale, cap = probe.head_transform(decoder, device)
        if self.head_bias is not None and (cap or self._logit_scale != 1):
            raise UnsupportedError("it scales or caps logits that have a bias")
        if decoder.head.out_features != self.config.vocab_size:
            raise UnsupportedError(f"its head has {decoder.head.out_features} rows, which is not its vocab_size")
        self.config = replace(self.config, logit_cap=cap)
        batch_variant, self._widest_row = probe.compare(decoder, self._logits, self._states, backend, longest)
        return batch_variant

    def forward(self, tokens: Tensor, step: Step) -> Tensor:
        if not len(tokens):  # transformers' layers take no empty batch, but the other ranks wait for each gather
            for layer in range(len(self._states)):
                step.context(layer)
            return tokens.new_empty(0, self.config.hidden_size, dtype=self._ops.dtype)
        activations = OurActivations(self._ops.rowwise) if self._replaces else nullcontext()
        with activations, adapters.applying(self._matrices, step.adapters):
            hidden = self._decoder.rows(tokens, step.positions, StepAttention(step))
        return (hidden if self._logit_scale == 1 else hidden * self._logit_scale).to(self._ops.dtype).contiguous()

    def _logits(self, tokens: Tensor, step: Step) -> Tensor:
        out = torch.empty(tokens.numel(), self.config.vocab_size, device=tokens.device)
        logits = self._ops.gemm.logits(self(tokens, step), self.head_matrix, self.config.logit_cap, out)
        return logits if self.head_bias is None else logits + self.head_bias

    @property
    def head_matrix(self) -> Matrix:
        matrix: Matrix = self._decoder.head.weight.matrix
        return matrix

    @property
    def head_bias(self) -> Tensor | None:
        bias: Tensor | None = self._decoder.head.bias
        return bias

    @property
    def layer_states(self) -> list[LayerState]:
        return self._states

    @property
    def widest_row(self) -> int:
        return 2 * self._widest_row  # transformers' layers fuse nothing, and keep more alive at once

    @property
    def largest_head_dim(self) -> int:
        return max((state.tensors[0].shape[-1] for state in self._states), default=0)


@contextmanager
def _refusing(model_type: str) -> Iterator[None]:
    try:
        yield
    except (StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers' code fails in many ways on what it does not expect
        reason = str(error) if isinstance(error, UnsupportedError) else f"they fail with {error!r}"
        if MaskRule.__name__ in reason:
            reason = "it computes with the attention mask itself"
        raise StartupError(
            f"This {model_type!r} model cannot be served through transformers' layers, since {reason}. "
            "docs/models.md lists the families that can."
        ) from error
