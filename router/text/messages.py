"""Messages as clients send them, in the form that chat templates read."""

import contextlib
from typing import Any

from router import work
from router.text.json_pieces import load
from splitfill.errors import InvalidRequestError


def for_template(given: dict[str, Any]) -> dict[str, Any]:
    work.check()
    if len(given) == 2 and isinstance(given.get("content"), str):
        return given
    if given.get("content") is None and given["role"] in ("system", "user"):
        raise InvalidRequestError(f"A {given['role']} message has no content. Put its text in the field 'content'.")
    content = given.get("content") or ""
    if isinstance(content, list) and not all(
        part.get("type") == "text" and isinstance(part.get("text"), str) for part in content
    ):
        raise InvalidRequestError("Only text is supported in a message. Leave out its other parts.")
    message = {name: value for name, value in given.items() if value is not None and name != "content"}
    for call in message.get("tool_calls", ()):  # OpenAI sends arguments as JSON text, and templates want an object
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
            text = call["function"]["arguments"].encode()
            call["function"]["arguments"] = load(text, len(text), verbatim=True)
    return message | {"content": content}
