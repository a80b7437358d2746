"""A step of one Llama on the CPU, with its layers' weights in each format, in alternating turns.

python -m benchmarks.quantised [--rows 1 16] [--threads 1]
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch

from common.cache.pages import Shard
from common.cache.state import StateLayout
from common.checkpoint import Checkpoint
from common.engine.backends.backend import Backend
from common.engine.backends.cpu import cpu_backend
from common.engine.backends.formats import WHOLE, Format, Quantised
from common.engine.batch import SequenceRows
from common.engine.engine import Engine
from common.engine.loading.implied import random_tensor
from common.engine.loading.loader import build_model
from common.engine.pool import KvPool
from splitfill import Settings

# Eight layers of Llama 3.2 1B. The vocabulary is small, since a head is never quantised.
_CONFIG = {"model_type": "llama", "vocab_size": 256, "hidden_size": 2048, "intermediate_size": 8192}
_CONFIG |= {"num_hidden_layers": 8, "num_attention_heads": 32, "num_key_value_heads": 8}
_FORMATS: dict[str, Format] = {
    "bfloat16": torch.bfloat16,
    "fp8, blocks": Quantised("e4m3", 128, 128, torch.float32),
    "fp8, channels": Quantised("e4m3", 1, WHOLE, torch.bfloat16),
    "int4": Quantised("int4", 1, 32, torch.bfloat16),
    "mxfp4": Quantised("e2m1", 1, 32, torch.uint8),
}
# Up to this many rows are as many requests that decode. More are a chunk of one prompt.
_DECODE_ROWS, _PAGES = 32, 256


def engine_for(format: Format, backend: Backend) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_CONFIG))
        model = build_model(Checkpoint(settings := Settings(folder)), backend.ops, settings, Shard())
    sources = model.sources.by_name
    formats = {name: format if "_proj" in name else torch.bfloat16 for name in sources}
    model.allocate(backend.device.torch, formats)
    for name, (source,) in sources.items():
        model.load(name, random_tensor(name, source.shape, formats[name], backend.device.torch))
    layout = StateLayout(model.layer_states, 0, [])
    pool = KvPool(layout, dict.fromkeys(layout.windows, _PAGES), backend.limits.page_slots, backend.device.torch)
    return Engine(backend, model, pool, graph_tokens=2048)


def step_ms(engine: Engine, rows: int) -> float:
    sequences = [SequenceRows(range(rows), rows, range(_PAGES))]
    if rows <= _DECODE_ROWS:
        sequences = [SequenceRows(range(1), 1, [page]) for page in range(rows)]
    start = time.perf_counter()
    engine.forward(sequences, torch.arange(rows) % 256)
    return 1000 * (time.perf_counter() - start)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 6, 16, 128])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--turns", type=int, default=7)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    backend = cpu_backend(needs_same_bits=True)
    engines = {name: engine_for(format, backend) for name, format in _FORMATS.items()}

    times = defaultdict(list)
    for rows in arguments.rows:
        for _ in range(1 + arguments.turns):
            for name, engine in engines.items():
                times[name, rows].append(step_ms(engine, rows))
    print("| Format | Weights, MB |", *(f"{rows} rows, ms |" for rows in arguments.rows))
    print("|---" * (2 + len(arguments.rows)) + "|")
    for name, engine in engines.items():
        medians = (f"{statistics.median(times[name, rows][1:]):.1f} |" for rows in arguments.rows)
        print(f"| {name} | {sum(each.nbytes for each in engine.model.parameters()) / 1e6:.0f} |", *medians)


if __name__ == "__main__":
    main()
