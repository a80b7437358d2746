"""Messages into a prompt, as transformers does it. A template is a checkpoint's code, so it runs in a sandbox."""

import json
import uuid
from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from router import work
from splitfill.errors import InvalidRequestError, SplitfillError

# Pieces of output, a few for each message, before the first look at how long the text has become.
_FIRST_LOOK = 1 << 15
_CHARGE_BYTES = 1 << 12
_Look = Callable[[str], object]


class ChatTemplate:
    def __init__(self, sources: dict[str, str], special_tokens: dict[str, str]) -> None:
        self._sources, self._special_tokens = sources, special_tokens
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form))
        # On first use: a model whose template is broken can still serve the other routes.
        self._compile = cache(sandbox.from_string)

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any], look: _Look = len) -> str:
        """`look` gets the start of a long conversation now and then, and may refuse it."""
        source = (variables.get("tools") and self._sources.get("tool_use")) or self._sources.get("default")
        if not source:
            raise InvalidRequestError(
                "This model has no chat template. Use /v1/completions, or add a chat_template.jinja to its folder."
            )
        known = {"tools": None, "documents": None, **self._special_tokens, **variables, "messages": messages}
        try:
            pieces, next_look, uncharged = [], _FIRST_LOOK, 0
            for piece in self._compile(source).generate(known):
                if (uncharged := uncharged + 64 + 8 * len(piece)) > _CHARGE_BYTES:
                    work.spend(uncharged)
                    uncharged = 0
                pieces.append(piece)
                if len(pieces) == next_look:
                    look("".join(pieces))
                    next_look *= 2
            return "".join(pieces)
        except SplitfillError:
            raise
        except Exception as error:  # a template can raise anything
            raise InvalidRequestError(f"The model's chat template fails on these messages: {error}") from None

    def render_unfinished(self, messages: list[dict[str, Any]], variables: dict[str, Any], look: _Look = len) -> str:
        """Up to the end of the last message's content, for the model to continue it."""
        content, mark = messages[-1].get("content") or "", uuid.uuid4().hex
        text = self.render([*messages[:-1], messages[-1] | {"content": f"{content}{mark} "}], variables, look)
        before, found, after = text.rpartition(mark)
        if not found:
            raise InvalidRequestError("The chat template leaves out the last message, so it cannot be continued.")
        return before if after.startswith(" ") else before.rstrip()  # the template trims its messages


class _GenerationTag(Extension):
    """Marks the assistant's words for trainers, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's interface)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own escapes HTML."""
    known = {name: layout[name] for name in ("indent", "separators", "sort_keys") if name in layout}
    return json.dumps(value, ensure_ascii=ensure_ascii, **known)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
