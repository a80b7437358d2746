"""A cost model of context-parallel prefill: checked against a sweep, or projected to GPUs that it has not run on.

python -m benchmarks.context_parallel.cost --check cp.json
python -m benchmarks.context_parallel.cost
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.context_parallel.report import MIB, Turn, print_table, summarize
from common.checkpoint import Checkpoint
from splitfill import Settings


class Shape(NamedTuple):
    """A dense model with grouped-query attention and a gated feed-forward layer."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    feed_forward: int
    vocabulary: int
    value_bytes: int

    @property
    def row_bytes(self) -> int:
        return 2 * self.kv_heads * self.head_size * self.value_bytes

    def linear_flops(self, tokens: int) -> int:
        """Of one layer."""
        return 2 * tokens * self.hidden * (2 * (self.heads + self.kv_heads) * self.head_size + 3 * self.feed_forward)

    def attention_flops(self, start: int, stop: int) -> int:
        """Of one layer, for the queries at these positions."""
        return 2 * self.heads * self.head_size * (stop * (stop + 1) - start * (start + 1))

    def head_flops(self, tokens: int) -> int:
        return 2 * tokens * self.hidden * self.vocabulary


class Machine(NamedTuple):
    """Rates are for one rank, each second."""

    linear_flops: float
    attention_flops: float
    head_flops: float
    link_bytes: float
    chunk_tokens: int
    page_slots: int
    # Of each hop of a gather's ring.
    hop_s: float = 0.0
    # Putting the gathered pages in order; on a CPU this hides in the other rates.
    copy_bytes: float = float("inf")
    # Whether earlier chunks' pages arrive while the layer before computes.
    overlaps: bool = False


class Cost(NamedTuple):
    seconds: float
    # By one rank.
    gathered_bytes: int


LLAMA_8B = Shape(32, 4096, 32, 8, 128, 14336, 128256, value_bytes=2)
# Assumptions, not measurements.
H100 = Machine(600e12, 450e12, 550e12, 300e9, 8192, 64, hop_s=10e-6, copy_bytes=1e12, overlaps=True)
CARDS_IN_A_NODE = 8
# By a node's network cards: what a gather that crosses nodes brings each rank, in bytes a second.
NETWORKS = {"8 × 400 Gb/s": 250e9, "400 Gb/s": 40e9}


