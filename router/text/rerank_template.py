"""The prompts by which a language model ranks documents."""

import contextlib
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple, Self

from common.checkpoint.files import read_text
from router.text.chat_template import ChatTemplate
from router.text.vocabulary import Vocabulary
from splitfill.errors import InvalidRequestError, StartupError

_FIELD = re.compile(r"\{(instruction|query|document)\}")
_QWEN = "qwen3-reranker"
_INSTRUCTION = "Decide whether the document answers the query."
_JUDGE = "{instruction}\n\nQuery: {query}\n\nDocument: {document}\n\nIs the document relevant? Answer Yes or No."
_LIKELIHOOD = "Document: {document}\n\nWrite a question that this document answers."
_ANSWER = "{answer}"


class Form(NamedTuple):
    """A prompt with {query}, {document} and perhaps {instruction} in it."""

    text: str
    add_special_tokens: bool

    def fill(self, fields: Mapping[str, str]) -> tuple[str, list[tuple[str, range]]]:
        """The text, and where each field stands in it."""
        text, places = "", []
        for number, piece in enumerate(_FIELD.split(self.text)):
            if number % 2:
                places.append((piece, range(len(text), len(text) + len(fields[piece]))))
            text += fields[piece] if number % 2 else piece
        return text, places


@dataclass(frozen=True)
class RerankTemplate:
    # For the method yes_no. The token after it is the verdict.
    judge: Form
    # For the method query_likelihood. It ends in the query.
    likelihood: Form
    instruction: str
    # The tokens that begin each verdict. Empty if the tokenizer begins both alike.
    yes: list[int]
    no: list[int]

    @classmethod
    def of(cls, model: str, vocabulary: Vocabulary, chat: ChatTemplate | None, override: str | None) -> Self:
        """`override` is what --rerank-template says."""
        judge, likelihood = _turn(chat, _JUDGE, "Answer:"), _turn(chat, _LIKELIHOOD, "Question: ")
        judge = judge._replace(text=judge.text.rstrip(" "))  # the space belongs to the verdict's token
        likelihood = likelihood._replace(text=likelihood.text + "{query}")
        instruction, verdicts = _INSTRUCTION, [_spellings("yes"), _spellings("no")]
        if name := override or (_QWEN if _QWEN in model.lower() else None):
            given = _read(name)
            judge, instruction = Form(given["prompt"], given["add_special_tokens"]), given["instruction"]
            verdicts = [[given["yes"]], [given["no"]]]
        yes, no = (_first_tokens(words, vocabulary) for words in verdicts)
        if name and not (yes - no and no - yes):
            raise StartupError(f"In the rerank template {name}, yes and no must begin with different tokens.")
        return cls(judge, likelihood, instruction, sorted(yes - no), sorted(no - yes))


def _turn(chat: ChatTemplate | None, question: str, cue: str) -> Form:
    """The prompt up to the answer. It is cut from a finished turn, so that a model that reasons has done so."""
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": _ANSWER}]
    with contextlib.suppress(InvalidRequestError):
        if chat:
            return Form(chat.render(messages, {"enable_thinking": False}).partition(_ANSWER)[0], False)
    return Form(f"{question}\n{cue}", True)


def _spellings(word: str) -> list[str]:
    return [space + cased for space in ("", " ") for cased in (word, word.title())]


def _first_tokens(words: Iterable[str], vocabulary: Vocabulary) -> set[int]:
    return {token for word in words for token in vocabulary.encode(word, False, continues=True)[0][:1].tolist()}


def _read(name: str) -> dict[str, Any]:
    ours = files(__package__) / f"{_QWEN}.toml"
    try:
        given = tomllib.loads(ours.read_text("utf-8") if name == _QWEN else read_text(Path(name).expanduser()))
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"--rerank-template {name} is not valid TOML: {error}.") from None
    defaults = {"prompt": "", "yes": "yes", "no": "no", "instruction": _INSTRUCTION, "add_special_tokens": False}
    for key, value in given.items():
        if key not in defaults:
            raise StartupError(f"--rerank-template {name} has the key {key!r}. It may have {', '.join(defaults)}.")
        if type(value) is not type(defaults[key]):
            kind = "a string" if isinstance(defaults[key], str) else "true or false"
            raise StartupError(f"In --rerank-template {name}, {key} must be {kind}.")
    needed = {"query", "document"} | given.keys() & {"instruction"}
    if missing := needed - set(_FIELD.findall(given.get("prompt", ""))):
        raise StartupError(f"The prompt in --rerank-template {name} lacks {{{min(missing)}}}. Put it where it goes.")
    return defaults | given
