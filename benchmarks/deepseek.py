"""Measures how DeepSeek V3.2's decode step grows with the context, and how much of that is the indexer.

python -m benchmarks.deepseek

Attention and the indexer have the published shapes. Layers, experts and the vocabulary are fewer, so that the model
fits a small machine. Weights and the cache hold random numbers, which spreads the selected keys over all pages.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from common.cache.state import WHOLE
from common.engine.backends.index_keys import quantise
from common.engine.engine import Engine
from common.engine.step import Step
from common.protocol.jobs import Job, Lease, Sampling
from decode_worker.engine import open_decode
from decode_worker.plan import Continuation
from decode_worker.strategies.plain import PlainDecoding
from splitfill.settings import Assignment, Settings

CONTEXTS = (2048, 4096, 8192, 16384)
CONFIG = {
    "model_type": "deepseek_v32",
    "max_position_embeddings": CONTEXTS[-1] + 1,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
    # Smaller than published.
    "vocab_size": 8192,
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "moe_intermediate_size": 256,
    "n_routed_experts": 32,
    "n_group": 4,
    "topk_group": 2,
}


def filled_engine(indexer_dtype: str) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        flags = {"device": "cpu", "random_weights": True, "indexer_dtype": indexer_dtype}
        engine = open_decode(Assignment(Settings(folder, kv_tokens=CONTEXTS[-1], **flags), "")).engine
    for layer in engine.pool.layers:
        layer["latent"].normal_()
        if indexer_dtype == "fp8":
            layer["index_key"][:], layer["index_scale"][:] = quantise(torch.randn(layer["index_key"].shape))
        else:
            layer["index_key"].normal_()
    return engine


class Stopwatch:
    seconds = 0.0

    def around(self, function: Callable) -> Callable:
        def timed(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            self.seconds += time.perf_counter() - start
            return result

        return timed


def one_step(runner: PlainDecoding, pages: list[int], context: int, token: int) -> tuple[float, float]:
    """Seconds for the whole step, from its plan to its token, and for selecting keys."""
    log = np.full(context + 1, token, np.int32)
    job = Job(Lease("benchmark", 0), log[:context], context, (0,), Sampling(max_tokens=1, temperature=0))
    step = [Continuation(job, 0, range(context - 1, context), log, {WHOLE: pages})]
    whole, indexer = Stopwatch(), Stopwatch()
    with mock.patch.object(Step, "select", indexer.around(Step.select)):
        whole.around(lambda: runner.launch(step)())()
    return whole.seconds, indexer.seconds


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--indexer-dtype", choices=["auto", "fp8"], default="auto")
    arguments = parser.parse_args()
    engine = filled_engine(arguments.indexer_dtype)
    runner, pages = PlainDecoding(engine), np.random.default_rng(0).permutation(engine.pool.pages[WHOLE] - 1).tolist()
    # Turn about, so that every context sees the same machine.
    turns = [[one_step(runner, pages, context, token) for context in CONTEXTS] for token in range(arguments.steps)]
    whole, indexer = 1000 * np.array(turns).T
    print(f"One sequence on {torch.get_num_threads()} threads; medians of {arguments.steps} steps, in ms")
    print(f"{'context':>8} {'step':>8} {'indexer':>8} {'the rest':>8}")
    for context, *times in zip(CONTEXTS, *np.median([whole, indexer, whole - indexer], axis=2), strict=True):
        print(f"{context:>8}", *(f"{each:>8.1f}" for each in times))


if __name__ == "__main__":
    main()
