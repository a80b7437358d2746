"""What all models have: a typed config, a head, declared state, and one way to take weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from common.cache.pages import Shard
from common.cache.state import LayerState, RecurrentState, StateLayout
from common.engine.backends.backend import Backend, Operators
from common.engine.backends.formats import Format
from common.engine.backends.reference.gemm import Matrix
from common.engine.layers.base import Loadable, Module
from common.engine.layers.matrix import LmHead, MatrixModule
from common.engine.layers.mlp import GatedMlp
from common.engine.layers.moe import RoutedExperts
from common.engine.layers.mtp import MtpLayer
from common.engine.loading.pairing import Pairing
from common.engine.loading.schemes import Scheme
from common.engine.loading.sources import Sources, unwrapped
from common.engine.loading.stored import StoredTensor
from splitfill.errors import StartupError
from splitfill.settings import Settings


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    # Whether the head is the embedding.
    tied: bool
    logit_cap: float = 0.0
    # How its checkpoint is quantised.
    scheme: Scheme | None = None


class Model(Module):
    """A model's mathematics. It knows nothing of requests, pages or ranks.

    `forward(tokens, step)` gives the final hidden state of each row. There may be no rows.
    """

    embedding_name = "embed_tokens.weight"
    # The tokens that prefill yields for each choice.
    prefill_tokens = 1
    # Whether a forward pass may be captured as a graph.
    capturable = True
    takes_adapters = True

    def __init__(self, ops: Operators, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        # The checksum of the weights that every rank holds, and this rank's part of that of the divided ones.
        self.version, self.version_share = "", 0
        self.pairing = Pairing(config.scheme)
        # Whether its steps need an exchange of rows, and into how many parts its dense MLPs are cut.
        self.sharded, self.dense_shards = False, 1
        # How the names of divided tensors begin.
        self.divided_paths: tuple[str, ...] = ()
        # The name of its layer for multi-token prediction, if it has been given one.
        self.mtp_path = ""
        self.lm_head = None if config.tied else LmHead(ops, config.vocab_size, config.hidden_size)

    @staticmethod
    def read_config(hf: Any, settings: Settings) -> ModelConfig:
        """From transformers' config. A value that would change the scores is refused unless it is implemented."""
        raise NotImplementedError

    def add_mtp(self, ops: Operators) -> None:
        """Before it has memory: adds the layer for multi-token prediction, if its family and config have one."""

    @cached_property
    def mtp(self) -> MtpLayer | None:
        return cast(MtpLayer, self.get_submodule(self.mtp_path)) if self.mtp_path else None

    def only_drafts(self, name: str) -> bool:
        """Whether a tensor is the MTP layer's, and so changes no score."""
        return bool(self.mtp_path) and unwrapped(name).startswith(f"{self.mtp_path}.")

    @cached_property
    def scoring_sources(self) -> list[str]:
        """The names of all its tensors but the MTP layer's."""
        return [name for name in self.sources.by_name if not self.only_drafts(name)]

    def keep_share(self, shard: Shard) -> None:
        """Before it has memory: this rank keeps its share of the experts or, if there are none, of the dense MLPs.

        Beside experts, dense MLPs are a small part of a model. Left whole, they keep its bits at any number of ranks.
        """
        if not self.divisible:
            raise StartupError(
                "--shard-weights cannot divide GPT-2, or a model that runs on transformers' layers. Leave it out; "
                "docs/large-models.md lists the families."
            )
        divided = self._feed_forward
        for module in divided.values():
            module.keep_share(shard)
        self.sharded, self.dense_shards, self.capturable = True, 1 if self.experts else shard.ranks, False
        self.divided_paths = tuple(f"{path}." for path in divided)

    @property
    def divisible(self) -> bool:
        return bool(self._feed_forward)

    @property
    def _feed_forward(self) -> dict[str, RoutedExperts | GatedMlp]:
        kind = RoutedExperts if self.experts else GatedMlp
        return {path: module for path, module in self.named_modules() if isinstance(module, kind)}

    def allocate(self, device: torch.device, stored: Mapping[str, Format]) -> None:
        """Gives the parameters memory. `stored` has the format in which each source will come."""
        for path, module in self.named_modules():
            if isinstance(module, Loadable):
                module.allocate(path, device, stored)

    @torch.inference_mode()
    def load(self, name: str, tensor: Tensor | StoredTensor) -> None:
        """Takes a tensor by its name in a checkpoint, and fuses, casts and packs it in place. Graphs stay valid.

        A tied head and its embedding are two names for one parameter. A quantised matrix comes as one tensor, from
        `pairing`.
        """
        if isinstance(tensor, Tensor):
            tensor = StoredTensor.of(name, tensor)
        if not (matches := self.sources.match(name, tensor)):
            raise StartupError(f"The model has no tensor {name}. Use the names that its checkpoint has.")
        for source, part in matches:
            if source.write:
                source.write(part[source.share])

    def check_head_dim(self, backend: Backend) -> None:
        if (limit := backend.limits.largest_head_dim) and self.largest_head_dim > limit:
            raise StartupError(
                f"The model has attention heads of size {self.largest_head_dim}, but the GPU's kernels take at "
                f"most {limit}. Use --device cpu."
            )

    def examine(self, backend: Backend) -> list[str]:
        """Runs once it has weights, and may refuse them. Names its operators that are not batch-invariant."""
        return []

    @cached_property
    def sources(self) -> Sources:
        return Sources(self, self.embedding_name)

    @property
    def matrices(self) -> list[tuple[str, MatrixModule]]:
        """Each with its path."""
        return [(path, module) for path, module in self.named_modules() if isinstance(module, MatrixModule)]

    @property
    def experts(self) -> list[RoutedExperts]:
        return [module for module in self.modules() if isinstance(module, RoutedExperts)]

    @property
    def head_matrix(self) -> Matrix:
        head = self.lm_head or self.get_submodule(self.embedding_name.removesuffix(".weight"))
        assert isinstance(head, MatrixModule)
        return head.matrix

    @property
    def head_bias(self) -> Tensor | None:
        """A model that has one has no `logit_cap`."""
        return None

    @property
    def layer_states(self) -> list[LayerState]:
        return self._declared("state")

    @property
    def recurrent_states(self) -> list[RecurrentState]:
        return self._declared("recurrent_state")

    def layout(self, block_tokens: int) -> StateLayout:
        return StateLayout(self.layer_states, block_tokens, self.recurrent_states)

    @property
    def widest_row(self) -> int:
        """The most elements that one activation has for a row."""
        return int(max([self.config.hidden_size, *self._declared("row_width")]))

    @property
    def largest_head_dim(self) -> int:
        return int(max(self._declared("head_dim")))

    @property
    def has_wide_products(self) -> bool:
        return any(self._declared("wide"))

    def _declared(self, attribute: str) -> list[Any]:
        """The attribute of every module that has it, in the order of the layers."""
        return [getattr(module, attribute) for module in self.modules() if hasattr(module, attribute)]
