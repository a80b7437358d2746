"""OpenAI's `tools` and `tool_choice`."""

import re
from typing import Any, Literal, NamedTuple

from router import work
from router.requests.limits import within
from router.requests.model import ServedModel
from router.text.replies.format import CALLS
from router.text.replies.tools import Tool
from splitfill.errors import InvalidRequestError

ToolChoice = Literal["none", "auto", "required"] | dict[str, Any]
MAX_TOOLS = 1024
# No format could tell where a name with other characters ends.
_NAME = re.compile(r"[\w.:/-]{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}}


class Offer(NamedTuple):
    """The tools that a reply may call, by name."""

    tools: dict[str, Tool]
    required: bool = False
    # tool_choice names one, which is called once.
    named: bool = False


def offer_of(given: list[dict[str, Any]], choice: ToolChoice, model: ServedModel) -> Offer:
    if choice == "none" or (choice == "auto" and not given):
        return Offer({})
    if not given:
        raise InvalidRequestError("tool_choice asks for a call, but there are no tools. Send some, or drop it.")
    within("The number of tools", len(given), 1, MAX_TOOLS)
    tools: dict[str, Tool] = {}
    for index, each in enumerate(given):
        if (tool := _tool(each, f"tools.{index}")).name in tools:
            raise InvalidRequestError(f"Two tools have the name {tool.name!r}. Rename one.")
        tools[tool.name] = tool
    _check_model(model)
    if isinstance(choice, str):
        return Offer(tools, required=choice == "required")

    def chosen(entry: Any) -> Tool:
        work.check()
        if (name := _tool(entry, "A tool in tool_choice").name) not in tools:
            raise InvalidRequestError(f"tool_choice names {name!r}, which is not among the tools.")
        return tools[name]

    match choice:
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as some},
        }:
            return Offer({tool.name: tool for tool in map(chosen, some)}, required=mode == "required")
        case {"type": "allowed_tools"}:
            raise InvalidRequestError("tool_choice.allowed_tools must have the mode auto or required, and some tools.")
    tool = chosen(choice)
    return Offer({tool.name: tool}, required=True, named=True)


def _check_model(model: ServedModel) -> None:
    if model.chat_template and not model.chat_template.declares_tools:
        raise InvalidRequestError(
            "The model's chat template leaves out tools, so the model would never see them. "
            "Drop them, or start the server with a --chat-template that declares them."
        )
    if model.chat_template and not (model.reply_format and CALLS in model.reply_format.template.fields):
        raise InvalidRequestError(
            "The format of this model's tool calls is unknown. Start the server with --response-template, "
            "or set tool_choice to 'none', and tools only go to the chat template."
        )


def _tool(given: Any, place: str) -> Tool:
    match given:
        case {"function": {"name": str(name)} as function} if given.get("type", "function") == "function":
            parameters, strict = function.get("parameters") or _NO_PARAMETERS, function.get("strict") or False
        case _:
            raise InvalidRequestError(
                f'{place} must have the form {{"type": "function", "function": {{"name": ...}}}}.'
            )
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(f"{place} has the name {name[:200]!r}. Use 1 to 128 letters, digits and _ - . : /.")
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise InvalidRequestError(f"The parameters of the tool {name!r} must be the JSON schema of an object.")
    if not isinstance(strict, bool):
        raise InvalidRequestError(f"In the tool {name!r}, strict must be true or false.")
    return Tool(name, parameters, strict)
