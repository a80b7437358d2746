"""`splitfill generate`."""

import sys

from splitfill._cli.entries import decoded, unpacked, whole_entry
from splitfill._cli.terminal import escaped, stdout
from splitfill.client import Client
from splitfill.errors import InvalidRequestError
from splitfill.options import Sampling


def read_prompt(given: str | None) -> str:
    if given is not None and given != "-":
        return given
    if given is None and sys.stdin.isatty():
        raise InvalidRequestError("There is no prompt. Give a PROMPT, or pipe one in.")
    entry = whole_entry(decoded(unpacked(sys.stdin.buffer, "The input"), None))
    if entry.problem:
        raise InvalidRequestError(f"The input cannot be used. {entry.problem}")
    return str(entry.fields["text"])


def stream(client: Client, prompt: str, sampling: Sampling) -> None:
    for update in client.stream(prompt, sampling):
        text = "\t".join(map(escaped, update.text.split("\t"))) if stdout.is_terminal else update.text
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()
    print()
