"""A sweep's turns as tables and a plot."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

PHASES = ("compute", "exchange", "head", "shipping")
MIB = 1 << 20


class Turn(NamedTuple):
    ranks: int
    tokens: int
    first_token_s: float
    # The largest difference from the smallest group's scores.
    score_error: float
    # Each for one rank.
    chunk_tokens: int
    page_slots: int
    # A token's KV in all layers.
    token_bytes: int
    # What each rank reports of this prompt, as in /status.
    work: list[dict[str, float]]
    shard_weights: bool = False

    def total(self, name: str) -> float:
        return sum(rank[name] for rank in self.work)


class Row(NamedTuple):
    """All the turns of one size and length."""

    # The middle turn, or the slower of the middle two.
    turn: Turn
    rounds: int
    median_s: float
    fastest_s: float
    slowest_s: float
    score_error: float
    # Against the smallest group that ran this length, which has `fewest_ranks`.
    speedup: float
    fewest_ranks: int

    @property
    def efficiency(self) -> float:
        return self.speedup * self.fewest_ranks / self.turn.ranks


def summarize(turns: Iterable[Turn]) -> list[Row]:
    alike = defaultdict(list)
    for turn in sorted(turns, key=lambda turn: turn.first_token_s):
        alike[turn.tokens, turn.ranks].append(turn)
    medians = {key: statistics.median(turn.first_token_s for turn in each) for key, each in alike.items()}
    fewest = dict(sorted(alike, reverse=True))
    return [
        Row(
            each[len(each) // 2],
            len(each),
            medians[tokens, ranks],
            each[0].first_token_s,
            each[-1].first_token_s,
            max(turn.score_error for turn in each),
            medians[tokens, fewest[tokens]] / medians[tokens, ranks],
            fewest[tokens],
        )
        for (tokens, ranks), each in sorted(alike.items())
    ]


def print_table(header: str, rows: Iterable[Sequence[object]]) -> None:
    table = Table(*header.split(", "), box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row))
    Console(width=160).print(table)


def print_tables(rows: Sequence[Row]) -> None:
    times, ranks, wire = [], [], []
    for row in rows:
        turn = row.turn
        size = turn.tokens, turn.ranks
        seconds = row.rounds, f"{row.median_s:.2f}", f"{row.fastest_s:.2f} to {row.slowest_s:.2f}"
        times.append((*size, *seconds, f"{row.speedup:.2f}", f"{row.efficiency:.0%}", f"{row.score_error:.1g}"))
        for rank, work in enumerate(turn.work):
            phases = (f"{work[f'{phase}_s']:.3f}" for phase in PHASES)
            ranks.append(
                (*size, rank, *phases, *(f"{work[name] / MIB:.1f}" for name in ("stored_bytes", "pool_bytes")))
            )
        gathered, once = turn.total("gathered_bytes"), turn.total("stored_bytes") * (turn.ranks - 1)
        wire.append(
            (*size, *(f"{each / MIB:.1f}" for each in (gathered, gathered - once, turn.total("shipped_bytes"))))
        )
    print_table("Tokens, Ranks, Rounds, First token (s), Range (s), Speed-up, Efficiency, Largest score error", times)
    print_table("Tokens, Ranks, Rank, Compute (s), Exchange (s), Head (s), Shipping (s), KV (MiB), Pool (MiB)", ranks)
    print_table("Tokens, Ranks, Gathered (MiB), Of that re-gathered (MiB), Shipped (MiB)", wire)


def draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    latency, efficiency, split = figure.subplots(1, 3)
    lengths = sorted({row.turn.tokens for row in rows})
    for ranks in sorted({row.turn.ranks for row in rows}):
        own = [row for row in rows if row.turn.ranks == ranks]
        tokens, label = [row.turn.tokens for row in own], f"{ranks} rank{'s' * (ranks > 1)}"
        latency.plot(tokens, [row.median_s for row in own], "o-", label=label)
        latency.fill_between(tokens, [row.fastest_s for row in own], [row.slowest_s for row in own], alpha=0.2)
        efficiency.plot(tokens, [100 * row.efficiency for row in own], "o-", label=label)
    for axes, title, unit in ((latency, "Time to first token", "seconds"), (efficiency, "Efficiency", "% of linear")):
        axes.set_xscale("log", base=2)
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.set(title=title, xlabel="prompt tokens", ylabel=unit, ylim=(0, 1.08 * axes.get_ylim()[1]))
        axes.legend()
    longest = [row.turn for row in rows if row.turn.tokens == lengths[-1]]
    labels, below = [str(turn.ranks) for turn in longest], [0.0] * len(longest)
    for phase in PHASES:
        heights = [turn.total(f"{phase}_s") / turn.ranks for turn in longest]
        split.bar(labels, heights, bottom=below, label=phase)
        below = [low + height for low, height in zip(below, heights, strict=True)]
    split.set(title=f"A rank's mean time, {lengths[-1]:,} tokens", xlabel="ranks", ylabel="seconds")
    split.legend()
    figure.savefig(path, dpi=100)
