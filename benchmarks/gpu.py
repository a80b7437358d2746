"""Measures the GPU targets beside transformers, on random weights, and writes JSON. It downloads nothing.

python -m benchmarks.gpu --output gpu.json
"""

import argparse
import contextlib
import gc
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import gpu_workloads as workloads
from benchmarks.gpu_workloads import GIB, Figures, Sizes
from common.engine.backends.choice import open_backend
from splitfill import LocalCluster, Settings
from splitfill.settings import Assignment

_SHAPE_KEYS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"


def _config(family: str, shape: tuple[int, ...], **rest: Any) -> dict[str, Any]:
    return {"model_type": family, **dict(zip(_SHAPE_KEYS, shape, strict=True)), **rest}


# The shapes of Llama-3.1-8B and Qwen3-0.6B.
LARGE = _config("llama", (4096, 14336, 32, 32, 8), head_dim=128, vocab_size=128256, max_position_embeddings=131072)
SMALL = _config(
    "qwen3",
    (1024, 3072, 28, 16, 8),
    head_dim=128,
    vocab_size=151936,
    max_position_embeddings=40960,
    tie_word_embeddings=True,
)
TINY_MODEL = _config("llama", (64, 96, 2, 4, 2), head_dim=16, vocab_size=1000, max_position_embeddings=512)
TINY_SIZES = Sizes(256, 2, 64, 512, 128, 16, (1, 4), 96, 24)


class Run:
    """Writes after every figure, and goes on after a failure: time on a card is dear."""

    def __init__(self, output: Path, tiny: bool) -> None:
        self._output, self._start = output, time.perf_counter()
        self.sizes, self.device = (TINY_SIZES, "cpu") if tiny else (Sizes(), "cuda")
        self.dtype = torch.float32 if tiny else torch.bfloat16
        self.results: dict[str, Any] = {
            "cards": [] if tiny else [torch.cuda.get_device_name(card) for card in range(torch.cuda.device_count())],
            "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
            "sizes": asdict(self.sizes),
            "figures": {},
            "failures": {},
        }

    def measure(self, name: str, work: Callable[..., Any], *arguments: Any) -> None:
        with self.surviving(name):
            self.results["figures"][name] = figures = work(*arguments)
            print(f"{name}: {json.dumps(figures)}", flush=True)

    @contextlib.contextmanager
    def surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.results["failures"][name] = repr(error)
        self.results["seconds"] = time.perf_counter() - self._start
        self._output.write_text(json.dumps(self.results, indent=2) + "\n")

    @contextlib.contextmanager
    def serving(self, config: dict[str, Any], **flags: Any) -> Iterator[str]:
        self.free_card()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            common = {"http": False, "grpc_port": 0, "random_weights": True, "prefix_cache": False}
            with LocalCluster(Settings(folder, device=self.device, **common, **flags)) as cluster:
                yield cluster.grpc_address

    def free_card(self) -> int:
        """Gives back this process's cached memory, and returns the bytes that are free on the first card."""
        gc.collect()
        if self.device != "cuda":
            return 0
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(0)[0]

    def peer(self, config: dict[str, Any], device: str) -> Any:
        with torch.device(device):
            peer_config = transformers.AutoConfig.for_model(**config)
            return transformers.AutoModelForCausalLM.from_config(peer_config, dtype=self.dtype).eval()


def head(run: Run, config: dict[str, Any]) -> dict[str, Figures]:
    """Last in the run, since a prefill worker's cuBLAS settings stay with the process."""
    backend = open_backend(Assignment(Settings("", device=run.device), ""), 1, same_bits=True)
    return workloads.head_alone(backend, config["hidden_size"], config["vocab_size"], run.sizes.head_rows)


def long_prompt(run: Run, config: dict[str, Any]) -> Figures:
    length, free_before = run.sizes.long_tokens, run.free_card()
    with run.serving(config, decode=0, kv_tokens=length) as address:
        figures = workloads.score(address, 1, length, turns=1)
        # The worker's allocator keeps all that it ever took, so this is its peak, its CUDA context included.
        taken = free_before - run.free_card()
    kv_values = length * config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * config["head_dim"]
    expected = (run.peer(config, "meta").num_parameters() + kv_values) * run.dtype.itemsize
    return figures | ({"GiB beyond weights and cache": (taken - expected) / GIB} if free_before else {})


def splitfill(run: Run, large: dict[str, Any], small: dict[str, Any]) -> None:
    sizes = run.sizes
    batch = sizes.score_prompts, sizes.score_tokens
    with run.surviving("splitfill, 8B"), run.serving(large) as address:
        run.measure("score, 8B, splitfill", workloads.score, address, *batch)
        for size in sizes.batches:
            run.measure(f"decode {size}, 8B, splitfill", workloads.decode, address, size, sizes)
        for name, tokens in (("quiet", None), ("prefill without KV", 1), ("KV by IPC", 2)):
            run.measure(f"token gaps, 8B, {name}", workloads.token_gaps, address, sizes, tokens)
    with run.surviving("splitfill, 8B, gRPC"), run.serving(large, kv_transport="grpc") as address:
        workloads.decode(address, 1, sizes)  # warms up
        run.measure("token gaps, 8B, KV by gRPC", workloads.token_gaps, address, sizes, 2)
    with run.surviving("splitfill, 0.6B"), run.serving(small, decode=0) as address:
        run.measure("score, 0.6B, splitfill", workloads.score, address, *batch)
    run.measure("long prompt, 8B, splitfill", long_prompt, run, large)


def peer(run: Run, name: str, config: dict[str, Any], everything: bool) -> None:
    sizes = run.sizes
    with run.surviving(f"transformers, {name}"):
        model = run.peer(config, run.device)
        run.measure(
            f"score, {name}, transformers", workloads.peer_score, model, sizes.score_prompts, sizes.score_tokens
        )
        if everything:
            for size in sizes.batches:
                run.measure(f"decode {size}, {name}, transformers", workloads.peer_decode, model, size, sizes)
            run.measure(f"long prompt, {name}, transformers", workloads.peer_score, model, 1, sizes.peer_long_tokens, 1)


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    parser.add_argument("--tiny", action="store_true", help="check this script on the CPU; its figures mean nothing")
    arguments = parser.parse_args()
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("torch sees no GPU. Without one, only --tiny runs.")
    run = Run(arguments.output, arguments.tiny)
    large, small = (TINY_MODEL, TINY_MODEL | {"model_type": "qwen3"}) if arguments.tiny else (LARGE, SMALL)
    splitfill(run, large, small)
    peer(run, "8B", large, everything=True)
    peer(run, "0.6B", small, everything=False)
    run.measure("head, 8B", head, run, large)
    return 1 if run.results["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
