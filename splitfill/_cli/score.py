"""`splitfill score`: from entries to a terminal or to JSON Lines."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from rich import progress
from rich.text import Text

from splitfill._cli.entries import Entry, read_entries, text_entry
from splitfill._cli.output import Layout
from splitfill._cli.scoring import Options, Result, Tally, perplexity, scored
from splitfill._cli.terminal import coloured, escaped, legend, stderr, stdout, style
from splitfill.client import Client
from splitfill.errors import InvalidRequestError


class Source(ExitStack):
    """The entries to score. It reads the first as it is made, so that a wrong file fails before a model starts."""

    def __init__(self, text: str | None, path: Path | None, form: str, encoding: str | None) -> None:
        super().__init__()
        self.file: BinaryIO | None = None
        self.size: int | None = None
        if text is not None and path:
            raise InvalidRequestError("Give a TEXT or --input, not both.")
        if text not in (None, "-"):
            if os.path.isfile(text or ""):
                stderr.print(escaped(f"Scoring the words {text!r}. To score the file of that name, use --input."))
            self.entries = iter([text_entry(text or "")])
            return
        if path and str(path) != "-":
            self.file, name = self.enter_context(path.open("rb")), str(path)
        elif text is None and not path and sys.stdin.isatty():
            raise InvalidRequestError("There is nothing to score. Give a TEXT or --input FILE, or pipe text in.")
        else:
            self.file, name = sys.stdin.buffer, "The input"
        self.size = path.stat().st_size if path and path.is_file() else None
        entries = read_entries(self.file, name, form, encoding)
        if (first := next(entries, None)) is None:
            raise InvalidRequestError(f"{name} is empty, so there is nothing to score.")
        self.entries = chain([first], entries)


def run(
    source: Source,
    server: AbstractContextManager[Client],
    options: Options,
    output: Path | None,
    output_field: str,
    as_json: bool,
    concurrency: int,
) -> Tally:
    tally = Tally()
    if str(output) == "-":
        output, as_json = None, True
    with ExitStack() as stack:
        if output and output.is_file() and source.size and output.samefile(source.file.name):  # type: ignore[union-attr]
            raise InvalidRequestError("--output is the input file. Choose another.")
        resumable = output is not None and (output.is_file() or not output.exists())
        sink = stack.enter_context(output.open("a+b" if resumable else "wb")) if output else sys.stdout.buffer
        client = stack.enter_context(server)
        if not (output or as_json) and stdout.is_terminal:
            for entry, result in scored(client, source.entries, replace(options, per_token=True), concurrency):
                tally.add(entry, result)
                _show(entry, result)
            stdout.print(legend())
        else:
            chosen = {name: value for name, value in vars(options).items() if value != getattr(Options, name)}
            layout = Layout(output_field, {"model": client.describe().name} | ({"options": chosen} if chosen else {}))
            entries: Iterator[Entry] = map(layout.admit, source.entries)
            if resumable:
                entries = layout.resume(sink, entries, tally)
                if tally.entries:
                    stderr.print(f"Going on after the {tally.entries} entries that are already in the output.")
            advance = _progress_bar(stack, source, tally, hidden=sink.isatty())
            for entry, result in stack.enter_context(closing(scored(client, entries, options, concurrency))):
                sink.write(layout.line(entry, result))
                sink.flush()
                tally.add(entry, result)
                advance()
    if tally.entries > 1:
        overall = f" In all: {_figures(tally.tokens, tally.total_logprob)}." if tally.tokens else ""
        stderr.print(f"Scored {tally.entries - tally.bad} of {tally.entries} entries.{overall}")
    return tally


def _progress_bar(stack: ExitStack, source: Source, tally: Tally, hidden: bool) -> Callable[[], None]:
    """By the bytes read, since counting the lines first would take a second pass."""
    columns = progress.BarColumn(), progress.TaskProgressColumn(), "{task.description}", progress.TimeRemainingColumn()
    disable = hidden or not stderr.is_terminal
    bar = progress.Progress(*columns, console=stderr, transient=True, redirect_stdout=False, disable=disable)
    if disable:
        return lambda: None
    task = stack.enter_context(bar).add_task("", total=source.size)

    def advance() -> None:
        read = source.file.tell() if source.file and source.size and not source.file.closed else source.size
        bar.update(task, completed=read, description=f"{tally.entries:,} entries, {tally.tokens:,} tokens")

    return advance


def _show(entry: Entry, result: Result) -> None:
    if "continuations" in result:
        stdout.print(escaped(str(entry.fields["context"])), style="dim")
        for index, (text, each) in enumerate(zip(entry.fields["continuations"], result["continuations"], strict=True)):
            mark = "* " if index == result["best"] else "  "
            words = escaped(str(text)), style(each["total_logprob"] / each["scored_tokens"])
            stdout.print(Text.assemble(mark, f"{each['total_logprob']:9.3f}  ", words))
    elif "error" not in result:
        tokens = result["tokens"] or [f"{token} " for token in result["token_ids"]]
        stdout.print(coloured(tokens, result["logprobs"]))
        for token, ids, logprobs in zip(
            tokens, result.get("top_ids", ()), result.get("top_logprobs", ()), strict=False
        ):
            if ids:
                likeliest = "  ".join(f"{each}: {logprob:.2f}" for each, logprob in zip(ids, logprobs, strict=True))
                stdout.print(f"{token!r:>16}  {likeliest}", style="dim")
        stdout.print(_figures(result["scored_tokens"], result["total_logprob"]), style="bold")


def _figures(count: int, total_logprob: float) -> str:
    if not count:
        return "no perplexity: nothing predicts a first token"
    return f"perplexity {perplexity(count, total_logprob):.2f} over {count} tokens, logprob {total_logprob:.3f}"
