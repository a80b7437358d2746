"""Messages into a prompt, by a checkpoint's template in transformers' sandbox. No message is left out in silence."""

import json
import re
import uuid
from collections.abc import Callable
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateSyntaxError

# apply_chat_template renders in one call, which could neither be charged for nor stopped.
from transformers.utils.chat_template_utils import _compile_jinja_template

from common.checkpoint.files import read_text
from router import work
from splitfill.errors import InvalidRequestError, SplitfillError, StartupError

Message = dict[str, Any]
_Look = Callable[[str], object]

# Pieces of output, a few for each message, before the first look at how long the text has become.
_FIRST_LOOK = 1 << 15
_CHARGE_BYTES = 1 << 12
_COPY_BYTES = 320
# Clients and templates have three names for an assistant's reasoning.
REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")
_MARK, _MARKS = "@@{}@@".format, re.compile(r"@@(\d+)@@")
_QUESTION = {"role": "user", "content": "?"}
_CALL = {"type": "function", "id": "123456789", "function": {"name": "f", "arguments": {}}}
_TOOL = {"description": "", "parameters": {"type": "object", "properties": {}}}
# For each role, what comes before and after it in a conversation that templates accept.
_SURROUNDINGS: dict[str, tuple[list[Message], list[Message]]] = {
    "system": ([], [_QUESTION]),
    "developer": ([], [_QUESTION]),
    "user": ([], []),
    "assistant": ([_QUESTION], []),
    "tool": ([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}], []),
}


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], for_tools: str | None = None) -> None:
        self._source, self._special_tokens = source, special_tokens
        self._for_tools = ChatTemplate(for_tools, special_tokens) if for_tools else None
        self._words = set(re.findall(r"\w+", source))
        # Those that follow a dot or a quote, as a message's fields and roles do.
        self._keys = set(re.findall(r"""[.'"](\w+)""", source))
        self._forms = cache(self._try_forms)

    @classmethod
    def of(cls, tokenizer: Any, model_type: str, override: str | None) -> Self | None:
        """`override` is the file that --chat-template names."""
        source: Any = tokenizer.chat_template
        for_tools = None
        if override:
            source = read_text(Path(override).expanduser())
        elif isinstance(source, dict):
            source, for_tools = source.get("default"), source.get("tool_use")
        elif not source and (ours := files(__package__) / f"{model_type}.jinja").is_file():
            source = ours.read_text("utf-8")
        if override and not source.strip():
            raise StartupError(f"--chat-template is {override}, which is empty. Give a file with a Jinja template.")
        if not isinstance(source, str) or not source:
            return None
        try:
            _compile_jinja_template(source)  # it is slow, and keeps the result
        except TemplateSyntaxError as error:
            if override:  # with a broken template of its own, a model can still serve the other routes
                raise StartupError(f"--chat-template {override}, line {error.lineno}: {error.message}") from None
        return cls(source, tokenizer.special_tokens_map, for_tools)

    @property
    def source(self) -> str:
        """With that of the template for tools, if there are two."""
        return self._source + (self._for_tools.source if self._for_tools else "")

    @cached_property
    def declares_tools(self) -> bool:
        return (self._for_tools or self)._shows([_QUESTION], _TOOL | {"name": _MARK(0)})

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """OpenAI's reasoning_effort, under the names that templates have for it."""
        thinks = effort != "none"
        if thinks and not self._words & {"reasoning_effort", "enable_thinking", "thinking"}:
            raise InvalidRequestError("The model's chat template has no switch for reasoning. Drop reasoning_effort.")
        return {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}

    def render(self, messages: list[Message], variables: dict[str, Any], look: _Look = len) -> str:
        """`look` gets the start of a long conversation now and then, and may refuse it."""
        if self._for_tools and variables.get("tools"):
            return self._for_tools.render(messages, variables, look)
        messages = list(map(self._adapted, messages))
        if isinstance(variables.get("tools"), list) and self._needs_whole_tools:
            variables = variables | {"tools": list(map(_whole, variables["tools"]))}
        text = self._render(messages, variables, look)
        self._check_all_shown(messages, variables)
        return text

    def render_unfinished(self, messages: list[Message], variables: dict[str, Any], look: _Look = len) -> str:
        """Up to the end of the last message's content, for the model to continue it."""
        content, mark = messages[-1].get("content") or "", uuid.uuid4().hex
        if isinstance(content, str):
            content = f"{content}{mark} "
        else:
            content = [*content[:-1], _part(f"{content[-1]['text']}{mark} ")]
        text = self.render([*messages[:-1], messages[-1] | {"content": content}], variables, look)
        before, found, after = text.rpartition(mark)
        if not found:
            raise InvalidRequestError("The chat template leaves out the last message, so it cannot be continued.")
        return before if after.startswith(" ") else before.rstrip()  # the template trims its messages

    def _adapted(self, message: Message) -> Message:
        """In the form that this template reads."""
        role, content = message["role"], message["content"]
        if role == "developer" and role not in self._keys:
            role = "system"
        takes_text, takes_parts = self._forms(role if role in _SURROUNDINGS else "user")
        if isinstance(content, list) and not takes_parts:
            work.spend(4 * sum(len(part["text"]) for part in content))
            content = "\n".join(part["text"] for part in content)
        elif isinstance(content, str) and takes_parts and not takes_text:
            content = [_part(content)]
        if len(message) == 2 and content is message["content"] and role == message["role"]:
            return message
        work.spend(2 * _COPY_BYTES)
        message = message | {"role": role, "content": content}
        for names in (REASONING_NAMES, ("tool_calls",), ("function_call",)):
            if given := next(filter(message.get, names), None):
                # A template that cuts the reasoning out of earlier turns has no field for it.
                if self._keys.isdisjoint(names) and not (names is REASONING_NAMES and "</think>" in self._source):
                    raise InvalidRequestError(
                        f"A message has {given!r}, for which the model's chat template has no place. Leave it out."
                    )
                message |= dict.fromkeys(names, message[given])
        return self._with_calls_adapted(message) if message.get("tool_calls") else message

    def _with_calls_adapted(self, message: Message) -> Message:
        """DeepSeek's templates want arguments as text, and some show calls only where there is no content at all.
        gpt-oss's takes either reasoning or content beside a call."""
        as_text, without_content, takes_both = self._call_form
        if as_text:
            message["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
        if without_content or (message.get("thinking") and not takes_both):
            message["content"] = None if without_content else ""
        return message

    @cached_property
    def _call_form(self) -> tuple[bool, bool, bool]:
        def shows(as_text: bool, **fields: Any) -> bool:
            call = _CALL | {"function": {"name": _MARK(0), "arguments": "{}" if as_text else {}}}
            return self._shows([_QUESTION, {"role": "assistant", "tool_calls": [call], **fields}])

        for as_text, content in ((False, ""), (True, ""), (False, None), (True, None)):
            if shows(as_text, content=content):
                return as_text, content is None, shows(as_text, content="?", thinking="?")
        return False, False, True

    @cached_property
    def _needs_whole_tools(self) -> bool:
        """Whether it fails on a tool without a description or parameters, which OpenAI's API allows."""
        return self.declares_tools and not self._shows([_QUESTION], {"name": _MARK(0)})

    def _shows(self, messages: list[Message], function: dict[str, Any] | None = None) -> bool:
        """Whether the mark in these messages, or in this tool, reaches the prompt."""
        variables = {"tools": [{"type": "function", "function": function}]} if function else {}
        try:
            return _MARK(0) in self._render(messages, variables)
        except InvalidRequestError:
            return False

    def _try_forms(self, role: str) -> tuple[bool, bool]:
        """Whether the template takes this role's content as a text, and whether as a list of parts."""

        def rendered(content: object) -> str:
            before, after = _SURROUNDINGS[role]
            try:
                return self._render([*before, {"role": role, "content": content}, *after], {})
            except InvalidRequestError:
                return ""

        of_parts = rendered([_part(_MARK(0)), _part(_MARK(1))])
        prints_the_list = re.search(r"""['"]text['"]""", of_parts)
        return _MARK(0) in rendered(_MARK(0)), _MARK(0) in of_parts and _MARK(1) in of_parts and not prints_the_list

    def _check_all_shown(self, messages: list[Message], variables: dict[str, Any]) -> None:
        """Renders again with each message's number for its content, since templates trim and cut the real ones."""
        marked, expected = [], []
        work.spend(_COPY_BYTES * len(messages))
        for index, message in enumerate(messages):
            # Several formats have no text beside a call.
            if message["content"] and not message.get("tool_calls"):
                mark = _MARK(index)
                message = message | {"content": mark if isinstance(message["content"], str) else [_part(mark)]}
                expected.append(index)
            marked.append(message)
        shown = {found[1] for found in _MARKS.finditer(self._render(marked, variables))}
        for index in expected:
            if str(index) not in shown:
                raise InvalidRequestError(
                    f"The model's chat template leaves out message {index}, of role {messages[index]['role'][:100]!r}. "
                    "Give it another role or place."
                )

    def _render(self, messages: list[Message], variables: dict[str, Any], look: _Look = len) -> str:
        known = {"tools": None, "documents": None, **self._special_tokens, **variables, "messages": messages}
        try:
            pieces, next_look, uncharged = [], _FIRST_LOOK, 0
            for piece in _compile_jinja_template(self._source).generate(known):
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


def _whole(tool: Any) -> Any:
    if not isinstance(tool, dict) or not isinstance(function := tool.get("function"), dict):
        return tool
    return tool | {"function": function | {name: value for name, value in _TOOL.items() if function.get(name) is None}}


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(function := call.get("function"), dict) or isinstance(function.get("arguments", ""), str):
        return call
    text = json.dumps(function["arguments"], ensure_ascii=False, default=list)
    work.spend(4 * len(text))
    return call | {"function": function | {"arguments": text}}


def _part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
