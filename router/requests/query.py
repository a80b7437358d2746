"""What a client asks for, whatever API it came through. Only its adapter has been checked."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from splitfill.options import Sampling, ScoreOptions, TokenIds

Element = TypeVar("Element")


class Prompt(NamedTuple):
    content: str | TokenIds
    # None leaves it to the prompt's place in the request.
    add_special_tokens: bool | None = None


class Query(NamedTuple):
    """Queries of one call that have the same object as a setting get the same object in their jobs."""

    prompts: Sequence[Prompt]
    sampling: Sampling
    prompt_scores: ScoreOptions | None = None
    output_scores: ScoreOptions | None = None
    return_text: bool = True
    skip_special_tokens: bool = True
    cache_salt: str = ""
    # Without max_tokens, it goes past the checkpoint's max_new_tokens.
    fills_context: bool = False
    # Its repetition penalty counts the output alone.
    spares_prompt: bool = False
    # The name of a LoRA adapter, from `ServedModel.adapter`.
    adapter: str = ""
    # A prompt keeps this many tokens, or with -1 as many as fit, and loses the others on that side.
    truncate: int | None = None
    truncation_side: str = "left"
    # Of a whole reply in a chat, in place of the constraint in `sampling`, which it includes.
    reply_grammar: str = ""


class Item(NamedTuple):
    continuation: Prompt
    # In place of the request's, unless it is empty.
    label_ids: TokenIds


class Lazy(Sequence[Element]):
    """Makes each element as it is read, so that a request past a limit is refused before most of it exists."""

    def __init__(self, make: Callable[[Any], Element], sources: Sequence[Any]) -> None:
        self._make, self._sources = make, sources

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, index: Any) -> Any:
        return self._make(self._sources[index])


def prompt_of(message: Any) -> Prompt:
    """From the public API's message."""
    special = message.add_special_tokens if message.HasField("add_special_tokens") else None
    return Prompt(message.text if message.HasField("text") else message.tokens.ids, special)


def item_of(message: Any) -> Item:
    return Item(prompt_of(message.continuation), message.label_ids)
