"""The text of a tool call as a name and arguments."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import regex  # type: ignore[import-untyped]
from transformers.utils.chat_parsing.content_parsers import TYPED_STRUCTURED_PARSERS, process_field
from transformers.utils.chat_parsing.response_templates import ResponseTemplateField

from router.text.replies.tools import Tool

# Breaks up ordinary tokens that spell a special one, until the text is parsed. No decoded text has it.
BREAK = "\udc00"
_STRING_OR_CONSTANT = re.compile(r'"(?:\\.|[^"\\])*+"|Infinity|NaN')


class Call(NamedTuple):
    name: str
    # A JSON object.
    arguments: str


def read_calls(
    body: str, field: ResponseTemplateField, captures: dict[str, str], tools: Mapping[str, Tool]
) -> list[Call]:
    """Empty unless all of the text is calls of these tools."""
    options = field.content_args
    try:
        if field.content == "xml-inline" and _has_stray_text(body, options["tag_pattern"]):
            return []
        if field.content == "json" and options.get("string_delims"):
            body, field = _as_json(body, options["string_delims"]), replace(field, content_args={})
        parsed = process_field(body, field, captures)
        is_typed = field.content in TYPED_STRUCTURED_PARSERS or "value_parser_by" in options
        return [_call(each, tools, is_typed) for each in (parsed if isinstance(parsed, list) else [parsed])]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []


def _call(parsed: Any, tools: Mapping[str, Tool], is_typed: bool) -> Call:
    function = parsed.get("function", parsed)
    tool, arguments = tools[function["name"]], function["arguments"] if len(function) > 1 else {}
    if isinstance(arguments, str):  # some models write them as OpenAI's API does
        arguments = json.loads(arguments)
    arguments = {
        key: value if is_typed or not isinstance(value, str) else tool.typed(key, value)
        for key, value in arguments.items()
    }
    text = _STRING_OR_CONSTANT.sub(_finite, json.dumps(arguments, ensure_ascii=False).replace(BREAK, ""))
    text.encode()  # half a character cannot be sent
    return Call(tool.name, text)


def _finite(found: re.Match[str]) -> str:
    """JSON may have a number that is too large for a float, but none of Python's words for one."""
    if found[0] == "NaN":
        raise ValueError("NaN is not JSON")
    return "1e999" if found[0] == "Infinity" else found[0]


def _has_stray_text(body: str, tag_pattern: str) -> bool:
    """transformers skips what is no tag, and the call would lack an argument."""
    rest = regex.sub(tag_pattern, "", body, flags=regex.DOTALL)
    return re.search(r"\w", re.sub(r"</[^<>]*>", "", rest)) is not None


def _as_json(body: str, quotes: list[list[str]]) -> str:
    """In one pass. transformers takes one for each string, and knows no key but a word."""
    texts = "|".join(rf"{regex.escape(start)}(?P<text>.*?)(?:{regex.escape(end)}|\Z)" for start, end in quotes)
    pattern = texts + r"""|"(?:\\.|[^"\\])*+"?|(?<=[{,]\s*)(?P<text>[\w$@][\w$@. -]*+)(?=:)|(?P<null>\bNone\b)"""

    def rewritten(found: Any) -> Any:
        return json.dumps(found["text"]) if found["text"] is not None else "null" if found["null"] else found[0]

    return str(regex.sub(pattern, rewritten, body, flags=regex.DOTALL))
