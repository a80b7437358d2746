"""A run's totals, and what it says about its entries on standard error."""

from dataclasses import dataclass

from splitfill._cli.entries import Entry
from splitfill._cli.terminal import note, warn
from splitfill._rows import Result, summary


@dataclass
class Tally:
    entries: int = 0
    bad: int = 0
    # Outputs whose input could not be read to its end.
    unfinished: int = 0
    tokens: int = 0
    total_logprob: float = 0.0
    # None once a result lacks them, as those of release 0.1 do.
    size_bytes: int | None = 0
    _warned_of_space: bool = False

    def add(self, entry: Entry, result: Result) -> None:
        self.entries += 1
        if "error" in result:
            self.bad += 1
            warn(f"{entry.place}: {result['error']}")
        elif "continuations" in result:
            self._check_context(entry)
        else:
            self.tokens += result["scored_tokens"]
            self.total_logprob += result["total_logprob"]
            known = self.size_bytes is not None and result.get("bytes") is not None
            self.size_bytes = self.size_bytes + result["bytes"] if known else None

    def report(self) -> None:
        if self.entries > 1:
            overall = f" In all: {figures(summary(self.tokens, self.total_logprob, self.size_bytes))}."
            note(f"Scored {self.entries - self.bad} of {self.entries} entries.{overall if self.tokens else ''}")
        if self.unfinished:
            warn(f"{self.unfinished} output(s) are not finished. Fix the input, and run the same command again.")

    def _check_context(self, entry: Entry) -> None:
        context = entry.fields.get("context")
        if not self._warned_of_space and isinstance(context, str) and context.endswith(" "):
            self._warned_of_space = True
            note(
                f"{entry.place}: Warning: the context ends in a space. Most tokenizers join a space to the next word, "
                "so its continuations score too low. Move the space to the start of each. This is said only once."
            )


def figures(result: Result) -> str:
    if not result["scored_tokens"]:
        return "no perplexity: nothing predicts a first token"
    words = f"perplexity {result['perplexity']:.2f} over {result['scored_tokens']} tokens"
    words += f", logprob {result['total_logprob']:.3f}"
    if result.get("bits_per_byte") is not None:
        words += f", {result['bits_per_byte']:.4f} bits per byte over {result['bytes']} bytes"
    return words
