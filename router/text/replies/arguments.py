"""The grammar of a tool's arguments, from its JSON schema, in each way that formats write them."""

import json
import re
from operator import index
from typing import Any

from router.text.grammars import json_rule, quoted
from router.text.replies.format import Syntax
from router.text.replies.lark import Rules
from router.text.replies.tools import Schema, Tool, is_text, takes_text
from splitfill.errors import InvalidRequestError

_ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties"}
_KEY_IN_TAG = re.compile(r'[^<>"\n]+')
_BARE_KEY = re.compile(r"\w[\w.-]*")


class Arguments:
    def __init__(self, tool: Tool, syntax: Syntax, rules: Rules) -> None:
        self._tool, self._syntax, self._rules = tool, syntax, rules

    def rule(self) -> str:
        branches = self._tool.branches(self._tool.parameters)
        schema = (branches[0] if len(branches) == 1 else self._tool.parameters) | {"type": "object"}
        try:
            if _is_record(schema):  # an argument that a tool does not name is of no use to it
                schema = {"additionalProperties": False} | schema
            if self._syntax.text_argument:
                return self._tags(schema)
            return self._value(schema) if self._syntax.quote else self._json(schema)
        except (TypeError, AttributeError, RecursionError):
            raise InvalidRequestError(
                f"The parameters of the tool {self._tool.name!r} are no valid JSON schema, or nest too deeply."
            ) from None

    def _json(self, schema: Any) -> str:
        if '"$ref": "#' in json.dumps(schema, default=list):  # its references lead into the whole
            whole = {key: value for key, value in self._tool.parameters.items() if key not in ("$id", "$schema")}
            text = json.dumps(schema | {"$defs": {"whole": whole}}, default=list)
            schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/whole'))
        # A tool that is not strict may have keywords that llguidance lacks.
        options = _ON_ONE_LINE | {"lenient": not self._tool.strict}
        return self._rules.add(json_rule(({} if schema is True else schema) | {"x-guidance": options}))

    def _tags(self, schema: Schema) -> str:
        if self._tool.strict and not _is_record({"properties": {}} | schema):
            raise InvalidRequestError(
                f"This model writes each argument by itself, so the parameters of the strict tool {self._tool.name!r} "
                "can have only properties, and required names among them. Simplify them, or drop strict."
            )
        required, properties = set(schema.get("required", ())), schema.get("properties", {})
        tags = " ".join(self._tag(key, each) + "?" * (key not in required) for key, each in properties.items())
        return tags or r'"\n"?'  # some chat templates write an empty line for none

    def _tag(self, key: str, schema: Any) -> str:
        if not _KEY_IN_TAG.fullmatch(key):
            raise InvalidRequestError(
                f"The tool {self._tool.name!r} has a parameter {key[:200]!r} that this model cannot write. Rename it."
            )
        rules, syntax, branches = self._rules, self._syntax, self._tool.branches(schema)
        (text_open, text_close), is_untyped = syntax.text_argument, not syntax.json_argument
        json_open, json_close = syntax.json_argument or syntax.text_argument
        ways, constants = [], []
        if any(each.get("type") == "null" for each in branches):
            constants += ["null", *["None"] * is_untyped]
        if is_untyped and {"type": "boolean"} in branches:
            constants += ["True", "False"]
        if takes_text(branches):
            value = rules.until(_text(branches, text_close), text_close)
            ways.append(f"{rules.filled(text_open, '{key}', key)} {value}")
        else:
            ways.append(f"{rules.filled(json_open, '{key}', key)} {self._json(schema)} {rules.fixed(json_close)}")
            constants = [each for each in constants if each != "null"]
        if constants:
            value = rules.until(" | ".join(map(quoted, constants)), json_close)
            ways.append(f"{rules.filled(json_open, '{key}', key)} {value}")
        return rules.add(" | ".join(ways))

    def _value(self, schema: Any) -> str:
        """With bare keys and the format's quotation mark. What that cannot force is JSON, which is read as well."""

        def body() -> str:
            branches, quote = self._tool.branches(schema), self._syntax.quote
            ways = [self._compound(each) for each in branches if not is_text(each)]
            if any(map(is_text, branches)):
                ways.append(f"{self._rules.fixed(quote)} {self._rules.until(_text(branches, quote), quote)}")
            return " | ".join(ways) or self._json(schema)

        return self._rules.named((self._tool.name, json.dumps(schema, default=list)), body)

    def _compound(self, schema: Schema) -> str:
        if schema.get("type") == "array" and schema.keys() <= {"type", "items", "minItems", "maxItems"}:
            item, least, most = self._value(schema.get("items")), schema.get("minItems", 0), schema.get("maxItems")
            if most is None or most > 1:
                more = f"{{{max(0, least - 1)},{'' if most is None else most - 1}}}"
                return f'"[" ({item} ("," {item}){more}){"?" * (not least)} "]"'
        if schema.get("type") != "object" or not _is_record(schema):
            return self._json(schema)
        # For the properties from each on: all that may follow another, and all that may come first.
        following = leading = '""'
        for key in sorted(schema["properties"], key=str.lower)[::-1]:  # as the chat template sorts them
            name = self._rules.filled("{key}:", "{key}", key if _BARE_KEY.fullmatch(key) else quoted(key))
            entry = self._rules.add(f"{name} {self._value(schema['properties'][key])}")
            optional = key not in schema.get("required", ())
            leading = self._rules.add(f"{entry} {following}" + f" | {leading}" * optional)
            following = self._rules.add(f'("," {entry}){"?" * optional} {following}')
        return f'"{{" {leading} "}}"'


def _is_record(schema: Schema) -> bool:
    """Whether it is an object of named properties, about which nothing else is said."""
    is_plain = "properties" in schema and schema.keys() <= _OBJECT_KEYS
    return is_plain and schema["properties"].keys() >= set(schema.get("required", ()))


def _text(branches: list[Schema], closing: str) -> str:
    """A terminal for the strings among these."""
    first, second, *_ = (f"\\x{{{ord(each):x}}}" for each in closing + closing)
    ways = []
    for each in filter(is_text, branches):
        if "const" in each:
            ways.append(quoted(each["const"]))
            continue
        most = index(each["maxLength"]) if "maxLength" in each else None
        # By their lengths. If the string cannot be empty, the closing text must not pass for its start.
        starts = {1: f"[^{first}]", 2: f"{first}[^{second}]"} if each.get("minLength") else {0: ""}
        ways += [
            f"/{start}(?s:.{{0,{'' if most is None else most - length}}})/"
            for length, start in starts.items()
            if most is None or most >= length
        ]
    return " | ".join(ways)
