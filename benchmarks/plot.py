"""Draws what `benchmarks.cpu --json` wrote: a bar for each median, and a dot for each turn.

python -m benchmarks.plot cpu.json cpu.png
"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {
    "score: tokens/s": "higher",
    "choices: s": "lower",
    "long: s": "lower",
    "generate: tokens/s on 1": "higher",
    "generate: tokens/s on 16": "higher",
    "interference: p99 gap ms": "lower",
}

if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    figure = Figure(figsize=(13, 4.4), layout="constrained")
    for axes, (name, better) in zip(figure.subplots(2, 3).flat, PANELS.items(), strict=True):
        turns = results.get(name, {})
        colours = ["#1f6feb" if target == "splitfill" else "#b0b7c0" for target in turns]
        axes.barh(list(turns), [statistics.median(values) for values in turns.values()], color=colours)
        for target, values in turns.items():
            axes.plot(values, [target] * len(values), "k.", markersize=3)
        axes.set_title(f"{name} ({better} is better)", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(sys.argv[2], dpi=100)
