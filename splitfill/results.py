"""What the client returns."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "abort"]


class VersionSpan(NamedTuple):
    """The weights that made `token_ids[start:end]`."""

    version: str
    start: int
    end: int


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int
    retractions: int
    weight_version: str


@dataclass(frozen=True, eq=False)
class Scores:
    """Row i describes the token at position `start + i`. A column that was not asked for is None.

    Nothing predicts position 0: its floats are NaN, its rank is 0 and its top ids are -1.
    """

    start: int
    token_ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    ranks: NDArray[np.int32] | None = None
    entropies: NDArray[np.float32] | None = None
    top_ids: NDArray[np.int32] | None = None
    top_logprobs: NDArray[np.float32] | None = None
    named_logprobs: NDArray[np.float32] | None = None
    texts: list[str] | None = None
    # Set by `score`; a Generation carries its own.
    usage: Usage | None = None
    # For each output token, the ids that it was drawn from, in rising order.
    sampling_masks: list[NDArray[np.int32]] | None = None

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def total_logprob(self) -> float:
        return float(self._predicted.sum(dtype=np.float64))

    @property
    def perplexity(self) -> float:
        """NaN when no token was predicted."""
        count = len(self._predicted)
        return float(np.exp(-self.total_logprob / count)) if count else float("nan")

    @property
    def _predicted(self) -> NDArray[np.float32]:
        return self.logprobs[1:] if self.start == 0 else self.logprobs


@dataclass(frozen=True, eq=False)
class Choice:
    """A continuation or, in a stream, its next piece."""

    index: int
    token_ids: NDArray[np.int32]
    text: str
    # None on all pieces but the last.
    finish_reason: FinishReason | None
    scores: Scores | None
    weight_versions: tuple[VersionSpan, ...] = ()


@dataclass(frozen=True, eq=False)
class Generation:
    """A prompt's results or, in a stream, what is new since the last update."""

    prompt_token_ids: NDArray[np.int32]
    prompt_scores: Scores | None
    choices: list[Choice]
    # In a stream, None on all updates but the last.
    usage: Usage | None
    # Set in a stream, for `abort`.
    request_id: str = ""

    @property
    def text(self) -> str:
        """The text of choice 0."""
        return "".join(choice.text for choice in self.choices if choice.index == 0)


@dataclass(frozen=True, eq=False)
class ContinuationScores:
    """The raw scores of a continuation's own tokens."""

    token_ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    total_logprob: float
    # Whether every token is the most likely one.
    greedy: bool
    usage: Usage


@dataclass(frozen=True, eq=False)
class LabelScores:
    """The raw score of each label as the token after an item."""

    logprobs: NDArray[np.float32]
    usage: Usage

    @property
    def probabilities(self) -> NDArray[np.float32]:
        """Normalised over the labels."""
        weights = np.exp(self.logprobs - self.logprobs.max())
        return np.asarray(weights / weights.sum())


@dataclass(frozen=True, eq=False)
class DocumentScores:
    """A document's totals. With `per_token`, row i of each column is about its token i.

    A token that is not scored has NaN for its floats, and -1 for its top ids.
    """

    scored_tokens: int = 0
    total_logprob: float = math.nan
    # Of the text of the scored tokens, in UTF-8. None without a tokenizer.
    bytes: int | None = None
    weight_version: str = ""
    # Why it could not be scored.
    error: str | None = None
    token_ids: NDArray[np.int32] | None = None
    texts: list[str] | None = None
    logprobs: NDArray[np.float32] | None = None
    top_ids: NDArray[np.int32] | None = None
    top_logprobs: NDArray[np.float32] | None = None
    top_texts: NDArray[np.object_] | None = None

    @property
    def perplexity(self) -> float:
        """NaN when no token was scored."""
        return float(np.exp(-self.total_logprob / self.scored_tokens)) if self.scored_tokens else math.nan

    @property
    def bits_per_byte(self) -> float:
        return -self.total_logprob / math.log(2) / self.bytes if self.bytes else math.nan


@dataclass(frozen=True)
class RankedDocument:
    # In the list that was sent.
    index: int
    # From 0 to 1.
    relevance_score: float


@dataclass(frozen=True)
class ModelInfo:
    name: str
    max_model_len: int
    vocab_size: int
    has_tokenizer: bool
    # The names of the LoRA adapters that are loaded.
    adapters: tuple[str, ...] = ()
