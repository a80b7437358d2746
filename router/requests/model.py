"""What the router knows of the model that it serves."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from router.text.chat_template import ChatTemplate
from router.text.replies.format import ReplyFormat
from router.text.rerank_template import RerankTemplate
from router.text.vocabulary import Vocabulary
from splitfill.errors import NotFoundError
from splitfill.settings import LogprobsMode

_LISTED_NAMES = 8


@dataclass(frozen=True)
class ServedModel:
    name: str
    vocab_size: int
    max_model_len: int
    generation_config: dict[str, Any]
    vocabulary: Vocabulary | None
    chat_template: ChatTemplate | None = None
    # Whether it makes blocks of tokens by denoising, on a schedule of its own.
    denoises: bool = False
    may_load_adapters: bool = False
    # The flags of these names, for OpenAI's and vLLM's routes.
    logprobs_mode: LogprobsMode = "raw_logprobs"
    temper_prompt_logprobs: bool = False
    return_sampling_mask: bool = False
    # The names of the LoRA adapters that are loaded now. Any thread may ask.
    adapters: Callable[[], Collection[str]] = tuple
    rerank_template: RerankTemplate | None = None
    reply_format: ReplyFormat | None = None
    # The tokenizer's own.
    bos_token_id: int | None = None
    eos_token_id: int | None = None

    def adapter(self, asked: str | None) -> str:
        """The adapter that a request's `model` names. Empty for the model itself."""
        if asked and asked in self.adapters():
            return asked
        if asked and asked != self.name:
            names = [self.name, *sorted(self.adapters())]
            listed = " or ".join(repr(name[:200]) for name in names[:_LISTED_NAMES])
            others = ", or another that /v1/models lists" if len(names) > _LISTED_NAMES else ""
            raise NotFoundError(f"The model {asked[:200]!r} is not served here. Ask for {listed}{others}.")
        return ""
