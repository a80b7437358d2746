"""What a worker is asked to do: a request with every default resolved, for one attempt."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from common.protocol.records import TOKENS_ONLY, Columns, Tokens

# The `choice` of results that belong to the whole request.
PROMPT = -1


class Lease(NamedTuple):
    """Pages and results belong to a lease. Attempts are numbered within a request."""

    request: str
    attempt: int


@dataclass(frozen=True, eq=False, slots=True)
class Scoring:
    columns: Columns = TOKENS_ONLY
    start: int = 0
    temperature: float = 1.0
    as_sampled: bool = False
    # Padded with -1: one row for all positions, or a row for each from `named_start`.
    named_ids: Tokens = field(default_factory=lambda: np.empty((1, 0), np.int32))
    named_start: int = 0

    @property
    def shared_named_ids(self) -> int:
        """How many ids are named at every position; 0 if each position has its own."""
        return self.columns.named if len(self.named_ids) == 1 else 0

    def named_at(self, positions: range) -> Tokens:
        rows = np.arange(positions.start, positions.stop, positions.step) - self.named_start
        return self.named_ids.take(rows, axis=0, mode="clip")


@dataclass(frozen=True, slots=True)
class Sampling:
    max_tokens: int = 0
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # Whether the repetition penalty, like the other two, counts the output alone.
    spares_prompt: bool = False
    # In llguidance's Lark. The output matches it, and only then may a stop token follow.
    grammar: str = ""
    # Empty for all.
    allowed_ids: frozenset[int] = frozenset()
    # Runs of tokens that the output never has: int32, with -1 after each.
    bad_words: bytes = b""

    @property
    def constrained(self) -> bool:
        return bool(self.grammar or self.allowed_ids or self.bad_words)

    def finish_reason(self, output_count: int, last_token: int) -> Literal["stop", "length"] | None:
        """A pure function of the log, so every holder of the log agrees on where it ends."""
        if output_count > self.min_tokens and last_token in self.stop_ids:
            return "stop"
        return "length" if output_count >= self.max_tokens else None


@dataclass(frozen=True, eq=False, slots=True)
class Job:
    lease: Lease
    # The prompt, then any output that earlier attempts released. All of `choices` continue it.
    tokens: Tokens
    prompt_length: int
    choices: tuple[int, ...] = ()
    sampling: Sampling = field(default_factory=Sampling)
    prompt_scoring: Scoring = field(default_factory=Scoring)
    output_scoring: Scoring = field(default_factory=Scoring)
    # When the request first arrived. It orders jobs, and survives a resume.
    arrival_s: float = 0.0
    destination: str = ""
    ships_kv: bool = False
    cache_salt: str = ""
    # The router's stream that brought the job. Set by the worker.
    owner: int = 0
    # Where KV goes in place of `destination`, if a decode rank above 0 owns the request.
    kv_intake: str = ""
    # The positions before this one are in decode's cache, for the layers that see the whole context.
    kv_held: int = 0
    # The digest of the update whose weights it is for. Empty for the checkpoint's own.
    weights: str = ""
    # A LoRA adapter: its name in a request, and its digest once the router has placed the job.
    adapter: str = ""

    @property
    def namespace(self) -> str:
        """Only jobs with the same one share cached pages."""
        return f"{self.weights}/{self.adapter}/{self.cache_salt}"

    @property
    def kv_destination(self) -> str:
        return self.kv_intake or self.destination

    @property
    def age_order(self) -> tuple[float, Lease]:
        return self.arrival_s, self.lease

    @property
    def size_bytes(self) -> int:
        """The most that it takes on the wire, with all its tables, shared or not."""
        arrays = self.tokens.nbytes + self.prompt_scoring.named_ids.nbytes + self.output_scoring.named_ids.nbytes
        sampling = self.sampling
        ids = len(self.choices) + len(sampling.stop_ids) + len(sampling.logit_bias) + len(sampling.allowed_ids)
        arrays += len(sampling.bad_words) + len(sampling.grammar) * (1 if sampling.grammar.isascii() else 4)
        text = len(self.lease.request) + len(self.destination) + len(self.kv_intake) + len(self.namespace.encode())
        return 256 + arrays + 5 * ids + 8 * len(sampling.logit_bias) + text

    @property
    def longest(self) -> int:
        """The length of a choice that runs to its limit."""
        return self.prompt_length + self.sampling.max_tokens

    @property
    def rows(self) -> int:
        """Positions that prefill runs. The last token only matters if something follows it."""
        return len(self.tokens) if self.choices else len(self.tokens) - 1

    @property
    def scored_prompt(self) -> range:
        if not self.prompt_scoring.columns.logprob:
            return range(self.prompt_length, self.prompt_length)
        return range(self.prompt_scoring.start, self.prompt_length)
