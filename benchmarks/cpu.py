"""Runs the CPU workloads against several targets in alternating turns, and prints the medians.

python -m benchmarks.cpu --splitfill --transformers --ceiling --url vLLM=http://127.0.0.1:8100
"""

import argparse
import contextlib
import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import httpx
import numpy as np
import psutil
from rich.console import Console
from rich.table import Table

from benchmarks.ceiling import ceiling_tokens_per_s
from benchmarks.targets import OpenAiServer, Target, Transformers
from benchmarks.workloads import LONG_TOKENS, WORKLOADS, NewPrompt, long
from splitfill import LocalCluster, Settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# figure -> target -> one value a turn
Results = dict[str, dict[str, list[float]]]


def prompt_source(*seed: int, vocab_size: int = 30_000) -> NewPrompt:
    generator = np.random.default_rng(seed)
    return lambda length: generator.integers(100, vocab_size, length).tolist()


@contextlib.contextmanager
def settled_splitfill(model: str, results: Results | None = None, **flags: object) -> Iterator[OpenAiServer]:
    """As after some use: its cache is full, and no page of its prefill pool is new to the process.

    What can only be measured on a new server goes into `results`.
    """
    start = time.perf_counter()
    with LocalCluster(Settings(model, port=0, grpc_port=0, device="cpu", **flags)) as cluster:
        server = OpenAiServer(cluster.http_url, [child.pid for child in psutil.Process().children()])
        server.score([[1, 2]], top_k=1)
        first_answer_s, new_prompt = time.perf_counter() - start, prompt_source(12)
        prefill = httpx.get(f"{cluster.http_url}/status", trust_env=False).json()["workers"][0]
        if results is not None:
            results["start to first answer: s"]["splitfill"].append(first_answer_s)
            results["long: KV MiB"]["splitfill"].append(LONG_TOKENS * prefill["kv_bytes_per_token"] / 2**20)
            results["long: added MiB"]["splitfill"].append(long(server, new_prompt)["added MiB"])
        server.score([new_prompt(512) for _ in range(prefill["kv_pages_total"] * prefill["kv_page_tokens"] // 512)], 1)
        yield server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--splitfill", action="store_true", help="start Splitfill with its defaults and a full cache")
    parser.add_argument("--transformers", action="store_true", help="run transformers in this process")
    parser.add_argument("--url", action="append", default=[], help="[NAME=]URL of an OpenAI-compatible server")
    parser.add_argument("--ceiling", action="store_true", help="time bare matrix products in each turn of score")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--json", type=Path, help="write every turn's figures here")
    arguments = parser.parse_args()
    if not (arguments.splitfill or arguments.transformers or arguments.url):
        parser.error("name a target: --splitfill, --transformers or --url")

    targets: dict[str, Target] = {url.partition("=")[0]: OpenAiServer(url.split("=")[-1]) for url in arguments.url}
    if arguments.transformers:
        targets["transformers"] = Transformers(arguments.model)
    results: Results = defaultdict(lambda: defaultdict(list))
    run = time.time_ns()  # no prompt repeats, so a server that outlives this run has nothing cached
    with contextlib.ExitStack() as servers:
        if arguments.splitfill:
            targets["splitfill"] = servers.enter_context(settled_splitfill(arguments.model, results))
        for number, workload in enumerate(arguments.workloads):
            for target in targets.values():
                target.generate([prompt_source(run, number)(16)], 4)
            for turn in range(arguments.turns):
                for name, target in targets.items():
                    figures = WORKLOADS[workload](target, prompt_source(run, number, turn + 1))
                    if name in results.get(f"{workload}: added MiB", ()):  # later turns reuse the first one's memory
                        del figures["added MiB"]
                    print(workload, name, {k: round(float(v), 4) for k, v in figures.items()}, file=sys.stderr)
                    for figure, value in figures.items():
                        results[f"{workload}: {figure}"][name].append(float(value))
                if workload == "score" and arguments.ceiling:
                    results["score: tokens/s"]["ceiling"].append(ceiling_tokens_per_s(arguments.model, 512))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    print_medians(results)


def print_medians(results: Results) -> None:
    names = list(dict.fromkeys(name for by_target in results.values() for name in by_target))
    table = Table("median", *names)
    for figure, values in sorted(results.items()):
        table.add_row(figure, *(f"{statistics.median(values[name]):.5g}" if name in values else "" for name in names))
    Console().print(table)


if __name__ == "__main__":
    main()
