"""What a caller can ask for. inference.proto documents each field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

TokenIds: TypeAlias = Sequence[int] | NDArray[np.integer]
Prompt: TypeAlias = str | TokenIds
# A mapping has `messages`, or `prompt` and `completion`. Beside messages it may have `tools`.
Document: TypeAlias = Prompt | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    """What to report at each position from `start` on, beside the token's own logprob."""

    start: int = 0
    top_k: int = 0
    rank: bool = False
    entropy: bool = False
    named_ids: TokenIds = ()
    named_ids_by_position: Sequence[TokenIds] | NDArray[np.integer] = ()
    mode: Literal["raw", "tempered", "sampled"] = "raw"
    temperature: float | None = None
    sampling_mask: bool = False


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """A field left at None comes from the checkpoint's generation config."""

    max_tokens: int | None = None
    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()
    stop: str | Sequence[str] = ()
    include_stop_text: bool = False
    # At most one of these four.
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choice: Sequence[str] = ()
    grammar: str | None = None
    allowed_token_ids: TokenIds = ()
    bad_words: Sequence[str] = ()