def predict(shape: Shape, machine: Machine, tokens: int, ranks: int) -> Cost:
    seconds, gathered_bytes = shape.head_flops(tokens) / ranks / machine.head_flops, 0
    page_tokens, page_bytes = machine.page_slots * ranks, (ranks - 1) * machine.page_slots * shape.row_bytes
    for start in range(0, tokens, machine.chunk_tokens * ranks):
        stop = min(tokens, start + machine.chunk_tokens * ranks)
        layer_s = shape.linear_flops(stop - start) / ranks / machine.linear_flops
        layer_s += shape.attention_flops(start, stop) / ranks / machine.attention_flops
        if ranks > 1:
            # Every step gathers its whole context again.
            pages, early = -(-stop // page_tokens), start // page_tokens if machine.overlaps else 0
            layer_s += stop * shape.row_bytes / machine.copy_bytes
            layer_s = max(layer_s, early * page_bytes / machine.link_bytes)
            layer_s += (pages - early) * page_bytes / machine.link_bytes + (ranks - 1) * machine.hop_s
            gathered_bytes += shape.layers * pages * page_bytes
        seconds += shape.layers * layer_s
    return Cost(seconds, gathered_bytes)


def shape_of(model: str, token_bytes: int) -> Shape:
    config = Checkpoint(Settings(model)).config.to_dict()
    layers, hidden, heads = config["num_hidden_layers"], config["hidden_size"], config["num_attention_heads"]
    kv_heads, size = config.get("num_key_value_heads") or heads, config.get("head_dim") or hidden // heads
    value_bytes = token_bytes // (2 * layers * kv_heads * size)
    return Shape(layers, hidden, heads, kv_heads, size, config["intermediate_size"], config["vocab_size"], value_bytes)


def fit(shape: Shape, turns: list[Turn], link_bytes: float, overlaps: bool) -> Machine:
    """From the turns of one rank alone, so that every larger group is a prediction."""
    alone = [turn for turn in turns if turn.ranks == 1]
    flops = np.array([[shape.linear_flops(turn.tokens), shape.attention_flops(0, turn.tokens)] for turn in alone])
    compute_s = np.array([turn.total("compute_s") for turn in alone])
    each_s = np.linalg.lstsq(shape.layers * flops / compute_s[:, None], np.ones(len(alone)))[0]
    head = sum(shape.head_flops(turn.tokens) for turn in alone) / sum(turn.total("head_s") for turn in alone)
    sizes = alone[0].chunk_tokens, alone[0].page_slots
    return Machine(1 / each_s[0], 1 / each_s[1], head, link_bytes, *sizes, overlaps=overlaps)


def check(model: str, path: Path, link_bytes: float, overlaps: bool) -> None:
    rows_of_sweep = summarize(Turn(**turn) for turn in json.loads(path.read_text()))
    turns = [row.turn._replace(first_token_s=row.median_s) for row in rows_of_sweep]
    if any(turn.shard_weights for turn in turns):
        raise SystemExit(f"{path} was measured with --shard-weights, whose exchanges this model leaves out.")
    if len({turn.tokens for turn in turns}) < 2:
        raise SystemExit(f"{path} has one prompt length. Telling attention from the other layers takes two.")
    shape = shape_of(model, turns[0].token_bytes)
    machine, rows = fit(shape, turns, link_bytes, overlaps), []
    print(
        "Fitted to one rank, in GFLOP/s: layers {:.0f}, attention {:.0f}, head {:.0f}".format(
            *np.divide(machine[:3], 1e9)
        )
    )
    for turn in turns:
        seconds, gathered = predict(shape, machine, turn.tokens, turn.ranks)
        times = f"{turn.first_token_s:.2f}", f"{seconds:.2f}", f"{seconds / turn.first_token_s - 1:+.0%}"
        sizes = (f"{each / MIB:.1f}" for each in (turn.total("gathered_bytes"), gathered * turn.ranks))
        rows.append((turn.tokens, turn.ranks, *times, *sizes))
    print_table("Tokens, Ranks, Measured (s), Model (s), Error, Gathered (MiB), Model (MiB)", rows)


def project() -> None:
    print("A projection, not a measurement: Llama-3.1-8B's shape on H100s. Time to first token, and efficiency.")
    cases = [(tokens, network) for tokens in (1 << 17, 1 << 20) for network in NETWORKS]
    rows = []
    for ranks in (8, 16, 32, 64, 128):
        cells = []
        for tokens, network in cases:
            machine = H100 if ranks <= CARDS_IN_A_NODE else H100._replace(link_bytes=NETWORKS[network])
            seconds = predict(LLAMA_8B, machine, tokens, ranks).seconds
            cells.append(f"{seconds:.2f} s ({predict(LLAMA_8B, H100, tokens, 1).seconds / seconds / ranks:.0%})")
        rows.append((ranks, *cells))
    print_table(", ".join(["GPUs", *(f"{tokens:,} tokens at {network}" for tokens, network in cases)]), rows)


def main() -> None:
    parser = argparse.ArgumentParser("cost", description=__doc__.splitlines()[0])
    parser.add_argument("--check", type=Path, metavar="JSON", help="a sweep's --json; without it, project to GPUs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="that sweep's")
    parser.add_argument("--link-gbit", type=float, default=8.0, help="what its links carry, in Gb/s")
    parser.add_argument("--nccl", action="store_true", help="its ranks had a card each")
    arguments = parser.parse_args()
    if arguments.check:
        check(arguments.model, arguments.check, arguments.link_gbit * 1e9 / 8, arguments.nccl)
    else:
        project()


if __name__ == "__main__":
    main()
