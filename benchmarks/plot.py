"""Draws what `benchmarks.cpu --json` wrote: a bar for each median, and a dot for each turn.

python -m benchmarks.plot cpu.json cpu.png
"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.report import DEFAULT

PANELS = {
    "score: tokens/s": "higher",
    "choices: s": "lower",
    "long: s": "lower",
    "repeat: tokens/s": "higher",
    "prose_1: tokens/s": "higher",
    "prose_16: sampled tokens/s": "higher",
    "interference: beside s": "lower",
    "interference: p99 gap ms": "lower",
    "interference: streams' tokens/s meanwhile": "higher",
}

if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())["figures"]
    figure = Figure(figsize=(15, 7.5), layout="constrained")
    for axes, (name, better) in zip(figure.subplots(3, 3).flat, PANELS.items(), strict=True):
        turns = results.get(name, {})
        colours = ["#1f6feb" if target.startswith(DEFAULT) else "#b0b7c0" for target in turns]
        axes.barh(list(turns), [statistics.median(values) for values in turns.values()], color=colours)
        for target, values in turns.items():
            axes.plot(values, [target] * len(values), "k.", markersize=3)
        axes.set_title(f"{name}\n({better} is better)", fontsize=10)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(sys.argv[2], dpi=100)
