"""How a model writes its replies: a response template of transformers to read them, and a syntax to force them."""

import json
import logging
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from common.checkpoint.files import read_text
from router.text.chat_template import REASONING_NAMES
from router.text.replies import formats
from router.text.vocabulary import Vocabulary
from splitfill.errors import StartupError

CALLS = "tool_calls"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Syntax:
    """The one way of writing a reply that grammars allow. A pair is what opens a part and what closes it."""

    reasoning: tuple[str, ...] = ()
    after_reasoning: str = ""
    # The values of reasoning_effort, if the model knows only some.
    efforts: tuple[str, ...] = ()
    before_content: str = ""
    # The start of the calls, by which they are told from the text before them.
    trigger: str = ""
    around_calls: tuple[str, ...] = ("", "")
    # Alternatives, with {name} for the tool's.
    call_open: tuple[str, ...] = ()
    call_close: str = ""
    between_calls: str = ""
    parallel: bool = True
    # Arguments are one JSON object, unless each stands between these, with {key} for its name,
    text_argument: tuple[str, ...] = ()
    json_argument: tuple[str, ...] = ()
    # or they are an object with bare keys, and this around its strings.
    quote: str = ""

    @classmethod
    def of(cls, table: Mapping[str, Any]) -> Self:
        values: dict[str, Any] = {name: tuple(each) if isinstance(each, list) else each for name, each in table.items()}
        syntax = cls(**values)
        for name, value in values.items():
            if type(value) is not type(getattr(cls, name)):
                raise ValueError(f"syntax.{name} has the wrong type")
            if name in ("reasoning", "around_calls", "text_argument", "json_argument") and len(value) != 2:
                raise ValueError(f"syntax.{name} must be a pair")
        if syntax.call_open and not (syntax.trigger or syntax.before_content):
            raise ValueError("syntax.trigger is missing, so calls could not be told from content")
        if not all((syntax.around_calls[0] + each).startswith(syntax.trigger) for each in syntax.call_open):
            raise ValueError("the calls must start with syntax.trigger")
        return syntax


class Stage(Enum):
    """How far a prompt has written the reply."""

    START = auto()
    REASONING = auto()
    REASONED = auto()
    CONTENT = auto()


@dataclass(frozen=True)
class ReplyFormat:
    template: ResponseTemplate
    syntax: Syntax
    # The special tokens that it may use, by their spelling.
    markers: Mapping[str, int]

    @classmethod
    def of(cls, chat_source: str, own: Any, vocabulary: Vocabulary, choice: str | None = None) -> "ReplyFormat | None":
        """`own` is the checkpoint's response template, and `choice` is --response-template."""
        if choice == "none":
            return None
        ours, chat_source = _built_in(), chat_source.replace("\\", "")
        fitting = [each for each in ours.values() if all(sign in chat_source for sign in each["evidence"])]
        data = max(fitting, key=lambda each: len(each["evidence"]), default={})

        def build(data: Mapping[str, Any]) -> "ReplyFormat":
            text = chat_source + json.dumps(data, ensure_ascii=False).replace("\\", "")
            spellings = {vocabulary.token_bytes[token].decode(errors="replace"): token for token in specials}
            markers = {spelling: token for spelling, token in spellings.items() if spelling[1:] and spelling in text}
            return cls(load_response_template(data["template"]), Syntax.of(data.get("syntax", {})), markers)

        specials = [token for token in vocabulary.special if token < len(vocabulary.token_bytes)]
        if choice:
            try:
                return build(ours.get(choice) or _from_file(choice, data, sorted(ours)))
            except (ValueError, TypeError) as error:
                raise StartupError(f"--response-template {choice} cannot be used: {error}") from None
        if own:
            try:
                return build(data | {"template": own})
            except (ValueError, TypeError) as error:  # the model can still serve everything else
                logger.warning("The checkpoint's response_template is left out, since it cannot be used: %s", error)
        if not data:
            return None
        found = build(data)
        # A family's models do not all reason. What the others write between such tags is content.
        return found if all(each in chat_source for each in found.syntax.reasoning[1:]) else found._unreasoning()

    @property
    def reasons(self) -> bool:
        return not self.template.fields.keys().isdisjoint(REASONING_NAMES)

    def turn(self, prompt: str, is_chat: bool) -> tuple[str, Stage]:
        """What a prompt has written of the reply that follows it."""
        opening, closing = self.syntax.reasoning or ("", "")
        anchors = [found.span() for found in self.template.start_anchor_re.finditer(prompt)]
        if not anchors:
            at = prompt.rfind(opening) if opening else -1
            # In a chat, it could be a message that has the tag.
            is_open = at >= 0 and closing not in prompt[at:] and not (is_chat and prompt[at + len(opening) :].strip())
            return (opening, Stage.REASONING) if is_open else ("", Stage.START)
        start, end = anchors[-1]
        anchor, written = prompt[start:end], prompt[end:]  # an anchor may take in the tags that follow it
        if opening and (opening in anchor or written.lstrip().startswith(opening)) and closing not in prompt[start:]:
            return written, Stage.REASONING
        _, closed, rest = prompt[start:].partition(closing) if closing else ("", "", "")
        if (rest if closed else written).strip():
            return written, Stage.CONTENT
        return written, Stage.REASONED if closed else Stage.START

    def split(self, text: str) -> list[str]:
        """Plain text and special tokens, in turns."""
        spellings = sorted((each for each in self.markers if each in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, spellings))})", text) if spellings else [text]

    def _unreasoning(self) -> Self:
        fields = {name: field for name, field in self.template.fields.items() if name not in REASONING_NAMES}
        return replace(self, template=replace(self.template, fields=fields), syntax=replace(self.syntax, reasoning=()))


def _built_in() -> dict[str, dict[str, Any]]:
    paths = sorted((path for path in files(formats).iterdir() if path.name.endswith(".toml")), key=str)
    return {path.name.removesuffix(".toml"): tomllib.loads(path.read_text("utf-8")) for path in paths}


def _from_file(name: str, evident: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """A file like ours in TOML, or a response template alone in JSON."""
    if not (path := Path(name).expanduser()).is_file():
        raise ValueError(f"it is neither a file, nor one of {', '.join(names)} and none.")
    if path.suffix.lower() != ".toml":
        return evident | {"template": json.loads(read_text(path))}
    data = tomllib.loads(read_text(path))
    if not {"template"} <= data.keys() <= {"template", "syntax", "evidence"} or not isinstance(
        data.get("syntax", {}), dict
    ):
        raise ValueError("it must have the table [template], and no other but [syntax].")
    return data
