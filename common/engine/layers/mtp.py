"""DeepSeek's layer for multi-token prediction (MTP), which guesses the token after the next."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from common.engine.backends.backend import Operators
from common.engine.layers.base import Loadable, Module
from common.engine.layers.linear import Linear
from common.engine.layers.matrix import MatrixModule
from common.engine.layers.mla import Mla
from common.engine.layers.norm import RMSNorm
from common.engine.step import Step


class MtpLayer(Loadable):
    """The row at position p takes the model's final hidden state there, and the token at p + 1. Through the model's
    head, its output predicts p + 2.

    transformers counts that row as position p + 1, which is the same to RoPE.
    """

    # Copies of the model's own.
    unused = ("embed_tokens", "shared_head.head")

    def __init__(
        self,
        ops: Operators,
        hidden_size: int,
        norm_eps: float,
        embed: Callable[[Tensor], Tensor],
        attention: Mla,
        mlp: Module,
    ) -> None:
        super().__init__()
        self._add, self._embed = ops.rowwise.add, embed
        self.enorm, self.hnorm = RMSNorm(ops, hidden_size, norm_eps), RMSNorm(ops, hidden_size, norm_eps)
        self.eh_proj = Linear(ops, 2 * hidden_size, hidden_size)
        self.eh_proj.is_linear = False  # publishers leave it unquantised
        self.input_layernorm = RMSNorm(ops, hidden_size, norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(ops, hidden_size, norm_eps)
        self.mlp = mlp
        self.shared_head = nn.ModuleDict({"norm": RMSNorm(ops, hidden_size, norm_eps)})
        attention.state = attention.state._replace(drafts=True)
        for module in self.modules():  # so that --speculate does not decide which adapters load
            if isinstance(module, MatrixModule):
                module.takes_adapters = False

    def forward(self, hidden: Tensor, next_tokens: Tensor, step: Step) -> Tensor:
        x = self._join(hidden, next_tokens)
        x = self._add(x, self.self_attn(self.input_layernorm(x), step))
        x = self._add(x, self.mlp(self.post_attention_layernorm(x), step))
        output: Tensor = self.shared_head["norm"](x)
        return output

    def store(
        self, hidden: Tensor, next_tokens: Tensor, positions: Tensor, stored: dict[str, Tensor], slots: Tensor
    ) -> None:
        """Only the rows' KV. No layer follows this one, so that takes no context, no experts and no other rank."""
        x = self.input_layernorm(self._join(hidden, next_tokens))
        self.self_attn.store(x, self.self_attn.rope.at(positions), stored, slots, {})

    def _join(self, hidden: Tensor, next_tokens: Tensor) -> Tensor:
        return self.eh_proj(torch.cat([self.enorm(self._embed(next_tokens)), self.hnorm(hidden)], 1), {})
