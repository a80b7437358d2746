"""A tool, and what its JSON schema says about an argument that is not written as JSON."""

import json
from typing import Any, NamedTuple

Schema = dict[str, Any]

# Keywords that allow any value.
_NOTES = {"title", "description", "default", "examples", "deprecated", "nullable", "readOnly", "writeOnly"}
_NOTES |= {"$comment", "$schema", "$defs", "definitions"}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
# Some chat templates print these as Python does.
PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


class Tool(NamedTuple):
    name: str
    parameters: Schema
    strict: bool = False

    def branches(self, schema: Any) -> list[Schema]:
        """The alternatives that a part of its parameters allows: references, unions and enums are taken apart."""
        found, waiting, seen = [], [schema], set()
        while waiting:
            each = waiting.pop()
            each = {key: each[key] for key in each if key not in _NOTES} if isinstance(each, dict) else {}
            if "const" in each and "enum" not in each:
                each["enum"] = [each.pop("const")]
            if each.keys() == {"$ref"} and (target := self._resolve(each["$ref"])) is not None:
                waiting += [] if each["$ref"] in seen else [target]
                seen.add(each["$ref"])
            elif each.keys() == {"anyOf"} and isinstance(each["anyOf"], list):
                waiting += each["anyOf"]
            elif isinstance(each.get("type"), list):
                waiting += [each | {"type": kind} for kind in each["type"]]
            elif each.keys() <= {"type", "enum"} and isinstance(each.get("enum"), list):
                values = [value for value in each["enum"] if _has_type(value, each.get("type"))]
                found += [{"type": _TYPES.get(type(value), "null"), "const": value} for value in values]
            else:
                found.append(each)
        return found

    def typed(self, key: str, text: str) -> Any:
        """The value of an argument that is written without quotation marks, whatever its type."""
        properties = next((each.get("properties") for each in self.branches(self.parameters)), None)
        schema = properties.get(key) if isinstance(properties, dict) else None
        branches = self.branches(schema)
        if isinstance(schema, dict) and schema.get("nullable"):  # as transformers marks an optional parameter
            branches.append({"type": "null"})
        try:
            value = PYTHON_CONSTANTS[text.strip()] if text.strip() in PYTHON_CONSTANTS else json.loads(text)
        except (ValueError, RecursionError):
            return text
        if value is not None and takes_text(branches):
            return text
        return value if any(_has_type(value, each.get("type")) for each in branches) else text

    def _resolve(self, reference: Any) -> Any:
        if not isinstance(reference, str) or reference.split("/")[0] != "#":
            return None
        target: Any = self.parameters
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return target


def is_text(branch: Schema) -> bool:
    """Whether it is a string that a grammar can force without JSON's quotation marks."""
    is_plain = branch.get("type") == "string" and branch.keys() <= {"type", "const", "minLength", "maxLength"}
    return is_plain and branch.get("minLength", 0) in (0, 1)


def takes_text(branches: list[Schema]) -> bool:
    return any(map(is_text, branches)) and all(is_text(each) or each.get("type") == "null" for each in branches)


def _has_type(value: Any, kind: Any) -> bool:
    own = _TYPES.get(type(value), "null")
    whole = own == "number" and value.is_integer()
    return kind in (None, own) or (kind, own) == ("number", "integer") or (kind == "integer" and whole)
