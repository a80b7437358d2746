"""What an output must look like, as a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any

from llguidance import gbnf_to_lark, regex_to_lark

from splitfill.errors import InvalidRequestError
from splitfill.options import Sampling

MAX_GRAMMAR_CHARS = 1 << 18
# Without a bound, a weak model can write white space until its tokens run out.
_WHITESPACE = r"[ \t\r\n]{1,40}"
_IS_LARK = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start[ \t]*:(?!:=))", re.MULTILINE)


def grammar_of(asked: Sampling) -> str:
    """Empty if the output is free."""
    given = [name for name in ("json_schema", "regex", "grammar") if getattr(asked, name) is not None]
    given += ["choice"] if len(asked.choice) else []
    if len(given) > 1:
        raise InvalidRequestError(f"The output can follow one constraint, but {' and '.join(given)} are given.")
    if asked.json_schema is not None:
        return f"start: {json_rule(asked.json_schema)}"
    if asked.regex is not None:
        return f"start: {_regex_rule(_bounded('regex', asked.regex))}"
    if asked.grammar is not None:
        text = _bounded("grammar", asked.grammar)
        try:
            return text if _IS_LARK.search(text) else _from_gbnf(text)
        except Exception as error:  # llguidance raises bare exceptions
            cause = " ".join(str(error).split())[:300]
            raise InvalidRequestError(f"The grammar is neither Lark with a rule 'start', nor GBNF: {cause}") from None
    _bounded("list of choices", " ".join(asked.choice))
    # As one terminal, since llguidance's parser takes at most 2,000 alternatives.
    return "start: CHOICE\nCHOICE: " + " | ".join(map(quoted, asked.choice)) if given else ""


def json_rule(schema: Mapping[str, Any] | str | bool) -> str:
    """The right-hand side of a rule for JSON under this schema."""
    schema = schema_of(schema)
    own = schema.get("x-guidance", {})
    if isinstance(own, dict) and own.get("whitespace_flexible") is not False:
        schema["x-guidance"] = {"whitespace_pattern": _WHITESPACE} | own
    return "%json " + _bounded("JSON schema", json.dumps(schema, ensure_ascii=False, default=list))


def schema_of(given: Mapping[str, Any] | str | bool) -> dict[str, Any]:
    if isinstance(given, str):
        try:
            given = json.loads(_bounded("JSON schema", given))
            json.dumps(given, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"The JSON schema is not valid JSON: {error}.") from None
    if given is not True and not isinstance(given, Mapping):
        raise InvalidRequestError("The JSON schema must be an object.")
    return {} if given is True else dict(given)


def quoted(text: str) -> str:
    """A literal. It never matches a special token, which a grammar names as <[id]>."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark takes no bare DEL


def _regex_rule(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it
        raise InvalidRequestError("The regex ends in a backslash that escapes nothing. Double it, or drop it.")
    return f"/{regex_to_lark(regex)}/" if regex else '""'


def _from_gbnf(text: str) -> str:
    """llguidance's conversion, with each rule moved after those that it uses. Otherwise it takes quadratic time."""
    rules = gbnf_to_lark.GrammarParser().parse(text)
    sorter = TopologicalSorter({name: _references(rule) for name, rule in rules.items()})
    with suppress(CycleError):  # recursive rules, and those that use them, go last
        sorter.prepare()
    ordered: dict[str, gbnf_to_lark.RuleNode] = {}
    while ready := sorter.get_ready():
        ordered |= {name: rules[name] for name in ready if name in rules}
        sorter.done(*ready)
    ordered |= rules
    gbnf_to_lark.resolve(ordered)
    return "\n".join(map(str, ordered.values()))


def _references(node: gbnf_to_lark.ASTNode) -> list[str]:
    if isinstance(node, gbnf_to_lark.RuleRefNode):
        return [node.name]
    return [name for child in node.children() for name in _references(child)]


def _bounded(name: str, text: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARS:
        raise InvalidRequestError(f"The {name} has {len(text)} characters; the limit is {MAX_GRAMMAR_CHARS}.")
    return text
