"""`--html`: the first entries, coloured by surprise. The page has no script, and loads nothing."""

import html
import math
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from string import Template

from splitfill._cli.entries import Entry
from splitfill._cli.lines import Layout
from splitfill._cli.sources import Task
from splitfill._cli.tally import figures
from splitfill._cli.terminal import SURPRISE_STEPS, escaped, surprise_level
from splitfill._rows import Result, document_of
from splitfill.client import Client, DocumentArguments
from splitfill.errors import InvalidRequestError
from splitfill.results import DocumentScores

_MOST_ENTRIES, _MOST_CHARS = 300, 1 << 25
# Of an entry, and of the page. A browser lays out this many in a few seconds.
_ENTRY_TOKENS, _PAGE_TOKENS = 2000, 150_000
_ALTERNATIVES, _MOST_ALTERNATIVES = 5, 20
_CALL_ENTRIES = 16


class Page:
    """Its entries are scored again with their alternatives, so it changes no output and works for a resumed run."""

    def __init__(self, path: Path, tasks: list[Task]) -> None:
        used = [each for task in tasks for each in (task.output, *(source.path for source in task.sources)) if each]
        if path.is_dir() or path.resolve() in map(Path.resolve, used):
            raise InvalidRequestError(f"--html is {path}, which is a folder, an input or the output. Choose another.")
        path.parent.stat()
        self._path, self._chars, self._count = path, 0, 0
        self._kept: list[tuple[Entry, Result]] = []

    def add(self, entry: Entry, result: Result) -> None:
        self._count += 1
        if len(self._kept) < _MOST_ENTRIES and self._chars < _MOST_CHARS:
            self._chars += len(entry.source)
            whole = "continuations" in result
            self._kept.append((entry, {name: each for name, each in result.items() if whole or type(each) is not list}))

    def write(self, client: Client, layout: Layout) -> None:
        sections = list(self._sections(client, layout))
        steps = [f"under {limit}" for limit in SURPRISE_STEPS] + ["more"]
        page = Template((files(__package__) / "page.html").read_text("utf-8")).substitute(
            model=_text(layout.model),
            legend=" ".join(f'<span class="s{level}">{step}</span>' for level, step in enumerate(steps)),
            extent=f"The first {len(sections)} of {self._count} entries." if len(sections) < self._count else "",
            sections="\n".join(sections),
        )
        if self._path.exists() and not self._path.is_file():
            self._path.write_text(page, "utf-8")
            return
        path = self._path.resolve()
        (partial := path.with_name(f".{path.name}.partial")).write_text(page, "utf-8")
        partial.replace(path)

    def _sections(self, client: Client, layout: Layout) -> Iterator[str]:
        options, model, tokens = layout.options, client.describe(), 0
        arguments: DocumentArguments = options.arguments | {
            "per_token": True,
            "top_k": min(options.top_k or _ALTERNATIVES, _MOST_ALTERNATIVES, model.vocab_size),
            "top_texts": model.has_tokenizer,
            "head": _ENTRY_TOKENS,
        }
        for start in range(0, len(self._kept), _CALL_ENTRIES):
            kept = self._kept[start : start + _CALL_ENTRIES]
            documents = [document_of(entry.fields, options) for entry, result in kept if "scored_tokens" in result]
            scored = iter(client.score_documents(documents, **arguments))
            for entry, result in kept:
                if "scored_tokens" in result:
                    scores = next(scored)
                    tokens += 0 if scores.token_ids is None else len(scores.token_ids)
                    heading, body = f"{entry.place} · {figures(result)}", _document(scores, result)
                elif "error" in result:
                    heading, body = entry.place, f'<p class="error">{_text(result["error"])}</p>'
                else:
                    heading, body = entry.place, _continuations(entry, result)
                yield f"<section><h2>{_text(heading)}</h2>{body}</section>"
                if tokens >= _PAGE_TOKENS:
                    return


def _document(scores: DocumentScores, result: Result) -> str:
    if scores.token_ids is None or scores.logprobs is None:
        return f'<p class="error">{_text(scores.error or "")}</p>'
    texts, spans, first = scores.texts or [f"{token} " for token in scores.token_ids], [], 0
    for at, text in enumerate(texts):
        if not text:  # a character that is split over tokens is as surprising as all of them together
            continue
        own, first = [row for row in range(first, at + 1) if not math.isnan(scores.logprobs[row])], at + 1
        if not own:
            spans.append(f'<span class="unscored">{_text(text)}</span>')
            continue
        logprob = float(scores.logprobs[own].sum())
        tip = [f"{text!r}  logprob {logprob:.2f}" + (f" in {len(own)} tokens" if len(own) > 1 else ""), ""]
        names = scores.top_ids if scores.top_texts is None else scores.top_texts
        assert names is not None and scores.top_logprobs is not None
        for name, each in zip(names[own[0]].tolist(), scores.top_logprobs[own[0]].tolist(), strict=True):
            tip.append(f"{math.exp(each):6.1%}  {name!r}")
        kind = f"s{surprise_level(logprob)}" + (" break" if text.startswith(("\n", "\r\n")) else "")
        spans.append(f'<span class="{kind}" data-tip="{_text(chr(10).join(tip))}">{_text(text)}</span>')
    rest = result["scored_tokens"] - scores.scored_tokens
    remark = f'<p class="remark">{rest} more tokens were scored.</p>' if rest else ""
    return f'<p class="text" dir="auto">{"".join(spans)}</p>{remark}'


def _continuations(entry: Entry, result: Result) -> str:
    lines = [f'<span class="unscored">{_text(str(entry.fields["context"]))}</span>']
    for text, each in zip(entry.fields["continuations"], result["continuations"], strict=True):
        level = surprise_level(each["total_logprob"] / each["scored_tokens"])
        words = f'<span class="s{level}" data-tip="{figures(each)}">{_text(str(text))}</span>'
        lines.append(f"{each['total_logprob']:.3f} {words}")
    return "".join(f'<p class="text">{line}</p>' for line in lines)


def _text(text: str) -> str:
    """Tabs and line ends stay, and other control characters are shown escaped."""
    return html.escape("\t".join(map(escaped, text.replace("\r\n", "\n").split("\t"))))
