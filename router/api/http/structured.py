"""OpenAI's response_format and vLLM's structured_outputs, as the fields of `Sampling` that they stand for."""

from typing import Any, Literal

from pydantic import Field

from router.api.http.bodies import Body, Many
from router.text.grammars import schema_of
from splitfill.errors import InvalidRequestError

_ANY_OBJECT = {"type": "object"}


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # the output follows the schema either way


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    json_schema: str | dict[str, Any] | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Many[str] | None = Field(default=None, min_length=1)
    grammar: str | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None


def constraint(response_format: ResponseFormat | None, asked: StructuredOutputs | None) -> dict[str, Any]:
    asked = asked or StructuredOutputs()
    schemas = [asked.json_schema, _ANY_OBJECT if asked.json_object else None, _schema(response_format)]
    if len(given := [schema for schema in schemas if schema is not None]) > 1:
        raise InvalidRequestError("Give one of response_format, and the json and json_object of structured_outputs.")
    schema = schema_of(given[0]) if given else None
    if spacing := _spacing(asked):
        if schema is None:
            raise InvalidRequestError("disable_any_whitespace and whitespace_pattern are for JSON. Leave them out.")
        if isinstance(own := schema.get("x-guidance", {}), dict):
            schema["x-guidance"] = own | spacing
    return {"json_schema": schema, "regex": asked.regex, "choice": asked.choice or (), "grammar": asked.grammar}


def _spacing(asked: StructuredOutputs) -> dict[str, Any]:
    """As llguidance's options, which a schema has under x-guidance."""
    if asked.disable_any_whitespace and asked.whitespace_pattern:
        raise InvalidRequestError("disable_any_whitespace and whitespace_pattern exclude each other. Drop one.")
    if asked.disable_any_whitespace or asked.whitespace_pattern == "":
        return {"whitespace_flexible": False}
    return {"whitespace_pattern": asked.whitespace_pattern} if asked.whitespace_pattern else {}


def _schema(asked: ResponseFormat | None) -> dict[str, Any] | None:
    if asked is None:
        return None
    if (asked.type == "json_schema") != (asked.json_schema is not None):
        raise InvalidRequestError("In response_format, the type json_schema and the field json_schema go together.")
    return asked.json_schema.json_schema if asked.json_schema else _ANY_OBJECT if asked.type == "json_object" else None
