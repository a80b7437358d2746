"""`splitfill score`: from entries to a terminal or to files."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from pathlib import Path

from rich import progress
from rich.text import Text

from splitfill._cli.entries import Entry
from splitfill._cli.lines import Layout
from splitfill._cli.output import Output, check_output, output_of
from splitfill._cli.page import Page
from splitfill._cli.sources import Task, UnreadableError
from splitfill._cli.tally import Tally, figures
from splitfill._cli.terminal import coloured, escaped, legend, note, stderr, stdout, style, warn
from splitfill._pipeline import Work, scored
from splitfill._rows import Options, Result
from splitfill.client import Client

# What the end of a file weighs in the pipeline, in characters. It keeps the open files to about a hundred.
_FILE_CHARS = 1 << 18
# An output, and its next entry, the fault that cut its input short, or None at its end.
_Step = tuple[Output, Entry | UnreadableError | None]


def run(
    tasks: list[Task],
    server: AbstractContextManager[Client],
    options: Options,
    output_field: str,
    as_json: bool,
    html: Path | None,
    concurrency: int,
) -> Tally:
    for task in tasks:
        check_output(task, output_field)
    tally, page = Tally(), Page(html, tasks) if html else None
    to_stdout = any(task.output is None for task in tasks)
    shown = to_stdout and not as_json and stdout.is_terminal
    options = replace(options, per_token=True) if shown else options
    with ExitStack() as stack:
        client = stack.enter_context(server)
        client.score_documents([], **options.arguments)  # the server checks the options
        layout = Layout(output_field, client.describe().name, options)
        advance = _progress_bar(stack, tasks, tally, hidden=shown or (to_stdout and sys.stdout.isatty()))

        def seen(entry: Entry, result: Result) -> None:
            tally.add(entry, result)
            if page:
                page.add(entry, result)
            advance()

        outputs = (stack.enter_context((_Terminal if shown else output_of)(task, layout)) for task in tasks)
        work = _work(zip(tasks, outputs, strict=True), seen)
        for (output, step), result in stack.enter_context(closing(scored(client, work, options, concurrency))):
            if isinstance(step, Entry):
                if step.problem or "error" in result:
                    place = {"file": step.file} if len(tasks[0].sources) > 1 else {}
                    result = place | {"line": step.line, "error": step.problem or result["error"]}
                output.write(step, result)
                seen(step, result)
                continue
            if step:
                warn(f"Error: {step}")
                tally.unfinished += 1
            else:
                output.finish()
            output.close()
        if page:
            page.write(client, layout)
    tally.report()
    return tally


def _work(outputs: Iterator[tuple[Task, Output]], seen: Callable[[Entry, Result], None]) -> Iterator[Work[_Step]]:
    """One stream over all the files, so that the server does not run dry between two."""
    resumed = 0

    def counted(entry: Entry, result: Result) -> None:
        nonlocal resumed
        resumed += 1
        seen(entry, result)

    for task, output in outputs:
        fault = None
        try:
            entries = output.resume(map(output.admit, task.entries()), counted)
            if entries is None:
                output.close()
                continue
            if resumed:
                note(f"Going on after the {resumed} entries that are already in the output.")
                resumed = 0
            for entry in entries:
                yield Work((output, entry), None if entry.problem else entry.fields, len(entry.source))
        except UnreadableError as error:
            fault = error
        yield Work((output, fault), None, _FILE_CHARS)
    if resumed:
        note(f"{resumed} entries were already in the output.")


def _progress_bar(stack: ExitStack, tasks: list[Task], tally: Tally, hidden: bool) -> Callable[[], None]:
    """By the bytes read, since counting the lines first would take a second pass."""
    if hidden or not stderr.is_terminal:
        return lambda: None
    sources = [source for task in tasks for source in task.sources]
    total = None if any(source.size is None for source in sources) else sum(source.size or 0 for source in sources)
    columns = progress.BarColumn(), progress.TaskProgressColumn(), "{task.description}", progress.TimeRemainingColumn()
    bar = stack.enter_context(progress.Progress(*columns, console=stderr, transient=True, redirect_stdout=False))
    line, due_s = bar.add_task("", total=total), 0.0

    def advance() -> None:
        nonlocal due_s
        if bar.get_time() >= due_s:
            read, due_s = sum(source.read_bytes for source in sources), bar.get_time() + 0.1
            bar.update(line, completed=read, description=f"{tally.entries:,} entries, {tally.tokens:,} tokens")

    return advance


class _Terminal(Output):
    def admit(self, entry: Entry) -> Entry:
        return entry

    def write(self, entry: Entry, result: Result) -> None:
        if "continuations" in result:
            stdout.print(escaped(str(entry.fields["context"])), style="dim")
            pairs = zip(entry.fields["continuations"], result["continuations"], strict=True)
            for index, (text, each) in enumerate(pairs):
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
            stdout.print(figures(result), style="bold")

    def finish(self) -> None:
        stdout.print(legend())
