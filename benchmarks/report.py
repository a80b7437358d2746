"""Prints what `benchmarks.cpu` measured, in Markdown: every median, and each goal beside its figure.

python -m benchmarks.report cpu.json
"""

import json
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

# figure -> target -> one value a turn
Results = dict[str, dict[str, list[float]]]
DEFAULT, PLAIN, BFLOAT16, CEILING = "Splitfill", "Splitfill, no speculation", "Splitfill, bfloat16", "ceiling"


def print_report(results: Results, blanks: dict[str, dict[str, str]]) -> None:
    print_medians(results)
    rows = [
        [work, goal, f"{statistics.median(turns):.2f}", f"{min(turns):.2f} to {max(turns):.2f}"]
        for work, goal, turns in _goals(results)
        if turns
    ]
    _print_table(["Work", "Goal", "Median of the turns' ratios", "Range"], rows)
    for workload, reasons in blanks.items():
        for name, reason in reasons.items():
            print(f"- {name} lacks a figure for {workload}: {reason}")


def print_medians(results: Results) -> None:
    names = list(dict.fromkeys(name for by_target in results.values() for name in by_target))
    rows = [
        [figure, *(f"{statistics.median(turns[name]):.4g}" if name in turns else "" for name in names)]
        for figure, turns in results.items()
    ]
    _print_table(["Median", *names], rows)


def _goals(results: Results) -> Iterator[tuple[str, str, list[float]]]:
    def turns(figure: str, name: str) -> list[float]:
        return results.get(figure, {}).get(name, [])

    def ratios(above: list[float], below: list[float]) -> list[float]:
        return [a / b for a, b in zip(above, below, strict=False)]  # a run may have been cut short

    def against(figure: str, ours: str, counts: Callable[[str], bool]) -> list[float]:
        """Against the best of the targets that count."""
        others = [values for name, values in results.get(figure, {}).items() if counts(name)]
        return ratios(turns(figure, ours), max(others, key=statistics.median, default=[]))

    def peers(prefix: str = "", bfloat16: bool = False) -> Callable[[str], bool]:
        def counts(name: str) -> bool:
            is_peer = name not in (DEFAULT, PLAIN, BFLOAT16, CEILING)
            return is_peer and name.startswith(prefix) and ("bfloat16" in name) == bfloat16

        return counts

    for figure, goal in (
        ("repeat: tokens/s", 2),
        ("repeat: tokens/s after the first", 2),
        ("prose_1: tokens/s", 0.97),
        ("prose_16: sampled tokens/s", 0.97),
    ):
        yield figure, f"{goal}× no speculation", ratios(turns(figure, DEFAULT), turns(figure, PLAIN))
    for figure, goal in (("greedy_1: tokens/s", 2), ("prose_16: greedy tokens/s", 1.3)):
        yield f"{figure}, no speculation", f"{goal}× vLLM", against(figure, PLAIN, peers("vLLM"))
        yield f"{figure}, no speculation", "1× llama.cpp", against(figure, PLAIN, peers("llama.cpp"))
    yield "score: tokens/s", "1.15× the best peer", against("score: tokens/s", DEFAULT, peers())
    yield "score: tokens/s, bfloat16", "1.15× the best peer", against("score: tokens/s", BFLOAT16, peers(bfloat16=True))
    for figure, goal in (("interference: beside / alone", 2.5), ("interference: p99 / quiet", 4)):
        yield figure, f"At most {goal}", turns(figure, DEFAULT)
    sampled, greedy = (turns(f"prose_16: {kind} tokens/s", PLAIN) for kind in ("sampled", "greedy"))
    yield "prose_16: sampled tokens/s, no speculation", "0.95× greedy", ratios(sampled, greedy)


def _print_table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(row)} |")
    print()


if __name__ == "__main__":
    written = json.loads(Path(sys.argv[1]).read_text())
    print_report(written["figures"], written["blanks"])
